"""Running a range of a transformers model's layers, through the model's own forward.

Only that forward knows how to make each layer's mask and rotary tables, what happens between the layers, and how the
logits become a loss. So every stage calls it, with stubs in place of the modules of other stages. A stub before the
range returns what the real module returned on its stage, and the first one after the range ends the call. The masks are
thus made anew on each stage, and only the batch's own inputs travel with the hidden states.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsbackend._torch_private import non_persistent_buffer_names, own_children, tree_map_only
from dsbackend.distributed.group import Group
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.parallel import collectives
from dsbackend.parallel.tensor.auto.hidden_states import SEQUENCE_DIM, SequenceShard, from_local, to_local
from dsbackend.patching.forwards import skippable_hook
from dsbackend.patching.transformers import IGNORE_INDEX, next_tokens


class Labelled(NamedTuple):
    """The last chunk's input, if the model is to compute its own loss."""

    value: Any
    labels: Any


class Scored(NamedTuple):
    """The last layer's output for a `Labelled` input. A training step has no use for the logits."""

    loss: Tensor
    logits: Tensor | None


class Slot(NamedTuple):
    """The place of a part: one of the outermost modules that have weights and belong to one pipeline layer."""

    parent: nn.Module
    name: str
    path: str


class ModelLayer(nn.Module):
    """One of a pipeline's layers. It holds parts of the model, which `Cut` puts in their places for each call."""

    def __init__(self, cut: "Cut", index: int, slots: Sequence[Slot]) -> None:
        super().__init__()
        self.cut = cut
        self.index = index
        self.paths = [slot.path for slot in slots]
        for slot in slots:
            self.add_module(slot.path.replace(".", "_"), own_children(slot.parent)[slot.name])

    @property
    def parts(self) -> dict[str, nn.Module]:
        """By their paths in the model."""
        return dict(zip(self.paths, own_children(self).values(), strict=True))

    def forward(self, value: Any) -> Any:
        return self.cut.run([self], value)

    def compile(self, *args: Any, **kwargs: Any) -> None:
        for part in self.children():
            part.compile(*args, **kwargs)


class Embedding(ModelLayer):
    """What the model runs before its first decoder layer."""


class DecoderLayer(ModelLayer):
    pass


class Head(ModelLayer):
    """What the model runs after its last decoder layer."""


class Cut:
    """A transformers model as the layers of a pipeline.

    Args:
        model: The full model.
        stack: The path of its list of decoder layers.
        head: The paths of the parts that run after those.
        keeps_embeddings: Whether later layers need the values of what ran before the first, and not only the shapes.
    """

    def __init__(self, model: nn.Module, stack: str, head: Collection[str], keeps_embeddings: bool) -> None:
        self.model = model
        self.decoder = model.get_submodule(stack.rpartition(".")[0])
        self.keeps_embeddings = keeps_embeddings
        self.tensor_group: Group | None = None
        self.sequence_group: Group | None = None  # The ranks that divide each micro-batch's tokens among them.
        self._is_running = False
        self._is_stale = False  # Whether the model may hold old values of other stages' weights.
        self._is_guarded = False
        self.slots = {slot.path: slot for slot in find_slots(model, stack)}
        blocks = [slot for path, slot in self.slots.items() if path.startswith(f"{stack}.")]
        others = [slot for slot in self.slots.values() if slot not in blocks]
        self.layers = [
            Embedding(self, 0, [slot for slot in others if slot.path not in head]),
            *(DecoderLayer(self, index, [slot]) for index, slot in enumerate(blocks, 1)),
            Head(self, len(blocks) + 1, [slot for slot in others if slot.path in head]),
        ]
        in_parts = {module for layer in self.layers for module in layer.modules()}
        self._skeleton = [module for module in model.modules() if module not in in_parts]  # Every stage runs these.
        self._stubs = {path: _Stub(own_children(slot.parent)[slot.name]) for path, slot in self.slots.items()}
        for path, module in model.named_modules():
            for name, buffer in module.named_buffers(recurse=False):
                if module not in in_parts and name not in non_persistent_buffer_names(module):
                    self.layers[0].register_buffer(f"{path}.{name}".replace(".", "_"), buffer)  # For checkpoints.

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cut":
        return self  # It runs whichever layers it is given.

    def guard_full_model(self) -> None:
        """From now on other ranks train a part of it, so it cannot be run or saved until it is loaded in full."""
        if not self._is_guarded:
            self.model.register_forward_pre_hook(self._refuse_if_stale)
            self.model.register_state_dict_pre_hook(self._refuse_if_stale)
            self.model.register_load_state_dict_post_hook(self._note_load)
        self._is_guarded = self._is_stale = True

    @skippable_hook
    def _refuse_if_stale(self, module: nn.Module, *_: Any) -> None:
        if self._is_stale and module is self.model and not self._is_running:
            raise UsageError(
                f"This {type(module).__name__} is in a pipeline, and this rank has only its own stage's trained "
                "weights. Use the engine, or call engine.save_checkpoint and load the folder that "
                "`dsbackend checkpoint merge` makes of it."
            )

    def _note_load(self, module: nn.Module, keys: Any) -> None:
        self._is_stale &= module is not self.model or bool(keys.missing_keys)

    def run(self, layers: Sequence[ModelLayer], value: Any, on_layer: Callable[[int], None] | None = None) -> Any:
        """Run consecutive layers. `on_layer` is called with the index of each, before it runs."""
        value, labels = value if isinstance(value, Labelled) else (value, None)
        state: dict[str, Any] = value
        if layers[0].index == 0:
            state = {"inputs": self._own_inputs(value), "embeddings": {}, "router_logits": ()}
        call = _Call(self, range(layers[0].index, layers[-1].index + 1), state, on_layer)
        inputs = {"use_cache": False, "return_dict": True, **state["inputs"]}
        if call.has_head and labels is not None:
            inputs |= self._own_labels(labels)
        with self._assembled(layers, call), suppress(_EndOfRange):
            return self._result(self.model(**inputs), is_scored=labels is not None)
        state = call.next_state()
        return state if labels is None else Labelled(state, labels)

    @contextmanager
    def _assembled(self, layers: Sequence[ModelLayer], call: "_Call") -> Iterator[None]:
        tables = {slot.parent: dict(own_children(slot.parent)) for slot in self.slots.values()}
        for module in self._skeleton:
            module.training = layers[0].training
            for buffer in module.buffers(recurse=False):
                buffer.data = buffer.data.to(call.device)
        running = {path: part for layer in layers for path, part in layer.parts.items()}
        for layer in self.layers:
            for path in layer.paths:
                slot, stub = self.slots[path], self._stubs[path]
                stub.call = partial(call.call_part, layer.index, path, running.get(path))
                # A fused loss must find the real head.
                is_real = isinstance(layer, Head) and path in running
                own_children(slot.parent)[slot.name] = running[path] if is_real else stub
        self._is_running, self._is_stale = True, self._is_guarded
        try:
            with self.decoder.register_forward_hook(call.after_decoder):
                yield
        finally:
            self._is_running = False
            for parent, table in tables.items():
                own_children(parent).update(table)
            for stub in self._stubs.values():
                stub.call = None

    def _own_inputs(self, value: Any) -> dict[str, Any]:
        """The model's keyword arguments. Of a sequence that several ranks share, each takes one chunk."""
        if isinstance(value, Mapping):
            inputs = {name: given for name, given in value.items() if name != "labels"}
        elif isinstance(value, Tensor) or (isinstance(value, tuple | list) and len(value) == 2):
            inputs = {"input_ids": value} if isinstance(value, Tensor) else {"input_ids": value[0]}
            inputs |= {} if isinstance(value, Tensor) or value[1] is None else {"attention_mask": value[1]}
        else:
            raise UsageError(
                "A micro-batch's inputs must be input_ids, (input_ids, attention_mask) or a dict of the model's "
                f"arguments, and are a {type(value).__name__}."
            )
        if self.sequence_group is None:
            return inputs
        tokens = inputs["input_ids"] if "input_ids" in inputs else inputs["inputs_embeds"]
        inputs.setdefault("position_ids", torch.arange(tokens.shape[1], device=tokens.device).expand(len(tokens), -1))
        return tree_map_only(Tensor, self._own_chunk, inputs)

    def _own_labels(self, labels: Tensor) -> dict[str, Any]:
        """With a shared sequence, the mean of the ranks' losses is the micro-batch's."""
        if self.sequence_group is None:
            return {"labels": labels}
        targets = next_tokens(labels)
        own = self._own_chunk(targets)
        count = (targets != IGNORE_INDEX).sum() / self.sequence_group.size
        return {"labels": own, "shift_labels": own, "num_items_in_batch": count}

    def _own_chunk(self, tensor: Tensor) -> Tensor:
        group = self.sequence_group
        assert group is not None
        if tensor.dim() < 2 or tensor.shape[1] % group.size:
            raise UsageError(
                f"A micro-batch has a tensor of shape {list(tensor.shape)}, which {group.size} ranks cannot divide "
                f"along its sequence. Pad the sequences to a multiple of {group.size}."
            )
        return tensor.chunk(group.size, 1)[group.rank].contiguous()

    def _result(self, output: Any, is_scored: bool) -> Any:
        if is_scored and output.get("loss") is None:
            raise UsageError(f"{type(self.model).__name__} computes no loss. Give from_causal_lm a loss_fn.")
        if is_scored and self.model.training:
            return Scored(output["loss"], None)
        logits = output["logits"] if "logits" in output else output[0]
        if self.sequence_group:
            logits = collectives.gather_for_own_use(logits, 1, self.sequence_group)
        if is_scored:
            return Scored(output["loss"], logits)
        return logits if output.get("aux_loss") is None else (logits, output["aux_loss"])


def find_slots(model: nn.Module, stack: str, prefix: str = "") -> Iterator[Slot]:
    """The model's parts, in the order of their definition."""
    if name := next((name for name, _ in model.named_parameters(recurse=False)), None):
        raise UnsupportedError(
            f"The parameter {prefix}{name} lies in no module that a pipeline stage could own. Give PipelineModule your "
            "own list of the model's layers."
        )
    for name, child in own_children(model).items():
        path = prefix + name
        if child is None:
            continue
        if f"{stack}.".startswith(f"{path}.") or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from find_slots(child, stack, f"{path}.")
        elif prefix == f"{stack}." or next(child.parameters(), None) is not None:
            yield Slot(model, name, path)


class _EndOfRange(Exception):
    """Ends the model's forward, once the layers of the range have run."""


class _Call:
    """One forward through a range of layers.

    The state that it takes and gives has the model's `inputs`, the outputs of each part of the first layer as
    `embeddings`, the `output` of the latest decoder layer, the dicts that those layers pass to each other as `shared`,
    and their `router_logits`, from which the model computes its auxiliary loss.
    """

    def __init__(self, cut: Cut, indices: range, state: dict[str, Any], on_layer: Callable[[int], None] | None) -> None:
        self._cut = cut
        self._indices = indices
        self._state = dict(state)
        if "output" in state and cut.tensor_group:
            self._state["output"] = _from_own_tokens(state["output"], cut.tensor_group)
        self._on_layer = on_layer or (lambda _index: None)
        self._head = len(cut.layers) - 1
        self._embeddings: dict[str, list[Any]] = defaultdict(list)
        self._replayed = {path: iter(outputs) for path, outputs in state["embeddings"].items()}
        self._shared: dict[int | str, MutableMapping[Any, Any]] | None = None
        inputs = state["inputs"]
        self._has_router_logits = inputs.get(
            "output_router_logits", getattr(cut.decoder.config, "output_router_logits", False)
        )
        self.has_head = self._head in indices
        self.device = next(value.device for value in inputs.values() if isinstance(value, Tensor))
        if 0 in indices:
            self._on_layer(0)

    def call_part(self, index: int, path: str, part: nn.Module | None, /, *args: Any, **kwargs: Any) -> Any:
        """`part` is None for one outside the range."""
        if index == 0:
            return self._embed(path, part, args, kwargs)
        if part is not None:
            self._on_layer(index)
            self._share(dict([*enumerate(args), *kwargs.items()]))
            self._state["output"] = part(*args, **kwargs)
        elif index >= self._indices.stop and not (self._has_router_logits and "output" in self._state):
            raise _EndOfRange
        elif index == self._head:
            return args[0]  # The decoder is to return, with the router's logits.
        if index == self._head - 1 and self.has_head:
            self._on_layer(self._head)
        return self._state["output"]

    def after_decoder(self, _decoder: nn.Module, _args: Any, output: Any) -> None:
        if self._has_router_logits and output.get("router_logits") is not None:
            self._state["router_logits"] = output["router_logits"] = (
                *self._state["router_logits"],
                *output["router_logits"],
            )
        if not self.has_head:
            raise _EndOfRange

    def next_state(self) -> dict[str, Any]:
        state = self._state
        if 0 in self._indices:
            state["embeddings"] = dict(self._embeddings)
        if "output" in state and not self._cut.keeps_embeddings:
            state["embeddings"] = {path: list(map(_shape_of, each)) for path, each in state["embeddings"].items()}
        if "output" in state and self._cut.tensor_group:
            state["output"] = tree_map_only(SequenceShard, self._own_tokens, state["output"])
        if self._shared:
            state["shared"] = {key: dict(table) for key, table in self._shared.items()}
        return state

    def _own_tokens(self, hidden: SequenceShard) -> dict[str, Any]:
        """Tensor-parallel ranks that shard the sequence between blocks each send only their shard."""
        assert self._cut.tensor_group is not None
        return {"own_tokens": to_local(hidden, self._cut.tensor_group), "length": hidden.shape[SEQUENCE_DIM]}

    def _embed(self, path: str, part: nn.Module | None, args: Any, kwargs: Any) -> Any:
        """The state has copies, because the forward may change an output in place, and would on every stage."""
        if part is not None:
            output = part(*args, **kwargs)
            self._embeddings[path].append(tree_map_only(Tensor, Tensor.clone, output))
            return output
        output = next(self._replayed[path])
        if isinstance(output, dict) and "shape_only" in output:
            # NaN, so that a forward which reads the values after all cannot go unnoticed.
            return torch.full(
                output["shape_only"], torch.nan, dtype=getattr(torch, output["dtype"]), device=self.device
            )
        return tree_map_only(Tensor, Tensor.clone, output)

    def _share(self, arguments: Mapping[int | str, Any]) -> None:
        """A model may give all layers one dict, in which earlier ones leave their keys and values for later ones."""
        if self._shared is None:
            self._shared = {key: value for key, value in arguments.items() if isinstance(value, MutableMapping)}
            for key, table in self._shared.items():
                table.update(self._state.get("shared", {}).get(key, {}))


def _from_own_tokens(output: Any, group: Group) -> Any:
    if isinstance(output, tuple):
        return tuple(_from_own_tokens(item, group) for item in output)
    is_shard = isinstance(output, dict) and "own_tokens" in output
    return from_local(output["own_tokens"], output["length"], group) if is_shard else output


def _shape_of(output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point()):
        return output
    return {"shape_only": list(output.shape), "dtype": str(output.dtype).removeprefix("torch.")}


class _Stub(nn.Module):
    """Stands in a part's place, and has its attributes. transformers finds the part through it to install its hooks."""

    def __init__(self, part: nn.Module) -> None:
        super().__init__()
        self.part = part
        self.call: Callable[..., Any] | None = None

    def __getattr__(self, name: str) -> Any:
        part = own_children(self).get("part")
        if part is None:
            raise AttributeError(name)
        return part if name == "part" else getattr(part, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self.call is not None
        return self.call(*args, **kwargs)
