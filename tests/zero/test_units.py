"""Which modules become units."""

import torch
from torch import nn

from dsbackend.zero.stage3.leaves import set_z3_leaf_modules, z3_leaf_module
from dsbackend.zero.units import find_blocks
from tests.support.jobs import Block, TinyModel


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def names(model):
    blocks = find_blocks(model, z3_leaf_module)
    assert sorted(id(param) for block in blocks for param in block.params) == sorted(map(id, model.parameters()))
    return [block.name for block in blocks[1:]]


def test_repeated_blocks_are_units_and_what_they_share_belongs_to_the_root():
    model = TinyModel()
    model.blocks[2].up = model.blocks[0].up
    assert names(model) == ["blocks.0", "blocks.1", "blocks.2"]
    assert set(find_blocks(model)[0].params) == {*model.head.parameters(), *model.blocks[0].up.parameters()}


def test_like_siblings_are_units_unless_they_hold_stacks_of_blocks():
    assert names(holder(actor=Block(), critic=Block(), head=nn.Linear(2, 2))) == ["actor", "critic"]
    stacks = {name: holder(layers=nn.ModuleList([Block(), Block()])) for name in ("encoder", "decoder")}
    assert names(holder(**stacks)) == [f"{name}.layers.{index}" for name in stacks for index in range(2)]


def test_large_layers_are_units_of_their_own_and_huge_blocks_are_cut():
    with torch.device("meta"):
        experts = nn.ModuleList(nn.Sequential(nn.Linear(8000, 8000)) for _ in range(2))
        model = holder(embedding=nn.Embedding(5000, 1000), layers=nn.ModuleList([holder(experts=experts)]))
    assert names(model) == ["embedding", "layers.0.experts.0", "layers.0.experts.1"]


def test_a_leaf_module_is_never_cut():
    model = holder(inner=TinyModel(), head=nn.Linear(2, 2))
    assert set_z3_leaf_modules(model, ["TinyModel"]) == [model.inner]
    assert names(model) == ["inner"]
