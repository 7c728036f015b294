"""Keeping a task in its run folder: by name where it has one, else as rows and references. Code is never pickled."""

import importlib
from collections.abc import Callable
from functools import reduce
from typing import Any

from kit.core.errors import KitError
from kit.core.redaction import HIDDEN
from kit.envs.code_digest import code_digest
from kit.envs.identity import CODE, UNKNOWN, digest, rows_digest, task_identity
from kit.envs.rescoring import share_rescored
from kit.envs.task import SPLITS, Task
from kit.envs.tools import own_reward
from kit.store.folder import EPISODES, RunFolder
from kit.store.migration import with_first_splits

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
    "timeout",
    "split_by",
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
    if task.toolbox:
        entry["tools"] = {key: _reference(call) for key, call in task.toolbox.functions.items()}
        entry["environment_factory"] = {name: _reference(call) for name, call in task.toolbox.factories.items()}
    elif not task.one_turn:
        entry["env"] = _reference(task.make_env)
    if scorer := task.scorer:
        # A factory's `get_reward` comes back with its class.
        given = {name: call for name, call in scorer.functions.items() if getattr(call, "func", None) is not own_reward}
        entry["rewards"] = {name: [_reference(call), scorer.weights[name]] for name, call in given.items()}
    return entry | {"success": task.outcome and _reference(*task.outcome.functions.values())}


def restore_task(folder: RunFolder, rebuild: Callable[[dict[str, Any]], Task]) -> Task:
    """`rebuild` makes a task from its `source`."""
    entry = (info := folder.info())["task"]
    if "source" in entry:
        # A key was not stored, so its argument is left to the builder's default.
        arguments = {name: own for name, own in entry["source"]["arguments"].items() if own != HIDDEN}
        return with_own_splits(rebuild(entry["source"] | {"arguments": arguments}), info)
    train, dev, test = (folder.with_whole_paths(folder.read(f"rows/{split}.jsonl")) for split in SPLITS)
    rewards = {name: (_follow(call), weight) for name, (call, weight) in entry.get("rewards", {}).items()}
    calls: dict[str, Any] = {name: _follow(entry[name]) for name in ("env", "success") if entry.get(name)}
    if "grammar_function" in entry:
        calls["grammar"] = _follow(entry["grammar_function"])
    for kind in ("tools", "environment_factory"):
        calls[kind] = {name: _follow(call, needed=True) for name, call in entry.get(kind, {}).items()} or None
    fields = {name: entry[name] for name in (*_PLAIN_FIELDS, "concurrency") if name in entry}
    task = Task(train, rewards or None, dev=dev, test=test, **fields | calls)
    # A new task drops any row that repeats a held-out problem. This one trained on them all.
    task.train = train
    return task


def with_own_splits(task: Task, info: dict[str, Any]) -> Task:
    """The task with its rows split as the run had them, where an earlier release split the same rows otherwise."""
    if info["identity"]["rows"] in (UNKNOWN, rows_digest(task)):
        return task
    earlier = with_first_splits(task)
    return earlier if rows_digest(earlier) == info["identity"]["rows"] else task


def level_trained(task: Task, info: dict[str, Any]) -> Task:
    """The task, or the one that stood in for it because the run's model is small."""
    return task.small() if task.small and info["plan"]["preset"] == "small" else task


def holds_out_the_same(task: Task, folder: RunFolder) -> bool:
    if rows_digest(task) == folder.info()["identity"]["rows"]:
        return True
    scored = folder.read("evals/base.jsonl") + folder.read("evals/trained.jsonl")
    return set(map(digest, folder.as_stored(task.test))) == {digest(record["row"]) for record in scored}


def changed_task(info: dict[str, Any]) -> str | None:
    """What has become of a built-in task that is no longer the one that the run trained on."""
    task = info["task"]
    return task.get("changed") and f"{task['name']} has changed since this run's release: {task['changed']}"


def base_is_current(task: Task, folder: RunFolder) -> bool:
    """Whether the stored scores of the untrained model are whole, and by this task's code."""
    before, now = folder.info()["identity"], task_identity(task)
    # A task that stood in for another has no hashes of its own.
    edited = before["task"] == task.name and any(before[name] not in (UNKNOWN, now[name]) for name in CODE)
    scored = [record["row"] for record in folder.read("evals/base.jsonl")]
    return not edited and scored == folder.as_stored(task.test) and not scores_otherwise(task, folder)


def scores_otherwise(task: Task, folder: RunFolder) -> bool:
    """Whether the task has stopped giving the run's episodes the scores that they were stored with."""
    info = folder.info()
    logged = [record for record in folder.read(EPISODES) if record["step"] > info.get("mended_at", 0)]
    records = folder.read("evals/base.jsonl") + folder.read("evals/trained.jsonl") + logged
    # Where the code's hash is known and the same, a few odd scores are more likely a flaky reward than an edit.
    tolerated = 0.0 if info["identity"]["rewards"] == UNKNOWN else 0.05 if task.one_turn else 0.2
    return share_rescored(task, records) > tolerated


def _reference(call: Any) -> dict[str, str]:
    named = call if hasattr(call, "__qualname__") else type(call)
    return {"module": named.__module__, "name": named.__qualname__, "code": code_digest(call)}


def _follow(reference: dict[str, str], needed: bool = False) -> Callable[..., Any]:
    try:
        found: Any = reduce(getattr, reference["name"].split("."), importlib.import_module(reference["module"]))
        if reference["code"] in (UNKNOWN, code_digest(found)):
            return found
    except (ImportError, AttributeError):
        pass

    # The rows are still worth having, so the refusal waits until the code is needed.
    def missing(completions: Any = None) -> Any:
        raise KitError(
            f"This run's task used {reference['name']} of {reference['module']}, which is not here as it was. "
            "Open the run with kit.Run.open(folder, task=task), or on the command line add --task file.py:name."
        )

    return missing() if needed else missing
