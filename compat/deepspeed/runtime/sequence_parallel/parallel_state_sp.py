"""`deepspeed.runtime.sequence_parallel.parallel_state_sp`. The module itself serves as an mpu."""

from dsbackend.parallel.mpu import ModelParallelUnit, initialize_model_parallel

_current = ModelParallelUnit()


def initialize_sequence_parallel(sequence_parallel_size: int) -> None:
    """Make the process groups that this module's getters return. Every rank calls it.

    Args:
        sequence_parallel_size: The number of ranks that share a sequence.
    """
    initialize_model_parallel(sequence_parallel_size=sequence_parallel_size)


get_sequence_parallel_group = _current.get_sequence_parallel_group
get_sequence_parallel_world_size = _current.get_sequence_parallel_world_size
get_sequence_parallel_rank = _current.get_sequence_parallel_rank
get_sequence_data_parallel_group = _current.get_sequence_data_parallel_group
get_sequence_data_parallel_world_size = _current.get_sequence_data_parallel_world_size
get_sequence_data_parallel_rank = _current.get_sequence_data_parallel_rank
