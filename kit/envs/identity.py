"""Whether two calls mean the same run. Code and rows are kept as hashes, so that a key inside them is never stored."""

import ast
import hashlib
import inspect
import json
import re
import sys
import textwrap
from collections.abc import Mapping
from functools import partial
from types import CodeType
from typing import Any

from kit.core.images import as_json
from kit.envs.task import Task

_PLAIN = (str, int, float, bool, type(None))
# A renewed key is no new setting.
_CREDENTIAL = re.compile(r"(api_?key|token|secret|password)$", re.I)


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=as_json).encode()).hexdigest()[:16]


def task_identity(task: Task) -> dict[str, Any]:
    return {
        "task": task.name,
        "rows": digest([task.train, task.dev, task.test, task.shuffle]),
        "rewards": code_digest(task.scorer and [task.scorer.functions, task.scorer.weights]),
        "success": code_digest(task.outcome and task.outcome.functions),
        "environment": code_digest(task.make_env),
        "grammar": code_digest(task.grammar) if callable(task.grammar) else digest(task.grammar),
        "stop": list(task.stop) or None,
        "max_context": task.max_context,
        "max_turns": task.max_turns,
        "max_new_tokens": task.max_new_tokens,
        "the task's settings": digest({k: v for k, v in task.settings.items() if k not in ("model", "output_dir")}),
    }


# What `accept_changes` lets through: code that was mended, as opposed to another task.
CODE = ("rewards", "success", "environment")


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    now = json.loads(json.dumps(now, default=str))
    hashed = (*CODE, "rows", "grammar", "the task's settings")
    return [
        name if name in hashed else f"{name} (was {before.get(name, 'unset')}, now {now.get(name, 'unset')})"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) != now.get(name)
    ]


def code_digest(value: Any) -> str:
    return digest(_essence(value, depth=4))


def _essence(value: Any, depth: int) -> Any:
    """What a function, a class or an object says, apart from its comments, its layout and the version of Python."""
    if isinstance(value, _PLAIN):
        return value
    if isinstance(value, re.Pattern):
        return value.pattern
    if isinstance(value, partial):
        return _essence([value.func, value.args, value.keywords], depth)
    if isinstance(value, Mapping):
        return {str(key): _essence(item, depth) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_essence(item, depth) for item in value]
    if not depth or inspect.ismodule(value):
        return None
    if inspect.ismethod(value):
        return _essence([value.__func__, value.__self__], depth - 1)
    if not (inspect.isfunction(value) or inspect.isclass(value)):
        # A validator of JSON is its schema.
        return [_essence(type(value), depth - 1), _settings(getattr(value, "__dict__", {}), 0), _schema(value)]
    library = "site-packages" in (getattr(sys.modules.get(value.__module__), "__file__", None) or "")
    ours = (value.__module__ or "").split(".")[0] == "kit"
    if inspect.isclass(value):
        # An upgrade of the kit or of a library must not part a run from its checkpoints.
        members = {
            k: v
            for base in value.__mro__[-2::-1]
            for k, v in vars(base).items()
            if not k.startswith("__") or callable(v)
        }
        return value.__name__ if ours or library or value.__module__ == "builtins" else _settings(members, depth - 1)
    seen = inspect.getclosurevars(value)
    if ours or library:
        return [value.__name__, _settings(seen.nonlocals, depth - 1)]
    return [_words(value), _settings({**seen.globals, **seen.nonlocals}, depth - 1)]


def _settings(names: Mapping[str, Any], depth: int) -> dict[str, Any]:
    """Those that look like settings. A list or a dict is as often a cache or a log, unless named as a constant."""
    return {
        name: _essence(value, depth)
        for name, value in names.items()
        if (name.isupper() or not isinstance(value, list | dict | set)) and not _CREDENTIAL.search(name)
    }


def _schema(value: Any) -> Any:
    return value.schema if type(value).__module__.startswith("jsonschema") else None


def _words(function: Any) -> Any:
    try:
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(function))))
    except (OSError, SyntaxError):
        code = function.__code__
        return [code.co_names, [c for c in code.co_consts if not isinstance(c, CodeType | frozenset)]]
