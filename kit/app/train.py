"""`kit.train`: settle what was asked, and where its run lives."""

from pathlib import Path
from typing import Any

from kit.app.calls import Call
from kit.app.run import Run
from kit.core.failures import frees_the_gpu
from kit.core.secrets import find_token
from kit.engine.parallel.starting import launched
from kit.engine.plans import Plan
from kit.envs.task import Task
from kit.store.folder import RunFolder
from kit.training.hooks import Hooks
from kit.training.resolve import request_of
from kit.training.resuming import default_folder


@frees_the_gpu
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
    steps, minutes: how long to train. Given both, whichever ends first. More steps in a named folder extend its run.
    config: a dict of TRL's options, laid over the plan, or a whole `GRPOConfig`.
    check: run the preflight first, and stop if training cannot work.
    accept_changes: resume in `output_dir` although the code of the rewards or the environment was edited.
    mirror: a folder, or "hf://user/name", that keeps a copy of the run for when this machine is gone.
    push: a Hub repo for the merged model. Access is checked before training.
    hooks: an object or a dict with any of `on_model_loaded(model, processor)`, `on_before_collect(task_id, env)`,
        `on_rollout_complete(rollout, index)` and `on_step_complete(step, rollouts, metrics)`; or a list of them.
    options: any field of `kit.training.config.Options`, such as `warm_start`, `guidance`, `thinking`,
        `chat_template`, `adapter` and `gpus`; or any of the plan's.
    """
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
    call = Call(request, folder, hooks, mirror, check, accept_changes)
    call.train(merging=bool(push))
    run = Run.open(folder.path, task)
    run._call = call
    if push:
        run.push(push)
    return run
