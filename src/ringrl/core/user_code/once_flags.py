"""Finds the attributes that a module initialises lazily, once per process.

    def connect():
        global client
        if client is None:
            client = simulator.connect()

If the script has called `connect`, its `client` is useless in an actor, and copying it there would
stop the actor from connecting. These attributes are recognised by this code pattern, never by name.
"""

import ast
import functools
import inspect
from collections.abc import Iterator, Sequence
from types import ModuleType

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@functools.cache
def once_flags(module: ModuleType) -> set[str]:
    """Returns the names that a function of the module assigns only while they are false or None."""
    try:
        tree = ast.parse(inspect.getsource(module))
    except (OSError, TypeError, SyntaxError):
        return set()
    functions = [node for node in ast.walk(tree) if isinstance(node, _Function)]
    by_name = {function.name: function for function in functions}
    flags = set()
    for function in functions:
        for name, statements in _guarded(function):
            calls = [n for s in statements for n in ast.walk(s) if isinstance(n, ast.Call)]
            helpers = filter(None, (by_name.get(_name_of(call.func)) for call in calls))
            if name in _assigned(function, statements) or any(
                name in _assigned(helper, helper.body) for helper in helpers
            ):
                flags.add(name)
    return flags


def _guarded(function: _Function) -> Iterator[tuple[str, Sequence[ast.stmt]]]:
    """Yields each tested name, with the statements that run only while it is false or None."""
    for node in ast.walk(function):
        match node:
            case ast.If(
                ast.UnaryOp(ast.Not(), tested) | ast.Compare(tested, [ast.Is()], [ast.Constant()])
            ):
                yield _name_of(tested), node.body
            case ast.If(
                ast.Compare(tested, [ast.IsNot() | ast.Gt()], [ast.Constant()]) | tested,
                [*_, ast.Return() | ast.Raise()],
            ):
                yield _name_of(tested), [s for s in function.body if s.lineno > node.lineno]


def _assigned(function: _Function, statements: Sequence[ast.stmt]) -> Iterator[str]:
    """Yields the globals and class attributes that the statements assign.

    An assignment from one of the function's arguments is skipped. That value is a setting, which
    another process could not recreate.
    """
    shared = {n for node in ast.walk(function) if isinstance(node, ast.Global) for n in node.names}
    arguments = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    for node in (node for statement in statements for node in ast.walk(statement)):
        match node:
            case ast.Assign(targets, value):
                pass
            case ast.AugAssign(target, _, value):
                targets = [target]
            case _:
                continue
        used = {part.id for part in ast.walk(value) if isinstance(part, ast.Name)}
        for each in targets if not used & (arguments - {"self", "cls"}) else ():
            is_class_attribute = isinstance(each, ast.Attribute) and _name_of(each.value) != "self"
            if is_class_attribute or _name_of(each) in shared:
                yield _name_of(each)


def _name_of(node: ast.expr) -> str:
    return getattr(node, "id", None) or getattr(node, "attr", "")
