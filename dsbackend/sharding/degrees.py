"""Degrees of parallelism: which ones fit a number of ranks, and what they mean for the batch sizes."""

from math import gcd

from dsbackend.config.root import Config
from dsbackend.sharding.dims import ParallelDims, divisors


def dims_from_config(config: Config, world_size: int, tensor_size: int, num_stages: int = 1) -> ParallelDims:
    """Refuse degrees that do not fit the job, and name those that do."""
    sequence_size = config.sequence_parallel_size
    left = world_size
    taken: list[str] = []
    for key, size in (
        ("num_stages", num_stages),
        ("tensor_parallel.autotp_size", tensor_size),
        ("sequence_parallel_size", sequence_size),
    ):
        if left % size:
            ranks = f"the world size over {' and '.join(taken)}" if taken else "the world size"
            raise config.error(key, size, f"It should divide {ranks}, {left}: one of {divisors(left)}.")
        left //= size
        taken += [key] * (size > 1)
    stages = {"pp": num_stages} if num_stages > 1 else {}
    dims = ParallelDims.of(world_size, **stages, ulysses=sequence_size, tp=tensor_size)
    num_replicas = dims.size("dp")
    if config.data_parallel_size not in (None, num_replicas):
        advice = f"With {world_size} ranks, {world_size // num_replicas} to each sample, it should be {num_replicas}."
        raise config.error("data_parallel_size", config.data_parallel_size, advice)
    return dims


def dims_of_pipeline(config: Config, topology: ParallelDims, tensor_size: int) -> ParallelDims:
    """A pipeline's topology, with the config's degrees taken out of its data-parallel axis. No rank changes stage."""
    own_size = topology.size("tp")
    if own_size > 1 and tensor_size not in (1, own_size):
        advice = f"But the pipeline's topology has {own_size} model-parallel ranks. Make them agree."
        raise config.error("tensor_parallel.autotp_size", tensor_size, advice)
    wanted = dims_from_config(config, topology.world_size, max(tensor_size, own_size), topology.size("pp"))
    inner = {name: wanted.size(name) for name in ("dp_shard", "ulysses", *["tp"] * (own_size == 1))}
    sizes: dict[str, int] = {}
    for name, size in topology.sizes.items():
        sizes |= inner if name == "dp_shard" else {name: size} if size > 1 else {}
    return ParallelDims(sizes or inner)


def batch_ranks(config: Config, num_replicas: int, tensor_size: int) -> int:
    """The ranks in the batch-size triangle, for a mesh that comes from the config.

    DeepSpeed counts the ranks of automatic tensor parallelism too, although they share their samples, and the Hugging
    Face Trainer fills in "auto" to match. Three sizes that fit the true number of replicas are also accepted.
    """
    micro, steps = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
    if micro and steps and config.train_batch_size == micro * steps * num_replicas:
        return num_replicas
    return num_replicas * tensor_size


def count_shard_groups(config: Config, num_data_ranks: int) -> int:
    """The number of groups that `mics_shard_size` makes, each of which holds all of the state."""
    zero = config.zero_optimization
    size = zero.mics_shard_size
    if size < 1 or zero.stage == 0:
        return 1
    if num_data_ranks % size:
        advice = f"It must divide the {num_data_ranks} data-parallel ranks: one of {divisors(num_data_ranks)}."
        raise config.error("zero_optimization.mics_shard_size", size, advice)
    return num_data_ranks // size


def shard_group_size(num_holders: int, num_shard_groups: int) -> int:
    """Over how many of the ranks that hold a parameter it is sharded. An expert may be missing from some groups."""
    return num_holders // gcd(num_holders, num_shard_groups)


def check_node_size(config: Config, num_data_ranks: int) -> int:
    """The size of the groups within which hpZ shards the weights, or 1 without hpZ."""
    zero = config.zero_optimization
    size = zero.zero_hpz_partition_size if zero.stage == 3 else 1
    count = num_data_ranks // count_shard_groups(config, num_data_ranks)
    if size > 1 and count % size:
        ranks = "data-parallel ranks" if count == num_data_ranks else "ranks of mics_shard_size"
        advice = f"It must divide the {count} {ranks}: one of {divisors(count)}."
        raise config.error("zero_optimization.zero_hpz_partition_size", size, advice)
    return size
