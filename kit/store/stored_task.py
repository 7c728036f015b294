"""Keeping a task in its run folder: by name where it has one, else as rows and references. Code is never pickled."""

import importlib
from collections.abc import Callable
from functools import reduce
from typing import Any

from kit.core.errors import KitError
from kit.envs.identity import code_digest
from kit.envs.task import SPLITS, Task
from kit.store.folder import RunFolder

_PLAIN_FIELDS = (
    "name",
    "grammar",
    "stop",
    "max_context",
    "images",
    "model",
    "max_turns",
    "max_new_tokens",
    "prompt_tokens",
    "episode_tokens",
    "shuffle",
)


def store_task(task: Task, folder: RunFolder) -> dict[str, Any]:
    """The task's entry in run.json."""
    entry = {name: getattr(task, name) for name in _PLAIN_FIELDS}
    if callable(task.grammar):
        entry |= {"grammar": None, "grammar_function": _reference(task.grammar)}
    entry["concurrency"] = task.open_at_once()
    if task.source:
        return entry | {"source": task.source}
    for split in SPLITS:
        folder.write(f"rows/{split}.jsonl", getattr(task, split))
    if task.scorer is None:
        return entry | {"env": _reference(task.make_env)}
    rewards = {name: [_reference(call), task.scorer.weights[name]] for name, call in task.scorer.functions.items()}
    success = task.outcome and _reference(*task.outcome.functions.values())
    return entry | {"rewards": rewards, "success": success}


def restore_task(entry: dict[str, Any], folder: RunFolder, rebuild: Callable[[dict[str, Any]], Task]) -> Task:
    """`rebuild` makes a task from its `source`."""
    if "source" in entry:
        return rebuild(entry["source"])
    train, dev, test = (folder.with_whole_paths(folder.read(f"rows/{split}.jsonl")) for split in SPLITS)
    rewards = {name: (_follow(call), weight) for name, (call, weight) in entry.get("rewards", {}).items()}
    calls: dict[str, Any] = {name: _follow(entry[name]) for name in ("env", "success") if entry.get(name)}
    if "grammar_function" in entry:
        calls["grammar"] = _follow(entry["grammar_function"])
    fields = {name: entry[name] for name in (*_PLAIN_FIELDS, "concurrency") if name in entry}
    return Task(train, rewards or None, dev=dev, test=test, **fields | calls)


def _reference(call: Any) -> dict[str, str]:
    named = call if hasattr(call, "__qualname__") else type(call)
    return {"module": named.__module__, "name": named.__qualname__, "code": code_digest(call)}


def _follow(reference: dict[str, str]) -> Callable[..., Any]:
    try:
        found: Any = reduce(getattr, reference["name"].split("."), importlib.import_module(reference["module"]))
        if code_digest(found) == reference["code"]:
            return found
    except (ImportError, AttributeError):
        pass

    # The rows are still worth having, so the refusal waits until the code is needed.
    def missing(completions: Any = None) -> Any:
        raise KitError(
            f"This run's task used {reference['name']} of {reference['module']}, which is not here as it was. "
            "Open the run with kit.Run.open(folder, task=task), or on the command line add --task file.py:name."
        )

    return missing
