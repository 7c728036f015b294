"""What the builders of the built-in tasks share."""

import math
from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from kit.core import KitError
from kit.envs import Task

# A task's `harder`, by its level.
HARDER = {"easy": 'level="medium"', "medium": 'level="hard"'}


@cache
def data_file(path: str) -> Any:
    """A YAML file of this package, such as "ads/adverts.yaml"."""
    return yaml.safe_load((Path(__file__).parent / path).read_bytes())


def check_level(level: str | None, levels: Collection[str], owner: str) -> None:
    """None leaves the level to the task."""
    if level not in (None, *levels):
        raise KitError(f"{owner} has no level {level!r}. Choose {', '.join(levels)}.")


def rewards_with(changes: Mapping[str, float] | None, rewards: dict[str, float], owner: str) -> dict[str, float]:
    """A task's rewards, with the user's figures for some of them."""
    if not isinstance(changes, Mapping | None):
        raise KitError(f"rewards is {changes!r:.60}. Give numbers by name, for any of {', '.join(rewards)}.")
    for name, value in (changes or {}).items():
        if name not in rewards:
            raise KitError(f"{owner} has no reward {name!r}. Its rewards are {', '.join(rewards)}.")
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise KitError(f"The reward {name!r} must be a number, not {value!r}.")
    return rewards | dict(changes or {})


def with_settings(build: Callable[[], Task], settings: Mapping[str, Any]) -> Task:
    """For a task's `small`: the task that `build` makes, with the settings that only a tiny model needs."""
    task = build()
    task.settings, task.small = task.settings | dict(settings), None
    return task


def saying(reply: str) -> Callable[[Any, dict], str]:
    """The fixed policy that gives this reply, whatever it is shown."""
    return lambda env, row: reply
