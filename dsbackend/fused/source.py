"""Reading what a function computes from its source. It finds candidates, which `candidate.py` then checks."""

import ast
import copy
import functools
import inspect
import re
import textwrap
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any


class _NotStraightLine(Exception):
    """The function does more than compute one expression."""


@functools.cache
def definition_of(function: Callable[..., Any]) -> ast.FunctionDef | None:
    """The syntax tree of a function, beneath its decorators. None if there is no source."""
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(function))).body
    except (OSError, TypeError, SyntaxError, ValueError):
        return None
    return definition if isinstance(definition, ast.FunctionDef) else None


@functools.cache
def expression_of(function: Callable[..., Any], arguments: str, owner: type | None = None) -> str:
    """What a function returns as one expression of `arguments`, with locals and helpers inlined; "" if it has branches.

    `owner` is the class whose methods `self` has.
    """
    try:
        return ast.unparse(_inline(function, [ast.Name(name) for name in arguments.split(", ")], owner, depth=0))
    except _NotStraightLine:
        return ""


def forward_expression(module: Any, arguments: str = "self, x") -> str:
    kind: Any = type(module)
    return expression_of(kind.forward, arguments, kind)


def match(template: str, expression: str) -> dict[str, str] | None:
    """Compare with a template in which `self.CAPITALS` stands for any attribute. Returns the attributes' names."""
    found = _pattern(template).fullmatch(expression)
    return None if found is None else found.groupdict()


@functools.cache
def _pattern(template: str) -> re.Pattern[str]:
    text = re.escape(ast.unparse(ast.parse(template)))
    return re.compile(re.sub(r"(?<=self\\\.)[A-Z]+\b", lambda name: rf"(?P<{name[0].lower()}>\w+)", text))


def _inline(function: Any, values: list[ast.expr], owner: type | None, depth: int) -> ast.expr:
    # A decorator may change the result in ways that we cannot see.
    is_bare = isinstance(function, FunctionType) and not hasattr(function, "__wrapped__")
    definition = definition_of(function) if is_bare and depth < 3 else None
    if definition is None:
        raise _NotStraightLine
    signature = definition.args
    names = [argument.arg for argument in signature.posonlyargs + signature.args]
    if len(names) != len(values) or signature.vararg or signature.kwarg or signature.kwonlyargs:
        raise _NotStraightLine

    inliner = _Inliner(function, dict(zip(names, values, strict=True)), owner, depth)
    for statement in definition.body[ast.get_docstring(definition) is not None :]:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                inliner.assign(name, value)
            case ast.Return(value=ast.expr() as value):
                return inliner.finish(value)
            case _:
                break
    raise _NotStraightLine


class _Inliner(ast.NodeTransformer):
    """Rewrites one function's expressions in terms of its arguments, with one spelling for each thing."""

    def __init__(self, function: FunctionType, values: dict[str, ast.expr], owner: type | None, depth: int) -> None:
        self._function = function
        self._values = values
        self._owner = owner
        self._depth = depth
        self._unread: set[str] = set()  # A value that is never read may have been computed for a side effect.

    def assign(self, name: str, value: ast.expr) -> None:
        self._values[name] = self._rewritten(value)
        if name in self._unread:
            raise _NotStraightLine
        self._unread.add(name)

    def finish(self, value: ast.expr) -> ast.expr:
        result = self._rewritten(value)
        if self._unread:
            raise _NotStraightLine
        return result

    def _rewritten(self, value: ast.expr) -> ast.expr:
        result = self.visit(copy.deepcopy(value))  # The definition is cached, so it must not change.
        if len(ast.unparse(result)) > 1000:  # Inlining can grow exponentially, and our templates are short.
            raise _NotStraightLine
        return result

    def visit_Name(self, node: ast.Name) -> ast.expr:
        self._unread.discard(node.id)
        if node.id in self._values:
            return self._values[node.id]
        value = self._global(node.id)
        if not isinstance(value, ModuleType):
            raise _NotStraightLine
        return ast.Name(value.__name__)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        arguments = [self.visit(argument) for argument in node.args]
        keywords = [ast.keyword(keyword.arg, self.visit(keyword.value)) for keyword in node.keywords]
        if isinstance(node.func, ast.Name) and node.func.id not in self._values and not keywords:
            return _inline(self._global(node.func.id), arguments, self._owner, self._depth + 1)

        callee = self.visit(node.func)
        if isinstance(callee, ast.Attribute) and not keywords:
            is_on_self = ast.unparse(callee.value) == "self"
            if is_on_self and (method := inspect.getattr_static(self._owner, callee.attr, None)):
                return _inline(method, [callee.value, *arguments], self._owner, self._depth + 1)
            if callee.attr == "to" and [ast.unparse(argument) for argument in arguments] == ["torch.float32"]:
                return ast.Call(ast.Attribute(callee.value, "float"), [], [])
            if callee.attr == "type_as" and len(arguments) == 1:
                return ast.Call(ast.Attribute(callee.value, "to"), [ast.Attribute(arguments[0], "dtype")], [])
        return ast.Call(callee, arguments, keywords)

    def _global(self, name: str) -> Any:
        return None if name in self._function.__code__.co_freevars else self._function.__globals__.get(name)
