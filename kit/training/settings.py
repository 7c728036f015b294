"""What one call of `train` asks for. The later wins: the plan, the task's settings, the config, the keywords."""

import copy
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kit.core.errors import KitError
from kit.core.hardware import Hardware, detect
from kit.core.options import check_names, check_options
from kit.engine.adapters import adapter_config
from kit.engine.planning import AS_ASKED, OVERRIDES, Plan, plan, task_for
from kit.engine.shapes import located, read_shape
from kit.envs.task import Task
from kit.training.advantages import ALPHA
from kit.training.config import as_options, check_trackers, check_vllm, plan_overrides, room_for_vllm, trl_defaults
from kit.training.schedule import Schedule, checked_schedule
from kit.training.tracking import VARIABLES

DEFAULT_STEPS = 150
TRAINING_OPTIONS = {
    "steps": int,
    "minutes": float,
    "seed": int,
    "warm_start": int,
    "choice_entropy": float,
    "format_weight": float,
    "alpha": float,
    "temperature_schedule": list,
    "adapter": str,
    "log_episodes": str,
    "gpus": int,
    "tracking": dict,
}
COMMON_TRL_OPTIONS = {"learning_rate", "beta", "temperature", "num_generations", "max_completion_length", "max_steps"}
# The choices that change what is learned, which a run keeps when it resumes on other hardware.
KEPT_ON_RESUME = ("load_in_4bit", "lora_rank", "group_size", "prompts_per_step", "image_side")
_TASK_OPTIONS = TRAINING_OPTIONS | OVERRIDES | {"config": dict, "model": str, "output_dir": str}


def kept_of(plan: dict[str, Any]) -> dict[str, Any]:
    """Of a stored plan. A model that reads only text has no image_side to give."""
    return {name: plan[name] for name in KEPT_ON_RESUME if name != "image_side" or plan.get(name)}


@dataclass(frozen=True)
class Settings:
    task: Task
    plan: Plan
    config: dict[str, Any]
    steps: int | None = None
    minutes: float | None = None
    seed: int = 0
    warm_start: int = 0
    choice_entropy: float = 0.0
    format_weight: float = 0.5
    alpha: float = ALPHA
    temperature_schedule: Schedule | None = None
    adapter: str | None = None
    log_episodes: str = "sample"
    gpus: int | None = None
    tracking: dict[str, str] | None = None

    def __post_init__(self) -> None:
        if self.alpha > 1:
            raise KitError(f"alpha is the episode's share of a turn's advantage, from 0 to 1, not {self.alpha}.")
        if self.log_episodes not in ("sample", "all"):
            raise KitError(f'log_episodes is "sample" or "all", not {self.log_episodes!r}.')
        if self.temperature_schedule is not None:
            checked_schedule(self.temperature_schedule)
        if not isinstance(self.tracking, dict | None):
            raise KitError(f'tracking is {self.tracking!r}. Give {{"project": ...}}, and trackers in config.report_to.')
        check_names(self.tracking or {}, VARIABLES, "tracking")
        check_trackers(self.config)
        check_vllm(self.config, self.task)

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*TRAINING_OPTIONS, "config")}

    def most_steps(self, args: Any) -> int | None:
        """None where only the time budget decides."""
        if self.steps or "num_train_epochs" not in self.config:
            return self.steps or (None if self.minutes else DEFAULT_STEPS)
        episodes = self.config["num_train_epochs"] * len(self.task.train) * args.num_generations * args.num_iterations
        return math.ceil(episodes / (args.per_device_train_batch_size * args.gradient_accumulation_steps))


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

    @classmethod
    def of(cls, task: Task, model: str | Path | Plan | None, config: Any, options: dict[str, Any]) -> "Request":
        if not isinstance(task, Task):
            raise KitError(f"The task is a {type(task).__name__}. Build one with kit.Task(...) or kit.tasks.")
        if misplaced := options.keys() & COMMON_TRL_OPTIONS:
            name = misplaced.pop()
            raise KitError(f'{name} is an option of TRL. Pass config={{"{name}": ...}}, or --set config.{name}=...')
        options = check_options(options, TRAINING_OPTIONS | OVERRIDES, "kit.train")
        hardware, model = None, model or task.settings.get("model")
        if isinstance(model, Plan):
            options, hardware, model = dict(model.overrides) | options, model.hardware, model.model
        if "adapter" in options:
            options["adapter"] = located(options["adapter"])
        given = {name: value for name, value in as_options(config).items() if name != "output_dir"}
        return cls(
            task, located(model) if model else None, given, options, hardware, hasattr(config, "num_generations")
        )

    def settle(self, earlier_plan: dict[str, Any] | None = None) -> Settings:
        hardware = Hardware("CPU") if self.config.get("use_cpu") else self.hardware or detect()
        if hardware.is_gpu and not detect().is_gpu:
            raise KitError(f"The plan is for a {hardware.name}, and this machine has no GPU. Plan again here.")
        overrides = plan_overrides(self.config, hardware)
        for name in overrides.keys() & self.options.keys():
            if overrides[name] != self.options[name]:
                raise KitError(f"{name} is {self.options[name]}, and the config makes it {overrides[name]}. Give one.")
        overrides |= {name: value for name, value in self.options.items() if name in OVERRIDES}
        hardware, overrides = room_for_vllm(self.config, hardware, overrides)
        task, model = self.task, self.model
        if earlier_plan:
            model = earlier_plan["model"]
            overrides = kept_of(earlier_plan) | overrides
        elif "adapter" in self.options:
            adapter = adapter_config(self.options["adapter"])
            model, overrides = model or adapter["base_model_name_or_path"], {"lora_rank": adapter["r"]} | overrides
        model = model or plan(None, hardware, task, **overrides).model
        task = task_for(task, read_shape(model))
        own = check_options(task.settings, _TASK_OPTIONS, "The task's settings")
        config = (trl_defaults(own.get("config", {})) if self.whole_config else own.get("config", {})) | self.config
        if isinstance(config.get("max_completion_length"), int):
            task = copy.copy(task)
            task.episode_tokens = max(1, task.episode_tokens * config["max_completion_length"] // task.max_new_tokens)
            task.max_new_tokens = config["max_completion_length"]
        chosen = plan(model, hardware, task, **overrides)
        if earlier_plan:
            # What a resume keeps reaches the plan as overrides, though nobody may have asked for it.
            chosen = replace(chosen, reasons=tuple(why for why in chosen.reasons if not why.endswith(AS_ASKED)))
        if self.options.get("minutes") or "num_train_epochs" in self.config:
            own.pop("steps", None)
        if "temperature" in self.config:
            if "temperature_schedule" in self.options:
                raise KitError("The config's temperature and temperature_schedule disagree. Give one.")
            own.pop("temperature_schedule", None)
        from_config = {"seed": config.get("seed"), "steps": max(config.get("max_steps", 0), 0) or None}
        options = own | {name: value for name, value in from_config.items() if value is not None} | self.options
        settings = Settings(task, chosen, config, **{k: v for k, v in options.items() if k in TRAINING_OPTIONS})
        if settings.choice_entropy and task.grammar is None:
            raise KitError(
                "choice_entropy rewards variety where a grammar offers a choice, and this task has no grammar. "
                'Give it one, or use config={"entropy_coef": ...} for every token.'
            )
        return replace(settings, config=config | {"seed": settings.seed})
