"""`kit.train`: settle what was asked, make sure that nothing will be lost or overwritten, and run the job."""

import shutil
import time
import uuid
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.app.doctor import versions
from kit.app.progress import watch
from kit.app.run import Run
from kit.core.errors import KitError, say
from kit.core.failures import free_gpu_on_error
from kit.core.hardware import GIB, release_memory, reusing_freed_memory
from kit.core.secrets import find_token
from kit.engine.parallel.starting import count_processes, launched, workers
from kit.engine.planning import Plan
from kit.engine.shapes import read_shape
from kit.envs.task import Task
from kit.store.folder import RunFolder
from kit.store.stored_task import store_task
from kit.training.config import Config
from kit.training.hooks import Hooks
from kit.training.resolve import request_of, resolve
from kit.training.resuming import as_stored, default_folder, earlier_run, identity_of, restored

if TYPE_CHECKING:
    from kit.store.mirrors import Mirror


@free_gpu_on_error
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
        `log_episodes`, `gpus` (how many of this machine's share each step), `tracking` (the `project`, `entity`
        and `group` for the config's `report_to`), or any of the plan's fields.
    """
    began = time.perf_counter()
    # Of a launcher's processes, only the main one goes beyond this line.
    launched()
    hooks = Hooks(hooks)
    request = request_of(task, model, config, options | {"steps": steps, "minutes": minutes, "seed": seed})
    named = config.get("output_dir") if isinstance(config, dict) else getattr(config, "output_dir", None)
    # A GRPOConfig that was given no folder names this one.
    named = None if named == "trainer_output" else named
    folder = RunFolder(output_dir or named or task.settings.get("output_dir") or default_folder(request))
    # Now, while the notebook's tab is awake to give it.
    find_token()
    if push:
        from kit.store.hub import check_access

        push = check_access(push)
    with folder.locked():
        earlier = earlier_run(folder, request, accept_changes)
        copy = restored(mirror, folder, request, accept_changes)
        try:
            earlier = earlier or earlier_run(folder, request, accept_changes)
            if earlier and earlier["status"] == "finished":
                say(f"{folder.path} is finished, and is not trained again.")
            else:
                identity, settled = identity_of(request), resolve(as_stored(request, earlier), earlier)
                say(str(settled.plan))
                _check_disk(settled, folder, merging=bool(push))
                _run_job(settled, folder, earlier, identity, check, copy, began, hooks)
        finally:
            release_memory()
            if copy and folder.holds_a_run():
                copy.send(folder.path)
                copy.close()
    run = Run.open(folder.path, task)
    if push:
        run.push(push)
    return run


def _check_disk(config: Config, folder: RunFolder, merging: bool) -> None:
    shape = read_shape(config.plan.model)
    # Three checkpoints at once, each with the weights, the best weights and Adam's moments; and the adapter.
    needed = 13 * 4 * shape.adapter_parameters(config.plan.lora_rank) + merging * shape.weight_bytes(2, False)
    free = shutil.disk_usage(folder.path).free
    if needed > free:
        raise KitError(
            f"This run needs about {needed / GIB:.1f} GiB in {folder.path}, whose disk has {free / GIB:.1f} free. "
            "Free some space, or choose an output_dir on another disk."
        )


def _run_job(
    config: Config,
    folder: RunFolder,
    earlier: dict[str, Any] | None,
    identity: dict[str, Any],
    check: bool,
    mirror: "Mirror | None",
    began: float,
    hooks: Hooks,
) -> None:
    from kit.engine.models import revision_of
    from kit.engine.parallel.shared import share
    from kit.training.budget import Budget
    from kit.training.job import Job
    from kit.training.preflight.checks import check_task, check_with_model, with_fitted_length

    begun = bool(earlier and "total_steps" in earlier)
    # The cheap half of the preflight comes before the download.
    report = check_task(config.task).enforced() if check and not begun else None
    config.task.check_columns()
    recipe = config.recipe(earlier["revision"] if earlier else revision_of(config.plan.model))
    with workers(count_processes(config.gpus, config.plan.device)) as team:
        policy = recipe.load()
        if team:
            share(policy, recipe, team)
            say(f"{team.size} processes share each step of {config.trl.generation_batch_size} episodes.")
        if config.adapter and not begun:
            policy.load_adapter(config.adapter)
        hooks("on_model_loaded", policy.model, policy.processor)
        if report is not None:
            with Budget(config, policy, began).enforced():
                config = with_fitted_length(config, policy)
                say(str(check_with_model(report, config, policy).enforced()))
        if not earlier:
            folder.update(
                id=uuid.uuid4().hex,
                status="running",
                model=config.plan.model,
                revision=recipe.revision,
                task=store_task(config.task, folder),
                identity=identity,
                settings=config.record(),
                plan=asdict(policy.plan),
                date=config.date,
                versions=versions(),
            )
        with nullcontext() if config.plan.hardware.is_gpu else reusing_freed_memory():
            Job(config, policy, folder, mirror, hooks, watch, began).run()
