"""`kit.train`: settle what was asked, make sure that nothing will be lost or overwritten, and run the job."""

import gc
import os
import re
import shutil
import sys
import time
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.doctor import versions
from kit.errors import KitError, say
from kit.hardware import GIB
from kit.planning import Plan
from kit.runs.folder import RunFolder
from kit.runs.identity import CODE, changes, digest, task_identity
from kit.runs.run import Run
from kit.runs.stored_task import store_task
from kit.shapes import read_shape
from kit.task import Task
from kit.training.hooks import Hooks
from kit.training.settings import Request, Settings

if TYPE_CHECKING:
    from kit.mirrors import Mirror

# These change how fast a step is taken, and not what it learns.
FREE_TO_CHANGE = ("pack_tokens", "cache_tokens", "keep_cache", "gradient_checkpointing", "fast_path", "unsloth")


def train(
    task: Task,
    model: str | Path | Plan | None = None,
    *,
    output_dir: str | Path | None = None,
    steps: int | None = None,
    minutes: float | None = None,
    seed: int | None = None,
    config: Any = None,
    check: bool = True,
    accept_changes: bool = False,
    mirror: str | Path | None = None,
    push: str | None = None,
    hooks: Any = None,
    **options: Any,
) -> Run:
    """Train a LoRA adapter with GRPO, scoring it on held-out rows before and after. Called again, it resumes.

    model: a Hub id, a folder or a plan. Left out, one that suits the hardware.
    output_dir: the run folder. Left out, one under `runs/` that is named after these settings.
    steps, minutes: how long to train. Given both, whichever ends first.
    config: a dict of TRL's options, laid over the plan, or a whole `GRPOConfig`.
    check: run the preflight first, and stop if training cannot work.
    accept_changes: resume in `output_dir` although the code of the rewards or the environment was edited.
    mirror: a folder, or "hf://user/name", that keeps a copy of the run for when this machine is gone.
    push: a Hub repo for the merged model. Access is checked before training.
    hooks: an object or a dict with any of `on_model_loaded(model, processor)`, `on_before_collect(task_id, env)`,
        `on_rollout_complete(rollout, index)` and `on_step_complete(step, rollouts, metrics)`; or a list of them.
    options: `adapter`, `warm_start`, `choice_entropy`, `format_weight`, `alpha`, `temperature_schedule`,
        `log_episodes`, or any of the plan's fields.
    """
    began = time.perf_counter()
    hooks = Hooks(hooks)
    request = Request.of(task, model, config, options | {"steps": steps, "minutes": minutes, "seed": seed})
    identity = task_identity(task) | {"model": request.model, "seed": 0} | request.options
    identity |= {f"config.{name}": value for name, value in request.config.items()}
    identity = {name: value for name, value in identity.items() if name not in FREE_TO_CHANGE}
    slug = re.sub(r"\W+", "-", task.name.split(" (")[0]).strip("-")
    named = config.get("output_dir") if isinstance(config, dict) else getattr(config, "output_dir", None)
    # A GRPOConfig that was given no folder names this one.
    named = None if named == "trainer_output" else named
    folder = RunFolder(output_dir or named or f"runs/{slug}-{digest(identity)[:6]}")
    if push:
        from kit.hub import check_access

        push = check_access(push)
    with folder.locked():
        earlier = _earlier_run(folder, identity, accept_changes)
        copy = _restored(mirror, folder, identity, accept_changes)
        try:
            earlier = earlier or _earlier_run(folder, identity, accept_changes)
            if earlier and earlier["status"] == "finished":
                say(f"{folder.path} is finished, and is not trained again.")
            else:
                settings = request.settle(earlier and earlier["plan"])
                say(str(settings.plan))
                _check_disk(settings, folder, merging=bool(push))
                _run_job(settings, folder, earlier, identity, check, copy, began, hooks)
        finally:
            _release_gpu()
            if copy and folder.holds_a_run():
                copy.send(folder.path)
                copy.close()
    run = Run.open(folder.path, task)
    if push:
        run.push(push)
    return run


def _restored(
    target: str | Path | None, folder: RunFolder, identity: dict[str, Any], accept_changes: bool
) -> "Mirror | None":
    if not target:
        return None
    from kit.mirrors import open_mirror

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


def _refused_changes(info: dict[str, Any], identity: dict[str, Any], accept_changes: bool) -> list[str]:
    return [change for change in changes(info["identity"], identity) if not (accept_changes and change in CODE)]


def _earlier_run(folder: RunFolder, identity: dict[str, Any], accept_changes: bool) -> dict[str, Any] | None:
    if not folder.holds_a_run():
        if any(not name.startswith(".") and name not in ("rows", "images") for name in os.listdir(folder.path)):
            raise KitError(f"{folder.path} holds files that are no run's. Choose a new or empty output_dir.")
        return None
    info = folder.info()
    if not (changed := _refused_changes(info, identity, accept_changes)):
        return info
    if "total_steps" not in info:
        # It was refused or killed before its first step, so there is nothing to keep.
        shutil.rmtree(folder.path / "evals", ignore_errors=True)
        return None
    raise KitError(
        f"{folder.path} holds a run with other settings: {'; '.join(changed)}. "
        "Put them back to resume it, or choose another output_dir for a new run."
        + " To go on with mended code, pass accept_changes=True."
        * (set(changed) <= set(CODE))
    )


def _check_disk(settings: Settings, folder: RunFolder, merging: bool) -> None:
    shape = read_shape(settings.plan.model)
    # Three checkpoints at once, each with the weights, the best weights and Adam's moments; and the adapter.
    needed = 13 * 4 * shape.adapter_parameters(settings.plan.lora_rank) + merging * shape.weight_bytes(2, False)
    free = shutil.disk_usage(folder.path).free
    if needed > free:
        raise KitError(
            f"This run needs about {needed / GIB:.1f} GiB in {folder.path}, whose disk has {free / GIB:.1f} free. "
            "Free some space, or choose an output_dir on another disk."
        )


def _run_job(
    settings: Settings,
    folder: RunFolder,
    earlier: dict[str, Any] | None,
    identity: dict[str, Any],
    check: bool,
    mirror: "Mirror | None",
    began: float,
    hooks: Hooks,
) -> None:
    from kit.models import import_stack, revision_of
    from kit.preflight.checks import check_task, check_with_model

    # The cheap half of the preflight comes before the download.
    checking = check and not (earlier and "total_steps" in earlier)
    report = check_task(settings.task).enforced() if checking else None
    import_stack(settings.plan)
    from kit.policy import Policy
    from kit.training.config import build_config
    from kit.training.job import Job

    args = build_config(settings.config, settings.plan, settings.task.max_new_tokens, folder.path)
    revision = earlier["revision"] if earlier else revision_of(settings.plan.model)
    policy = Policy(settings.plan, revision, settings.seed, args.chat_template_kwargs)
    if settings.adapter and not (earlier and "total_steps" in earlier):
        policy.load_adapter(settings.adapter)
    hooks("on_model_loaded", policy.model, policy.processor)
    job = Job(settings, args, policy, folder, mirror, began, hooks)
    if report is not None:
        say(str(check_with_model(report, job.collector, settings, args).enforced()))
    if not earlier:
        folder.update(
            id=uuid.uuid4().hex,
            status="running",
            model=settings.plan.model,
            revision=revision,
            task=store_task(settings.task, folder),
            identity=identity,
            settings=settings.record(),
            plan=asdict(settings.plan),
            versions=versions(),
        )
    elif changes(earlier["identity"], identity):
        folder.update(identity=identity, task=store_task(settings.task, folder))
    job.run()


def _release_gpu() -> None:
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
