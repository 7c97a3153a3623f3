"""What we know of 4-bit weights: bitsandbytes' `Params4bit` and torchao's `NF4Tensor`.

Note [Parts of a 4-bit weight]: such a weight is several plain tensors: the packed codes, and one or two levels of
scales. Stage 3 shards each of these parts as it would a frozen parameter, in the part's own dtype, so the bytes are
never cast or computed with. A `Params4bit` is its own codes. An `NF4Tensor` only wraps its parts, so it shares the
slot of its codes and is guarded whenever those are. Lookup tables, which are the same for every weight, stay whole.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend.sharding.spec import set_spec, spec_of
from dsbackend.zero.partitioned import parameter_type

_NF4_PARTS = ("quantized_data", "quantized_scalers", "quantization_factor", "scaler_mean")
_DESCRIPTION = ".quant_state.bitsandbytes__"  # In the name under which bitsandbytes saves its settings, as JSON.


class _Attribute(NamedTuple):
    holder: Any
    name: str

    def get(self) -> Tensor:
        return getattr(self.holder, self.name)

    def set(self, tensor: Tensor) -> None:
        setattr(self.holder, self.name, tensor)


def is_nf4(param: Tensor) -> bool:
    return type(param).__name__ == "NF4Tensor"


def is_params4bit(param: Tensor) -> bool:
    return hasattr(type(param), "from_prequantized") and "quant_state" in vars(param)


def is_packed(param: Tensor) -> bool:
    """Whether it is a 4-bit weight. bitsandbytes packs one only when it is first moved to a device."""
    return is_nf4(param) or (is_params4bit(param) and vars(param)["quant_state"] is not None)


def inner_parts(param: Tensor) -> dict[str, Tensor]:
    """The parts other than the parameter itself, by the names that follow its own in a checkpoint."""
    return {name: attribute.get() for name, attribute in _inner_parts(param).items()}


def parts_of(param: Tensor) -> list[Tensor]:
    """The codes come first. Any other parameter is its own one part."""
    if not is_packed(param):
        return [param]
    return [param] * is_params4bit(param) + list(inner_parts(param).values())


def with_scales(named: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Named parameters, each followed by the parts that a state dict lists beside it."""
    for name, param in named:
        yield name, param
        if is_params4bit(param):
            yield from ((f"{name}.{suffix}", part) for suffix, part in inner_parts(param).items())


def tables_of(param: Tensor) -> list[Tensor]:
    return [attribute.get() for attribute in _tables(param)]


def num_weights(param: Tensor) -> int:
    return param.numel() if is_nf4(param) else vars(param)["quant_state"].shape.numel()


def with_parts(wrapper: Tensor, parts: Iterable[Tensor]) -> Tensor:
    """Another `NF4Tensor` like this one, around other parts."""
    kind: Any = parameter_type(wrapper)
    _, context = kind.__tensor_flatten__(wrapper)
    inner = dict(zip(_NF4_PARTS, parts, strict=True)) | {"nf4": vars(wrapper)["nf4"]}
    return kind.__tensor_unflatten__(inner, context, None, None)


@torch.no_grad()
def prepare(model: nn.Module, device: torch.device) -> None:
    """Make the model's 4-bit weights ready for ZeRO. Their parts stay where they are, since all may not fit there."""
    for module in model.modules():
        if vars(module).get("support_avx512bf16_for_cpu") and device.type == "cpu":
            # It would lay the codes out anew when it evaluates, and change their shape.
            vars(module)["support_avx512bf16_for_cpu"] = False
            module.state_dict(keep_vars=True)  # This undoes that layout.
    for param in model.parameters():
        if is_params4bit(param) and not is_packed(param):
            home = param.device
            param.to(device)
            param.data = param.data.to(home)
        if not is_packed(param):
            continue
        if is_nf4(param) and param.device != device:
            _move_wrapper(param, device)
        for table in _tables(param):
            table.set(table.get().to(device))
        spec = spec_of(param)
        for suffix, part in inner_parts(param).items():
            if part.shape == (1,):  # torchao leaves it a stride with which it cannot be viewed as bytes.
                part.data = part.as_strided((1,), (1,))
            names = [f"{name}.{suffix}" for name in (spec.global_name, *spec.aliases) if name]
            set_spec(part, replace(spec, global_name=names[0] if names else None, aliases=tuple(names[1:])))


def make_parts_parameters(param: Tensor) -> None:
    """A bucket holds parameters. These are registered with no module, so the model lists no more than before."""
    for attribute in _inner_parts(param).values():
        if not isinstance(old := attribute.get(), nn.Parameter):
            attribute.set(nn.Parameter(old, requires_grad=False))
            set_spec(attribute.get(), spec_of(old))


def is_description(name: str) -> bool:
    return _DESCRIPTION in name


def load_descriptions(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """bitsandbytes saves the mean of its nested scales among its settings, and has no code that loads it back."""
    params = dict(model.named_parameters(remove_duplicate=False))
    for name in filter(is_description, state):
        param = params.get(name.partition(_DESCRIPTION)[0])
        if param is not None and is_packed(param) and (quant_state := vars(param)["quant_state"]).nested:
            quant_state.offset.fill_(json.loads(bytes(state[name].tolist()))["nested_offset"])


def _inner_parts(param: Tensor) -> dict[str, _Attribute]:
    if is_nf4(param):
        return {name: _Attribute(param, name) for name in _NF4_PARTS}
    if not is_packed(param):
        return {}
    state = vars(param)["quant_state"]
    nested = {"nested_absmax": _Attribute(state.state2, "absmax")} if state.nested else {}
    return {"absmax": _Attribute(state, "absmax"), **nested}


def _tables(param: Tensor) -> list[_Attribute]:
    if is_nf4(param):
        return [_Attribute(param, "nf4")]
    if not is_packed(param):
        return []
    state = vars(param)["quant_state"]
    nested = [_Attribute(state, "offset"), _Attribute(state.state2, "code")] if state.nested else []
    return [_Attribute(state, "code"), *nested]


def _move_wrapper(wrapper: Tensor, device: torch.device) -> None:
    """Change the device that it reports, and keep its parts and attributes."""
    attributes = dict(vars(wrapper))
    hollow = with_parts(wrapper, (part.new_empty(0) for part in parts_of(wrapper)))
    torch.utils.swap_tensors(wrapper, hollow.to(device))
    vars(wrapper).update(attributes)
