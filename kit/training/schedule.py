"""A temperature that changes over the run: straight lines between given points, and flat beyond them."""

from itertools import pairwise
from typing import Any

from kit.core.errors import KitError

Schedule = list[tuple[float, float]]


def checked_schedule(points: Any) -> Schedule:
    try:
        schedule = [(float(step), float(temperature)) for step, temperature in points]
    except (TypeError, ValueError):
        schedule = []
    rising = all(before[0] < after[0] for before, after in pairwise(schedule))
    if not (schedule and rising and all(0 < temperature < float("inf") for _, temperature in schedule)):
        raise KitError(
            f"temperature_schedule is {points!r:.80}. Give (step, temperature) pairs, with rising steps and "
            "temperatures above zero, such as [(0, 1.2), (1000, 0.7)]."
        )
    return schedule


def temperature_at(schedule: Schedule, step: int) -> float:
    import numpy as np

    steps, temperatures = zip(*schedule, strict=True)
    return float(np.interp(step, steps, temperatures))
