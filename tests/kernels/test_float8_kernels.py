"""Casting and packing give what torch's own cast gives under the best power-of-two scale."""

import pytest
import torch

from dsbackend_kernels.float8 import cast_float8, pack_float8, unpack_float8


def round_trip(values, device):
    out = torch.empty_like(values, device=device)
    unpack_float8(out, pack_float8(values.to(device)))
    return out.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_values_are_rounded_as_torch_rounds_them(device, dtype):
    blocks = (torch.randn(21, 128) * torch.logspace(-7, 0, 128) * torch.logspace(-9, 9, 21)[:, None]).to(dtype)
    blocks[10, -1], blocks[11, -1] = 448, 450  # At the format's limit, and past it.
    scales = (blocks.double().abs().amax(1, keepdim=True) / 448).log2().ceil().exp2().float()
    wanted = (blocks.float() / scales).to(torch.float8_e4m3fn).float() * scales
    assert torch.equal(round_trip(blocks.view(-1), device).float(), wanted.view(-1))


def test_zeros_stay_and_a_value_that_is_not_finite_spoils_only_its_block(device):
    blocks = torch.zeros(4, 128)
    blocks[1, 5], blocks[2, 0], blocks[3] = torch.inf, torch.nan, -3
    out = round_trip(blocks.view(-1), device).view(4, 128)
    assert out[1:3].isnan().all()
    assert torch.equal(out[::3], blocks[::3])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("layouts", [(True, True), (True, False), (False, True)])
def test_a_matrix_is_cast_in_either_layout_and_padded(device, layouts, dtype):
    # Two tiles each way. The values are FP8's own, because Triton's interpreter does not round as a GPU does.
    exact = (torch.randn(130, 150) * 20).clamp(-100, 100).add(0.5).floor().to(dtype).float()
    exact[0, 0] = torch.finfo(dtype).max
    plain, transposed, scale, _ = cast_float8((exact / 1024).to(device, torch.bfloat16), dtype, *layouts)
    wanted = torch.nn.functional.pad(exact, (0, 10, 0, 14))
    assert scale.item() == 1 / 1024
    assert torch.equal(plain.cpu().float(), wanted) if layouts[0] else plain is None
    assert torch.equal(transposed.cpu().float(), wanted.T) if layouts[1] else transposed is None


@pytest.mark.parametrize(("value", "wanted"), [(0, 2.0**-48), (450, 2), (torch.inf, torch.nan), (torch.nan, torch.nan)])
def test_the_scale_of_a_cast_shows_a_value_that_is_not_finite(device, value, wanted):
    scale = cast_float8(torch.full((2, 2), float(value), device=device), torch.float8_e4m3fn, True, False)[2]
    assert scale.item() == pytest.approx(wanted, abs=0, rel=1e-6, nan_ok=True)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="whole blocks"):
        pack_float8(torch.zeros(100))
    with pytest.raises(ValueError, match="need 264"):
        unpack_float8(torch.zeros(256), pack_float8(torch.zeros(128)))
