"""Choosing the layers whose products are quantized, and giving them their recipes."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import NamedTuple

from torch import nn
from torch.optim import Optimizer

from dsbackend.config.quantization import Subchannel
from dsbackend.device.cuda import is_cuda, supports_fp8
from dsbackend.distributed.mesh import Mesh
from dsbackend.fp8.recipes import Recipes
from dsbackend.log import logger
from dsbackend.parallel.linear import plain_linear, set_product
from dsbackend.patching.experts import has_experts_interface
from dsbackend.patching.forwards import can_replace_forward, foreign_forward, replace_forward
from dsbackend.patching.peft import adapters_of, base_layer_of, is_plain_lora, merged_name
from dsbackend.patching.transform import JobDescription, Transform
from dsbackend.zero.fp8_weights import set_read_as_fp8
from dsbackend.zero.weight_formats import is_plain

_KEY = "quantization.subchannel"


class QuantizationPlan(NamedTuple):
    layers: list[nn.Module]
    experts: list[nn.Module]  # Those that expert parallelism runs. Each module holds the weights of many.
    recipes: Recipes
    warnings: list[str]


class QuantizedProducts(Transform[QuantizationPlan]):
    name = "quantized products"

    def plan(self, model: nn.Module, job: JobDescription) -> QuantizationPlan | None:
        section = job.config.quantization.subchannel
        if not section.enabled:
            return None
        if find_spec("torchao") is None:
            raise job.config.error(f"{_KEY}.enabled", True, "But torchao is not installed. Run `pip install torchao`.")
        layers = _linear_layers(model, section)
        experts, warnings = _stacked_experts(model, section), []
        if experts and not job.config.expert_parallel.enabled:
            experts = []
            warnings.append(
                f'{_KEY} leaves the experts as they are. To convert them, add "expert_parallel": {{"enabled": true}}. '
                'Otherwise add "*experts" to exclude_modules.'
            )
        if not (layers or experts) and job.dims.size("pp") == 1:
            advice = (
                f"But no nn.Linear with a plain weight matches that and is not excluded by {section.exclude_modules}. "
                "The patterns are matched against whole names, such as model.layers.0.mlp.up_proj."
            )
            raise job.config.error(f"{_KEY}.modules", section.modules, advice)
        recipes = Recipes.of(section, supports_fp8(job.device))
        return QuantizationPlan(layers, experts, recipes, [*warnings, *filter(None, [_why_slow(recipes, job)])])

    def apply(
        self, model: nn.Module, plan: QuantizationPlan, mesh: Mesh, optimizer: Optimizer | None
    ) -> dict[str, int]:
        from dsbackend.fp8.products import QuantizedProduct

        product = QuantizedProduct(plan.recipes)
        for layer in plan.layers:
            set_product(layer, product)
            # Otherwise the forward is tensor parallelism's, which calls the product too.
            if can_replace_forward(layer, self.name):
                replace_forward(layer, self.name, plain_linear)
        for experts in plan.experts:
            set_product(experts, product)
        read_as_fp8 = _read_only_by(model, [*plan.layers, *plan.experts]) if plan.recipes.need_only_e4m3_weights else ()
        for param in model.parameters():
            set_read_as_fp8(param, param in read_as_fp8)
        for warning in plan.warnings if mesh.world.rank == 0 else ():
            logger.warning(warning)
        return {"linear layers": len(plan.layers), "layers of experts": len(plan.experts)}


def _linear_layers(model: nn.Module, section: Subchannel) -> list[nn.Module]:
    """LoRA's own layers are too thin to gain. A layer that it wraps goes by its name without the adapter."""
    adapters = {layer for module in model.modules() for layers in adapters_of(module) for layer in layers}
    return [
        module
        for name, module in model.named_modules()
        if type(module) is nn.Linear and module not in adapters and _is_chosen(name, section)
        if is_plain(module.weight) and not module.weight.is_complex() and not foreign_forward(module)
    ]


def _stacked_experts(model: nn.Module, section: Subchannel) -> list[nn.Module]:
    return [
        module for name, module in model.named_modules() if has_experts_interface(module) and _is_chosen(name, section)
    ]


def _read_only_by(model: nn.Module, converted: Sequence[nn.Module]) -> set[nn.Parameter]:
    """Their matrices, less those that are tied to another module's or that an adapter such as DoRA computes with."""
    exact = set(model.modules()) - set(converted)
    exact |= {base for module in exact if (base := base_layer_of(module)) and not _only_calls_its_base(module)}
    matrices = {
        param
        for module in converted
        for param in module.parameters(recurse=False)
        if param.dim() == (3 if has_experts_interface(module) else 2)
    }
    return matrices - {param for module in exact for param in module.parameters(recurse=False)}


def _only_calls_its_base(adapter: nn.Module) -> bool:
    """LoRA on `target_parameters` adds to the weight, and after an earlier rounding a small change would be lost."""
    return is_plain_lora(adapter) and not hasattr(adapter, "parameter_name")


def _is_chosen(name: str, section: Subchannel) -> bool:
    names = (name, merged_name(f"{name}.")[:-1])

    def matches(patterns: Sequence[str]) -> bool:
        return any(fnmatchcase(each, pattern) for each in names for pattern in patterns)

    return matches(section.modules) and not matches(section.exclude_modules)


def _why_slow(recipes: Recipes, job: JobDescription) -> str | None:
    if recipes.emulated:
        cause = "its recipe has no kernel" if supports_fp8(job.device) else "this device has no FP8 products"
        return f"{_KEY} is emulated in fp32 for {', '.join(recipes.emulated)}, which is slow, because {cause}."
    if not recipes.share_casts and is_cuda(job.device) and not job.config.dsbackend.compile:
        return (
            f'This recipe of {_KEY} is slow unless the compiler fuses its casts. Add "dsbackend": {{"compile": true}}.'
        )
    return None
