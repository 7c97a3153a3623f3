import pytest
import torch
import torch.distributed as dist
from torch import nn

from dsbackend.errors import CommunicationError, UsageError
from dsbackend.optim.optimizers import FusedLamb
from tests.optim.scripts import BF16, HOST_AND_GPU, OFFLOADED, Engine, adam, compare
from tests.support.jobs import WIDTH, Job, cross_entropy
from tests.support.ranks import DEVICE, run_on_ranks


def unfreeze_gradually(run, kind=adam):
    late = [run.model.blocks[2], run.model.blocks[1].up, run.model.blocks[1].down.bias, run.model.embedding]
    for part in late:
        part.requires_grad_(False)
    run.start(kind(run.model.parameters()))
    for part in late:
        run.train(3)
        part.requires_grad_(True)
    run.train(3)


def freeze_for_a_while(run):
    run.start(adam(run.model.parameters()))
    run.model.blocks[0].up.requires_grad_(False)
    run.train(5)
    run.model.blocks[0].up.requires_grad_(True)
    run.train()


def edit_the_groups(run):
    blocks = run.model.blocks
    run.start(adam([*blocks[0].parameters(), run.model.head.bias]))
    run.train()
    run.returned.add_param_group({"params": list(blocks[1].parameters()), "lr": 0.1})
    run.train()
    run.given.param_groups[0]["params"] += blocks[2].parameters()
    run.train()
    run.given.param_groups[1]["params"].append(run.given.param_groups[0]["params"].pop(2))
    del run.given.param_groups[0]["params"][0]
    run.train()
    run.given.add_param_group({"params": [run.model.embedding.weight], "amsgrad": True})
    run.train()
    del run.given.param_groups[1]
    run.train()


def add_a_layer(run):
    run.start(adam(run.model.parameters()))
    run.train()
    torch.manual_seed(3)
    run.model.blocks.append(nn.Linear(WIDTH, WIDTH).to(DEVICE))
    run.given.add_param_group({"params": run.model.blocks[-1].parameters()})
    run.train()


def unfreeze_after_backward(run):
    run.model.blocks[1].requires_grad_(False)
    run.start(adam(run.model.parameters(), weight_decay=0.5))
    run.backward()
    run.model.blocks[1].requires_grad_(True)
    run.step()
    run.train()


def unfreeze_around_a_resume(run, folder):
    def build(model):
        model.blocks[0].requires_grad_(False)
        model.blocks[1].requires_grad_(False)
        return adam(model.parameters())

    run.start(build(run.model))
    run.train(4)
    run.model.blocks[0].requires_grad_(True)
    run.train()
    run.resume(build, folder)
    run.model.requires_grad_(True)
    run.train()


def join_late(stage, folder):
    for script in (unfreeze_gradually, freeze_for_a_while, edit_the_groups, add_a_layer, unfreeze_after_backward):
        compare(script, stage)
    compare(unfreeze_gradually, stage, accumulation=2)
    compare(unfreeze_gradually, stage, lambda params: torch.optim.RMSprop(params, eps=0.01))
    compare(unfreeze_gradually, stage, lambda params: FusedLamb(params, lr=0.01, eps=0.01))
    compare(unfreeze_around_a_resume, stage, folder)


@pytest.mark.parametrize("stage", range(4))
def test_parameters_that_join_late_train_as_in_one_process(stage, tmp_path):
    run_on_ranks(join_late, stage, tmp_path)


def join_with_offload(stage, folder):
    on_disk = {"device": "nvme", "nvme_path": str(folder)}
    compare(unfreeze_gradually, stage, **OFFLOADED, **BF16)
    compare(unfreeze_gradually, stage, zero={"offload_optimizer": on_disk, "offload_param": {"device": "cpu"}})
    compare(
        unfreeze_gradually, stage, zero={"stage3_param_persistence_threshold": 30, "stage3_max_reuse_distance": 9999}
    )


@pytest.mark.parametrize("run_on", HOST_AND_GPU)
@pytest.mark.parametrize("stage", [2, 3])
def test_parameters_join_offloaded_and_persistent_ones(run_on, stage, tmp_path):
    run_on(join_with_offload, stage, tmp_path)


def without_the_engines_forward(run):
    """The second forward finds the unfrozen block, while the first one's graph still needs its old weights."""
    run.model.blocks[1].requires_grad_(False)
    run.start(adam(run.model.parameters()))
    first = cross_entropy(run.model, 0, 0)
    run.model.blocks[1].requires_grad_(True)
    (first + cross_entropy(run.model, 1, 0)).backward()
    run.step()
    run.train()


@pytest.mark.parametrize("stage", range(4))
def test_a_parameter_joins_when_user_code_calls_the_module_itself(stage):
    run_on_ranks(compare, without_the_engines_forward, stage)


def refused_groups():
    run = Engine(Job(), 3)
    run.start(adam(run.model.blocks.parameters()))
    run.backward()
    with pytest.raises(UsageError, match=r"'head\.bias' was added to the optimizer after a backward"):
        run.returned.add_param_group({"params": [run.model.head.bias]})
    run.step()
    assert len(run.given.param_groups) == 1
    with pytest.raises(CommunicationError, match="must unfreeze and add the same parameters"):
        run.given.add_param_group({"params": [(run.model.head.bias, run.model.head.weight)[dist.get_rank()]]})


def test_a_group_that_cannot_join_is_refused_where_it_is_added():
    run_on_ranks(refused_groups)
