"""torch's private names appear only in _torch_private.py, and CUDA's only in device/."""

import ast
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

ROOT = Path(__file__).parent.parent
PRIVATE_FILE = ROOT / "dsbackend/_torch_private.py"


@cache
def library():
    paths = [path for folder in ("dsbackend", "compat") for path in (ROOT / folder).rglob("*.py")]
    return {path: list(ast.walk(ast.parse(path.read_text()))) for path in paths}


def is_private(name):
    return re.match("_[^_]", name) is not None


@cache
def private_members():
    """Those of the objects that the library handles, and all others that _torch_private.py uses."""
    module = torch.nn.Linear(1, 1)
    objects = module, module.weight, module.weight.sum().grad_fn, torch.UntypedStorage, dist.ProcessGroup
    names = {name for each in (*objects, torch.optim.Optimizer) for name in dir(each)}
    names |= {node.attr for node in library()[PRIVATE_FILE] if isinstance(node, ast.Attribute)}
    return set(filter(is_private, names))


def dotted_names(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    if isinstance(node, ast.Attribute) and (isinstance(node.value, ast.Name | ast.Attribute)):
        return [f"{start}.{node.attr}" for start in dotted_names(node.value)]
    return [node.id] if isinstance(node, ast.Name) else []


def uses_private_name(node):
    for first, *rest in (name.split(".") for name in dotted_names(node)):
        if first in ("torch", "dist", "nn") and any(map(is_private, rest)):
            return True
    if isinstance(node, ast.Attribute):  # Our own classes may use the same names for their own attributes.
        return node.attr in private_members() and dotted_names(node.value) != ["self"]
    if isinstance(node, ast.Call):  # Such as `getattr(module, "_modules")` or `vars(module).get("_modules")`.
        is_lookup = getattr(node.func, "id", getattr(node.func, "attr", "")) in ("getattr", "setattr", "hasattr", "get")
        return is_lookup and any(isinstance(arg, ast.Constant) and arg.value in private_members() for arg in node.args)
    return False


def uses_cuda(node):
    if isinstance(node, ast.Compare):
        return any(isinstance(side, ast.Constant) and side.value == "cuda" for side in node.comparators)
    is_named = any(re.match(r"torch\.(backends\.)?(cuda|cudnn)\b", name) for name in dotted_names(node))
    return is_named or (isinstance(node, ast.Attribute) and node.attr == "is_cuda")


def places(is_use, allowed):
    files = {path: nodes for path, nodes in library().items() if not path.is_relative_to(allowed)}
    return sorted({f"{path.relative_to(ROOT)}:{node.lineno}" for path in files for node in files[path] if is_use(node)})


def test_private_names_of_torch_are_in_one_file():
    assert places(uses_private_name, PRIVATE_FILE) == []


def test_cuda_is_named_only_by_the_device_layer():
    assert places(uses_cuda, ROOT / "dsbackend/device") == []


def test_each_private_name_has_a_test():
    tests = (ROOT / "tests/test_torch_private.py").read_text()
    offered = re.findall(r"^(?:def )?([A-Za-z]\w+)(?:\(| = |: \w+ = )", PRIVATE_FILE.read_text(), re.MULTILINE)
    assert offered
    assert [name for name in offered if f"private.{name}" not in tests] == []


@pytest.mark.parametrize(
    ("is_use", "source"),
    [
        (uses_private_name, "torch._C.anything()"),
        (uses_private_name, "from torch.utils._pytree import tree_map"),
        (uses_private_name, "self.module._parameters"),
        (uses_private_name, "tensor.untyped_storage()._cdata"),
        (uses_private_name, "getattr(module, '_forward_hooks')"),
        (uses_private_name, "vars(module).get('_modules')"),
        (uses_cuda, "torch.cuda.synchronize()"),
        (uses_cuda, "from torch import cuda"),
        (uses_cuda, "tensors[0].is_cuda"),
        (uses_cuda, "device.type == 'cuda'"),
    ],
)
def test_the_search_finds_each_kind_of_use(is_use, source):
    assert any(map(is_use, ast.walk(ast.parse(source))))
