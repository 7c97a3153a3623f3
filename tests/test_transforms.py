"""The list of model transforms, and the registry of replaced forwards."""

import copy
import inspect
import pickle
from functools import partial
from types import MethodType
from unittest.mock import patch

import pytest
import torch
from torch import nn

import dsbackend
from dsbackend import transforms
from dsbackend.errors import UnsupportedError, UsageError
from dsbackend.patching.forwards import list_patches, replace_forward, undo_patches, wrap_forward
from dsbackend.patching.transform import Transform
from tests.support.ranks import run_on_ranks


def clamped(limit, inner, x):
    return inner(x).clamp(-limit, limit)


class ClampOutputs(Transform):
    """An example: all that a new transform's file holds."""

    name = "clamping"

    def plan(self, model, job):
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        if any(layer.bias is None for layer in layers):
            raise UnsupportedError("Clamping needs a bias.")
        return layers

    def apply(self, model, plan, mesh, optimizer):
        for layer in plan:
            wrap_forward(layer, self.name, partial(clamped, 0.25))


def mlp(bias=True):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.fc1, model.act, model.fc2 = nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4, bias)
    return model


def with_the_example():
    config = {"train_micro_batch_size_per_gpu": 3, "tensor_parallel": {"autotp_size": 2}}
    config["dsbackend"] = {"fused_kernels": True}
    plain, model, refused = mlp(), mlp(), mlp(bias=False)
    x = torch.linspace(-2, 2, 12).view(3, 4)
    with patch.object(transforms, "TRANSFORMS", [*transforms.TRANSFORMS, ClampOutputs()]):
        engine = dsbackend.initialize(model=model, config=config)[0]
        with pytest.raises(UnsupportedError, match="needs a bias"):
            dsbackend.initialize(model=refused, config=config)
    dsbackend.parallel.use_mpu(None)

    assert (list_patches(refused), refused.fc1.weight.shape) == ({}, (8, 4))
    assert list_patches(model) == {
        "": ["fused kernels", "tensor parallelism"],
        "fc1": ["tensor parallelism", "tensor parallelism", "clamping"],
        "fc2": ["tensor parallelism", "clamping"],
    }
    torch.testing.assert_close(engine(x), clamped(0.25, plain.fc2, plain.act(clamped(0.25, plain.fc1, x))))
    undo_patches(model, "clamping")
    torch.testing.assert_close(engine(x), plain(x))


def test_a_new_transform_is_one_line_and_its_refusal_changes_nothing():
    run_on_ranks(with_the_example)


def doubled(module, x):
    return 2 * x @ module.weight.T


@pytest.fixture
def patched():
    layer = nn.Linear(2, 2)
    wrap_forward(layer, "clamping", partial(clamped, 0.1))
    replace_forward(layer, "doubling", doubled)
    return layer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_keeps_its_patches_and_uses_its_own_weights(patched, duplicate):
    other = duplicate(patched)
    nn.init.constant_(other.weight, 0.02)

    assert list_patches(other) == {"": ["doubling", "clamping"]}
    assert list(inspect.signature(other.forward).parameters) == ["input"]
    torch.testing.assert_close(other(torch.tensor([[1.0, 1.0], [9.0, 9.0]])), torch.tensor([[0.08] * 2, [0.1] * 2]))


def test_patches_are_undone_in_any_order(patched):
    x = torch.randn(3, 2)
    with pytest.raises(UsageError, match="already replaced"):
        replace_forward(patched, "another", doubled)
    undo_patches(patched, "doubling")
    assert torch.equal(patched(x), nn.Linear.forward(patched, x).clamp(-0.1, 0.1))
    undo_patches(patched, "clamping")
    assert "forward" not in vars(patched)


def test_another_librarys_forward_is_wrapped_and_given_back():
    layer = nn.Identity()
    layer.forward = torch.neg
    wrap_forward(layer, "clamping", partial(clamped, 1))
    assert layer(torch.tensor(5)) == -1
    undo_patches(layer, "clamping")
    assert layer.forward is torch.neg


def negated(inner, x):
    return -inner(x)


def test_patches_may_lie_on_both_sides_of_another_librarys_wrapper(patched):
    x = torch.randn(3, 2)
    wanted = (-patched(x)).clamp(-0.05, 0.05)
    patched.forward = partial(negated, patched.forward)
    wrap_forward(patched, "outer", partial(clamped, 0.05))
    for layer in (patched, copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert torch.equal(layer(x), wanted)


def test_a_patched_forward_can_be_rebound_as_accelerate_does(patched):
    x = torch.randn(3, 2)
    assert torch.equal(MethodType(patched.forward.__func__, patched)(x), patched(x))
