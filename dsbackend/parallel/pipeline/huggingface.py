"""A transformers model as a `PipelineModule`: where its `pp_plan` cuts it, and the check that the cut is faithful."""

import copy
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from dsbackend.device.current import select_device
from dsbackend.errors import UnsupportedError
from dsbackend.log import logger
from dsbackend.parallel.pipeline.cut import Cut, ModelLayer, Scored, find_slots
from dsbackend.parallel.pipeline.module import PipelineModule
from dsbackend.patching.probe import Probe, probes_for, tensors_in
from dsbackend.patching.transformers import is_pretrained_model, next_tokens

_OWN_LIST = "Give PipelineModule your own list of its layers."


def from_causal_lm(model: Any, module_class: type[PipelineModule] = PipelineModule, **options: Any) -> PipelineModule:
    """Cut a model of transformers, with its weights, into a pipeline.

    A micro-batch is `(inputs, labels)`. The inputs are `input_ids`, `(input_ids, attention_mask)` or a dict of the
    model's arguments. The labels are as transformers takes them: not shifted, and -100 where there is no loss.
    Checkpoints use the model's own parameter names.

    Args:
        model: Any model that has a `pp_plan`, with or without PEFT's adapters. It may be on the meta device.
        module_class: `PipelineModule` or a subclass.
        **options: Passed to `module_class`, such as `num_stages`. Without a `loss_fn` the model computes its own loss.

    Returns:
        This rank's stage.
    """
    options.setdefault("loss_fn", causal_lm_loss)
    module = module_class(causal_lm_layers(model), **options)
    module.name_tensors()
    pretrained = next(filter(is_pretrained_model, model.modules()))
    module.config = copy.deepcopy(pretrained.config)  # Checkpoints keep it, and merging writes it beside the weights.
    module.config.architectures = [type(pretrained).__name__]
    return module


def causal_lm_layers(model: nn.Module, device: torch.device | None = None) -> list[ModelLayer]:
    """The model as a pipeline's layers. It reads no weight, and needs no process group."""
    stack, head = _read_plan(model)
    for probe in probes_for(device or select_device()):
        try:
            trial = _Trial(model, stack, probe)
        except UnsupportedError:
            raise
        except Exception as error:
            failure = error
            continue
        head = {path for path in (*head, *trial.after_stack) if path not in trial.before_stack}
        for keeps_embeddings in (False, True):
            if not (fault := trial.fault_of_cut(head, keeps_embeddings)):
                return Cut(model, stack, head, keeps_embeddings).layers
        raise UnsupportedError(
            f"A pipeline would change what this {type(model).__name__} computes: {fault}. {_OWN_LIST}"
        )
    logger.warning(f"{type(model).__name__} could not be run on a small input, to check its pipeline: {failure}")
    return Cut(model, stack, head, keeps_embeddings=True).layers


def causal_lm_loss(output: Scored | Tensor | tuple[Tensor, Tensor], labels: Tensor) -> Tensor:
    """The model's own loss. Of bare logits, it is the mean cross-entropy of each token's prediction of the next."""
    if isinstance(output, Scored):
        return output.loss
    return functional.cross_entropy(tensors_in(output)[0].float().flatten(0, -2), next_tokens(labels).flatten())


vars(causal_lm_loss)["is_models_own"] = True  # So the last stage gives the labels to the model.


class _Plan(NamedTuple):
    stack: str  # The path of the list of decoder layers.
    head: set[str]  # The paths of the parts that run after them.


def _read_plan(model: nn.Module) -> _Plan:
    for prefix, module in model.named_modules():
        listed = getattr(module.config, "base_model_pp_plan", None) if is_pretrained_model(module) else None
        names = list(listed or ())
        children = dict(module.named_children())
        for position, name in enumerate(names):
            if isinstance(children.get(name), nn.ModuleList):
                stack = f"{prefix}.{name}".lstrip(".")
                earlier = {f"{prefix}.{other}".lstrip(".") for other in names[:position]}
                paths = [slot.path for slot in find_slots(model, stack)]
                last = max(index for index, path in enumerate(paths) if path.startswith(f"{stack}."))
                later = {f"{prefix}.{other}".lstrip(".") for other in names[position + 1 :]}
                return _Plan(stack, {*later, *paths[last + 1 :]} - earlier)
    raise UnsupportedError(
        f"from_causal_lm takes a model of transformers whose pp_plan names a list of layers, and got a "
        f"{type(model).__name__}. {_OWN_LIST} For a transformers model, you may set `config.base_model_pp_plan`."
    )


class _Trial:
    """A copy of the model (see `patching.probe`), and its output on a short padded batch."""

    def __init__(self, model: nn.Module, stack: str, probe: Probe) -> None:
        self._probe = probe
        self._stack = stack
        calls: dict[bool, set[str]] = defaultdict(set)  # The parts, by whether a decoder layer has run before them.

        def note(path: str) -> None:
            calls[path.startswith(f"{stack}.") or bool(calls[True])].add(path)

        with probe.running(), torch.no_grad():
            self._copy = probe.copy(model)[model]
            mask = torch.tensor([[0, 1, 1, 1, 1, 1, 1, 1], [1] * 8])
            self._inputs = {"input_ids": probe.token_ids(2, 8), "attention_mask": mask, "output_router_logits": False}
            for slot in find_slots(self._copy, stack):
                self._copy.get_submodule(slot.path).register_forward_pre_hook(lambda *_, path=slot.path: note(path))
            output = self._copy(**self._inputs, use_cache=False, return_dict=True)
        self._wanted = output["logits"] if "logits" in output else output[0]
        if not self._wanted.isfinite().all():
            raise ArithmeticError("its output is not finite")
        self.before_stack = set(calls[False])
        self.after_stack = {path for path in calls[True] if not path.startswith(f"{stack}.")}

    def fault_of_cut(self, head: set[str], keeps_embeddings: bool) -> str | None:
        if twice := self.before_stack & self.after_stack:
            return f"it calls {min(twice)} both before and after a decoder layer"
        value: Any = self._inputs
        try:
            with self._probe.running(), torch.no_grad():
                for layer in Cut(self._copy, self._stack, head, keeps_embeddings).layers:
                    value = layer.eval()(value)
        except Exception as error:
            return f"its layers cannot be run one at a time ({type(error).__name__}: {error})"
        if not self._probe.agree(tensors_in(value)[0], self._wanted):
            return "its decoder layers depend on each other by more than their outputs"
        return None
