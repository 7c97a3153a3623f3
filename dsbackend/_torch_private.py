"""The private names of torch that dsbackend relies on. tests/test_torch_private.py pins what each must do."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Within it, a tensor subclass's `__torch_function__` is not called.
without_subclass_dispatch = torch._C.DisableTorchFunctionSubclass

# The sequence number of the next autograd node that this thread makes.
next_sequence_number = torch.autograd._get_sequence_nr
current_graph_task_id = torch._C._current_graph_task_id  # -1 outside a backward.
will_engine_execute_node = torch._C._will_engine_execute_node
preserve_version_counter = torch.autograd._unsafe_preserve_version_counter


def storage_id(tensor: Tensor) -> int:
    """The same for a tensor and its views, also while the storage has no memory."""
    return tensor.untyped_storage()._cdata


def storage_use_count(tensor: Tensor) -> int:
    """It rises by one with each tensor on that storage. Only differences between two calls have a meaning."""
    return torch._C._storage_Use_Count(storage_id(tensor))


def is_in_function_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation is running."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
