"""Ring attention on tensors equals one process's softmax under an explicit mask, on every kernel."""

import random
from collections import Counter
from itertools import pairwise
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dsbackend.device.current import select_device
from dsbackend.distributed.group import Group, Work
from dsbackend.parallel.sequence import block_kernels
from dsbackend.parallel.sequence.block_kernels import CpuFlash, CudaFlash, Scores
from dsbackend.parallel.sequence.blocks import UNBOUNDED, Block
from dsbackend.parallel.sequence.full_attention import FullSequence
from dsbackend.parallel.sequence.ring import Visibility, attend_in_blocks, choose_ring_size, ring_attention
from dsbackend.parallel.traceable import make_traceable
from tests.support.ranks import TEST_DEVICE, run_on_gpu, run_on_ranks, run_on_standin
from tests.support.strict import strict_transport


class Case(NamedTuple):
    is_causal: bool = True
    window: int | None = None
    layout: str = "plain"
    key_heads: int = 2
    softcap: float = 0.0
    has_sinks: bool = False
    sizes: tuple[int, int] = (8, 8)  # Of a key's head, and of a value's.


CASES = [
    Case(),
    Case(is_causal=False, key_heads=4),
    Case(layout="packed", key_heads=1),
    Case(layout="padded", sizes=(12, 4)),
    Case(layout="padded", is_causal=False),
    Case(window=1),
    Case(window=5, layout="packed", has_sinks=True),
    Case(window=7, layout="padded"),
    Case(window=4, layout="padded", is_causal=False, has_sinks=True),
    Case(window=6, layout="packed", is_causal=False),
    Case(layout="packed", softcap=1.5),
]


def tokens_of(layout, length):
    """Each token's document, and whether it is real, in four rows."""
    documents, is_real = torch.zeros(4, length, dtype=torch.long), torch.ones(4, length, dtype=torch.bool)
    if layout == "packed":
        for row, starts in enumerate([[1, 4, length - 2], [length // 2], [], range(3, length - 1, 5)]):
            documents[row] = torch.bucketize(torch.arange(length), torch.tensor(starts, dtype=torch.long), right=True)
    if layout == "padded":
        is_real[0, :5] = is_real[1, 3:] = is_real[2, 2:4] = is_real[2, 5:9] = is_real[3] = False
    return documents, is_real


def plain_attention(query, key, value, sinks, case):
    length = query.shape[1]
    documents, is_real = tokens_of(case.layout, length)
    behind = torch.arange(length)[:, None] - torch.arange(length)
    is_seen = (
        (documents[:, :, None] == documents[:, None]) & is_real[:, None] & (behind.abs() < (case.window or length))
    )
    is_seen &= (behind >= 0) | (not case.is_causal)
    key, value = (each.repeat_interleave(4 // case.key_heads, 2) for each in (key, value))
    logits = torch.einsum("bqhd,bkhd->bhqk", query, key) * 0.3
    logits = (logits / case.softcap).tanh() * case.softcap if case.softcap else logits
    weights = logits.exp() * is_seen[:, None]
    total = weights.sum(-1, keepdim=True) + (sinks.exp()[:, None, None] if case.has_sinks else 1e-30 + 0 * sinks.sum())
    return torch.einsum("bhqk,bkhd->bqhd", weights / total, value)


def visibility_of(case, length):
    documents, is_real = tokens_of(case.layout, length)
    sequence = FullSequence(torch.arange(length) + documents, is_real, num_ranks=1)
    return Visibility(sequence.spans_of_documents, case.is_causal, case.window)


def compare(case, ring_size, part_length, dtype=torch.float32):
    device = select_device()
    group = make_traceable(Group.world(device))
    length, generator = part_length * group.size, torch.Generator().manual_seed(0)
    shapes = [(4, case.sizes[0]), (case.key_heads, case.sizes[0]), (case.key_heads, case.sizes[1]), (4, case.sizes[1])]
    *inputs, grad = (torch.randn(4, length, *shape, generator=generator).to(dtype) for shape in shapes)
    sinks = torch.randn(4, generator=generator)
    full = [each.double().requires_grad_() for each in (*inputs, sinks)]
    wanted = plain_attention(*full, case)
    wanted.backward(grad.double())

    def own(tensor):
        return tensor.chunk(group.size, 1)[group.rank]

    parts = [each.to(device).detach().requires_grad_() for each in (*map(own, inputs), sinks)]
    scores, visibility = Scores(0.3, case.softcap), visibility_of(case, length)
    found = ring_attention(*parts[:3], visibility, group, ring_size, scores, parts[3] if case.has_sinks else None)
    found.backward(own(grad).to(device))
    # Each of a few roundings is relative to the largest term of its sum.
    tolerance = 3e-5 if dtype == torch.float32 else 2e-2

    def check(name, found, wanted, whole):
        error = (found.detach().cpu() - wanted).abs().max() / whole.abs().max().clamp(min=1)
        return [] if error < tolerance else [f"{name} is off by {error:.1e} in {case}, {dtype}, ring {ring_size}"]

    faults = check("the output", found, own(wanted), wanted)
    for name, part, whole in zip(("query", "key", "value"), parts, full, strict=False):
        faults += check(name, part.grad, own(whole.grad), whole.grad)
    if case.has_sinks:
        group.all_reduce(parts[3].grad, "sinks").wait()
        faults += check("sinks", parts[3].grad, full[3].grad, full[3].grad)
    return faults


def compare_strictly(ring_size, part_length):
    with strict_transport(), mock.patch.object(block_kernels, "_MASKED_QUERIES", 3):
        return [fault for case in CASES for fault in compare(case, ring_size, part_length)]


@pytest.mark.parametrize(
    ("world", "ring_size", "part_length"),
    [(2, 1, 6), (2, 2, 9), (4, 2, 6), (4, 4, 3), pytest.param(3, 3, 7, marks=pytest.mark.slow)],
)
def test_outputs_and_gradients_match_one_process(world, ring_size, part_length):
    assert not any(run_on_ranks(compare_strictly, ring_size, part_length, world=world))


def compare_on_device(dtype, part_length):
    return [fault for case in CASES for fault in compare(case, 2, part_length, dtype)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "efficient"])
@pytest.mark.parametrize(
    "part_length",
    [9, pytest.param(150, marks=pytest.mark.skipif(TEST_DEVICE != "cuda", reason="Only real kernels have tiles."))],
)
def test_the_devices_kernels_match_one_process(dtype, part_length):
    assert not any(run_on_gpu(compare_on_device, dtype, part_length))


def scores_in(block):
    return [(i, j) for i in block.queries for j in block.keys if -block.left <= j - i <= block.right]


def test_the_stripes_parts_hold_each_score_once():
    draw = random.Random(0)
    for _ in range(300):
        queries, keys = (range(*sorted(draw.choices(range(24), k=2))) for _ in range(2))
        block = Block(queries, keys, *(draw.choice([0, 1, 2, 5, 9, UNBOUNDED]) for _ in range(2)))
        size, found = draw.randint(1, 5), []
        for mine, theirs in ((a, b) for a in range(size) for b in range(size)):
            for kernel in CpuFlash.cover([block.between_stripes(mine, theirs, size)], torch.device("cpu")):
                scores = scores_in(kernel.block)
                assert {i for i, _ in scores} == set(kernel.block.queries)  # A kernel gives NaN for an empty row.
                found += [(i * size + mine, j * size + theirs) for i, j in scores]
        assert sorted(found) == scores_in(block)


@pytest.mark.parametrize("left", [UNBOUNDED, 127], ids=["causal", "window"])
@pytest.mark.parametrize("starts", [[0, 512], [0, 400, 470, 512]], ids=["one document", "packed"])
def test_every_rank_has_the_same_work_in_every_step(starts, left):
    documents = [range(start, stop) for start, stop in pairwise(starts)]
    work = Counter()
    for mine, theirs, tokens in ((a, b, each) for a in range(4) for b in range(4) for each in documents):
        work[mine, theirs] += len(scores_in(Block(tokens, tokens, left, 0).between_stripes(mine, theirs, 4)))
    assert max(work.values()) < 1.05 * min(work.values())  # Only the diagonal differs.


def test_flash_attention_takes_all_documents_in_one_call():
    blocks = [Block(tokens := range(at, at + 10), tokens, UNBOUNDED, 0) for at in range(0, 1000, 10)]
    assert len(list(CudaFlash.cover((each.between_stripes(0, 1, 2) for each in blocks), torch.device("cpu")))) == 1


def test_ulysses_takes_all_that_the_heads_allow():
    heads = {(8, 32, 8): 1, (16, 32, 8): 1, (8, 28, 4): 2, (6, 32, 8): 3, (5, 4, 2): 5, (4, 12, 3): 4, (64, 32, 8): 2}
    assert {given: choose_ring_size(*given) for given in heads} == heads


def test_dropout_is_unbiased_and_backward_draws_the_same():
    torch.manual_seed(0)
    inputs = [torch.randn(4, 6, 1, 8, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    visibility = visibility_of(Case(layout="packed"), 6)

    def attend(*inputs, dropout=0.25):
        return attend_in_blocks(*inputs, visibility, Scores(0.3, dropout=dropout), None)

    def seeded(*inputs):
        torch.manual_seed(1)
        return attend(*inputs)

    assert torch.autograd.gradcheck(seeded, inputs, fast_mode=True)
    assert not torch.equal(attend(*inputs), attend(*inputs))
    mean = attend(*(each.expand(-1, -1, 4000, -1) for each in inputs)).mean(2, keepdim=True)
    torch.testing.assert_close(mean, attend(*inputs, dropout=0.0), rtol=0, atol=0.1)  # Four standard errors.


def order_of_work():
    from tests.support.gpu_standin import checker

    device, events = select_device(), []
    group = make_traceable(Group.world(device))
    inputs = [torch.ones(1, 8, 1, 8, dtype=torch.bfloat16, device=device, requires_grad=True) for _ in range(3)]
    visibility = Visibility(torch.tensor([[0, 0, 8 * group.size, 0, 8 * group.size]]), is_causal=True)

    def step():
        out = ring_attention(*inputs, visibility, group, dist.get_world_size(), Scores(1.0))
        out.backward(out)

    def noting(owner, name, describe):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: (events.append(describe(*args)), original(*args))[1])

    step()
    checker.reset()
    with (
        noting(Group, "send_and_receive", lambda _, _sends, _receives, label, _tag: f"send {label.split()[2]}"),
        noting(
            Work, "wait", lambda work: " of ring" in work._name and f"wait {work._name.partition(' of ')[2].split()[2]}"
        ),
        noting(CudaFlash, "forward", lambda *_: "attend"),
        noting(CudaFlash, "backward", lambda *_: "attend"),
    ):
        step()
    return list(filter(None, events)), dict(checker.syncs)


def test_the_exchange_overlaps_attention_with_no_race_and_no_wait_on_the_host():
    both, alone = ["send keys", "attend", "wait keys"], ["attend"]
    backward = [*both, "send keys", "attend", "send gradients", "wait keys"]
    backward += ["attend", "wait gradients", "send gradients", "wait gradients"]
    for events, syncs in run_on_standin(order_of_work, world=3):
        assert events == [*both, *both, *alone, *backward]
        assert not syncs
