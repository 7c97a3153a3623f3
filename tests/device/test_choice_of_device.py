"""A rank finds its kind of device, and a device that is not CUDA is not taken for the CPU."""

from unittest import mock

import pytest
import torch

from dsbackend.accelerator import Accelerator
from dsbackend.device import current
from dsbackend.device.memory import memory_for
from dsbackend.errors import UnsupportedError


@pytest.fixture
def machine(monkeypatch):
    """Makes torch report one kind of accelerator, and returns the mock of its device module."""

    def with_accelerator(kind):
        module = mock.MagicMock(device_count=lambda: 2, current_device=lambda: 1)
        monkeypatch.delenv("DS_ACCELERATOR", raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: kind == "cuda")
        monkeypatch.setattr(torch.accelerator, "is_available", lambda: kind is not None)
        monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device(kind))
        monkeypatch.setattr(torch, "get_device_module", {kind: module}.__getitem__)
        return module

    return with_accelerator


@pytest.mark.parametrize(("kind", "expected"), [("cuda", "cuda"), ("xpu", "xpu"), ("mps", "cpu"), (None, "cpu")])
def test_an_accelerator_is_used_if_it_has_collectives(machine, kind, expected):
    machine(kind)
    assert current.device_type() == expected


def test_a_device_that_is_not_there_is_refused(machine, monkeypatch):
    machine("cuda")
    monkeypatch.setenv("DS_ACCELERATOR", "xpu")
    with pytest.raises(UnsupportedError, match=r'DS_ACCELERATOR is "xpu".*set it to "cuda"'):
        current.device_type()


def test_another_accelerator_is_driven_through_its_own_module(machine, monkeypatch):
    module = machine("xpu")
    monkeypatch.setenv("LOCAL_RANK", "3")
    device = current.select_device()
    assert device == torch.device("xpu", 1)
    module.set_device.assert_called_once_with(1)
    assert current.default_generator(device) is module.default_generators[1]

    memory = memory_for(device)
    assert not memory.host_is_device
    assert memory.used() is module.memory_allocated.return_value

    accelerator = Accelerator("xpu")
    assert (accelerator.device_name(1), accelerator.communication_backend_name()) == ("xpu:1", "xccl")
    assert not accelerator.is_synchronized_device()
