"""Choosing the blocks to recompute and to compile, and wrapping their forwards."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import nn
from torch.optim import Optimizer

from dsbackend.blocks import caches, compilation, recomputation
from dsbackend.config.backend import Backend
from dsbackend.distributed.mesh import Mesh
from dsbackend.patching.blocks import repeated_blocks
from dsbackend.patching.classes import comes_from
from dsbackend.patching.forwards import Forward, undo_patches, wrap_forward
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.patching.transformers import is_pretrained_model


class BlocksPlan(NamedTuple):
    blocks: list[nn.Module]
    recomputed: list[nn.Module]
    options: Backend


class RepeatedBlocks(Transform[BlocksPlan]):
    name = "repeated blocks"

    def plan(self, model: nn.Module, job: JobDescription) -> BlocksPlan | None:
        options = job.config.dsbackend
        if options.recompute == "none" and not options.compile:
            return None
        blocks = repeated_blocks(model)
        if not blocks and job.dims.size("pp") == 1:  # A pipeline's stage may have none.
            key = "compile" if options.compile else "recompute"
            advice = (
                f"But this {type(model).__name__} has no repeated blocks, which are modules with layers in them that "
                "lie in a ModuleList or a Sequential. Group its layers so, or remove the key."
            )
            raise job.config.error(f"dsbackend.{key}", getattr(options, key), advice)
        share = 0 if options.recompute == "none" else options.recompute_share
        # The first ones, so that backward has freed the activations of the others before it recomputes any.
        return BlocksPlan(blocks, blocks[: math.ceil(round(share * len(blocks), 6))], options)

    def apply(self, model: nn.Module, plan: BlocksPlan, mesh: Mesh, optimizer: Optimizer | None) -> dict[str, int]:
        undo_patches(model, self.name)  # Those of an earlier engine.
        default_cache = caches.DefaultCache()
        for block in plan.blocks:
            for wrapper in _wrappers(block, plan.options, is_recomputed=block in plan.recomputed):
                wrap_forward(block, self.name, wrapper)
            wrap_forward(block, self.name, default_cache.around_block)
        for outer in filter(is_pretrained_model, model.modules()):
            if not set(plan.blocks).isdisjoint(outer.modules()):
                wrap_forward(outer, self.name, partial(default_cache.around_model, outer))
                wrap_forward(outer, self.name, partial(_without_own_checkpoints, plan.recomputed))
        return {"recomputed": len(plan.recomputed), "compiled": len(plan.blocks) * plan.options.compile}


def _wrappers(block: nn.Module, options: Backend, is_recomputed: bool) -> list[Forward]:
    """Innermost first. A whole graph holds the checkpoint, so that the compiler plans forward and backward together.

    Pieces of a block lie within the checkpoint, unless it is selective: that must see each operator.
    """
    is_selective = is_recomputed and options.recompute == "selective"
    wrappers: list[Forward] = []
    if options.compile and not is_selective:
        wrappers.append(partial(compilation.in_pieces, type(block)))
    if is_recomputed:
        wrappers.append(partial(recomputation.recomputed, block, is_selective))
    if options.compile:
        wrappers.append(partial(compilation.as_one_graph, type(block), is_selective))
    if is_recomputed and options.recompute_offload:
        wrappers.append(recomputation.with_inputs_on_host)
    if options.compile and comes_from(block, "transformers"):  # Other blocks may change their input in place.
        wrappers.append(partial(compilation.with_input_requiring_grad, block))
    return wrappers


def _without_own_checkpoints(recomputed: Sequence[Any], inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """The forward of a transformers model."""
    # With transformers' checkpoint too, a block would run three times. Trainers switch that on again at any time.
    for block in recomputed:
        if getattr(block, "gradient_checkpointing", False):
            block.gradient_checkpointing = False
    return inner(*args, **kwargs)
