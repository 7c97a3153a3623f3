"""Expert parallelism for transformers models: each rank keeps a run of every layer's experts, under the same names."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from dsbackend.config.expert_parallel import PRESETS
from dsbackend.config.root import Config
from dsbackend.distributed import control
from dsbackend.distributed.mesh import Mesh
from dsbackend.errors import ConfigError, UnsupportedError, UsageError
from dsbackend.observe.expert_load import ExpertLoad
from dsbackend.parallel.groups import expert_groups
from dsbackend.parallel.moe.dispatch import Dispatcher
from dsbackend.parallel.moe.placement import global_name_of
from dsbackend.parallel.moe.stacked import StackedForward, count_chunks
from dsbackend.parallel.tensor.auto.state_dict import guard_state_dict
from dsbackend.parallel.tensor.shards import record_spec
from dsbackend.patching import peft
from dsbackend.patching.experts import (
    WEIGHT_NAMES,
    has_experts_interface,
    set_adapted_experts,
    stacked_parameters,
    wrappers_of,
)
from dsbackend.patching.forwards import Forward, can_replace_forward, replace_forward, undo_patches, wrap_forward
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.sharding.dims import SubAxis
from dsbackend.sharding.spec import Partial, Shard, spec_of
from dsbackend.zero.attributes import full_shape
from dsbackend.zero.clients.experts import patch_for_spread_experts
from dsbackend.zero.experts import (
    BY_EXPERT,
    DEGREE_KEY,
    check_expert_degree,
    expert_axis,
    keep_own_experts,
    mark_own_experts,
    own_position,
    part_of,
    record_position,
)
from dsbackend.zero.weight_formats import is_plain

_OWNER = "automatic expert parallelism"
_GUARDED = "_ds_guarded_entries"
_ROUTER_NAMES = ("gate", "router")
# oneDNN compiles a kernel for each shape and keeps 1,024 of them. Unrounded numbers of rows would overflow that.
_CPU_ROW_MULTIPLE = 8


class ExpertsPlan(NamedTuple):
    axis: SubAxis
    layers: dict[nn.Module, str]  # The modules with the experts interface, and their names.
    adapters: dict[nn.Module, nn.Module]  # PEFT's wrappers, each with the experts within it.
    use_grouped_mm: bool


class AutoExpertParallel(Transform[ExpertsPlan]):
    name = _OWNER

    def plan(self, model: nn.Module, job: JobDescription) -> ExpertsPlan | None:
        options = job.config.expert_parallel
        layers = {module: name for name, module in model.named_modules() if has_experts_interface(module)}
        axis = expert_axis(options.autoep_size)
        for experts, name in layers.items():
            _check_earlier_cut(experts, name, axis if options.enabled else None)
        if not options.enabled:
            return None
        num_ranks = job.dims.size(axis.parent)
        for experts, name in layers.items():
            _check_layer(experts, name, job.config)
            check_expert_degree(axis.run, count_experts(experts), num_ranks)
        adapters = dict(wrappers_of(model))
        for wrapper, experts in adapters.items():
            if not (peft.is_plain_lora(wrapper) and hasattr(wrapper, "parameter_name")):
                raise UnsupportedError(
                    f"expert_parallel cannot split the {type(wrapper).__name__} around {layers[experts]}. Adapt the "
                    "experts with LoRA's `target_parameters`."
                )
        if not layers and job.dims.size("pp") == 1:
            raise _no_experts(model)
        return ExpertsPlan(axis, layers, adapters, options.use_grouped_mm)

    def apply(self, model: nn.Module, plan: ExpertsPlan, mesh: Mesh, optimizer: Optimizer | None) -> None:
        # A pipeline stage may have no experts, and still takes part in making the others' groups.
        if not control.all_reduce_flags(mesh.world, bool(plan.layers), 1, "the placing of experts"):
            raise _no_experts(model)
        axis = plan.axis
        mesh.make_group(axis)  # See Note [Making groups].
        mesh.make_group(axis.outer)
        expert_groups[f"ep_size_{axis.run}"] = (mesh[axis], mesh[axis.outer])
        with control.fail_together(mesh.world, "place the experts", ConfigError):
            if any(own_position(experts) not in (None, mesh[axis].rank) for experts in plan.layers):
                raise ConfigError("The experts were spread over ranks in another order. Give zero.Init the job's mpu.")
        undo_patches(model, _OWNER)  # Those of an earlier engine.
        splitter = _Splitter(mesh, axis, optimizer)
        for wrapper, experts in plan.adapters.items():
            splitter.split_adapters(wrapper, count_experts(experts))
        for experts, name in plan.layers.items():
            has_own_tokens = _has_own_tokens(model, name)
            splitter.split_experts(experts, name, has_own_tokens, plan.use_grouped_mm)
        patch_for_spread_experts()


def count_experts(experts: nn.Module) -> int:
    """On all ranks together."""
    return _count_held(experts) if own_position(experts) is None else vars(experts)["num_experts"]


def _count_held(experts: nn.Module) -> int:
    return full_shape(stacked_parameters(experts)["down_proj"])[0]


class _Splitter:
    def __init__(self, mesh: Mesh, axis: SubAxis, optimizer: Optimizer | None) -> None:
        self._mesh = mesh
        self._axis = axis
        self._group = mesh[axis]
        self._optimizer_state = optimizer.state if optimizer else {}

    def split_experts(self, experts: nn.Module, name: str, has_own_tokens: bool, use_grouped_mm: bool) -> None:
        num_experts = count_experts(experts)
        params = stacked_parameters(experts)
        for param_name in params:
            self._cut(experts, param_name, BY_EXPERT, is_local=own_position(experts) is not None)
        record_position(experts, self._group)
        tensor_ranks = self._mesh["tp"] if self._mesh["tp"].size > 1 else None
        if tensor_ranks:
            # A norm after the experts stays whole, and sees other rows on each rank.
            for child in (module for module in experts.modules() if module is not experts):
                for param_name, param in child.named_parameters(recurse=False):
                    record_spec(child, param_name, spec_of(param).placed("tp", Partial()))

        num_local = num_experts // self._group.size
        is_spread = self._group.size > 1
        full_name = global_name_of(name, experts, params["down_proj"])
        dispatcher = Dispatcher(
            num_experts,
            self._group if is_spread else None,
            token_sharers=None if has_own_tokens else tensor_ranks,
            num_waves=2 if is_spread and num_local == 1 else 1,
            row_multiple=_CPU_ROW_MULTIPLE if self._mesh.device.type == "cpu" else 1,
            load=ExpertLoad(experts, full_name, num_experts),
            name=full_name,
        )
        num_chunks = count_chunks(num_local) if is_spread else 1
        replace_forward(experts, _OWNER, StackedForward(dispatcher, num_chunks, use_grouped_mm))

    def split_adapters(self, wrapper: Any, num_experts: int) -> None:
        """The rows of A go expert by expert. The columns of B go by the rank, and within that by the expert."""
        is_local = wrapper.num_experts != num_experts  # It was made for experts that `zero.Init` had cut.
        adapters = peft.adapters_of(wrapper)
        for lora_a, lora_b, rank in zip(adapters.lora_a, adapters.lora_b, wrapper.r.values(), strict=True):
            self._cut(lora_a, "weight", BY_EXPERT, is_local)
            self._cut(lora_b, "weight", Shard(1, (num_experts,) * rank), is_local)
        set_adapted_experts(wrapper, num_experts // self._group.size)
        wrap_forward(wrapper, _OWNER, partial(_refuse_later_adapters, wrapper, frozenset(wrapper.r)))

    def _cut(self, module: nn.Module, name: str, shard: Shard, is_local: bool) -> None:
        param = stacked_parameters(module)[name]
        if self._axis not in spec_of(param).placements:
            if is_local:
                mark_own_experts(param, shard, self._axis)
            else:
                keep_own_experts(param, shard, self._axis, self._mesh)
                state = self._optimizer_state.get(param, {})
                for key, value in state.items():
                    if isinstance(value, torch.Tensor) and value.shape == spec_of(param).global_shape:
                        state[key] = part_of(value, shard, self._group.rank, self._group.size)
        record_spec(module, name, spec_of(param))
        guarded = vars(module).setdefault(_GUARDED, set())
        if self._group.size > 1 and name not in guarded and (part := self._mesh.shard_of(spec_of(param))):
            guarded.add(name)
            guard_state_dict(module, name, part)


def _refuse_later_adapters(wrapper: Any, known: frozenset[str], inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not known.issuperset(wrapper.r):
        raise UsageError(
            f"The adapter {min(set(wrapper.r) - known)!r} was added to the experts after `initialize`, so the engine "
            "does not know that each rank has its own. Add it before, or call `initialize` again."
        )
    return inner(*args, **kwargs)


def _has_own_tokens(model: nn.Module, name: str) -> bool:
    """Whether the tensor-parallel ranks have split the layer's sequence, which shows in its router's gradient."""
    block = model.get_submodule(name.replace(".base_layer", "").rpartition(".")[0])
    routers = [child for child_name, child in block.named_children() if child_name in _ROUTER_NAMES]
    return any("tp" in spec_of(param).partial_axes for router in routers for param in router.parameters())


def _check_layer(experts: Any, name: str, config: Config) -> None:
    params = stacked_parameters(experts)
    is_plain_stack = all(
        key in WEIGHT_NAMES and is_plain(param) and param.itemsize > 1 for key, param in params.items()
    )
    if not is_plain_stack or "down_proj" not in params:
        raise UnsupportedError(
            f"expert_parallel cannot split {name}, whose weights ({', '.join(params)}) are quantized or not the usual "
            "ones. Load the model with its experts dequantized."
        )
    if not can_replace_forward(experts, _OWNER):
        raise UnsupportedError(f"expert_parallel cannot run {name}, because other code has replaced its forward.")
    preset = config.expert_parallel.preset_model
    if preset and not experts.config.model_type.startswith(PRESETS[preset]):
        advice = f"But the model is a {experts.config.model_type}. Leave the key out: no family needs it."
        raise config.error("expert_parallel.preset_model", preset, advice)


def _check_earlier_cut(experts: nn.Module, name: str, axis: SubAxis | None) -> None:
    if own_position(experts) is None:
        return
    degree = count_experts(experts) // _count_held(experts)
    if axis is None or axis.run != degree:
        raise ConfigError(
            f"zero.Init or an earlier engine has spread the experts of {name} over {degree} ranks, so this config "
            f"needs expert_parallel.enabled and {DEGREE_KEY} {degree} too. To change the degree, save a checkpoint "
            "and load it into a new model."
        )


def _no_experts(model: nn.Module) -> UnsupportedError:
    return UnsupportedError(
        f"expert_parallel is enabled, but this {type(model).__name__} has no experts with the interface of "
        "transformers 5 (`use_experts_implementation`). Switch it off, or build the model with deepspeed.moe.layer.MoE."
    )
