"""Whether a call goes on with the run that is in its folder, or in its mirror."""

import math
import os
import re
import shutil
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.core.errors import KitError, say
from kit.core.redaction import redact
from kit.engine.planning import OVERRIDES
from kit.envs.identity import CODE, UNKNOWN, changes, digest, files_digest, rows_digest, task_identity
from kit.envs.task import Task
from kit.store.folder import RUN, RunFolder
from kit.store.stored_task import (
    base_is_current,
    changed_task,
    holds_out_the_same,
    level_trained,
    scores_otherwise,
    store_task,
    with_own_splits,
)
from kit.training import config_file
from kit.training.resolve import Request

if TYPE_CHECKING:
    from kit.store.mirrors import Mirror

# These change where and how fast a step is taken, or who hears of it, and not what it learns. By the name's start.
FREE_TO_CHANGE = (
    *("pack_tokens", "cache_tokens", "keep_cache", "gradient_checkpointing", "fast_path", "unsloth", "gpus"),
    *("tracking", "config.report_to", "config.project", "config.run_name", "config.trackio_"),
    *("config.use_vllm", "config.vllm_mode", "config.vllm_server_", "config.vllm_group_", "config.vllm_gpu_"),
    *("config.vllm_max_model_", "config.vllm_enable_sleep"),
)
RESCORED = "the scores that its stored episodes now get"
# What `accept_changes` lets through.
MENDABLE = {*CODE, RESCORED}


def identity_of(request: Request) -> dict[str, Any]:
    asked = {"model": request.model, "seed": 0} | request.options | {"config": request.config}
    files = {"the model's files": request.model, "the adapter's files": request.options.get("adapter")}
    return task_identity(request.task) | redact(_binding(asked)) | {k: files_digest(v) for k, v in files.items()}


def default_folder(request: Request) -> Path:
    """The folder under runs/ that holds this call's run, or else a new one."""
    slug = re.sub(r"\W+", "-", request.task.name.split(" (")[0]).strip("-")
    name, mendable = f"{slug}-{digest(identity_of(request))[:6]}", None
    for path in sorted(Path("runs").glob(f"{slug}-{'[0-9a-f]' * 6}*/{RUN}")):
        try:
            changed = _changes(folder := RunFolder(path.parent), request, most_added=0)
        except KitError:
            # Another call's folder may be damaged, or a newer kit's.
            if path.parent.name == name:
                raise
            continue
        if not changed:
            return path.parent
        if set(changed) <= MENDABLE and folder.info()["status"] != "finished":
            mendable = f"{path.parent} differs in {' and '.join(changed)}"
    if mendable:
        say(f"This is a new run: {mendable}. To go on with that one, give it as output_dir, with accept_changes=True.")
    names = (name + f"-{number}" * (number > 1) for number in count(1))
    return next(Path("runs", own) for own in names if not Path("runs", own, RUN).exists())


def earlier_run(folder: RunFolder, request: Request, accept_changes: bool) -> dict[str, Any] | None:
    """Its run.json, or None where training starts afresh."""
    if not folder.holds_a_run():
        if any(not name.startswith(".") and name not in ("rows", "images") for name in os.listdir(folder.path)):
            raise KitError(f"{folder.path} is not empty and has no {RUN}. Choose a new or empty output_dir.")
        return None
    info, changed = folder.info(), _changes(folder, request)
    if changed and "total_steps" not in info and not any(folder.path.glob("sft/checkpoints/step-*")):
        # It was refused or killed before its first step, so there is nothing to keep.
        for name in ("evals", "sft", "tensorboard"):
            shutil.rmtree(folder.path / name, ignore_errors=True)
        (folder.path / RUN).unlink()
        return None
    if refused := _refused(changed, accept_changes):
        raise KitError(
            f"{folder.path} holds a run with other settings: {'; '.join(refused)}. "
            + _remedy(info, refused, "choose another output_dir for a new run")
        )
    if changed and info["status"] == "finished":
        if not any(folder.path.glob("checkpoints/step-*")):
            raise KitError(f"{folder.path} has no checkpoint left. Score it by the new code with run.evaluate().")
        # Its result is by the old code, so it is finished again.
        folder.update(status="stopped", held_out=None)
    if changed or info["status"] != "finished" or raised_steps(request, info):
        _prepare(folder, as_stored(request, info), mended=bool(changed))
    return folder.info()


def as_stored(request: Request, info: dict[str, Any] | None) -> Request:
    """The call with the run's own splits."""
    return replace(request, task=with_own_splits(request.task, info)) if info else request


def raised_steps(request: Request, info: dict[str, Any]) -> int | None:
    """The call's number of steps, if that is more than the run was to take."""
    asked = request.options.get("steps") or request.config.get("max_steps", 0)
    # A run that ended early and was extended a little may still fall short of the call that made it.
    is_new = asked not in (info["identity"].get("steps"), info["identity"].get("config.max_steps"))
    return asked if "total_steps" in info and is_new and asked > _steps_of(info) else None


def request_behind(info: dict[str, Any], task: Task) -> Request:
    """What a stored run was asked for, beyond the settings that it keeps anyway."""
    overrides = {name: value for name, value in info["identity"].items() if name in OVERRIDES}
    return Request(task, info["model"], {}, overrides, None, whole_config=False)


def check_extensible(folder: RunFolder, task: Task) -> None:
    info = folder.info()
    if change := changed_task(info):
        raise KitError(f"{change}. {_remedy(info, [change], 'choose another output_dir for the new run')}")
    comparable = info["identity"]["task"] == task.name and info["identity"]["rows"] != UNKNOWN
    same_rows = rows_digest(task) == info["identity"]["rows"] if comparable else holds_out_the_same(task, folder)
    if not (same_rows and base_is_current(task, folder)):
        raise KitError(
            f"The task's {'code is' if same_rows else 'rows are'} no longer what {folder.path} was trained with. "
            "Put that back. If the task took a key, which is never stored, use kit.Run.open(folder, task=task). "
            "Or train on in a new run, with that folder as adapter=."
        )


def restored(target: Any, folder: RunFolder, request: Request, accept_changes: bool) -> "Mirror | None":
    """The mirror, once an empty folder has been filled from it."""
    if not target:
        return None
    from kit.store.mirrors import open_mirror

    mirror = open_mirror(str(target))
    mirror.check()
    if mirror.restore(folder.path):
        if refused := _refused(_changes(folder, request), accept_changes):
            remedy = _remedy(folder.info(), refused, "give the new run a mirror of its own")
            # The folder was empty a moment ago, and the mirror still has all of this.
            for path in folder.path.glob("[!.]*"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise KitError(f"The mirror {target} holds a run with other settings: {'; '.join(refused)}. {remedy}")
        say(f"Restored the run from {target}.")
    return mirror


def _changes(folder: RunFolder, request: Request, most_added: float = math.inf) -> list[str]:
    info = folder.info()
    if change := changed_task(info):
        return [change]
    request = as_stored(request, info)
    identity = identity_of(request)
    before = {name: value for name, value in info["identity"].items() if not name.startswith(FREE_TO_CHANGE)}
    # To name what the run chose for itself, as its config.yaml does, changes nothing.
    for name, value in _binding(config_file.of_run(info)).items():
        if before.get(name) is None and identity.get(name) is not None:
            before[name] = value
            before[f"the {name}'s files"] = identity.get(f"the {name}'s files")
    for name in ("steps", "config.max_steps"):
        # As many steps as it has been extended to are the same run, and more extend it.
        if "total_steps" in info and identity.get(name) and 0 <= identity[name] - _steps_of(info) <= most_added:
            before[name] = identity[name]
    if changed := changes(before, identity):
        return changed
    task = level_trained(request.task, info)
    if before["rows"] == UNKNOWN and not holds_out_the_same(task, folder):
        return ["rows"]
    return [RESCORED] * scores_otherwise(task, folder)


def _prepare(folder: RunFolder, request: Request, mended: bool) -> None:
    """Record the code that the run goes on with, and drop the scores that cannot be compared with those to come."""
    info, identity = folder.info(), identity_of(request)
    task, base = level_trained(request.task, info), "evals/base.jsonl"
    if mended:
        for name in ("base", "warm", "trained"):
            (folder.path / f"evals/{name}.jsonl").unlink(missing_ok=True)
        folder.update(mended_at=max((row["step"] for row in folder.read("metrics.jsonl")), default=0))
    for name in (base, "evals/warm.jsonl"):
        if not folder.is_whole(name) or len(folder.read(name)) < len(task.test):
            (folder.path / name).unlink(missing_ok=True)
    renewed = {name: identity[name] for name, own in info["identity"].items() if own == UNKNOWN or name in CODE}
    if not renewed.items() <= info["identity"].items():
        lengths = {name: info["task"][name] for name in ("max_new_tokens", "episode_tokens")}
        folder.update(identity=info["identity"] | renewed, task=store_task(task, folder) | lengths)


def _steps_of(info: dict[str, Any]) -> int:
    return info["settings"]["steps"] or info["total_steps"]


def _refused(changed: list[str], accept_changes: bool) -> list[str]:
    return [change for change in changed if not (accept_changes and change in MENDABLE)]


def _remedy(info: dict[str, Any], refused: list[str], otherwise: str) -> str:
    if changed_task(info):
        return f"It still opens and merges. To train on from it, pass its folder as adapter=, and {otherwise}."
    mending = " To go on with mended code, pass accept_changes=True." * (set(refused) <= MENDABLE)
    return f"Put them back to resume it, or {otherwise}.{mending}"


def _binding(asked: dict[str, Any]) -> dict[str, Any]:
    flat = asked | {f"config.{name}": value for name, value in asked["config"].items()}
    return {name: value for name, value in flat.items() if name != "config" and not name.startswith(FREE_TO_CHANGE)}
