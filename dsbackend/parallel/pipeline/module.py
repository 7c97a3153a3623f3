"""`PipelineModule`: a list of layers, of which this rank builds and runs its own."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from dsbackend._torch_private import own_children
from dsbackend.checkpointing import checkpoint
from dsbackend.comm import get_local_rank
from dsbackend.device.current import select_device
from dsbackend.distributed import control
from dsbackend.distributed.group import Group
from dsbackend.distributed.startup import init_distributed
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.parallel.groups import use_mpu
from dsbackend.parallel.pipeline.chunk import Chunk, checkpointed, seed_everything
from dsbackend.parallel.pipeline.cut import ModelLayer
from dsbackend.parallel.pipeline.partition import partition_balanced, partition_uniform, weigh
from dsbackend.parallel.pipeline.schedules import round_robin, v_placement
from dsbackend.parallel.pipeline.specs import Layer, LayerSpec, TiedLayerSpec, built
from dsbackend.parallel.pipeline.ties import Ties, named_tensors
from dsbackend.parallel.pipeline.topology import PipeDataParallelTopology, PipelineParallelGrid, ProcessTopology
from dsbackend.sharding.dims import check_degree
from dsbackend.sharding.spec import set_global_name
from dsbackend.zero.bucket import sharded_slot_of


class PipelineModule(nn.Module):
    """A model as a list of layers, of which each pipeline stage builds and runs its own.

    Every rank makes it with the same arguments. Parameter names start with the layer's index in the whole list.

    Args:
        layers: Modules, functions or `LayerSpec`s. Each takes the output of the one before as its only argument.
        num_stages: The number of stages. The remaining factor of the world size is data parallel.
        topology: The layout of the ranks, in place of `num_stages`.
        loss_fn: Takes the last layer's output and the labels. Without it, that output is the loss.
        seed_layers: Whether each layer is built and run under a seed of its own, whichever stage has it.
        seed_fn: Sets such a seed. The default seeds Python, NumPy and torch.
        base_seed: The number from which those seeds are derived.
        partition_method: What the stages balance: "parameters", "uniform" (layers), "type:REGEX" (layers whose class
            name matches) or "profile" (time).
        activation_checkpoint_interval: The layers in one activation checkpoint; 0 switches checkpointing off.
        activation_checkpoint_func: Runs such a checkpoint.
        checkpointable_layers: The names of the classes that may be checkpointed. By default, any run of layers that has
            parameters is.
        dynamic_shape: Says that activations often change their shape. They may do so in any case.
        chunks_per_stage: A number above 1 cuts the model for the interleaved schedule.
        sample_batch: One `(inputs, labels)`, on which "profile" times the layers.
    """

    is_layer_list = True  # So each layer is a unit of ZeRO's, as in an nn.Sequential.
    fixed_schedule: str | None = None  # A subclass's, if its chunks suit no other.

    def __init__(
        self,
        layers: Iterable[Layer],
        num_stages: int | None = None,
        topology: ProcessTopology | None = None,
        loss_fn: Callable[[Any, Any], Any] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], Any] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Callable[..., Any] = checkpoint,
        checkpointable_layers: Sequence[str] | None = None,
        dynamic_shape: bool = False,
        *,
        chunks_per_stage: int = 1,
        sample_batch: Any = None,
    ) -> None:
        super().__init__()
        init_distributed()
        self._world = world = Group.world(select_device())
        self.global_rank, self.world_size, self.local_rank = world.rank, world.size, get_local_rank()
        self._layer_specs = list(layers)
        # If the layers are those of a transformers model, what runs them.
        self.cut = next((layer.cut for layer in self._layer_specs if isinstance(layer, ModelLayer)), None)
        self.loss_fn = loss_fn
        self.dynamic_shape = dynamic_shape
        self.seed_layers = seed_layers
        self.seed_fn = seed_fn
        self.base_seed = base_seed
        self.activation_checkpoint_func = activation_checkpoint_func
        self.checkpointable_layers = checkpointable_layers
        self.set_checkpoint_interval(activation_checkpoint_interval)
        if isinstance(checkpointable_layers, str):
            raise ConfigError(f"checkpointable_layers is a list of class names, such as [{checkpointable_layers!r}].")
        if not isinstance(chunks_per_stage, int) or chunks_per_stage < 1:
            raise ConfigError(f"chunks_per_stage must be a positive whole number, and is {chunks_per_stage!r}.")

        self._topo = _choose_topology(num_stages, topology, world.size)
        self._grid = PipelineParallelGrid(self._topo)
        self.num_stages = self._grid.pipe_parallel_size
        self.stage_id = self._grid.stage_id
        owners = self._first_owners(chunks_per_stage)
        _check_layers(self._layer_specs)
        _refuse_sharded(self._layer_specs)
        self.check_chunk_count(len(owners))
        use_mpu(self._grid)
        self._layer_weights = weigh(self._layer_specs, partition_method, sample_batch, loss_fn, world)

        self.tied_modules = nn.ModuleDict()
        self.tied_weight_attrs: dict[str, list[str]] = {}
        self.chunks: dict[int, Chunk] = {}  # This stage's, by their number in the whole model.
        self.assign_chunks(owners)
        self.ties.synchronize()

    def forward(self, forward_input: Any) -> Any:
        """Run the layers of `active_chunk`.

        Args:
            forward_input: The micro-batch's inputs, or the output of the chunk before.

        Returns:
            The output of the chunk's last layer.
        """
        chunk = self.active_chunk
        interval = self.activation_checkpoint_interval
        value = forward_input
        chunk.num_forwards += 1
        first_seed = self.base_seed * (chunk.num_forwards + 1)
        if not interval or not torch.is_grad_enabled():
            return self._run(chunk.functions, chunk.start, first_seed, value)
        for offset in range(0, len(chunk.functions), interval):
            functions = chunk.functions[offset : offset + interval]
            run = partial(self._run, functions, chunk.start + offset, first_seed)
            is_checkpointed = self._is_checkpointable(functions)
            value = checkpointed(self.activation_checkpoint_func, run, value) if is_checkpointed else run(value)
        return value

    def assign_chunks(self, owners: tuple[int, ...]) -> None:
        """Cut the model into one chunk for each of `owners`, and build this stage's. Every rank calls it."""
        weights = self._layer_weights
        count = len(owners)
        self.parts = partition_balanced(weights, count) if weights else partition_uniform(len(self._layer_specs), count)
        self.owners = owners
        with control.fail_together(self._world, "build its layers", ConfigError):
            self._build_own_layers()
        stages = [self.stage_owner(index) for index in range(len(self._layer_specs))]
        with control.fail_together(self._world, "tie its layers", ConfigError):
            self.ties = Ties(self._layer_specs, stages, dict(self.tied_modules.items()), self.loss_fn, self._grid)

    def check_chunk_count(self, count: int) -> None:
        """Raise unless there is a layer for each of `count` chunks."""
        if count > len(self._layer_specs):
            each = f" of {count // self.num_stages} chunks each" if count > self.num_stages else ""
            raise ConfigError(
                f"The pipeline has {self.num_stages} stages{each}, but only {len(self._layer_specs)} layers. Use fewer "
                "stages, or cut the model into more layers."
            )

    def name_tensors(self) -> None:
        """Give the tensors of a transformers model their names in it, for checkpoints."""
        names = defaultdict(list)
        for name, tensor in named_tensors(self.cut and self.cut.model, remove_duplicate=False):
            names[tensor].append(name)
        for tensor, own in names.items():
            set_global_name(tensor, *own)

    @property
    def gives_labels_to_model(self) -> bool:
        """Whether the last layer is a transformers model's, and is to compute that model's own loss."""
        return isinstance(self._layer_specs[-1], ModelLayer) and getattr(self.loss_fn, "is_models_own", False)

    def module_at(self, index: int) -> nn.Module | None:
        """The module of one of this stage's layers; None if the layer is a function."""
        layer = self._layer_specs[index]
        return self.tied_modules[layer.key] if isinstance(layer, TiedLayerSpec) else own_children(self).get(str(index))

    def set_checkpoint_interval(self, interval: int) -> None:
        """Change how many layers go into one activation checkpoint.

        Args:
            interval: A number of layers; 0 switches checkpointing off.
        """
        if not isinstance(interval, int) or interval < 0:
            raise ConfigError(f"activation_checkpoint_interval is a number of layers, or 0 for none. Got {interval!r}.")
        self.activation_checkpoint_interval = interval

    def get_additional_losses(self) -> dict[str, Tensor] | None:
        """For subclasses: the last forward's other losses, which the engine averages for reporting."""
        return None

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Run each layer through `torch.compile`.

        Args:
            *args: Passed to `torch.compile`.
            **kwargs: Passed to `torch.compile`.
        """
        for chunk in self.chunks.values():
            for position, function in enumerate(chunk.functions):
                if isinstance(function, nn.Module):
                    function.compile(*args, **kwargs)
                else:
                    chunk.functions[position] = torch.compile(function, *args, **kwargs)

    def partitions(self) -> list[int]:
        """Return the index of each chunk's first layer, followed by the number of layers."""
        return self.parts

    def stage_owner(self, layer_idx: int) -> int:
        """Find the stage that holds a layer.

        Args:
            layer_idx: The layer's index in the whole list.

        Returns:
            The number of the stage.
        """
        if not 0 <= layer_idx < len(self._layer_specs):
            raise ConfigError(f"There is no layer {layer_idx}: the pipeline has {len(self._layer_specs)}.")
        return self.owners[bisect_right(self.parts, layer_idx) - 1]

    def num_pipeline_stages(self) -> int:
        """Return the number of stages."""
        return self.num_stages

    def topology(self) -> ProcessTopology:
        """Return the layout of the ranks."""
        return self._topo

    def mpu(self) -> PipelineParallelGrid:
        """Return this rank's process groups."""
        return self._grid

    @property
    def tied_layer_keys(self) -> dict[int, str]:
        """The key of each `TiedLayerSpec`, by its index in the whole list."""
        return {index: layer.key for index, layer in enumerate(self._layer_specs) if isinstance(layer, TiedLayerSpec)}

    @property
    def forward_funcs(self) -> list[Callable[[Any], Any]]:
        """The layers of `active_chunk`."""
        return self.active_chunk.functions

    @property
    def _local_start(self) -> int:
        return self.active_chunk.indices.start

    @property
    def _local_stop(self) -> int:
        return self.active_chunk.indices.stop

    def _first_owners(self, chunks_per_stage: int) -> tuple[int, ...]:
        return round_robin(self.num_stages, chunks_per_stage)

    def _build_own_layers(self) -> None:
        """Build this stage's layers, keeping those that it has from an earlier partition."""
        earlier = {
            index: own_children(self).pop(str(index), None) for own in self.chunks.values() for index in own.indices
        }
        self.chunks = {}
        self.tied_weight_attrs = {}
        for number, (start, stop) in enumerate(pairwise(self.parts)):
            if self.owners[number] == self.stage_id:
                functions = [self._build_layer(index, earlier.pop(index, None)) for index in range(start, stop)]
                self.chunks[number] = Chunk(start, functions)
        self.active_chunk = next(iter(self.chunks.values()))
        for key in set(self.tied_modules) - set(self.tied_weight_attrs):
            del self.tied_modules[key]
        for _, tensor in named_tensors(self):
            if not tensor.is_meta:  # `Module.to` would replace the buffers, and so untie them.
                tensor.data = tensor.data.to(self._world.device)

    def _build_layer(self, index: int, earlier: nn.Module | None) -> Callable[[Any], Any]:
        layer = self._layer_specs[index]
        self._seed(self.base_seed + index)
        if not isinstance(layer, TiedLayerSpec):
            function = built(layer) if earlier is None else earlier
            if isinstance(function, nn.Module):
                self.add_module(str(index), function)
            return function
        if layer.key not in self.tied_modules:
            self.tied_modules[layer.key] = layer.build()
        self.tied_weight_attrs.setdefault(layer.key, layer.tied_weight_attr)
        module = self.tied_modules[layer.key]
        return partial(layer.forward_fn, module) if layer.forward_fn else module

    def _run(self, functions: Sequence[Callable[[Any], Any]], start: int, first_seed: int, value: Any) -> Any:
        layers = [function for function in functions if isinstance(function, ModelLayer)]
        if self.cut and len(layers) == len(functions):  # One call of the model's forward serves them all.
            return self.cut.run(layers, value, lambda index: self._seed(first_seed + start + index - layers[0].index))
        for index, function in enumerate(functions, start):
            self._seed(first_seed + index)
            value = function(value)
        return value

    def _seed(self, seed: int) -> None:
        if self.seed_layers:
            (self.seed_fn or seed_everything)(seed)

    def _is_checkpointable(self, funcs: Sequence[Callable[[Any], Any]]) -> bool:
        if self.checkpointable_layers is not None:
            return all(type(function).__name__ in self.checkpointable_layers for function in funcs)
        return any(isinstance(function, nn.Module) and list(function.parameters()) for function in funcs)


class DualPipeVModule(PipelineModule):
    """A `PipelineModule` for the DualPipeV schedule, which takes the same arguments.

    Its chunks have the V placement: of n stages, stage s holds chunks s and 2n - 1 - s. So the first stage also
    computes the loss.
    """

    fixed_schedule = "dualpipev"

    def _first_owners(self, chunks_per_stage: int) -> tuple[int, ...]:
        if chunks_per_stage > 2:
            raise ConfigError(f"chunks_per_stage is {chunks_per_stage}, but a DualPipeVModule always has 2.")
        return v_placement(self.num_stages)


def _refuse_sharded(layers: Sequence[Layer]) -> None:
    probe = nn.LayerNorm(1)  # It shows whether zero.Init is on, and draws no random numbers.
    if any(sharded_slot_of(tensor) for layer in (probe, *layers) for _, tensor in named_tensors(layer)):
        raise UnsupportedError(
            "A pipeline's layers cannot come from zero.Init, which shards them over ranks of other stages. Leave it "
            "out and use LayerSpec, or a transformers model on the meta device: a stage then holds only its own "
            "layers, and `initialize` shards them."
        )


def _choose_topology(num_stages: int | None, topology: ProcessTopology | None, world_size: int) -> ProcessTopology:
    if topology is not None:
        return topology
    if num_stages is None:
        raise ConfigError("A PipelineModule needs num_stages or a topology.")
    check_degree("num_stages", num_stages, world_size, "ranks of the world size")
    return PipeDataParallelTopology(num_stages, world_size // num_stages)


def _check_layers(layers: Sequence[Layer]) -> None:
    for index, layer in enumerate(layers):
        if isinstance(layer, PipelineModule):
            raise UnsupportedError(f"Layer {index} is a PipelineModule. Put its layers into the one list instead.")
        if isinstance(layer, type) or not (callable(layer) or isinstance(layer, LayerSpec)):
            raise ConfigError(f"Layer {index} is {layer!r}. It should be a module, a function or a LayerSpec.")
