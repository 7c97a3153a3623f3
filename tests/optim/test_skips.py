"""What a skipped step's warning names, and when skips end the job."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import dsbackend
from dsbackend.errors import DivergenceError
from dsbackend.pipe import PipelineModule
from tests.support.logs import captured_log
from tests.support.ranks import run_on_ranks


def layers():
    torch.manual_seed(0)
    return [nn.Linear(4, 4, bias=False) for _ in range(3)]


def config_for(stage, limit, **settings):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **settings.pop("zero", {})}
    base = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": zero}
    return base | {"dsbackend": {"max_skipped_steps": limit}} | settings


def train(config, script):
    """In a step marked "l" rank 1's loss is NaN, and in one marked "g" only a gradient at its middle layer."""
    model = nn.Sequential(*layers())
    engine = dsbackend.initialize(model=model, config=config)[0]
    dtype = torch.float16 if "fp16" in config else torch.float32

    def poison(module, args, output):
        if fault == "g":
            output.register_hook(lambda grad: grad * torch.nan)

    model[1].register_forward_hook(poison)
    error = None
    with captured_log() as log:
        try:
            for mark in script:
                fault = mark if dist.get_rank() == 1 else "."
                loss = engine(torch.ones(1, 4, dtype=dtype, device=engine.device)).float().mean()
                engine.backward(loss * torch.nan if fault == "l" else loss)
                engine.step()
        except DivergenceError as caught:
            error = str(caught)
    return log, error, sum(len(param._backward_hooks or ()) for param in model.parameters())


OFFLOADED = {"offload_optimizer": {"device": "cpu"}}


@pytest.mark.parametrize(("stage", "zero"), [(0, {}), (1, {}), (2, OFFLOADED), (3, {})], ids=str)
def test_the_warning_names_the_step_the_ranks_and_the_parameter(stage, zero):
    (log, error, hooks), other = run_on_ranks(train, config_for(stage, 4, zero=zero), ".l.ggg.")
    assert "step 2 is skipped. The loss is not finite on rank 1." in log[0] and "that of 2.weight" in log[0]
    assert "step 4 is skipped. The loss is finite on every rank." in log[1] and "1.weight, as reduced onto" in log[1]
    assert "step 6 is skipped" in log[3] and log[3].endswith("that of 1.weight, as computed on rank 1.")
    assert (len(log), error) == (4, None)
    assert other[:2] == ([], None)
    assert hooks == run_on_ranks(train, config_for(stage, 4, zero=zero), ".")[0][2]


FIXED = {"fp16": {"enabled": True, "loss_scale": 4}}
FALLING = {"fp16": {"enabled": True, "initial_scale_power": 5, "hysteresis": 1}}


@pytest.mark.parametrize(
    ("stage", "settings", "script", "last_step"),
    [
        (3, {}, "ll.lglll", 6),
        (2, FIXED, ".gggg", 4),
        (2, FALLING, "llll", 3),
        (0, FALLING, "g" * 9, 8),  # The first five lower the scale to 1.
    ],
)
def test_skips_that_no_loss_scale_can_cure_end_the_job_on_every_rank(stage, settings, script, last_step):
    for _, error, _ in run_on_ranks(train, config_for(stage, 3, **settings), script):
        assert error.startswith("3 steps in a row have been skipped") and f"step {last_step} is" in error


def test_the_limit_is_20_unless_it_is_turned_off():
    default = config_for(2, 0) | {"dsbackend": {}}
    assert "step 20 is" in run_on_ranks(train, default, "l" * 21)[0][1]
    log, error, _ = run_on_ranks(train, config_for(2, 0), "l" * 21)[0]
    assert (len(log), error) == (21, None)


def diverge_twice_with_a_summed_loss():
    engine = dsbackend.initialize(model=nn.Sequential(*layers()), config=config_for(2, 3))[0]
    errors = {}
    for attempt in range(6):
        loss = engine(torch.ones(1, 4, device=engine.device)).sum() * (torch.nan if dist.get_rank() else 1)
        engine.backward(loss)
        dist.all_reduce(loss.detach())
        try:
            engine.step()
        except DivergenceError as error:
            errors[attempt] = str(error)
    return errors


def test_a_caught_error_starts_the_count_again_and_a_summed_loss_does_not_hide_the_rank():
    for errors in run_on_ranks(diverge_twice_with_a_summed_loss):
        assert list(errors) == [2, 5]
        assert all("The loss is not finite on rank 1." in error for error in errors.values())


def train_pipeline():
    module = PipelineModule(layers(), num_stages=2, loss_fn=lambda output, target: (output * target).sum())
    engine = dsbackend.initialize(model=module, config=config_for(1, 1))[0]
    with pytest.raises(DivergenceError) as caught:
        engine.train_batch(iter([(torch.ones(1, 4), torch.full((1, 4), torch.nan))]))
    return str(caught.value)


def test_a_pipeline_names_the_parameter_of_its_last_stage():
    for error in run_on_ranks(train_pipeline):
        assert "loss is not finite on rank 1" in error and "that of 2.weight, as reduced onto rank 1" in error
