import pytest
import torch
from torch import nn

from dsbackend.errors import UsageError
from dsbackend.observe.flops import FlopsProfiler, get_model_profile
from tests.support.ranks import DEVICE

BATCH, TOKENS, WIDTH, HEADS = 2, 5, 16, 2
LINEAR = 2 * BATCH * TOKENS * WIDTH * WIDTH
ATTENTION = 2 * 2 * BATCH * TOKENS * TOKENS * WIDTH


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
        return nn.functional.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries = nn.Parameter(torch.ones(1, TOKENS, WIDTH))
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        return self.blocks[1](self.blocks[1](x + self.blocks[0](self.queries.expand(BATCH, -1, -1))))

    def generate(self, x):
        return self.blocks[0](x)


def profile(**options):
    options = {"as_string": False, "print_profile": False, **options}
    return get_model_profile(Model().to(DEVICE), (BATCH, TOKENS, WIDTH), **options)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_counts_equal_the_arithmetic(mode):
    flops = 3 * (LINEAR + ATTENTION)
    with mode():
        assert profile() == (flops, flops // 2, 2 * WIDTH * WIDTH + TOKENS * WIDTH)


def test_ignored_modules_and_a_root_that_is_never_called():
    assert profile(ignore_modules=[nn.Linear])[0] == 3 * ATTENTION
    assert profile(mode="generate")[0] == LINEAR + ATTENTION


def test_the_report_lists_modules_down_to_the_depth(tmp_path):
    path = tmp_path / "new" / "profile.txt"
    totals = profile(print_profile=True, output_file=str(path), module_depth=2, as_string=True)
    assert totals == ("24.96 K", "12.48 KMACs", "592")
    rows = [" ".join(line.split()) for line in path.read_text().splitlines()]
    for start in ("depth 2: 2 x Block 512 24.96 K", "blocks (ModuleList) 512 24.96 K", "1 (Block) 256 16.64 K"):
        assert any(row.startswith(start) for row in rows), rows
    assert "Linear" not in path.read_text()


def test_profiling_changes_no_gradient_and_leaves_no_hook():
    model, x = Model(), torch.randn(BATCH, TOKENS, WIDTH)
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    profiler = FlopsProfiler(model)
    profiler.start_profile()
    gradients = torch.autograd.grad(model(x).sum(), model.parameters())
    profiler.stop_profile()
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert profiler.get_total_flops() == 3 * (LINEAR + ATTENTION)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_no_input_is_an_error():
    with pytest.raises(UsageError, match="input_shape"):
        get_model_profile(Model())


class WideProduct(nn.Module):
    def forward(self, left, right):
        total = left.new_empty(len(left), right.shape[1], dtype=torch.float32)
        return torch.addmm(total, left, right, out_dtype=torch.float32, beta=0, out=total)


@pytest.mark.skipif(torch.__version__ < "2.10", reason="The fused loss makes this call only from torch 2.10 on")
def test_the_fused_losss_product_with_an_fp32_result_is_counted():
    matrices = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((3, 5), (5, 7))]
    flops, _, _ = get_model_profile(WideProduct(), args=matrices, warm_up=0, print_profile=False, as_string=False)
    assert flops == 2 * 3 * 5 * 7
