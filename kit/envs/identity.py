"""Whether two calls mean the same run. Code and rows are kept as hashes, so that a key inside them is never stored."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kit.core.images import as_json
from kit.envs.code_digest import code_digest
from kit.envs.task import Task

# What `accept_changes` lets through: code that was mended, as opposed to another task.
CODE = ("rewards", "success", "environment")
# In a stored identity, what the release that wrote it did not record in a form that can be compared.
UNKNOWN = "unknown"
_HASHED = (
    *CODE,
    "rows",
    "demonstrations",
    "grammar",
    "the task's settings",
    "the model's files",
    "the adapter's files",
)
_MODEL_FILES = ("*.safetensors", "pytorch_model*.bin", "*config.json", "tokenizer.json", "*.jinja", "adapter/adapter_*")
PAGE, MOST_PAGES = 4096, 4096


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_as_json).encode()).hexdigest()[:16]


def task_identity(task: Task) -> dict[str, Any]:
    return {
        "task": task.name,
        "rows": rows_digest(task),
        "demonstrations": digest(task.demonstrations) if task.demonstrations else None,
        "rewards": code_digest(task.scorer and [task.scorer.functions, task.scorer.weights]),
        "success": code_digest(task.outcome and task.outcome.functions),
        "environment": code_digest(environment_of(task)),
        "grammar": code_digest(task.grammar) if callable(task.grammar) else digest(task.grammar),
        "stop": list(task.stop) or None,
        "max_context": task.max_context,
        "max_turns": task.max_turns,
        "max_new_tokens": task.max_new_tokens,
        "the task's settings": digest({k: v for k, v in task.settings.items() if k not in ("model", "output_dir")}),
    }


def environment_of(task: Task) -> Any:
    return [task.toolbox.functions, task.toolbox.factories] if task.toolbox else task.make_env


def files_digest(name: str | None) -> str | None:
    """Of a local model or adapter, which may be saved again under the same name. A Hub model has a revision."""
    if not name or not Path(name).is_dir():
        return None
    hashed = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in Path(name).glob(pattern)):
        size = path.stat().st_size
        with path.open("rb") as file:
            # Evenly spaced pages, as gigabytes would take a minute and training moves every layer.
            for start in range(0, size, max(PAGE, size // MOST_PAGES)):
                file.seek(start)
                hashed.update(file.read(PAGE))
    return hashed.hexdigest()[:16]


def rows_digest(task: Task) -> str:
    return digest([task.train, task.dev, task.test, task.shuffle])


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    now = json.loads(json.dumps(now, default=str))
    return [
        name if name in _HASHED else f"{name} (was {before.get(name, 'unset')}, now {now.get(name, 'unset')})"
        for name in sorted(before.keys() | now.keys())
        if before.get(name) not in (now.get(name), UNKNOWN)
    ]


def _as_json(value: Any) -> Any:
    # A row may hold its own tools, and a function's repr has its address.
    return code_digest(value) if callable(value) else as_json(value)
