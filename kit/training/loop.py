"""GRPO, from a row to its gradient: collect, advantages, backward, step, log, save.

A step depends on the seed, the checkpoint before it and nothing else, so a resumed run equals an unbroken one.
"""

import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from statistics import fmean
from typing import Any

import torch
from tenacity import Retrying, retry_if_result, stop_after_attempt, wait_chain, wait_fixed

from kit.core.episodes import Env, Episode, Row
from kit.core.errors import KitError, say
from kit.core.hardware import GIB
from kit.engine.policy import Policy
from kit.envs.openings import HeldOutOpenings
from kit.envs.rollouts import roll_out
from kit.store import checkpoints
from kit.training.advantages import advantages, groups_of
from kit.training.config import Config
from kit.training.guidance import Expert
from kit.training.hooks import Hooks
from kit.training.log import Log
from kit.training.loss import Batch, GRPOLoss
from kit.training.metrics import describe
from kit.training.optimiser import Optimiser
from kit.training.progress import Progress
from kit.training.prompts import Prompts
from kit.training.stopping import StopSignals
from kit.training.symptoms import why_nothing_is_learned

# Seconds to wait before each new try, when an outage takes every episode of a batch.
OUTAGE_WAITS = (2, 10, 60)
# Steps in which no more than this share of the groups has an advantage teach next to nothing.
BARREN = 0.01


def sample_groups(
    config: Config,
    policy: Policy,
    rows: list[Row],
    seed: str,
    batch: int = 0,
    before: Callable[[Row, Env], None] | None = None,
) -> list[Episode]:
    """A group of scored episodes for each row, one group after another."""
    args, task = config.trl, config.task
    sampling = {"top_p": args.top_p, "top_k": args.top_k or 0, "min_p": args.min_p or 0.0}
    decoding = policy.decoding(task.max_new_tokens, task.grammar, temperature=config.temperature(batch), **sampling)
    policy.sampler.forget()
    return roll_out(policy, task, [row for row in rows for _ in range(config.group_size)], decoding, seed, before)


class Loop:
    def __init__(
        self, config: Config, policy: Policy, progress: Progress, log: Log, hooks: Hooks, held_out: HeldOutOpenings
    ) -> None:
        self.config, self.policy, self.progress, self.log, self.hooks = config, policy, progress, log, hooks
        self.loss = GRPOLoss(config, policy, progress.start)
        self.optimiser = Optimiser.from_trl(policy, config.trl, progress.total_steps)
        self.optimiser.skipped_in_a_row = progress.skipped_in_a_row
        place = {"taken": int(progress.step / config.steps_a_batch) * config.prompts} | progress.place
        self.prompts = Prompts(config, place, progress.total_steps)
        self.held_out, self.expert = held_out, Expert(policy, config.task, held_out)
        self.signals = StopSignals()
        # While this is set, the weights are ahead of the logs.
        self.mid_step = False
        self._pace = checkpoints.Pace(progress.step)

    def run(self) -> None:
        config, progress = self.config, self.progress
        batches = self.micro_batches()
        self.hooks.begin(config, self.policy, progress.step, progress.total_steps)
        while progress.step < progress.total_steps and not self._ends_early():
            # The start is a candidate too.
            if progress.step % self._dev_every() == 0:
                self.validate()
            self.hooks.tell("on_step_begin")
            started, self._sampling_seconds, work = time.perf_counter(), 0.0, self.policy.work.t4_seconds()

            # Collecting and advantages happen in here, whenever the episodes at hand are used up.
            window = list(islice(batches, config.trl.gradient_accumulation_steps))
            loss = self.optimiser.backward(partial(self.loss.losses, window))

            with self.signals.held():
                self.mid_step = True
                figures = {"loss": loss} | self.optimiser.step(progress.step) | self.loss.figures()
                row = self._log(figures, time.perf_counter() - started, self.policy.work.t4_seconds() - work)
                self.mid_step = False
                if saved := self._checkpoint_is_due():
                    self.save()

            asked_to_stop = self.hooks.step(progress.step, self._episodes, row, saved)
            self.optimiser.check_progress()
            if asked_to_stop:
                break
        self.hooks.end()
        self.validate()
        self.save()

    def micro_batches(self) -> Iterator[Batch]:
        """Without end. One generation batch is cut into micro-batches, and gone through `num_iterations` times."""
        config, args = self.config, self.config.trl
        taken = self.progress.step * args.gradient_accumulation_steps
        first, used = divmod(taken, args.steps_per_generation * args.num_iterations)
        for number in count(first):
            self._episodes, self._temperature = self.collect(number), config.temperature(number)
            self._trained_on = episodes = self.guided(self._episodes)
            gains = advantages(episodes, config.group_size, args.scale_rewards, config.alpha)
            gains = self.held_out.masked(episodes, gains, config.group_size)
            self._note(number, episodes, gains)
            batches = self.loss.micro_batches(episodes, gains, self._temperature)
            yield from (dict(batch) for batch in (batches * args.num_iterations)[used:])
            used = 0

    def collect(self, number: int) -> list[Episode]:
        """The episodes of the nth generation batch."""
        config, started = self.config, time.perf_counter()
        retrying = Retrying(
            retry=retry_if_result(lambda episodes: all(episode.lost for episode in episodes)),
            wait=wait_chain(*map(wait_fixed, OUTAGE_WAITS)),
            stop=stop_after_attempt(len(OUTAGE_WAITS) + 1),
            before_sleep=lambda state: say(f"{_outage(state)} Trying again in {state.upcoming_sleep:g} s."),
            retry_error_callback=_give_up,
        )
        rows, seed = self.prompts.pick(number), f"{config.seed} {number}"
        episodes = retrying(sample_groups, config, self.policy, rows, seed, number, self._announce)
        self._sampling_seconds += time.perf_counter() - started
        for index, episode in enumerate(episodes):
            self.hooks("on_rollout_complete", episode, index % config.group_size)
        return episodes

    def guided(self, episodes: list[Episode]) -> list[Episode]:
        return self.expert.guide(episodes, self.config.group_size) if self.config.guidance else episodes

    def validate(self) -> None:
        progress = self.progress
        if progress.validate(self.policy, self.config.task, "Step"):
            self.log.dev(progress)
            self.hooks.tell("on_evaluate", metrics={f"eval_{progress.dev_measure}": progress.dev[progress.step]})

    def save(self) -> None:
        progress, kept = self.progress, self.config.trl.save_total_limit
        with self._pace.saving(progress.step):
            optimiser = self.optimiser.state_dict() | {"trainer": self.loss.state_dict()}
            state = {"progress": vars(progress), "weights": self.policy.weights(), "optimiser": optimiser}
            checkpoints.save(self.log.folder.path, progress.step, state, kept or checkpoints.KEPT)
        self.log.send()

    def load(self, optimiser: dict[str, Any]) -> None:
        self.optimiser.load_state_dict(optimiser)
        self.loss.load_state_dict(optimiser.get("trainer", self.loss.state_dict()))

    def _note(self, number: int, episodes: list[Episode], gains: list[list[float]]) -> None:
        """Which groups have something to teach decides which rows come next."""
        size = self.config.group_size
        self._teaches = [any(map(any, group)) for group in groups_of(gains, size)]
        # A row that needed guidance does not return: it may be one whose label is wrong.
        guided = [group[-1].guided for group in groups_of(episodes, size)]
        self.prompts.note(number, [teaches and not own for teaches, own in zip(self._teaches, guided, strict=True)])

    def _announce(self, row: Row, env: Env) -> None:
        self.hooks("on_before_collect", row.get("task_id", row.get("id", self.config.task.name)), env)

    def _log(self, figures: dict[str, Any], seconds: float, t4_seconds: float) -> dict[str, Any]:
        progress = self.progress
        progress.step, progress.seconds = progress.step + 1, progress.seconds + seconds
        progress.skipped_in_a_row, progress.place = self.optimiser.skipped_in_a_row, self.prompts.state()
        progress.taught = [*progress.taught, fmean(self._teaches)][-self.config.patient_steps :]
        # JSON has no NaN.
        row = {"step": progress.step} | {name: v if math.isfinite(v) else None for name, v in figures.items()}
        row |= describe(self.config.task, self._episodes, self.config.group_size)
        row |= {"guided": sum(episode.guided for episode in self._trained_on), "temperature": self._temperature}
        row |= {"test_repeats": self.held_out.repeats} if self.held_out.repeats else {}
        row |= {"seconds": seconds, "sampling_seconds": self._sampling_seconds}
        row |= {"t4_seconds": t4_seconds} if t4_seconds else {}
        if self.policy.plan.device == "cuda":
            row["memory_gib"] = torch.cuda.memory_allocated() / GIB
            row["peak_gib"] = torch.cuda.max_memory_allocated() / GIB
        self.log.step(row, self._trained_on)
        return row

    def _ends_early(self) -> bool:
        progress, patience = self.progress, self.config.patient_steps
        if progress.seconds_allowed is not None and progress.seconds >= progress.seconds_allowed:
            say(f"The time budget is spent after {progress.step} of {progress.total_steps} steps.")
            return True
        barren = patience and len(progress.taught) == patience and fmean(progress.taught) <= BARREN
        # An entropy bonus goes on teaching without advantages. A run that is nearly over may as well finish.
        if barren and not self.config.choice_entropy and progress.total_steps - progress.step > patience:
            cause = why_nothing_is_learned(self.log.history)
            say(f"Ending after step {progress.step}, as the last {patience} taught nothing. {cause}")
            return True
        return False

    def _dev_every(self) -> int:
        return self._interval("eval_steps") or max(10, math.ceil(self.progress.total_steps / 3))

    def _checkpoint_is_due(self) -> bool:
        args, step = self.config.trl, self.progress.step
        # Episodes that are still to be trained on are not saved, so only a batch's end resumes exactly.
        mid_batch = step * args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations)
        if mid_batch or self.config.config.get("save_strategy") == "no":
            return False
        if every := self._interval("save_steps"):
            return step - self._pace.step >= every
        return self._pace.is_due(step)

    def _interval(self, name: str) -> int | None:
        # As in Transformers, a value under 1 is a share of the run.
        given = self.config.config.get(name)
        return None if not given else max(1, round(given * self.progress.total_steps if given < 1 else given))


def _outage(state: Any) -> str:
    return f"No episode can be scored: {state.outcome.result()[0].lost}."


def _give_up(state: Any) -> None:
    raise KitError(f"{_outage(state)} Mend that, then train again to resume.")
