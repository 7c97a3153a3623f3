"""Block quantization against its definition in fp64."""

import math

import pytest
import torch

from dsbackend_kernels import dequantize, quantize, use_backend
from dsbackend_kernels.quantization import BLOCK

slow = pytest.mark.slow
# The widths that the collectives use, and then the others.
WIDTHS = [(7, torch.bfloat16), (5, torch.float32), pytest.param(5, torch.float16, marks=slow)]
WIDTHS += [pytest.param(bits, torch.bfloat16, marks=slow) for bits in (2, 3, 4, 6, 8)]


def blocks_of_many_sizes(count, dtype):
    return (torch.randn(count, BLOCK) * torch.logspace(-3, 3, count)[:, None]).to(dtype)


def round_trip(values, bits):
    out = torch.empty_like(values)
    dequantize(out, quantize(values, bits), bits)
    return out


@pytest.mark.parametrize(("bits", "dtype"), WIDTHS)
def test_each_value_goes_to_the_nearest_level_of_its_block(bits, dtype, device):
    values = blocks_of_many_sizes(19, dtype)
    values[3], values[4, 5:] = 0, 0
    packed = quantize(values.to(device), bits)
    assert packed.shape == (19 * (4 + BLOCK * bits // 8),)
    got, by_reference = torch.empty(19, BLOCK, device=device), torch.empty(19, BLOCK)
    dequantize(got, packed, bits)
    with use_backend("reference"):  # Ranks may have different backends.
        dequantize(by_reference, packed.cpu(), bits)
    assert torch.equal(got.cpu(), by_reference)

    step = values.double().abs().amax(1, keepdim=True) / (2 ** (bits - 1) - 1)
    assert ((by_reference - values.double()).abs() <= step * 0.5001).all()  # fp32 may tip a tie either way.
    assert not by_reference[values == 0].any()


@pytest.mark.parametrize(("bits", "dtype"), WIDTHS)
def test_rounded_values_round_to_themselves(bits, dtype, device):
    once = round_trip(blocks_of_many_sizes(19, dtype).to(device), bits)
    assert torch.equal(round_trip(once, bits), once)


def test_terms_are_summed_in_fp32_with_one_taken_exactly(device):
    terms = torch.stack([blocks_of_many_sizes(17, torch.float32) for _ in range(11)]).to(device)
    rounded = round_trip(terms, 5).cpu().double()
    rounded[2] = terms[2].cpu()
    out = torch.empty_like(terms[0])
    dequantize(out, quantize(terms, 5), 5, scale=0.3, exact=(2, terms[2]))
    assert ((out.cpu() - 0.3 * rounded.sum(0)).abs() <= 1e-6 * rounded.abs().sum(0)).all()


def test_what_is_not_finite_stays_so_and_nothing_else_becomes_so(device):
    values = torch.ones(6, BLOCK)
    values[0, 3], values[1, 127], values[2, 64], values[3], values[4, 0] = math.inf, -math.inf, math.nan, 1e-39, 3e38
    got = round_trip(values.to(device), 5).cpu()
    assert not got[:3].isfinite().any()
    assert not got[3].any()
    assert got[4, 0] == values[4, 0]
    assert torch.equal(got[5], values[5])


def test_threads_give_the_same_bytes(threads):
    values = blocks_of_many_sizes(1031, torch.bfloat16)
    threads(1)
    alone = round_trip(values, 7)
    threads(3)
    assert torch.equal(round_trip(values, 7), alone)


def test_bad_arguments_are_refused():
    values = torch.ones(2 * BLOCK)
    packed = quantize(values, 5)
    for message, call in {
        "whole blocks": lambda: quantize(values[1:], 5),
        "from 2 to 8": lambda: quantize(values, 9),
        "not float64": lambda: quantize(values.double(), 5),
        "each term": lambda: dequantize(values, packed, 7),
        "must be uint8": lambda: dequantize(values, packed.float(), 5),
        "multiple of 4": lambda: dequantize(values, torch.cat([packed[:1], packed])[1:], 5),
        "names the term 1": lambda: dequantize(values, packed, 5, exact=(1, values)),
        "exact has 128": lambda: dequantize(values, packed, 5, exact=(0, values[:BLOCK])),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
