"""Each rule of the strict transport can fail. Gloo by itself lets all of these programs through."""

import pytest
import torch
import torch.distributed as dist

from dsbackend.distributed.group import Group
from tests.support import pipeline_jobs
from tests.support.ranks import DEVICE, RankError, Ranks, run_on_ranks
from tests.support.strict import strict_transport

LABEL = "a test"


def change_an_input(group):
    full, shard = torch.zeros(4), torch.ones(2)
    transfer = group.all_gather(full, shard, LABEL)
    assert full.isnan().all()
    shard += 1
    transfer.wait()


def free_an_output(group):
    transfer = group.all_gather(full := torch.zeros(4), torch.ones(2), LABEL)
    full.untyped_storage().resize_(0)
    transfer.wait()


def never_wait(group):
    group.all_reduce(torch.ones(2), LABEL)


def gather_from_another_ranks_slot(group):
    full = torch.zeros(4)
    group.all_gather(full, full.chunk(2)[1 - group.rank], LABEL).wait()


def scatter_into_another_ranks_slot(group):
    full = torch.zeros(4)
    group.reduce_scatter(full.chunk(2)[1 - group.rank], full, LABEL).wait()


def exchange_in_place(group):
    group.all_to_all(values := torch.zeros(4), values, LABEL).wait()


def send_int16(group):
    messages = [(torch.zeros(2, dtype=torch.int16), 1 - group.rank)]
    group.send_and_receive(*((messages, []) if group.rank else ([], messages)), LABEL).wait()


def reduce_different_dtypes(group):
    group.all_reduce(torch.zeros(2, dtype=[torch.float32, torch.int32][group.rank]), LABEL).wait()


def exchange_different_dtypes(group):
    values = torch.zeros(2, dtype=[torch.float32, torch.int32][group.rank])
    group.all_to_all(values.clone(), values, LABEL).wait()


def send_less_than_is_received(group):
    messages = [(torch.zeros(3 - group.rank), 1 - group.rank)]
    group.send_and_receive(*((messages, []) if group.rank else ([], messages)), LABEL).wait()


def send_across_a_collective(group):
    """Rank 0's send holds up its all-reduce, which holds up rank 1's receive."""
    sent = None if group.rank else group.send_and_receive([(torch.zeros(2), 1)], [], LABEL)
    group.all_reduce(torch.zeros(2), LABEL).wait()
    (sent or group.send_and_receive([], [(torch.zeros(2), 0)], LABEL)).wait()


def use_two_groups_in_two_orders(group):
    groups = [group, Group(dist.new_group(), group.device)]
    for transfer in [each.all_reduce(torch.zeros(2), LABEL) for each in groups[:: 1 - 2 * group.rank]]:
        transfer.wait()


def run_strictly(program, message):
    with pytest.raises(AssertionError, match=message), strict_transport():
        program(Group.world(torch.device("cpu")))
    dist.barrier()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (change_an_input, "changed in flight"),
        (free_an_output, "freed in flight"),
        (never_wait, "never waited"),
        (gather_from_another_ranks_slot, "all_gather overlap"),
        (scatter_into_another_ranks_slot, "reduce_scatter overlap"),
        (exchange_in_place, "all_to_all overlap"),
        (send_int16, "NCCL has no torch.int16"),
        (reduce_different_dtypes, "disagree about a collective"),
        (exchange_different_dtypes, "sends 1 of torch.float32, but rank 1 receives 1 of torch.int32"),
        (send_less_than_is_received, "sends 2 of torch.float32, but rank 0 receives 3"),
        (send_across_a_collective, "would deadlock"),
        (use_two_groups_in_two_orders, "different orders"),
    ],
)
def test_a_breach_fails(program, message):
    run_on_ranks(run_strictly, program, message)


def export_before_the_first_step(folder):
    with strict_transport():
        pipeline_jobs.Job().start().save_16bit_model(folder)


def test_an_export_before_the_first_step_is_not_its_groups_first_call(tmp_path):
    run_on_ranks(export_before_the_first_step, tmp_path, world=4)


def send_in_the_first_call():
    group = Group.world(torch.device(DEVICE))  # All ranks make the side channel.
    if group.rank < 2:
        with strict_transport():
            group, messages = Group.world(group.device), [(torch.zeros(2, device=DEVICE), 1 - group.rank)]
            group.send_and_receive(*((messages, []) if group.rank else ([], messages)), LABEL).wait()


@pytest.mark.parametrize("device", ["cpu", "standin"])
def test_every_rank_must_take_part_in_a_groups_first_call(device):
    with Ranks(3, device=device) as ranks, pytest.raises(RankError, match="the first call in a group of 3 ranks"):
        ranks.run(send_in_the_first_call)
