"""`ParallelDims` against NumPy's reshaping, and shards of several dimensions against indexing."""

from math import prod

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbackend.errors import ConfigError
from dsbackend.sharding.dims import AXES, DATA, ParallelDims, SubAxis, Subset
from dsbackend.sharding.layout import Box, TensorShard

NAMES = [*AXES, "tp_col"]


@given(st.tuples(*[st.integers(1, 3)] * len(NAMES)), st.sets(st.sampled_from(NAMES)), st.randoms())
def test_groups_are_the_lines_of_the_grid(sizes, chosen, random):
    ranks = random.sample(range(prod(sizes)), prod(sizes))
    dims, axis = ParallelDims(dict(zip(NAMES, sizes, strict=True)), ranks), tuple(chosen)
    along = [index for index, name in enumerate(NAMES) if name in chosen or (name == "tp_col" and "tp" in chosen)]
    grid = np.moveaxis(np.reshape(ranks, sizes), along, range(-len(along), 0))
    assert sorted(dims.groups(axis)) == sorted(np.sort(grid.reshape(-1, dims.size(axis))).tolist())
    assert dims.rank_at(**dims.coordinates(ranks[-1])) == ranks[-1]


def test_experts_and_ties_regroup_other_axes():
    dims, experts = ParallelDims.of(8, pp=2), SubAxis(DATA, 2)
    assert dims.groups(experts) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert dims.groups(experts.outer) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert ParallelDims.of(3, pp=3).groups(Subset(("pp",), (0, 2))) == [[0, 2], [1]]


def test_bad_degrees_and_names_are_refused():
    with pytest.raises(ConfigError, match="pp 2 x tp 3 do not divide the world size, 8"):
        ParallelDims.of(8, pp=2, tp=3)
    with pytest.raises(KeyError, match="no axis 'tensor'"):
        ParallelDims.of(8).size("tensor")


def test_a_shard_of_two_dimensions_finds_its_values():
    full = np.arange(7 * 12).reshape(7, 12)
    shard = TensorShard.full(full.shape).split(0, 1, 2).split(1, 0, 2, sections=(8, 4))
    local = np.zeros(shard.local_shape, dtype=int)
    for part, in_full in shard.locate(Box.full(shard.local_shape)):
        local[part.slices()] = full[in_full.slices()]
    assert np.array_equal(local, full[4:][:, [0, 1, 2, 3, 8, 9]])
