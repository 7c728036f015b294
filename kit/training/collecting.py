"""The episodes of each generation batch. They depend on the seed, the batch's number and the weights, nothing else."""

import random
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import compress
from statistics import fmean
from typing import Any

from kit.core.episodes import Env, Episode, Row
from kit.core.errors import KitError, say
from kit.data import STAGE
from kit.engine.policy import Policy
from kit.envs.rollouts import roll_out
from kit.envs.task import Task
from kit.training.advantages import groups_of, spread
from kit.training.hooks import Hooks
from kit.training.schedule import Schedule, temperature_at
from kit.training.updating import free_in

# Seconds to wait before each new try, when an outage takes every episode of a batch.
OUTAGE_WAITS = (2, 10, 60)


class Collector:
    def __init__(
        self, policy: Policy, task: Task, args: Any, schedule: Schedule | None = None, hooks: Hooks | None = None
    ) -> None:
        self.schedule, self.hooks = schedule or [(0, args.temperature)], hooks or Hooks()
        self.steps_a_batch = args.steps_per_generation * args.num_iterations / args.gradient_accumulation_steps
        self.policy, self.task, self.seed = policy, task, args.seed
        self.group_size = args.num_generations
        self.prompts = args.generation_batch_size // args.num_generations
        self.shuffle = args.shuffle_dataset and task.shuffle
        self.decoding = policy.decoding(
            args.max_completion_length,
            task.grammar,
            temperature=self.temperature_of(0),
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
        )
        # Where the rows are a curriculum, the run goes through them once, however long it is.
        self.stride = 1.0
        self.latest: list[Episode] = []
        self.seconds = 0.0
        self._order: tuple[int, list[Row]] = (-1, [])

    def __call__(self, number: int) -> list[Episode]:
        started = time.perf_counter()
        rows = [self._row(number * self.prompts + index) for index in range(self.prompts)]
        self.decoding = replace(self.decoding, temperature=self.temperature_of(number))
        for wait in (*OUTAGE_WAITS, None):
            episodes = self.play(rows, f"{self.seed} {number}", self._announce)
            if not all(episode.lost for episode in episodes):
                break
            if wait is None:
                raise KitError(f"No episode can be scored: {episodes[0].lost}. Mend that, then train again to resume.")
            say(f"No episode could be scored: {episodes[0].lost}. Trying again in {wait} s.")
            time.sleep(wait)
        self.latest = episodes
        self.seconds += time.perf_counter() - started
        for index, episode in enumerate(episodes):
            self.hooks("on_rollout_complete", episode, index % self.group_size)
        return episodes

    def temperature_of(self, number: int) -> float:
        return temperature_at(self.schedule, int(number * self.steps_a_batch))

    def play(self, rows: list[Row], seed: str, before: Callable[[Row, Env], None] | None = None) -> list[Episode]:
        """A group of episodes for each row."""
        self.policy.sampler.forget()
        repeated = [row for row in rows for _ in range(self.group_size)]
        return roll_out(self.policy, self.task, repeated, self.decoding, seed, before)

    def fit_curriculum(self, batches: int) -> None:
        if not self.shuffle and STAGE in self.task.train[0]:
            self.stride = len(self.task.train) / (batches * self.prompts)

    def _announce(self, row: Row, env: Env) -> None:
        self.hooks("on_before_collect", row.get("task_id", row.get("id", self.task.name)), env)

    def _row(self, index: int) -> Row:
        epoch, place = divmod(int(index * self.stride), len(self.task.train))
        if not self.shuffle:
            return self.task.train[place]
        if self._order[0] != epoch:
            blocks: dict[Any, list[Row]] = {}
            for number, row in enumerate(self.task.train):
                blocks.setdefault(str(row[self.shuffle]) if isinstance(self.shuffle, str) else number, []).append(row)
            shuffled = random.Random(f"{self.seed} {epoch}").sample(list(blocks.values()), len(blocks))
            self._order = epoch, [row for block in shuffled for row in block]
        return self._order[1][place]


def describe(episodes: list[Episode], group_size: int) -> dict[str, float]:
    """A batch in figures."""
    scored = [episode for episode in episodes if not episode.lost]
    turns = [turn for episode in scored for turn in episode.turns]
    groups = groups_of(episodes, group_size)
    parts = [episode.parts for episode in scored]
    surprises = [-p for turn in turns for p in compress(turn.logprobs, free_in(turn))]
    replies = [tuple(turn.text for turn in episode.turns) for episode in scored]
    return {
        "reward": fmean(episode.reward for episode in scored),
        "reward_std": fmean(map(spread, groups)),
        "frac_reward_zero_std": fmean(not spread(group) for group in groups),
        "success": fmean(bool(episode.success) for episode in scored),
        **{f"rewards/{name}": fmean(own.get(name, 0.0) for own in parts) for name in sorted(set().union(*parts))},
        # The mean surprise of sampled tokens estimates the entropy without another pass over the vocabulary.
        "entropy": fmean(surprises or [0.0]),
        "length": fmean(episode.length for episode in scored),
        "cut_off": fmean(turn.cut_off for turn in turns),
        "distinct_replies": len(set(replies)),
        "lost": len(episodes) - len(scored),
    }
