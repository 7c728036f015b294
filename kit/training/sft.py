"""The supervised stage (SFT): imitate right replies before GRPO, for as long as that helps on the dev split."""

import copy
import math
import operator
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice, pairwise, takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm.auto import tqdm

from kit.core.episodes import Episode
from kit.core.errors import KitError, say
from kit.engine.policy import Policy
from kit.envs.openings import HeldOutOpenings
from kit.envs.rollouts import roll_out
from kit.store import checkpoints
from kit.training.config import Config
from kit.training.guidance import Expert, fits_context
from kit.training.optimiser import Optimiser, backward
from kit.training.progress import Progress
from kit.training.prompts import RowOrder
from kit.training.stopping import StopSignals

LEARNING_RATES = {"small": 5e-4, "standard": 4e-4}
BETAS = (0.9, 0.95)
# A step holds this many replies. Those of one turn are short, and usually share their instructions.
REPLIES_A_STEP = {"one turn": 64, "many turns": 32}
# The learning rate falls to zero over so many epochs, within these bounds.
EPOCHS, FEWEST_STEPS, MOST_STEPS, MOST_T4_SECONDS = 3, 60, 1000, 25 * 60
DEV_CHECKS, FEWEST_STEPS_A_CHECK = 4, 20
# Under this loss, in nats a token, the model has the replies by heart.
LEARNED = 0.01
# Rows are tried until so many have a right reply, to judge how many there are in all.
ROWS_TRIED, ROWS_FOUND = 2000, 32


class Lessons:
    """The task's demonstrations or, without those, its expert's episodes, in batches without end."""

    def __init__(self, config: Config, expert: Expert) -> None:
        self.task, self.policy, self.expert = config.task, expert.policy, expert
        self.rows = self.task.demonstrations or self.task.train
        # A curriculum's order is for GRPO.
        together = not self.task.demonstrations and self.task.shuffle
        self.order = RowOrder(self.rows, together or True, f"{config.seed} sft")
        self.taken = 0
        tried = (self._episode(self.rows[self.order[index]]) for index in range(min(ROWS_TRIED, len(self.rows))))
        found = list(islice(((number, own) for number, own in enumerate(tried, 1) if own), ROWS_FOUND))
        share = ROWS_FOUND / found[-1][0] if len(found) == ROWS_FOUND else len(found) / min(ROWS_TRIED, len(self.rows))
        self.count = round(share * len(self.rows))
        self.replies = self.count * fmean([len(episode.turns) for _, episode in found] or [0])
        self.size = min(self.replies, REPLIES_A_STEP["one turn" if self.task.one_turn else "many turns"])

    def next_batch(self) -> list[Episode]:
        batch: list[Episode] = []
        misses = 0
        while sum(len(episode.turns) for episode in batch) < self.size:
            episode = self._episode(self.rows[self.order[self.taken]])
            self.taken, misses = self.taken + 1, 0 if episode else misses + 1
            batch += [episode] if episode else []
            if misses > 2 * len(self.rows):
                raise KitError("The environment's expert has stopped answering. Mend that, and train again to resume.")
        return batch

    def _episode(self, row: dict[str, Any]) -> Episode | None:
        if not self.task.demonstrations:
            return self.expert.play(row)
        episode = Episode({}, self.policy.chat.turns(row["messages"], row.get("tools")))
        return episode if episode.turns and fits_context(self.policy, self.task, episode) else None


def lessons_for(config: Config, policy: Policy, held_out: HeldOutOpenings | None = None) -> Lessons | None:
    """None where the run has no supervised stage."""
    task, asked = config.task, config.warm_start
    if asked is not None and not asked:
        return None
    expert = Expert(policy, task, held_out)
    if asked is None and not (task.demonstrations or (expert.exists and expert.suits(_own_replies(config, policy)))):
        return None
    lessons = Lessons(config, expert)
    if task.demonstrations and not lessons.count:
        raise KitError("No demonstration fits the model's context. Shorten them, or raise the task's max_context.")
    if asked and not lessons.count:
        raise KitError(
            'A warm start needs right replies: give the task demonstrations=, the rows an "answer" that the reward '
            "accepts, or the environment an expert()."
        )
    return lessons if lessons.count else None


class Supervised:
    """Trains on the lessons, within `seconds`, or goes on from its checkpoint in `folder`."""

    def __init__(self, config: Config, policy: Policy, lessons: Lessons, folder: Path, seconds: float | None) -> None:
        self.task, self.policy, self.lessons, self.folder = config.task, policy, lessons, folder
        # A number of steps that was asked for is taken as it is.
        self.chosen_on_dev = isinstance(config.warm_start, bool | None)
        if state := checkpoints.latest(folder):
            progress = Progress(**state["progress"])
            say(f"Resuming the supervised stage at step {progress.step}.")
        else:
            progress = Progress(
                _horizon(policy, lessons, seconds) if self.chosen_on_dev else int(config.warm_start or 0)
            )
        self.progress, self.pace, self.signals = progress, checkpoints.Pace(progress.step), StopSignals()
        self.optimiser = Optimiser.adamw(policy, LEARNING_RATES[policy.plan.preset], progress.total_steps, BETAS)
        self.dev_every = max(FEWEST_STEPS_A_CHECK, math.ceil(progress.total_steps / DEV_CHECKS))
        lessons.taken = progress.place.get("taken", 0)
        if state:
            policy.set_weights(state.pop("weights"))
            self.optimiser.load_state_dict(state.pop("optimiser", {}))
        elif self.chosen_on_dev:
            progress.validate(policy, self.task, "SFT step")

    def run(self, on_save: Callable[[], None]) -> int:
        """Returns the number of steps that the policy then has had."""
        progress = self.progress
        with self.signals:
            try:
                self._train(on_save)
            except BaseException:
                self._stop(on_save)
                raise
        steps = progress.keep_the_best(self.policy, self.task)
        # These weights stay in the run folder, so that the stage can be scored again if the reward is mended.
        done = Progress(steps, step=steps, place=progress.place)
        checkpoints.save(self.folder, progress.step, {"progress": vars(done), "weights": self.policy.weights()}, keep=1)
        return steps

    def _train(self, on_save: Callable[[], None]) -> None:
        progress = self.progress
        with tqdm(desc="SFT", total=progress.total_steps, initial=progress.step, unit="step", leave=False) as bar:
            # A stop may have come between a step and its check.
            self._check()
            while progress.step < progress.total_steps:
                bar.set_postfix(loss=f"{self._step():.3f}", refresh=False)
                bar.update()
                if self.pace.is_due(progress.step):
                    self._save(on_save)
                self._check()

    def _step(self) -> float:
        progress = self.progress
        loss = self.optimiser.backward(partial(_losses, self.policy, self.lessons.next_batch()))
        with self.signals.held():
            self.optimiser.step(progress.step)
            progress.step += 1
            progress.place = {"taken": self.lessons.taken, "losses": [*progress.place.get("losses", []), loss]}
        self.optimiser.check_progress()
        return loss

    def _check(self) -> None:
        """Score the dev split when that is due, and end the stage if it is done."""
        progress = self.progress
        # Those since the last check.
        losses = progress.place.get("losses")
        if not losses or (progress.step % self.dev_every and progress.step < progress.total_steps):
            return
        scored = self.chosen_on_dev and progress.validate(self.policy, self.task, "SFT step")
        if scored and _is_done(progress, fmean(losses)):
            progress.total_steps = progress.step
        progress.place["losses"] = []

    def _save(self, on_save: Callable[[], None]) -> None:
        with self.signals.held(), self.pace.saving(self.progress.step):
            state = {"progress": vars(self.progress), "weights": self.policy.weights()}
            checkpoints.save(
                self.folder, self.progress.step, state | {"optimiser": self.optimiser.state_dict()}, keep=1
            )
        on_save()

    def _stop(self, on_save: Callable[[], None]) -> None:
        with suppress(KitError, OSError, RuntimeError):
            if step := self.progress.step:
                self._save(on_save)
                say(f"Stopped after step {step} of the supervised stage, and saved. Train again to resume.")


def _is_done(progress: Progress, loss: float) -> bool:
    """The dev split is mastered; or the replies are learned, and the dev split has stopped gaining."""
    *earlier, score = (progress.dev[step] for step in progress.dev_scores)
    mastered = progress.dev_measure == "success" and score == 1
    return loss < LEARNED and (mastered or any(score <= other for other in earlier))


def _own_replies(config: Config, policy: Policy) -> list[Episode]:
    task = copy.copy(config.task)
    # The first turn shows what kind of replies the model writes.
    task.max_turns = 1
    rows = task.train[:: max(1, len(task.train) // 32)][:32]
    policy.sampler.forget()
    return roll_out(policy, task, rows, policy.decoding(task.max_new_tokens, task.grammar, temperature=0.0), "form")


def _horizon(policy: Policy, lessons: Lessons, seconds: float | None) -> int:
    steps = min(MOST_STEPS, max(FEWEST_STEPS, math.ceil(EPOCHS * lessons.replies / lessons.size)))
    # The first trial pays for compiling.
    for _ in range(2):
        started, work = time.perf_counter(), policy.work.t4_seconds()
        backward(policy, partial(_losses, policy, lessons.next_batch()))
    # Gradients that stay would pin the freed blocks that the dev split's KV cache needs.
    policy.model.zero_grad()
    costs = [(MOST_T4_SECONDS, policy.work.t4_seconds() - work), (seconds, time.perf_counter() - started)]
    return max(1, min([steps, *(int(room / cost) for room, cost in costs if room is not None and cost)]))


def _losses(policy: Policy, batch: list[Episode]) -> Iterator[torch.Tensor]:
    """The mean negative log-likelihood of the replies' tokens."""
    tokens = sum(episode.length for episode in batch)
    for pack in _packs(batch, policy.learner.pack_tokens):
        wanted = [[True] * max(episode.length for episode in pack)] * len(pack)
        yield -policy.learner.score(pack, wanted, entropy=False).logprobs.sum() / tokens


def _packs(batch: list[Episode], most_tokens: int) -> Iterator[list[Episode]]:
    """As many episodes as one pass holds. What a turn shares with the one before is computed once."""
    pack: list[Episode] = []
    previous: list[int] = []
    size = 0
    for episode in batch:
        sequences = [turn.context + turn.tokens for turn in episode.turns]
        if pack and size + _new_tokens(previous, sequences) > most_tokens:
            yield pack
            pack, size, previous = [], 0, []
        pack.append(episode)
        size, previous = size + _new_tokens(previous, sequences), sequences[-1]
    yield pack


def _new_tokens(previous: list[int], sequences: list[list[int]]) -> int:
    count = 0
    for before, sequence in pairwise([previous, *sequences]):
        shared = takewhile(bool, map(operator.eq, before, sequence))
        count += len(sequence) - sum(shared)
    return count
