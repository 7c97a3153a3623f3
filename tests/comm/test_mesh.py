"""What making a group asks of NCCL. No operation runs on the groups, so no GPU is needed."""

import os
from unittest import mock

import pytest
import torch

from dsbackend.comm import mesh
from tests.support.ranks import run_on_ranks

VARIABLE = "NCCL_LAUNCH_ORDER_IMPLICIT"
WHOLE, SPLIT = [[0, 1]], [[0], [1]]


def setting_after_making(partition, device, hip, given):
    with (
        mock.patch.dict(os.environ),
        mock.patch.object(torch.version, "hip", hip),
        mock.patch.object(mesh, "_made", {}),
    ):
        os.environ.pop(VARIABLE, None)
        os.environ.update({VARIABLE: given} if given else {})
        mesh.make_group(partition, torch.device(device))
        return os.environ.get(VARIABLE)


@pytest.mark.parametrize(
    ("partition", "device", "hip", "given", "expected"),
    [
        (SPLIT, "cuda", None, None, "1"),
        (SPLIT, "cuda", None, "0", "0"),
        (WHOLE, "cuda", None, None, None),
        (SPLIT, "cuda", "7.0", None, None),
        (SPLIT, "cpu", None, None, None),
    ],
)
def test_a_second_communicator_turns_on_nccls_launch_order(partition, device, hip, given, expected):
    assert run_on_ranks(setting_after_making, partition, device, hip, given) == [expected] * 2
