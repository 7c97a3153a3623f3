"""Fitting a pipeline's stage to the config: the further axes of its mesh, and what the model transforms are shown."""

import torch
from torch import nn

from dsbackend.config import Config
from dsbackend.errors import UnsupportedError
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.parallel.tensor.auto.request import request_of
from dsbackend.patching.transformers import is_causal_loss
from dsbackend.sharding.degrees import dims_of_pipeline
from dsbackend.zero.stored_weights import replace_tensor


def full_model_of(model: nn.Module) -> nn.Module:
    """The model to transform. For a stage of a transformers model it is all of that, so all ranks make one plan."""
    return model.cut.model if isinstance(model, PipelineModule) and model.cut else model


def mark_stage(model: nn.Module) -> None:
    """Record a stage's global names and ties again, since a transform may have given its tensors new specs."""
    if isinstance(model, PipelineModule):
        model.name_tensors()
        model.ties.mark()
        if model.cut and model.num_stages > 1:
            model.cut.guard_full_model()


def split_data_axis(module: PipelineModule, config: Config) -> None:
    """Give each stage the tensor- and sequence-parallel ranks that the config asks for. Every rank calls it."""
    tensor_size = request_of(full_model_of(module), config).size
    degrees = {"tensor_parallel.autotp_size": tensor_size, "sequence_parallel_size": config.sequence_parallel_size}
    for key, degree in degrees.items():
        if degree > 1 and module.cut is None:
            advice = (
                "In a pipeline that needs a transformers model, cut by from_causal_lm. For your own layers, leave the "
                "key out and give the module a topology."
            )
            raise config.error(key, degree, advice)
    if module.cut is None:
        return
    grid = module.mpu()
    grid.use_dims(dims_of_pipeline(config, grid.topology_dims, tensor_size))
    sequence = grid.mesh["sp"]
    module.cut.tensor_group = grid.mesh["tp"] if tensor_size > 1 else None
    module.cut.sequence_group = sequence if sequence.size > 1 else None
    if sequence.size > 1 and module.gives_labels_to_model and not is_causal_loss(module.cut.model.loss_function):
        raise UnsupportedError(
            f"The loss of {type(module.cut.model).__name__} cannot be divided along the sequence. Give from_causal_lm "
            "a loss_fn, which gets the full output."
        )


def drop_other_stages(module: PipelineModule) -> None:
    """Put other stages' parameters on the meta device, so that a transform which shards them moves no values."""
    own = set(module.parameters())
    for param in full_model_of(module).parameters():
        if param not in own and not param.is_meta and type(param) is nn.Parameter:
            replace_tensor(param, torch.empty_like(param, device="meta"))
