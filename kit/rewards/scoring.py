"""Calling the user's reward functions, and telling an outage from a reply that breaks them."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from kit.core.blame import Crash, OwnFault, describe, is_outage, may_pass, retry_beside
from kit.core.episodes import Row
from kit.core.errors import EnvUnavailable, KitError, say
from kit.core.waiting import call_all
from kit.rewards.arguments import Sample, Signature

Reward = Callable[..., Any]
Weighted = Reward | tuple[Reward, float]
Rewards = Weighted | Iterable[Weighted] | Mapping[str, Weighted]


@dataclass
class Score:
    """One reply's unweighted values by name. `lost` and `failure` are as for an episode."""

    values: dict[str, float] = field(default_factory=dict)
    lost: str | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Calling:
    """How to call the functions."""

    # Such as TRL's `trainer_state`. They go unchanged to the functions that take them.
    extras: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None
    threads: int | None = None
    # Any crash is an error. For replies that no model wrote, as in the preflight.
    strict: bool = True


class Scorer:
    """Named, weighted reward functions: one, a list, or a dict by name, each alone or as (function, weight)."""

    def __init__(self, rewards: Rewards) -> None:
        self.functions: dict[str, Reward] = {}
        self.weights: dict[str, float] = {}
        self._rewards: list[_Reward] = []
        for name, entry in _entries(rewards):
            self.add(name, entry)
        if not self.functions:
            raise KitError("There is no reward. Pass at least one function, such as kit.rewards.exact_match.")

    @property
    def names(self) -> list[str]:
        return list(self.functions)

    @property
    def is_relative(self) -> bool:
        return any(reward.relative for reward in self._rewards)

    def add(self, name: str | None, entry: Any) -> None:
        function, weight = entry if _is_pair(entry) else (entry, 1.0)
        if not callable(function):
            raise KitError(f"A reward must be a function or a (function, weight) pair, not {entry!r}.")
        stem = name or _name(function)
        numbered = (f"{stem}_{number}" for number in itertools.count(2))
        name = next(name for name in itertools.chain([stem], numbered) if name not in self.functions)
        if not math.isfinite(weight):
            raise KitError(f'The weight of reward "{name}" is {weight}. Give a finite number.')
        self.functions[name], self.weights[name] = function, float(weight)
        self._rewards.append(_Reward(name, function))

    def may_read(self, column: str) -> bool:
        signatures = [reward.signature for reward in self._rewards]
        return any(own.takes_any or {column, "row"} & own.parameters.keys() for own in signatures)

    def check(self, sample: Sample, extras: dict[str, Any]) -> None:
        """Refuse a function that needs more than this sample offers. None is called."""
        for reward in self._rewards:
            reward.signature.bind([sample], extras)

    def __call__(
        self, rows: list[Row], replies: list[str], completion_ids: list[list[int]] | None = None, **extras: Any
    ) -> list[dict[str, float] | None]:
        """Each reply's unweighted values by name; None where a function failed, or none applied."""
        samples = list(map(Sample, rows, replies, completion_ids or itertools.repeat(None), group_numbers(rows)))
        scores = self.score(samples, Calling(extras))
        return [None if score.lost or score.failure else score.values or None for score in scores]

    def score(self, samples: list[Sample], calling: Calling) -> list[Score]:
        twins = {reward: reward.twins(samples) for reward in self._rewards}
        distinct = {reward: list(dict.fromkeys(own)) for reward, own in twins.items()}
        # The first calls of all functions are made together, so that slow ones overlap.
        calls = [(reward, batch) for reward, own in distinct.items() for batch in reward.batches(own)]
        first = iter(_attempt(calls, calling))
        scores = [Score() for _ in samples]
        for reward, own in distinct.items():
            outcomes = {sample: next(first) for sample in own}
            reward.examine(outcomes, calling)
            for score, sample, twin in zip(scores, samples, twins[reward], strict=True):
                reward.enter(score, sample, outcomes[twin])
                sample.info.update(twin.info)
        return scores


def group_numbers(rows: list[Row]) -> list[int]:
    """A number for each row, equal for the copies of one row."""
    numbers: dict[int, int] = {}
    for at, row in enumerate(rows):
        with suppress(ValueError):  # Arrays do not compare.
            if at and row == rows[at - 1]:
                numbers.setdefault(id(row), numbers[id(rows[at - 1])])
        numbers.setdefault(id(row), at)
    return [numbers[id(row)] for row in rows]


def _is_pair(entry: object) -> bool:
    return isinstance(entry, tuple | list) and len(entry) == 2 and isinstance(entry[1], numbers.Real)


def _entries(rewards: Any) -> list[tuple[str | None, Any]]:
    if isinstance(rewards, Mapping):
        return list(rewards.items())
    several = isinstance(rewards, Iterable) and not (callable(rewards) or isinstance(rewards, str) or _is_pair(rewards))
    return [(None, entry) for entry in (rewards if several else [rewards])]


def _name(function: Reward) -> str:
    name = getattr(function, "__name__", None)
    if name is None and isinstance(function, functools.partial):
        return _name(function.func)
    return "reward" if name == "<lambda>" else name or type(function).__name__


class _Reward:
    """One function. An outcome is its value for a sample (a number or None), or its exception, or OwnFault."""

    def __init__(self, name: str, function: Reward) -> None:
        self.name, self.signature = name, Signature(name, function)
        # It ranks the members of a group, so a reply has no score of its own.
        self.relative = getattr(function, "relative", False)
        # The best reply so far, as a poor one may get its zero without reaching whatever is failing.
        self._best: tuple[float, Sample] | None = None
        self._said: set[str] = set()

    def twins(self, samples: list[Sample]) -> list[Sample]:
        """For each sample, the first that this function could not tell from it."""
        if self.signature.batched or any(sample.prompt for sample in samples):
            return samples
        counts_ids = self.signature.takes_any or "completion_ids" in self.signature.parameters
        first: dict[Any, Sample] = {}
        return [first.setdefault((s.group, s.reply, counts_ids and tuple(s.ids or ())), s) for s in samples]

    def batches(self, samples: list[Sample]) -> list[list[Sample]]:
        return [samples] if self.signature.batched and samples else [[sample] for sample in samples]

    def examine(self, outcomes: dict[Sample, Any], calling: Calling) -> None:
        """Replace each exception by a value where a retry gives one, and by OwnFault where the reply is its cause."""

        def alone(samples: list[Sample]) -> list[Any]:
            return _attempt([(self, [sample]) for sample in samples], calling)

        def suspects() -> list[Sample]:
            failed = [(sample, error) for sample, error in outcomes.items() if isinstance(error, Exception)]
            return [s for s, error in failed if not is_outage(error) and (may_pass(error) or not calling.strict)]

        if self.relative:
            return
        if self.signature.batched and len(suspects()) > 1:
            if self._best and isinstance(alone([self._best[1]])[0], Exception):
                return
            outcomes.update(zip(outcomes, alone(list(outcomes)), strict=True))
            # A function of a batch may compare its members, so those that score alone are scored together.
            if rest := [sample for sample, outcome in outcomes.items() if not isinstance(outcome, Exception)]:
                outcomes.update(zip(rest, _attempt([(self, rest)], calling), strict=True))
        scored = [(value, sample) for sample, value in outcomes.items() if isinstance(value, float)]
        best = max([*scored, *filter(None, [self._best])], key=lambda pair: pair[0], default=None)
        if best is None:
            return
        control = best[1]
        if control.env is None:  # An environment is closed by the next batch.
            self._best = best
        failed = suspects()
        outcomes.update(zip(failed, retry_beside(control, failed, [outcomes[s] for s in failed], alone), strict=True))
        # Where no reply to a row scores, the row itself may be broken. Then the known reply fails on it too.
        sound = {sample.group for _, sample in scored}
        doubtful = [s for s in failed if isinstance(outcomes[s], OwnFault) and s.group not in sound and s.env is None]
        swapped = [replace(control, row=sample.row, prompt=sample.prompt) for sample in doubtful]
        for sample, outcome in zip(doubtful, alone(swapped), strict=True):
            if isinstance(outcome, Exception):
                outcomes[sample] = outcomes[sample].error

    def enter(self, score: Score, sample: Sample, outcome: Any) -> None:
        if outcome is None and self.relative:
            outcome = EnvUnavailable("it gave this group no ranking")
        if isinstance(outcome, float):
            score.values[self.name] = outcome
        elif isinstance(outcome, OwnFault):
            score.failure = f'reward "{self.name}" raised {describe(outcome.error)}'
            self._say_once(
                f"fails on the reply {sample.reply[:80]!r}, and not on others",
                describe(outcome.error),
                "Such replies get their group's lowest reward.",
            )
        elif outcome is not None and may_pass(outcome):
            score.lost = f'reward "{self.name}" was unavailable ({describe(outcome)})'
            self._say_once("is unavailable", describe(outcome), "Replies are left unscored while that lasts.")
        elif outcome is not None:
            where = "" if self.signature.batched else f" on the reply {sample.reply[:80]!r}"
            raise Crash(
                f'Reward "{self.name}" raised {type(outcome).__name__}{where}: {str(outcome).rstrip(".")}. '
                "It must score any reply, or return None where it does not apply."
            ) from outcome

    def checked(self, result: Any, batch: list[Sample]) -> list[Any]:
        """An outcome for each sample of one call."""
        if isinstance(result, KitError):
            raise result
        if isinstance(result, Exception):
            return [result] * len(batch)
        result = result.tolist() if hasattr(result, "tolist") else result
        if not self.signature.batched:
            result = [result]
        elif not isinstance(result, list | tuple) or len(result) != len(batch):
            got = f"{len(result)} values" if isinstance(result, list | tuple) else repr(result)[:80]
            raise KitError(
                f'Reward "{self.name}" returned {got} for {len(batch)} completions. Return a list with one number '
                "for each, or name its parameter `reply` to score one at a time."
            )
        return [_number(self.name, value, sample.reply) for value, sample in zip(result, batch, strict=True)]

    def _say_once(self, event: str, cause: str, consequence: str) -> None:
        if consequence not in self._said:
            self._said.add(consequence)
            say(f'Reward "{self.name}" {event} ({cause}). {consequence}')


def _attempt(calls: list[tuple[_Reward, list[Sample]]], calling: Calling) -> list[Any]:
    """An outcome for each sample of each call."""
    shapes: dict[int, object] = {}

    def call(at: int) -> Any:
        reward, batch = calls[at]
        shapes[at] = reward.signature.learned()
        result = reward.signature.bind(batch, calling.extras)()
        return list(result) if isinstance(result, Iterator) else result

    results: dict[int, Any] = {}
    # A function that turns out to read messages is called again with them.
    while stale := [at for at, (reward, _) in enumerate(calls) if shapes.get(at) != reward.signature.learned()]:
        made = call_all([functools.partial(call, at) for at in stale], calling.seconds, calling.threads)
        results.update(zip(stale, made, strict=True))
    return [outcome for at, (reward, batch) in enumerate(calls) for outcome in reward.checked(results[at], batch)]


def _number(name: str, value: Any, reply: str) -> float | None:
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return None
    if hasattr(value, "__float__") and abs(value) < 1e38:  # Also false for NaN; the loss is computed in float32.
        return float(value)
    raise KitError(
        f'Reward "{name}" returned {repr(value)[:80]} for the reply {reply[:80]!r}. '
        "Return a finite number, or None where it does not apply."
    )
