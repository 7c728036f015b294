"""The one config of a run. `resolve.py` makes it, once, and the rest of training only reads it."""

import math
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args, get_type_hints

from pydantic import AfterValidator, BaseModel, InstanceOf

from kit.core.options import Count, Positive, Section, Share, Switch, Text, Weight, Whole, without_none
from kit.engine.loading import Recipe
from kit.engine.plans import Plan
from kit.envs.task import Task

DEFAULT_STEPS = 150
ALPHA = 0.9
PATIENT_GROUPS = 4


def _rising(points: Any) -> Any:
    try:
        steps, temperatures = zip(*((float(step), float(own)) for step, own in points), strict=True)
    except TypeError as error:
        raise ValueError from error
    if not (all(before < after for before, after in pairwise(steps)) and all(0 < t < math.inf for t in temperatures)):
        raise ValueError
    return points


Schedule = Annotated[
    list | tuple,
    AfterValidator(_rising),
    "(step, temperature) pairs, with rising steps and temperatures above zero, such as [(0, 1.2), (1000, 0.7)]",
]

StepsOrSwitch = Annotated[bool | Whole, "True, False or a whole number of steps"]


class Options(BaseModel, frozen=True):
    """The keywords of `kit.train` that a run stores, apart from the plan's."""

    # Optimiser steps of GRPO.
    steps: Count | None = None
    # A budget for the whole call, evaluations included. Given with `steps`, whichever ends first.
    minutes: Positive | None = None
    # Of the adapter's start, the order of the rows and every sampled token.
    seed: Whole = 0
    # Supervised fine-tuning (SFT) before GRPO: a number of steps, or True to choose that on the dev split.
    # None is True where there are demonstrations, or right replies of the kind that the model writes itself.
    warm_start: StepsOrSwitch | None = None
    # Whether a right reply joins each group in which every episode failed.
    guidance: Switch = True
    # Whether rows that still teach come back soon, and rows that are mastered or hopeless sit out.
    revisit: Switch = True
    # Training ends once so many steps in a row have taught next to nothing. Zero never ends it.
    patience: Whole = 20
    # A hybrid model's mode. None leaves it to the chat template.
    thinking: Switch | None = None
    # Replaces the model's own: Jinja text, a file, or a model that has one.
    chat_template: Text | None = None
    # An entropy bonus on the tokens at which a grammar leaves a few options.
    choice_entropy: Weight = 0.0
    # An auxiliary loss that teaches the format, so that the exported model works without constrained decoding.
    format_weight: Weight = 0.5
    # The episode's share of a turn's advantage. The rest comes from the turn's own reward.
    alpha: Share = ALPHA
    # Straight lines between its points, and flat beyond them.
    temperature_schedule: Schedule | None = None
    # A LoRA adapter to go on from.
    adapter: Text | None = None
    # "all" keeps every episode with its token ids, for training from logs.
    log_episodes: Annotated[Literal["sample", "all"], '"sample" or "all"'] = "sample"
    # How many of this machine's GPUs share each step.
    gpus: Count | None = None
    # The `project`, `entity` and `group` for the trackers that TRL's `report_to` names.
    tracking: Annotated[dict, 'a section such as {"project": ...}, with trackers in config.report_to'] | None = None
    # TRL's options, as the task and the caller gave them.
    config: Section = {}


# What each option must be, without its `| None`.
OPTIONS = {
    name: get_args(kind)[0] if type(None) in get_args(kind) else kind
    for name, kind in get_type_hints(Options, include_extras=True).items()
    if name in Options.model_fields
}


class Config(Options, frozen=True):
    task: InstanceOf[Task]
    plan: InstanceOf[Plan]
    # `config` laid over the plan, as a GRPOConfig: the loss, the optimiser, the sampling and the batch sizes.
    trl: Any
    # Transformers' `TrainerCallback`s.
    callbacks: tuple = ()
    # The day that the run began, which some chat templates show. Another would change every prompt.
    date: str | None = None

    def record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTIONS}

    def recipe(self, revision: str | None = None) -> Recipe:
        """What a process needs to load the policy."""
        vllm = {name.removeprefix("vllm_"): value for name, value in vars(self.trl).items() if name.startswith("vllm_")}
        own = {"thinking": self.thinking, "chat_template": self.chat_template, "date": self.date}
        template = without_none(own) | (self.trl.chat_template_kwargs or {})
        return Recipe(self.plan, revision, self.seed, template, vllm if self.trl.use_vllm else None)

    @property
    def group_size(self) -> int:
        return self.trl.num_generations

    @property
    def prompts(self) -> int:
        """How many groups are sampled at once: TRL's generation batch."""
        return self.trl.generation_batch_size // self.group_size

    @property
    def steps_a_batch(self) -> float:
        """How many optimiser steps one generation batch serves. Usually one."""
        return self.trl.steps_per_generation * self.trl.num_iterations / self.trl.gradient_accumulation_steps

    @property
    def shuffle(self) -> bool | str:
        return self.trl.shuffle_dataset and self.task.shuffle

    @property
    def most_steps(self) -> int | None:
        """None where only the time budget decides."""
        if self.steps or "num_train_epochs" not in self.config:
            return self.steps or (None if self.minutes else DEFAULT_STEPS)
        return math.ceil(self.config["num_train_epochs"] * len(self.task.train) / self.prompts * self.steps_a_batch)

    @property
    def patient_steps(self) -> int:
        """`patience`, stretched where a step has so few groups that a barren spell could be luck."""
        return math.ceil(self.patience * max(1.0, PATIENT_GROUPS / self.prompts))

    def temperature(self, batch: int) -> float:
        import numpy as np

        steps, temperatures = zip(*self.temperature_schedule or [(0, self.trl.temperature)], strict=True)
        return float(np.interp(int(batch * self.steps_a_batch), steps, temperatures))
