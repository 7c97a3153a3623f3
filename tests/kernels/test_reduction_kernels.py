"""sum_of_squares and accumulate against fp64, and through them the conversions that every kernel shares."""

import itertools
import math

import pytest
import torch

from dsbackend_kernels import Segments, accumulate, backend_name, segment_norms, sum_of_squares

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def test_sum_of_squares_of_mixed_tensors(device):
    sizes = [0, 1, 33_001, 7, 0, 4099]
    tensors = [torch.randn(size, device=device).to(dtype) for size in sizes for dtype in DTYPES]
    tensors += [torch.randn(6, 5, device=device)[:, ::2], torch.full((9,), 6e4, device=device).half()[1:] / 512]
    total = sum_of_squares(tensors)
    assert (total.shape, total.dtype) == ((), torch.float32)
    assert total.item() == pytest.approx(sum(tensor.double().square().sum().item() for tensor in tensors), rel=5e-7)


@pytest.mark.parametrize("dtype", DTYPES)
def test_sum_of_squares_reports_overflow(dtype, device):
    values = torch.ones(131, dtype=dtype, device=device)
    values[130] = -math.inf
    assert sum_of_squares([values]).item() == math.inf
    values[3] = math.nan
    assert sum_of_squares([values]).isnan()


@pytest.mark.parametrize("shift", [0, 3])
def test_segment_norms_of_mixed_tensors(shift, device):
    bounds = [(0, 0), (0, 1), (16, 117), (128, 70_000), (70_016, 70_016)]
    parts = [slice(start + shift, stop + shift) for start, stop in bounds]
    values = torch.randn(70_100, generator=torch.Generator().manual_seed(0))
    tensors = [values.to(device, dtype) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    found = segment_norms(tensors, Segments([parts] * 3, tensors[0].device)).cpu()
    segments = [tensor[part].cpu().double() for tensor in tensors for part in parts]
    wanted = [[one.square().sum(), one.abs().max() if len(one) else 0] for one in segments]
    torch.testing.assert_close(found, torch.tensor(wanted).float(), rtol=1e-5, atol=0)


def test_segment_norms_tell_large_values_from_inf_and_nan(device):
    values = torch.ones(4, 40_000, device=device)
    values[0, 5], values[1, 39_999], values[2, 7], values[2, 39_000] = -1e30, -math.inf, -math.nan, math.inf
    segments = Segments([[slice(at, at + 40_000) for at in range(0, 160_000, 40_000)]], values.device)
    wanted = torch.tensor([[math.inf, 1e30], [math.inf, math.inf], [math.nan, math.nan], [40_000, 1]])
    torch.testing.assert_close(segment_norms([values], segments).cpu(), wanted, equal_nan=True)


def test_segments_must_lie_within_their_tensors():
    with pytest.raises(ValueError, match="9 elements"):
        segment_norms([torch.ones(8)], Segments([[slice(0, 9)]], torch.device("cpu")))
    with pytest.raises(ValueError, match="start <= stop"):
        Segments([[slice(-1, 3)]], torch.device("cpu"))


def test_sum_of_squares_of_nothing_is_zero():
    assert sum_of_squares([]).item() == sum_of_squares([torch.empty(0)]).item() == 0


def test_sum_of_squares_stays_accurate_over_a_hundred_million_elements():
    piece = torch.full((10**6,), 0.1)  # Equal values are the worst case: their rounding errors do not cancel.
    assert sum_of_squares([piece] * 100).item() == pytest.approx(1e8 * piece[0].item() ** 2, rel=5e-6)


@pytest.mark.parametrize(("source_dtype", "out_dtype"), list(itertools.product(DTYPES, DTYPES)))
def test_accumulate_sums_in_fp32_in_list_order(source_dtype, out_dtype, device):
    for count, size, add in [(1, 0, False), (1, 1, True), (3, 2051, True), (8, 37, False)]:
        sources = [torch.randn(size, device=device).to(source_dtype) for _ in range(count)]
        out = torch.randn(size, device=device).to(out_dtype)
        expected = sum(source.float() for source in sources) * 0.5 + (out.float() if add else 0)
        accumulate(out if add else out.fill_(math.nan), sources, scale=0.5, add=add)
        assert torch.equal(out, expected.to(out_dtype))


def test_accumulate_may_write_to_one_of_its_sources(device):
    first, second = torch.randn(2, 100, device=device)
    expected = first + second
    accumulate(second, [first, second])
    assert torch.equal(second, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(dtype, device):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    wide = torch.empty(every.shape, device=device)
    accumulate(wide, [every])
    torch.testing.assert_close(wide, every.float(), rtol=0, atol=0, equal_nan=True)

    ties = (wide / 2 + wide.roll(1) / 2)[::3]
    values = torch.cat([ties, ties.nextafter(ties * 2), wide.new_tensor([65519.9, 65520, 1e30, 3.4e38, 1e-30])])
    narrow = torch.empty_like(values, dtype=dtype)
    accumulate(narrow, [values])
    flushed = torch.finfo(torch.float32).tiny if backend_name("cpu") == "avx512_bf16" else 0
    torch.testing.assert_close(narrow, values.to(dtype), rtol=0, atol=flushed, equal_nan=True)


def test_bad_arguments_are_python_errors():
    memory = torch.ones(8)
    with pytest.raises(ValueError, match="1 to 8 sources, not 9"):
        accumulate(memory, [memory] * 9)
    with pytest.raises(TypeError, match="one dtype"):
        accumulate(memory, [memory, memory.half()])
    with pytest.raises(ValueError, match="overlaps a part of a source"):
        accumulate(memory[1:], [memory[:-1]])
    with pytest.raises(ValueError, match="is on meta"):
        sum_of_squares([memory, memory.to("meta")])
