"""Models whose linear layers torchao has already converted, as Accelerate's `mixed_precision="fp8"` does."""

from torch import Tensor, nn
from torch.optim import Optimizer

from dsbackend._torch_private import own_parameters
from dsbackend.patching.classes import full_name

_WRAPPER = "torchao.float8.fsdp_utils.WeightWithDynamicFloat8CastTensor"


def unwrap_torchao_weights(model: nn.Module, optimizer: Optimizer | None) -> None:
    """Give each layer the plain weight within its wrapper, which only tells FSDP2 how to gather it.

    The layer casts a plain weight itself, with the same result. An optimizer that was made before the conversion holds
    that weight already, and one that was made after it gets it in place of the wrapper.
    """
    plain: dict[Tensor, nn.Parameter] = {}
    for table in map(own_parameters, model.modules()):
        for name, param in list(table.items()):
            if full_name(type(param)) == _WRAPPER:
                inner = vars(param)["_tensor"]
                weight = inner if isinstance(inner, nn.Parameter) else nn.Parameter(inner)
                weight.requires_grad_(param.requires_grad)
                table[name] = plain.setdefault(param, weight)
    if not (plain and optimizer):
        return
    held = {param for group in optimizer.param_groups for param in group["params"]}
    for group in optimizer.param_groups:
        # A tied weight may be there both plain and wrapped.
        group["params"][:] = [plain.get(param, param) for param in group["params"] if plain.get(param) not in held]
    for wrapper, weight in plain.items():
        if wrapper in optimizer.state:
            optimizer.state.setdefault(weight, optimizer.state.pop(wrapper))
