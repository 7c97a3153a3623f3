"""Each recipe's three products, against torchao's own layer and against exact arithmetic."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from dsbackend.config.quantization import Subchannel
from dsbackend.device.cuda import supports_fp8
from dsbackend.errors import UsageError
from dsbackend.fp8.recipes import Recipes
from tests.support.ranks import DEVICE


def product_of(has_fp8=False, **recipe):
    from dsbackend.fp8.products import QuantizedProduct

    return QuantizedProduct(Recipes.of(Subchannel(forward=recipe, dx=recipe, dw=recipe), has_fp8))


def operands(num_tokens=21, inputs=40, outputs=24, **options):
    generator = torch.Generator().manual_seed(0)
    shapes = [(1, num_tokens, inputs), (outputs, inputs), (outputs,), (1, num_tokens, outputs)]
    return [torch.randn(shape, generator=generator).to(**options) for shape in shapes]


def results(linear, x, weight, bias, grad):
    """The output, and the gradients of the input, the weight and the bias."""
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]
    output = linear(*inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad)]


def errors(got, wanted):
    return [
        ((one - other).float().norm() / other.float().norm()).item() for one, other in zip(got, wanted, strict=True)
    ]


@pytest.mark.parametrize(("name", "recipe"), [("tensorwise", {}), ("rowwise", {"block_size": 0})])
def test_the_recipes_with_kernels_are_torchaos(name, recipe):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    config = replace(Float8LinearConfig.from_recipe_name(name), emulate=True, round_scales_to_power_of_2=True)
    layer = convert_to_float8_training(nn.Linear(40, 24), config=config)

    def torchaos(x, weight, bias):
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, x)

    torch.testing.assert_close(results(product_of(**recipe), *operands()), results(torchaos, *operands()))


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", [{}, {"format": "e4m3"}, {"block_size": 0}], ids=["default", "e4m3", "rowwise"])
@pytest.mark.parametrize("sizes", [(64, 128, 256), (21, 40, 24), (1, 32, 32)], ids=str)
def test_the_kernel_gives_what_its_emulation_gives(sizes, recipe):
    """A CPU has a slow kernel of its own, which takes the same arguments."""
    device = DEVICE if supports_fp8(torch.device(DEVICE)) else "cpu"
    if device == "cpu" and "block_size" in recipe and torch.__version__ < "2.13":
        pytest.skip("On a CPU, this release of torch takes only one scale for each operand.")
    tensors = operands(*sizes, device=device, dtype=torch.bfloat16)
    got, wanted = (results(product_of(has_fp8, **recipe), *tensors) for has_fp8 in (True, False))
    assert max(errors(got, wanted)) < 2**-7  # Both are rounded to bf16. The rounding to FP8 is five times as much.
    with torch.no_grad():  # Parallel layers and experts ask for each gradient by itself.
        product, (x, weight, _, grad) = product_of(True, **recipe), tensors
        assert max(errors([product.grad_input(grad, weight), product.grad_weight(grad, x)], wanted[1:3])) < 2**-7


@pytest.mark.parametrize(
    ("recipe", "wanted"),
    [
        # Rounding to three bits errs by 2.7% of a normal value on average, and a product has two operands.
        ({"format": "e4m3", "block_size": 32}, 0.027 * 2**0.5),
        ({"format": "e4m3", "block_size": 128, "hadamard_size": 16}, 0.027 * 2**0.5),
        ({"format": "e5m2", "block_size": 0}, 0.053 * 2**0.5),
        # The step is a block's largest value, of about 2.3, over 127. The error is spread evenly over it.
        ({"format": "int8", "block_size": 32}, 2.3 / 127 / 12**0.5 * 2**0.5),
        ({"format": "none"}, 0),
    ],
)
def test_a_recipe_errs_as_much_as_its_format_does(recipe, wanted):
    got = errors(results(product_of(**recipe), *operands()), results(F.linear, *operands()))
    assert got[:3] == pytest.approx([wanted] * 3, rel=0.2, abs=1e-6)


def test_blocks_and_rotation_each_contain_an_outlier():
    x, weight, _, _ = operands(inputs=256)
    x[..., 0], weight[:, 0] = 100, 0

    def error(**recipe):
        return errors([product_of(format="int8", **recipe)(x, weight)], [F.linear(x, weight)])[0]

    assert error(block_size=32) < error(block_size=256) / 2
    assert error(block_size=256, hadamard_size=256) < error(block_size=256) / 2


@pytest.mark.parametrize("number_format", ["e4m3", "e5m2", "int8"])
def test_stochastic_rounding_has_no_bias(number_format):
    torch.manual_seed(0)
    x, weight, _, _ = operands()
    product = product_of(format=number_format, block_size=0, stochastic_rounding=True)
    outputs = torch.stack([product(x, weight) for _ in range(100)])
    one, mean = errors([outputs[0], outputs.mean(0)], [F.linear(x, weight)] * 2)
    assert mean < one / 7  # The mean of 100 draws errs by a tenth.


@pytest.mark.parametrize(
    ("has_fp8", "recipe"),
    [(True, {}), *(pytest.param(False, recipe, marks=pytest.mark.slow) for recipe in ({}, {"block_size": 0}))],
)
def test_a_compiled_product_saves_no_copy_of_the_weight(has_fp8, recipe):
    torch.compiler.reset()
    product, tensors, saved = product_of(has_fp8, **recipe), operands(16, 64, 128, dtype=torch.bfloat16), []
    compiled = torch.compile(product.__call__, backend="aot_eager_decomp_partition", fullgraph=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        got = results(compiled, *tensors)
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() >= 64 * 128} == {tensors[1].data_ptr()}
    assert max(errors(got, results(product, *tensors))) < 2**-7


def test_no_tokens_and_zeros_give_zero_gradients():
    for tensors in (operands(num_tokens=0), [tensor * 0 for tensor in operands()]):
        torch.testing.assert_close(results(product_of(), *tensors), results(F.linear, *tensors))


@pytest.mark.parametrize("recipe", [{}, {"block_size": 0}, {"format": "int8", "block_size": 32}])
def test_an_overflow_reaches_the_gradients_so_that_the_step_is_skipped(recipe):
    x, weight, bias, grad = operands()
    grad[0, 3, 3] = torch.inf
    assert not any(each.isfinite().all() for each in results(product_of(**recipe), x, weight, bias, grad)[1:])


def test_autocast_decides_the_outputs_dtype_which_can_be_changed_in_place():
    x, weight, _, _ = operands()
    with torch.autocast("cpu", torch.bfloat16):
        output = product_of()(x, weight.requires_grad_()).relu_()
    output.sum().backward()
    assert (output.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


def test_a_second_derivative_is_refused():
    x, weight, _, _ = operands()
    with pytest.raises(UsageError, match="create_graph"):
        torch.autograd.grad(product_of()(x.requires_grad_(), weight).sum(), x, create_graph=True)
