"""Under an engine, a hook on the logits sees the loss's gradient and can change it, as in plain torch."""

import pytest
import torch

import dsbackend
from tests.fused.tiny_models import batch, tiny_model
from tests.support.ranks import DEVICE, run_on_ranks


def compare_hooked_step(stage, is_fused):
    plain, model = (tiny_model("llama").to(DEVICE) for _ in range(2))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "log_level": "warning",
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
        "zero_optimization": {"stage": stage, "stage3_max_reuse_distance": 0},
        "dsbackend": {"fused_kernels": is_fused},
    }
    engine = dsbackend.initialize(model=model, config=config)[0]
    outputs = [net(**batch(device=DEVICE)) for net in (plain, engine)]
    for output in outputs:
        output.logits.register_hook(lambda grad: grad * (torch.arange(9, device=DEVICE) > 5)[:, None])
        output.logits.retain_grad()
    outputs[0].loss.backward()
    torch.optim.SGD(plain.parameters(), lr=0.5).step()
    engine.backward(outputs[1].loss)
    engine.step()
    torch.testing.assert_close(outputs[1].logits.grad, outputs[0].logits.grad)
    with dsbackend.zero.GatheredParameters(list(model.parameters())):
        torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))
    engine.destroy()


@pytest.mark.parametrize(("stage", "is_fused"), [(2, True), (3, True), (3, False)])
def test_a_gradient_hook_on_the_logits_acts(stage, is_fused):
    run_on_ranks(compare_hooked_step, stage, is_fused)
