"""`deepspeed.utils.groups`: the groups of the latest engine or mpu that has more than data parallelism."""

from torch.distributed import ProcessGroup

from dsbackend.distributed.group import Group
from dsbackend.errors import UsageError
from dsbackend.parallel.groups import expert_groups
from dsbackend.parallel.mpu import ModelParallelUnit

_current = ModelParallelUnit()

get_data_parallel_group = _get_data_parallel_group = _current.get_data_parallel_group
get_data_parallel_world_size = _get_data_parallel_world_size = _current.get_data_parallel_world_size
get_data_parallel_rank = _get_data_parallel_rank = _current.get_data_parallel_rank

get_tensor_model_parallel_group = get_model_parallel_group = _current.get_tensor_model_parallel_group
get_tensor_model_parallel_world_size = _current.get_tensor_model_parallel_world_size
get_model_parallel_world_size = _get_model_parallel_world_size = get_tensor_model_parallel_world_size
get_tensor_model_parallel_rank = get_model_parallel_rank = _current.get_tensor_model_parallel_rank
get_tensor_model_parallel_src_rank = _current.get_tensor_model_parallel_src_rank

_get_sequence_parallel_group = _current.get_sequence_parallel_group
_get_sequence_parallel_world_size = _current.get_sequence_parallel_world_size
_get_sequence_parallel_rank = _current.get_sequence_parallel_rank
_get_sequence_data_parallel_group = _current.get_sequence_data_parallel_group
_get_sequence_data_parallel_world_size = _current.get_sequence_data_parallel_world_size
_get_sequence_data_parallel_rank = _current.get_sequence_data_parallel_rank


def _get_expert_parallel_group(group_name: str) -> ProcessGroup:
    return _experts(group_name)[0].process_group


def _get_expert_parallel_world_size(group_name: str) -> int:
    return _experts(group_name)[0].size


def _get_expert_parallel_rank(group_name: str) -> int:
    return _experts(group_name)[0].rank


def _get_expert_data_parallel_group(group_name: str) -> ProcessGroup:
    return _experts(group_name)[1].process_group


def _get_expert_data_parallel_world_size(group_name: str) -> int:
    return _experts(group_name)[1].size


def _get_expert_data_parallel_rank(group_name: str) -> int:
    return _experts(group_name)[1].rank


def _get_max_expert_size_name() -> str:
    return max(expert_groups, key=_get_expert_parallel_world_size, default="ep_size_1")


def _experts(group_name: str) -> tuple[Group, Group]:
    if group_name not in expert_groups:
        raise UsageError(f"There is no expert group {group_name!r}. `initialize` has made {sorted(expert_groups)}.")
    return expert_groups[group_name]
