"""From a call to its config. The later wins: the plan, the task's settings, TRL's options, the keywords."""

import copy
import datetime
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kit.core.errors import KitError, say
from kit.core.hardware import Hardware, detect
from kit.core.options import check_options, faults_in, refuse, unknown_names, without_none
from kit.engine.adapters import adapter_config
from kit.engine.parallel.starting import count_processes
from kit.engine.planning import AS_ASKED, OVERRIDES, plan, task_for
from kit.engine.plans import Plan
from kit.engine.shapes import located, read_shape
from kit.envs.task import Task
from kit.store.folder import RunFolder
from kit.training import trl_options
from kit.training.config import OPTIONS, Config
from kit.training.hooks import callback_faults
from kit.training.porting import ported
from kit.training.tracking import VARIABLES

# The choices that change what is learned, which a run keeps when it resumes on other hardware.
KEPT_ON_RESUME = ("load_in_4bit", "lora_rank", "group_size", "prompts_per_step", "image_side")
# In tokens. With less, most of a hybrid model's replies would be cut off before they answer.
ROOM_TO_THINK = 2048


@dataclass(frozen=True)
class Request:
    """The caller's own words, which alone say whether two calls mean the same run."""

    task: Task
    model: str | None
    config: dict[str, Any]
    options: dict[str, Any]
    # Given with a plan, which may be for a smaller card than this one.
    hardware: Hardware | None
    # A whole GRPOConfig takes nothing from the task's own config.
    whole_config: bool
    callbacks: tuple[Any, ...] = ()


def request_of(task: Task, model: str | Path | Plan | None, config: Any, options: dict[str, Any]) -> Request:
    if not isinstance(task, Task):
        raise KitError(f"The task is a {type(task).__name__}. Build one with kit.Task(...) or kit.tasks.")
    call = ported(trl_options.as_options(config), without_none(options))
    given, options, named = call.config, call.keywords, call.keywords.pop("model", None)
    hardware, model = None, model or named or task.settings.get("model")
    if isinstance(model, Plan):
        options, hardware, model = dict(model.overrides) | options, model.hardware, model.model
    if isinstance(options.get("chat_template"), Path):
        options["chat_template"] = str(options["chat_template"])
    if isinstance(options.get("adapter"), str | Path):
        options["adapter"] = located(options["adapter"])
    if faults := call.faults + callback_faults(call.callbacks) + _faults(options, given):
        # TRL's are otherwise checked once there is a plan, since Unsloth wants to be imported first.
        refuse(faults + trl_options.faults(given, task))
    if call.line:
        say(call.line)
    model, whole = located(model) if model else None, hasattr(config, "to_dict")
    return Request(task, model, given, options, hardware, whole, tuple(call.callbacks))


def resolve(request: Request, earlier: dict[str, Any] | None = None) -> Config:
    """`earlier` is the run.json of a run that resumes. Its settings then take the place of today's defaults."""
    from kit.engine.models import import_stack

    hardware, overrides = _room(request)
    task, model, given = request.task, request.model, request.config
    if earlier:
        model, overrides = earlier["plan"]["model"], kept_of(earlier["plan"]) | overrides
    elif "adapter" in request.options:
        adapter = adapter_config(request.options["adapter"])
        model, overrides = model or adapter["base_model_name_or_path"], {"lora_rank": adapter["r"]} | overrides
    model = model or plan(None, hardware, task, **overrides).model
    task = task_for(task, read_shape(model))
    defaults = earlier["settings"] if earlier else _task_defaults(task, request)
    trl = defaults.get("config", {}) | given
    task = _with_length(task, trl.get("max_completion_length"))
    chosen = plan(model, hardware, task, **overrides)
    if earlier:
        # What a resume keeps reaches the plan as overrides, though nobody may have asked for it.
        chosen = replace(chosen, reasons=tuple(why for why in chosen.reasons if not why.endswith(AS_ASKED)))
    import_stack(chosen)
    refuse(trl_options.faults(trl, task))
    from_trl = without_none({"seed": trl.get("seed"), "steps": max(trl.get("max_steps", 0), 0) or None})
    options = {name: value for name, value in (defaults | from_trl | request.options).items() if name in OPTIONS}
    if not earlier:
        options = _chosen_by_the_kit(task, chosen, options.get("adapter")) | options
    if options.get("choice_entropy") and task.grammar is None:
        raise KitError(
            "choice_entropy rewards variety where a grammar offers a choice, and this task has no grammar. "
            'Give it one, or use config={"entropy_coef": ...} for every token.'
        )
    options["config"] = trl | {"seed": options.get("seed", 0)}
    processes = count_processes(options.get("gpus"), chosen.device)
    args = trl_options.build(options["config"], chosen, task.max_new_tokens, processes)
    date = earlier.get("date") if earlier else datetime.date.today().isoformat()
    return Config(task=task, plan=chosen, trl=args, callbacks=request.callbacks, date=date, **options)


def with_longer_replies(config: Config, max_new_tokens: int) -> Config:
    """The one choice that needs the loaded model, and so comes late: how long its replies may be."""
    if max_new_tokens == config.task.max_new_tokens:
        return config
    trl = copy.copy(config.trl)
    trl.max_completion_length = max_new_tokens
    given = config.config | {"max_completion_length": max_new_tokens}
    return config.model_copy(update={"task": _with_length(config.task, max_new_tokens), "trl": trl, "config": given})


def kept_of(plan: dict[str, Any]) -> dict[str, Any]:
    """Of a stored plan. A model that reads only text has no image_side to give."""
    return {name: plan[name] for name in KEPT_ON_RESUME if name != "image_side" or plan.get(name)}


def _with_length(task: Task, max_new_tokens: Any) -> Task:
    if not isinstance(max_new_tokens, int) or max_new_tokens < 1:
        return task
    task = copy.copy(task)
    task.episode_tokens = max(1, task.episode_tokens * max_new_tokens // task.max_new_tokens)
    task.max_new_tokens = max_new_tokens
    if task.toolbox:
        task.episode_tokens = task.completion_tokens = max_new_tokens
    return task


def _chosen_by_the_kit(task: Task, chosen: Plan, adapter: str | None) -> dict[str, Any]:
    # A remote environment's expert is never played unasked. Under 1B, a task's settings are tuned for GRPO alone.
    supervises = bool(task.demonstrations) or not (task.is_remote or adapter or chosen.preset == "small")
    own = {
        "warm_start": None if supervises else 0,
        "guidance": not task.is_remote,
        "thinking": task.max_new_tokens >= ROOM_TO_THINK and task.grammar is None,
    }
    return own | (_prompting_of(adapter) if adapter else {})


def _prompting_of(adapter: str) -> dict[str, Any]:
    """An adapter goes on with the chat template that it was saved with, and a run's with its mode of thinking."""
    from kit.engine.sampling.templates import read_template

    run = run_behind(adapter)
    found = {"thinking": run.info()["settings"].get("thinking")} if run else {}
    with suppress(KitError):
        template = read_template(str(run.adapter) if run else adapter)
        found["chat_template"] = template if isinstance(template, str) else adapter
    return found


def run_behind(adapter: str) -> RunFolder | None:
    folders = RunFolder(adapter), RunFolder(Path(adapter).parent)
    return next((own for own in folders if own.holds_a_run() and adapter in (str(own.path), str(own.adapter))), None)


def _faults(options: dict[str, Any], trl: dict[str, Any]) -> list[str]:
    faults = faults_in(options, OPTIONS | OVERRIDES, "kit.train") + trl_options.size_faults(trl)
    if isinstance(options.get("tracking"), dict):
        faults += unknown_names(options["tracking"], VARIABLES, "tracking")
    if "temperature" in trl and "temperature_schedule" in options:
        faults.append("The config's temperature and temperature_schedule disagree. Give one.")
    for name, value in trl_options.plan_overrides(trl).items():
        if options.get(name, value) != value:
            faults.append(f"{name} is {options[name]}, and the config makes it {value}. Give one.")
    return faults


def _room(request: Request) -> tuple[Hardware, dict[str, Any]]:
    """The hardware to plan for, and the choices that the caller has taken from the plan."""
    hardware = Hardware("CPU") if request.config.get("use_cpu") else request.hardware or detect()
    if hardware.is_gpu and not detect().is_gpu:
        raise KitError(f"The plan is for a {hardware.name}, and this machine has no GPU. Plan again here.")
    if request.config.get("bf16") and hardware.is_gpu and not hardware.has_bfloat16:
        raise KitError(f"The config's bf16=True cannot be honoured: {hardware.name} has no bfloat16. Set fp16=True.")
    asked = {name: value for name, value in request.options.items() if name in OVERRIDES}
    return trl_options.room_for_vllm(request.config, hardware, trl_options.plan_overrides(request.config) | asked)


def _task_defaults(task: Task, request: Request) -> dict[str, Any]:
    """The task's settings, less those that the caller has settled in other words."""
    own = check_options(task.settings, OPTIONS | OVERRIDES | {"model": str, "output_dir": str}, "The task's settings")
    if request.whole_config:
        own["config"] = trl_options.defaults_of(own.get("config", {}))
    if "minutes" in request.options or "num_train_epochs" in request.config:
        own.pop("steps", None)
    if "adapter" in request.options:
        own.pop("warm_start", None)
    if "temperature" in request.config:
        own.pop("temperature_schedule", None)
    return own
