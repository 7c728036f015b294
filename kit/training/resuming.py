"""Whether a call goes on with the run that is in its folder, or in its mirror."""

import os
import shutil
from typing import TYPE_CHECKING, Any

from kit.core.errors import KitError, say
from kit.envs.identity import CODE, changes, task_identity
from kit.store.folder import RunFolder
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


def identity_of(request: Request) -> dict[str, Any]:
    asked = {"model": request.model, "seed": 0} | request.options | {"config": request.config}
    return task_identity(request.task) | _binding(asked)


def earlier_run(folder: RunFolder, identity: dict[str, Any], accept_changes: bool) -> dict[str, Any] | None:
    """Its run.json, or None where training starts afresh."""
    if not folder.holds_a_run():
        if any(not name.startswith(".") and name not in ("rows", "images") for name in os.listdir(folder.path)):
            raise KitError(f"{folder.path} holds files that are no run's. Choose a new or empty output_dir.")
        return None
    info = folder.info()
    if not (changed := _refused_changes(info, identity, accept_changes)):
        return info
    if "total_steps" not in info:
        # It was refused or killed before its first step, so there is nothing to keep.
        for name in ("evals", "tensorboard"):
            shutil.rmtree(folder.path / name, ignore_errors=True)
        return None
    raise KitError(
        f"{folder.path} holds a run with other settings: {'; '.join(changed)}. "
        "Put them back to resume it, or choose another output_dir for a new run."
        + " To go on with mended code, pass accept_changes=True."
        * (set(changed) <= set(CODE))
    )


def restored(target: Any, folder: RunFolder, identity: dict[str, Any], accept_changes: bool) -> "Mirror | None":
    """The mirror, once an empty folder has been filled from it."""
    if not target:
        return None
    from kit.store.mirrors import open_mirror

    mirror = open_mirror(str(target))
    mirror.check()
    if mirror.restore(folder.path):
        if changed := _refused_changes(folder.info(), identity, accept_changes):
            # The folder was empty a moment ago, and the mirror still has all of this.
            for path in folder.path.glob("[!.]*"):
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise KitError(
                f"The mirror {target} holds a run with other settings: {'; '.join(changed)}. "
                "Put them back to resume it, or give the new run a mirror of its own."
            )
        say(f"Restored the run from {target}.")
    return mirror


def _binding(asked: dict[str, Any]) -> dict[str, Any]:
    flat = asked | {f"config.{name}": value for name, value in asked["config"].items()}
    return {name: value for name, value in flat.items() if name != "config" and not name.startswith(FREE_TO_CHANGE)}


def _refused_changes(info: dict[str, Any], identity: dict[str, Any], accept_changes: bool) -> list[str]:
    before = {name: value for name, value in info["identity"].items() if not name.startswith(FREE_TO_CHANGE)}
    # To name what the run chose for itself, as its config.yaml does, changes nothing.
    for name, value in _binding(config_file.of_run(info)).items():
        if before.get(name) is None and identity.get(name) is not None:
            before[name] = value
    return [change for change in changes(before, identity) if not (accept_changes and change in CODE)]
