"""A model as a row of parts: what comes before its blocks, each block, and what comes after.

These are a pipeline's layers. Blocks of one kind cost the same, so the engine's transforms are asked about a few of
each kind, and the rest are counted.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from math import ceil
from typing import Any, TypeVar

import torch
from torch import nn

from dsbackend._torch_private import own_children
from dsbackend.config import Config
from dsbackend.errors import ConfigError, UnsupportedError
from dsbackend.fused.transform import plan_fusion
from dsbackend.observe.model_flops import count_flops
from dsbackend.parallel.moe.auto import count_experts
from dsbackend.parallel.pipeline.huggingface import causal_lm_layers
from dsbackend.parallel.sequence.checking import check_sequence_split
from dsbackend.patching.experts import has_experts_interface, stacked_parameters
from dsbackend.patching.transform import JobDescription
from dsbackend.patching.transformers import is_pretrained_model
from dsbackend.plan.footprint import BucketBytes, Footprint, Training, footprint_of
from dsbackend.plan.models import Model
from dsbackend.plan.parallelism import Degrees
from dsbackend.plan.tensor_parallel import Cuts, tensor_cuts
from dsbackend.plan.work import Work, count_work
from dsbackend.sharding.spec import Owned, ShardingSpec, set_spec, spec_of
from dsbackend.transforms import plan_transforms
from dsbackend.zero.attributes import full_numel
from dsbackend.zero.experts import expert_axis
from dsbackend.zero.packed import is_packed, parts_of
from dsbackend.zero.units import LARGE_NUMEL, Block, find_blocks

_CPU = torch.device("cpu")
_PACKED_BYTES = 0.516  # Of a weight in NF4: its code, and its share of two levels of scales.
_Answer = TypeVar("_Answer")


@dataclass(eq=False)
class Part:
    modules: list[nn.Module]
    is_block: bool = False
    kind: "Part" = field(init=False)  # The last part that is like this one.
    params: list[nn.Parameter] = field(init=False)
    numel: int = field(init=False)
    trained_numel: int = field(init=False)

    def __post_init__(self) -> None:
        self.kind = self
        self.params = list(dict.fromkeys(p for module in self.modules for p in module.parameters(recurse=False)))
        self.numel = sum(map(full_numel, self.params))
        self.trained_numel = sum(full_numel(param) for param in self.params if param.requires_grad)


class Parts:
    """Answers questions about one model, each once. `config` gives the precision and the tensor-parallel options."""

    def __init__(self, model: Model, config: Config) -> None:
        self.model = model
        self.dtype: torch.dtype = getattr(torch, config.model_dtype)
        self.row = _row_of(model)
        self.flops = count_flops(model.module)
        self.experts = [module for module in model.module.modules() if has_experts_interface(module)]
        self._stacks = {param for experts in self.experts for param in stacked_parameters(experts).values()}
        self._config = config
        self._units = find_blocks(model.module)
        self._unit_of = {param: index for index, unit in enumerate(self._units) for param in unit.params}
        self._answers: dict[object, Any] = {}
        self._footprints: dict[object, tuple[Training, Footprint]] = {}
        self._local = cache(self._make_local)
        self._blocks = cache(self._make_blocks)

    @property
    def num_experts(self) -> int:
        return count_experts(self.experts[0]) if self.experts else 0

    def is_packed(self, param: nn.Parameter) -> bool:
        return param in self.model.packed or is_packed(param)

    def works(self, kernels: bool | tuple[str, ...], is_compiled: bool) -> tuple[dict[nn.Module, Work], set[str]]:
        """Each module's work with this choice of fused kernels, and the names of those that the model takes."""

        def count() -> tuple[dict[nn.Module, Work], set[str]]:
            accepted = plan_fusion(self.model.module, kernels).accepted
            fused = {module for module, each in accepted if each.attribute == "forward"}
            fused |= {module for part in self.row if part.is_block and is_compiled for module in part.modules}
            return count_work(self.model, self.dtype, fused), {each.kernel for _, each in accepted}

        return self._ask(("works", kernels, is_compiled), count)

    def cuts(self, degree: int) -> Cuts:
        def cut() -> Cuts:
            if degree > 1 and self.model.packed:
                raise UnsupportedError("Tensor parallelism does not split 4-bit weights. Leave --tp out.")
            return tensor_cuts(replace(self.model), self._config, degree)

        return self._ask(("cuts", degree), cut)

    def check_sequence(self, degree: int) -> None:
        def check() -> None:
            pretrained = next(filter(is_pretrained_model, self.model.module.modules()), None)
            if pretrained and (form := check_sequence_split(pretrained, degree, _CPU)).gathering:
                raise UnsupportedError(f"Sequence parallelism saves nothing here, because {form.reason}.")

        self._ask("sequence", check)  # The degree only goes into its messages.

    def check_pipeline(self) -> None:
        self._ask("pipeline", lambda: causal_lm_layers(self.model.module, _CPU))

    def check_job(self, config: Config, degrees: Degrees) -> None:
        """Raise what the engine's transforms would."""
        if self.model.is_made_up or self.model.has_parallel_layers:  # It only stands for the job's model.
            return
        with self._shortened(), _one_thread():
            plan_transforms(self.model.module, JobDescription(config, degrees.dims, _CPU))

    def footprint(self, parts: Sequence[Part], degrees: Degrees, training: Training, is_frozen: bool) -> Footprint:
        """Of a rank that holds these parts. `is_frozen` stands for a reference model."""

        def of(some: Sequence[Part]) -> Footprint:
            # The entry keeps the config alive, so that its id stays its own.
            key = (tuple(some), degrees, id(training.config), training.accumulation_steps, is_frozen)
            if key not in self._footprints:
                blocks = self._blocks(tuple(some), degrees.tensor, degrees.expert)
                trained = {p: 0 for block in blocks for p in block.params if p.requires_grad and not is_frozen}
                self._footprints[key] = (training, footprint_of(blocks, trained, training))
            return self._footprints[key][1]

        counts = Counter(part.kind for part in parts if part.is_block)
        # Small blocks share buckets, and a ratio offloads only some, so those cannot be counted by kind.
        is_small = any(kind.numel < LARGE_NUMEL for kind in counts)
        if is_small or training.policy.offloaded_share != 1:
            return of(parts)
        (root, *units), loose = of([part for part in parts if not part.is_block])
        root = list(root)
        for kind, count in counts.items():
            (in_root, *own), own_loose = of([kind])
            root += [_repeated(bucket, count) for bucket in in_root]
            units += own * count
            loose += own_loose * count
        return Footprint([root, *units], loose)

    def _make_blocks(self, parts: tuple[Part, ...], tensor: int, expert: int) -> list[Block]:
        params: dict[int, list[nn.Parameter]] = defaultdict(list, {0: []})
        for part in parts:
            for param, like in zip(part.params, part.kind.params, strict=True):
                params[self._unit_of[param]].append(self._local(param, self.cuts(tensor).parts(like), expert))
        return [Block(self._units[index].name, None, list(dict.fromkeys(own))) for index, own in sorted(params.items())]

    def _make_local(self, param: nn.Parameter, num_parts: int, expert: int) -> nn.Parameter:
        """A meta parameter of the size that a rank has. Only bytes matter, so a 4-bit one becomes a small plain one."""
        spec = ShardingSpec(spec_of(param).global_name, placements=spec_of(param).placements)
        numel, dtype = full_numel(param), param.dtype
        if self.is_packed(param):
            nbytes = sum(full_numel(part) * part.itemsize for part in parts_of(param))
            numel = ceil((nbytes if is_packed(param) else numel * _PACKED_BYTES) / self.dtype.itemsize)
            dtype = self.dtype
        elif param in self._stacks and expert > 1 and not spec.expert_axis:
            num_parts, spec = expert, spec.placed(expert_axis(expert), Owned())
        local = nn.Parameter(torch.empty(-(-numel // num_parts), dtype=dtype, device="meta"), param.requires_grad)
        set_spec(local, spec)
        return local

    def _ask(self, question: object, answer: Callable[[], _Answer]) -> _Answer:
        if question not in self._answers:
            try:
                with self._shortened(), _one_thread():
                    self._answers[question] = answer()
            except (ConfigError, UnsupportedError) as refusal:
                self._answers[question] = refusal
        if isinstance(self._answers[question], Exception):
            raise self._answers[question]
        return self._answers[question]

    @contextmanager
    def _shortened(self) -> Iterator[None]:
        """Leave only the first and the last block of each kind in the model's lists."""
        blocks = [part for part in self.row if part.is_block]
        kept = {*{part.kind: part for part in reversed(blocks)}.values(), *(part.kind for part in blocks)}
        dropped = {part.modules[0] for part in blocks if part not in kept}
        tables = [own_children(each) for each in self.model.module.modules() if isinstance(each, nn.ModuleList)]
        originals = [(table, dict(table)) for table in tables if not dropped.isdisjoint(table.values())]
        try:
            for table, original in originals:
                table.clear()
                left = [module for module in original.values() if module not in dropped]
                table.update({str(index): module for index, module in enumerate(left)})
            yield
        finally:
            for table, original in originals:
                table.clear()
                table.update(original)


@contextmanager
def _one_thread() -> Iterator[None]:
    """A probe's tensors are small, and on a busy machine threads would mostly wait for each other."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _row_of(model: Model) -> list[Part]:
    blocks = [Part(list(block.modules()), is_block=True) for block in model.blocks]
    within = {module for part in blocks for module in part.modules}
    modules = list(model.module.modules())
    start = modules.index(model.blocks[0]) if blocks else len(modules)
    before, after = ([each for each in some if each not in within] for some in (modules[:start], modules[start:]))
    first = Part(before)
    has_gradient = any(param.requires_grad for param in first.params)
    kinds = defaultdict(list)
    for part in blocks:
        has_gradient |= any(param.requires_grad for param in part.params)
        sizes = tuple((full_numel(param), param.requires_grad) for param in part.params)
        kinds[tuple(map(type, part.modules)), sizes, has_gradient].append(part)
    for alike in kinds.values():
        for part in alike:
            part.kind = alike[-1]
    return [first, *blocks, Part(after)]


def _repeated(bucket: BucketBytes, count: int) -> BucketBytes:
    sizes = ("full", "weights", "reduced", "unreduced", "updated", "gradient", "optimizer")
    return bucket._replace(**{name: getattr(bucket, name) * count for name in sizes})
