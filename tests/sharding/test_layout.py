"""Layouts against NumPy's own indexing."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dsbackend.sharding.layout import ALIGNMENT, Box, FlatLayout, TensorShard, boxes_of_range

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def numbered(shape):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)


@given(shapes, st.data())
def test_the_boxes_of_a_range_hold_exactly_its_elements_in_order(shape, data):
    full = numbered(shape)
    start, stop = sorted(data.draw(st.integers(0, full.size)) for _ in range(2))
    boxes = list(boxes_of_range(shape, start, stop))
    assert [number for box in boxes for number in full[box.slices()].flat] == list(range(start, stop))
    assert len(boxes) <= max(2 * len(shape) - 1, 1)


@given(st.lists(st.lists(st.integers(0, 9), max_size=3), min_size=1, max_size=6), st.integers(1, 9))
def test_shards_hold_each_element_once_and_padding_is_the_rest(tensor_shapes, num_shards):
    layout = FlatLayout(tensor_shapes, num_shards)
    covered = np.zeros(layout.numel, int)
    for index, numel in enumerate(layout.numels):
        spans = {rank: layout.span(index, rank) for rank in range(num_shards)}
        assert [n for span in spans.values() for n in range(span.start, span.stop)] == list(range(numel))
        assert [rank for rank, span in spans.items() if span.numel] == list(layout.holders(index))
        for rank in layout.holders(index):
            assert rank * layout.shard_numel + spans[rank].at == layout.offsets[index] + spans[rank].start
            covered[layout.shard_in_flat(rank)][spans[rank].in_shard] += 1
    for gap in layout.padding():
        covered[gap] += 1
    assert (covered == 1).all()
    assert all(offset % ALIGNMENT == 0 for offset in [*layout.offsets, layout.shard_numel])


@given(st.data())
def test_a_slice_locates_any_local_box_in_the_full_tensor(data):
    full, cut = numbered((3, 12)), TensorShard((3, 12), (((0, 3),), ((8, 3), (1, 2))))
    local = np.concatenate([full[:, 8:11], full[:, 1:3]], axis=1)
    offsets = tuple(data.draw(st.integers(0, size - 1)) for size in cut.local_shape)
    box = Box(offsets, tuple(data.draw(st.integers(1, n - at)) for n, at in zip(local.shape, offsets, strict=True)))
    pairs = list(cut.locate(box))
    assert sum(part.numel for part, _ in pairs) == box.numel
    for part, in_full in pairs:
        assert (local[part.slices()] == full[in_full.slices()]).all()
