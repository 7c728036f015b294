"""Fitting a run into `minutes`, evaluations included."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean

from kit.core.errors import KitError, say
from kit.core.waiting import OutOfTime, time_limit
from kit.engine.policy import Policy
from kit.training.config import Config
from kit.training.preflight.trial import try_a_step

# Of the time that is left once the evaluations are paid for, the supervised stage may take this much.
SFT_SHARE = 0.7
DEV_EVALUATIONS = 4
TRIAL_SHARE = 0.02
# Estimates err, and replies lengthen. Past this, a call is taken to hang.
OVERRUN, GRACE_SECONDS = 1.25, 20


class Budget:
    """`began` is when the call began, by `time.perf_counter`. Without `minutes`, it limits nothing."""

    def __init__(self, config: Config, policy: Policy, began: float) -> None:
        self.config, self.policy, self.began = config, policy, began
        self.seconds = 60 * (config.minutes or 0)
        # What a held-out episode takes, once that has been seen.
        self.episode_seconds = 0.0

    def check(self) -> None:
        """Refuse a budget that holds no step, before any of it goes on an evaluation."""
        if not self.seconds:
            return
        task, trial = self.config.task, try_a_step(self.config, self.policy, 0)
        self.episode_seconds = trial.sampling_seconds / len(trial.episodes)
        evaluations = (2 * len(task.test) + len(task.dev)) * self.episode_seconds
        if (left := self.seconds - self._spent() - evaluations) < trial.seconds:
            needed = (self.seconds - left + 10 * trial.seconds) / 60
            raise KitError(f"{self.config.minutes} minutes leave no time to train. Ten steps need about {needed:.1f}.")

    def for_sft(self) -> float | None:
        task = self.config.task
        evaluations = (DEV_EVALUATIONS * len(task.dev) + len(task.test)) * self.episode_seconds
        return SFT_SHARE * (self._left_for_steps() - evaluations) if self.seconds else None

    def for_grpo(self, steps: int | None) -> tuple[int, float | None]:
        """How many steps to take, of at most `steps`, and the seconds that they may use."""
        if not self.seconds:
            assert steps is not None
            return steps, None
        trials: list[float] = []
        for attempt in (1, 2):
            trials.append(try_a_step(self.config, self.policy, attempt).seconds)
            # Another trial would cost too much of the time, or change nothing.
            if not trials[-1] / TRIAL_SHARE < self._left_for_steps() < 2 * (steps or 10**9) * trials[-1]:
                break
        # Time has gone on an evaluation by now, so there is always a step.
        allowed = max(self._left_for_steps(), fmean(trials))
        fitting = max(1, int(allowed / max(fmean(trials), 1e-6)))
        if fitting < (steps or fitting + 1):
            say(f"{fitting} steps fit the time budget, at {fmean(trials):.1f} s each.")
        return min(steps or fitting, fitting), allowed

    @contextmanager
    def enforced(self, preflight: bool = False) -> Iterator[None]:
        """End what is inside, even a reward or an environment that hangs, once the budget is well overrun."""
        left = OVERRUN * self.seconds + GRACE_SECONDS - self._spent()
        try:
            with time_limit(max(left, GRACE_SECONDS) if self.seconds else None):
                yield
        except OutOfTime:
            if preflight:
                raise KitError(
                    f"minutes={self.config.minutes:g} passed during the preflight. Raise it, or lower the task's "
                    "max_new_tokens. If a reward or the environment may hang, give the task a timeout=."
                ) from None
            raise KitError(
                f"minutes={self.config.minutes:g} has passed, and the run is still waiting: a reward or the "
                "environment may hang. Train again to resume, with kit.Task(timeout=...) to limit each call."
            ) from None

    def _spent(self) -> float:
        return time.perf_counter() - self.began

    def _left_for_steps(self) -> float:
        task = self.config.task
        # With a grammar the test rows are played once more without it. Replies may come to take twice as long.
        rows = DEV_EVALUATIONS * len(task.dev) + len(task.test) * (1 + (task.grammar is not None))
        return 0.97 * self.seconds - self._spent() - 2 * rows * self.episode_seconds
