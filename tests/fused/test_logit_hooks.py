"""Under an engine, a hook on the logits sees the loss's gradient and can change it, as in plain torch."""

import pytest
import torch

import dsbackend
from tests.fused.tiny_models import batch, tiny_model
from tests.support.jobs import Job, sgd
from tests.support.ranks import DEVICE, run_on_ranks


def compare_hooked_step(stage, is_fused):
    plain, model = (tiny_model("llama").to(DEVICE) for _ in range(2))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_clipping": 0,
        "log_level": "warning",
        "optimizer": {"type": "SGD", "params": {"lr": 0.5}},
        "zero_optimization": {"stage": stage, "stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0},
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


class Attending(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.value = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def forward(self, x):
        scores = self.score(x)
        return self.value(x + scores), scores


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList(Attending() for _ in range(3))

    def forward(self, x):
        kept = []
        for block in self.blocks:
            x, scores = block(x)
            kept.append(scores)
        return x, kept


def compare_inner_outputs(use):
    job = Job(model=Stack, optimizer=sgd)
    plain, engine = Stack().to(DEVICE), job.start(3)
    optimizer = sgd(plain)
    for _ in range(2):
        losses = []
        for net in (plain, engine):
            output, kept = net(torch.arange(24.0, device=DEVICE).view(2, 3, 4).sin())
            kept[1].register_hook(lambda grad: grad * 3)
            scores = kept[2].mul_(2) if use == "changed in place" else kept[2]
            losses.append((output if use == "through the block" else scores).square().mean())
        optimizer.zero_grad()
        losses[0].backward()
        optimizer.step()
        engine.backward(losses[1])
        engine.step()
    with dsbackend.zero.GatheredParameters(list(engine.module.parameters())):
        torch.testing.assert_close(list(engine.module.parameters()), list(plain.parameters()))
    engine.destroy()


@pytest.mark.parametrize("use", ["through the block", "alone", "changed in place"])
def test_so_does_one_on_any_output_from_which_a_sharded_block_computes_another(use):
    run_on_ranks(compare_inner_outputs, use)
