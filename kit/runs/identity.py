"""Whether two calls mean the same run. Code and rows are kept as hashes, so that a key inside them is never stored."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

from kit.task import Task

_PLAIN = (str, int, float, bool, type(None))


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def task_identity(task: Task) -> dict[str, Any]:
    return {
        "task": task.name,
        "rows": digest([task.train, task.dev, task.test, task.shuffle]),
        "rewards": code_digest(task.scorer and [task.scorer.functions, task.scorer.weights]),
        "success": code_digest(task.outcome and task.outcome.functions),
        "environment": code_digest(task.make_env),
        "grammar": digest(task.grammar),
        "max_turns": task.max_turns,
        "max_new_tokens": task.max_new_tokens,
        "the task's settings": digest(task.settings),
    }


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    now = json.loads(json.dumps(now, default=str))
    hashed = ("rows", "rewards", "success", "environment", "grammar", "the task's settings")
    return [
        name if name in hashed else f"{name} (was {before.get(name, 'unset')}, now {now.get(name, 'unset')})"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def code_digest(value: Any) -> str:
    return digest(_essence(value, depth=4))


def _essence(value: Any, depth: int) -> Any:
    """What a function or a class says, apart from its comments, its layout and the version of Python."""
    if isinstance(value, _PLAIN) or not depth:
        return value if isinstance(value, _PLAIN) else None
    if isinstance(value, partial):
        return _essence([value.func, value.args, value.keywords], depth)
    if isinstance(value, Mapping):
        return {str(key): _essence(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_essence(item, depth) for item in value]
    if inspect.ismethod(value):
        return _essence(value.__func__, depth)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        return _essence(type(value), depth - 1)
    # A closure's lists and dicts are as often its state as its settings, so only plain values count.
    cells = [cell.cell_contents for cell in getattr(value, "__closure__", None) or ()]
    closed_over = [_essence(cell, depth - 1) for cell in cells if isinstance(cell, _PLAIN) or callable(cell)]
    if value.__module__.split(".")[0] in ("kit", "builtins"):
        # An upgrade of the kit must not part a run from its checkpoints.
        return [value.__name__, closed_over]
    if inspect.isclass(value):
        return {name: _essence(member, depth - 1) for name, member in inspect.getmembers(value, inspect.isfunction)}
    return [_words(value), closed_over]


def _words(function: Any) -> Any:
    import ast
    import textwrap

    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):
        code = function.__code__
        return [code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType | frozenset)]]
