"""A hash of what a reward or an environment says: its code, and the helpers and values that it reads.

Comments, layout and the version of Python are left out, and so is state: whatever the code itself changes as it runs,
such as a counter or a cache. The kit and libraries count by name, so that an upgrade parts no run from its checkpoints.
"""

import ast
import dis
import hashlib
import inspect
import json
import linecache
import math
import re
import sys
from collections.abc import Iterator, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import lru_cache, partial
from pathlib import PurePath
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

from kit.core.redaction import is_credential

DEEPEST = 24
MOST_ITEMS = 10**6
_PLAIN = str | int | float | None
_KNOWN_BY_REPR = bytes | range | re.Pattern | PurePath | Decimal | Fraction | Enum
_MUTATORS = re.compile(r"(append|extend|pop)(left|item)?|add|insert|update|setdefault|remove|discard|clear|put")
# A container that was once empty is a log or a cache, however it is filled. Held here, it keeps its id.
_once_empty: dict[int, Any] = {}


class Reading:
    """Of some code: its `digest`, the `source` of the user's own functions, and the names of their `state`."""

    def __init__(self, code: Any) -> None:
        self.source: list[str] = []
        # An attribute is listed as ".name".
        self.state: set[str] = set()
        self._seen: dict[int, Any] = {}
        # The first pass finds the state, which the second leaves out.
        self._read(code, DEEPEST)
        self._seen.clear()
        self.digest = hashlib.sha256(json.dumps(self._read(code, DEEPEST)).encode()).hexdigest()[:16]

    def _read(self, value: Any, depth: int) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if not depth or inspect.ismodule(value):
            return None
        read = partial(self._read, depth=depth - 1)
        if isinstance(value, _KNOWN_BY_REPR):
            return [value.pattern, value.flags] if isinstance(value, re.Pattern) else repr(value)
        if isinstance(value, dict):
            return [[read(key), read(item)] for key, item in value.items() if not _is_header(key, item)]
        if isinstance(value, list | tuple):
            return list(map(read, value))
        if isinstance(value, set | frozenset):
            return sorted(json.dumps(read(item)) for item in value)
        if isinstance(value, partial):
            return [read(value.func), read(value.args), self._named(value.keywords, depth)]
        if inspect.ismethod(value):
            return read([value.__func__, value.__self__])
        if isinstance(value, staticmethod | classmethod | property):
            return read(value.fget if isinstance(value, property) else value.__func__)
        if id(value) in self._seen:
            return None
        self._seen[id(value)] = value
        if inspect.isfunction(value):
            return self._function(value, depth)
        return self._class(value, depth) if inspect.isclass(value) else self._instance(value, depth)

    def _named(self, values: Mapping[str, Any], depth: int, prefix: str = "") -> list[Any]:
        _once_empty.update({id(own): own for own in values.values() if isinstance(own, list | dict | set) and not own})
        return [
            [name, self._read(value, depth - 1)]
            for name, value in sorted(values.items())
            # A renewed key is no new setting.
            if not (
                is_credential(name, value) or prefix + name.rpartition(".")[2] in self.state or id(value) in _once_empty
            )
        ]

    def _function(self, function: FunctionType, depth: int) -> Any:
        code, author = function.__code__, _author(function.__globals__.get("__name__"))
        values = dict(inspect.getclosurevars(function).nonlocals)
        if author == "library":
            wrapped = self._read(getattr(function, "__wrapped__", None), depth - 1)
            return [function.__name__, wrapped, self._named(_plain(values), depth)]
        trees = _definitions(function)
        defaults = _defaults(function)
        own_variables = {name for own in _nested(code) for name in own.co_varnames} - defaults.keys()
        self.state |= {name for tree in trees for name in _changed_in(tree)} - own_variables
        self.state |= set(_operands(code, "STORE_GLOBAL"))
        self.state |= set(_operands(code, "STORE_DEREF")) & set(code.co_freevars)
        if author == "kit":
            return [function.__name__, self._named(values, depth)]
        names = {name for own in _nested(code) for name in own.co_names}
        values |= defaults | {name: function.__globals__.get(name) for name in _operands(code, "LOAD_GLOBAL")}
        for name, module in list(values.items()):
            values |= _members(name, module, names)
        constants = [repr(own) for part in _nested(code) for own in part.co_consts if isinstance(own, _PLAIN)]
        # What `exec` or a dataclass made has no source.
        self.source.append(words := "\n".join(map(ast.unparse, trees)) or " ".join(sorted({*names, *constants})))
        return [words, self._named(values, depth)]

    def _class(self, kind: type, depth: int) -> Any:
        members = {
            name: member
            for base in reversed(kind.__mro__)
            if _author(base.__module__) == "user"
            for name, member in vars(base).items()
            if not name.startswith("__") or name in ("__init__", "__post_init__", "__call__")
        }
        return [kind.__name__, self._named(members, depth, ".")]

    def _instance(self, value: Any, depth: int) -> Any:
        kind, attributes = self._read(type(value), depth - 1), getattr(value, "__dict__", {})
        package, author = type(value).__module__.partition(".")[0], _author(type(value).__module__)
        if package in ("numpy", "pandas", "torch") and hasattr(value, "__array__"):
            return self._read(_items(value), depth - 1)
        if package == "jsonschema":
            return self._read(getattr(value, "schema", None), depth - 1)
        if "__wrapped__" in attributes:
            return self._read(attributes["__wrapped__"], depth - 1)
        if author == "kit":
            # Its plain settings and the user's functions, and not the server or the pool behind them.
            for method in filter(inspect.isfunction, vars(type(value)).values()):
                self.state |= {name for tree in _definitions(method) for name in _changed_in(tree) if name[0] == "."}
            attributes = _plain(attributes) | {name: own for name, own in attributes.items() if _is_users(own)}
        elif author == "library" and not isinstance(value, SimpleNamespace) and package != "argparse":
            # One that is called may be a reward with settings. Any other is a client, a lock or a progress bar.
            attributes = _plain(attributes) if callable(value) else {}
        return [kind, self._named(attributes, depth, ".")]


def code_digest(code: Any) -> str:
    return Reading(code).digest


def _author(module: str | None) -> str:
    package = (module or "").partition(".")[0]
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    if package == "kit":
        return "kit"
    return "library" if package in sys.stdlib_module_names or re.search(r"(site|dist)-packages", file) else "user"


def _is_users(value: Any) -> bool:
    return inspect.isfunction(value) and _author(value.__globals__.get("__name__")) == "user"


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: own for name, own in values.items() if isinstance(own, _PLAIN) and not name.startswith("_")}


def _is_header(key: Any, value: Any) -> bool:
    return isinstance(key, str) and key.lower().endswith(("authorization", "key")) and is_credential(key, value)


def _items(array: Any) -> Any:
    if math.prod(array.shape) > MOST_ITEMS:
        return list(array.shape)
    return array.to_dict() if hasattr(array, "to_dict") else array.tolist()


def _members(name: str, module: Any, used: set[str]) -> dict[str, Any]:
    """What is used of a module of the user's own, such as `helpers.is_right`."""
    if not inspect.ismodule(module) or _author(module.__name__) != "user" or name.count(".") > 3:
        return {}
    found = {f"{name}.{own}": vars(module)[own] for own in used & vars(module).keys()}
    return found | {key: item for path, own in found.items() for key, item in _members(path, own, used).items()}


def _defaults(function: FunctionType) -> dict[str, Any]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return {own.name: own.default for own in parameters if own.default is not own.empty}


def _nested(code: CodeType) -> Iterator[CodeType]:
    """Comprehensions and inner functions have code of their own."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _operands(code: CodeType, operation: str) -> list[str]:
    return [step.argval for own in _nested(code) for step in dis.get_instructions(own) if step.opname == operation]


def _definitions(function: FunctionType) -> list[ast.AST]:
    """Its syntax tree. Of lambdas, that is each one on its line."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    by_line = _functions_in("".join(linecache.getlines(code.co_filename, function.__globals__)))
    return [node for node in by_line.get(code.co_firstlineno, []) if getattr(node, "name", "<lambda>") == code.co_name]


@lru_cache(maxsize=64)
def _functions_in(source: str) -> dict[int, list[ast.AST]]:
    by_line: dict[int, list[ast.AST]] = {}
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:
        return {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
            by_line.setdefault([*getattr(node, "decorator_list", []), node][0].lineno, []).append(node)
    return by_line


def _changed_in(function: ast.AST) -> Iterator[str]:
    """The variables that it changes in place, and the attributes that it sets, unless it is a constructor."""
    constructs = getattr(function, "name", "") in ("__init__", "__post_init__")
    for node in ast.walk(function):
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            target: ast.expr = node
        elif (
            isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _MUTATORS.fullmatch(node.func.attr)
        ):
            target = node.func.value
        else:
            continue
        while isinstance(target, ast.Subscript):
            target = target.value
        if isinstance(target, ast.Name):
            yield target.id
        elif isinstance(target, ast.Attribute) and not (constructs and ast.unparse(target.value) == "self"):
            yield f".{target.attr}"
