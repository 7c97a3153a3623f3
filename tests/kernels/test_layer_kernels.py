"""What holds for every layer kernel, on every backend."""

import itertools

import pytest
import torch

from tests.kernels.cases import CASES, assert_as_accurate_as_torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


@every_case
@every_dtype
def test_as_accurate_as_torch(case, dtype, device):
    assert_as_accurate_as_torch(case, case.inputs(5, 147, dtype, device))


@every_case
def test_no_rows(case, device):
    assert_as_accurate_as_torch(case, case.inputs(0, 8, torch.float32, device))


@every_case
def test_large_values_that_are_not_contiguous(case, device):
    first, *rest = case.inputs(4, 35, torch.float32, device)
    spread = [torch.stack([tensor, tensor], dim=-1)[..., 0] for tensor in (first * 3e4, *rest)]
    assert_as_accurate_as_torch(case, spread)


@every_case
def test_nan_is_not_hidden(case, device):
    inputs = case.inputs(2, 35, torch.bfloat16, device)
    inputs[0][..., :20] = torch.nan  # The loss scaler relies on seeing it.
    output, *_, last_gradient = case.run(case.kernel, inputs, torch.bfloat16)
    assert output.isnan().any()
    assert last_gradient.isnan().any() == case.run(case.oracle, inputs, torch.bfloat16)[-1].isnan().any()


@every_case
def test_many_rows_on_three_threads(case, threads):
    threads(3)
    assert_as_accurate_as_torch(case, case.inputs(301, 331, torch.float32, "cpu"))


@every_case
def test_float64_and_meta_tensors_take_the_reference(case):
    inputs = case.inputs(3, 5, torch.float64, "cpu")
    expected = case.run(case.oracle, inputs, torch.float64)
    torch.testing.assert_close(case.run(case.kernel, inputs, torch.float64), expected, rtol=1e-12, atol=1e-12)
    results = case.run(case.kernel, [tensor.to("meta") for tensor in inputs], torch.float32)
    assert [result.shape for result in results] == [result.shape for result in expected]


@every_case
def test_a_wrong_dtype_shape_or_device_is_a_python_error(case):
    inputs = case.inputs(4, 6, torch.float32, "cpu")
    for index, tensor in enumerate(inputs):
        faults = [tensor.int() if tensor.is_floating_point() else tensor.float(), tensor.tolist()]
        if len(inputs) > 1:
            faults += [tensor.to("meta")]
        if index > 0:
            faults += [torch.cat([tensor] * 3), tensor[..., :-1]]
        for fault in faults:
            with pytest.raises((TypeError, ValueError)):
                case.kernel(*inputs[:index], fault, *inputs[index + 1 :])


@pytest.mark.slow
@every_case
@every_dtype
def test_many_sizes(case, dtype, device):
    for rows, width in [*itertools.product([3, 67], [7, 16, 33, 128]), (3, 4099), (2, 33_001)]:
        assert_as_accurate_as_torch(case, case.inputs(rows, width, dtype, device))
