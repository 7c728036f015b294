"""From reward functions' values to a reward and an outcome."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from kit.core.episodes import Row, Step
from kit.core.errors import EnvUnavailable
from kit.envs.calls import as_message
from kit.envs.schemas import schemas_in
from kit.rewards.arguments import Sample
from kit.rewards.gold import is_matcher
from kit.rewards.scoring import Calling, Score, Scorer

FAILURE = "failure"


@dataclass(frozen=True)
class Grader:
    scorer: Scorer | None
    outcome: Scorer | None
    # An environment gives rewards too, so an episode is scored though no function applies.
    beside_env: bool = False

    @property
    def matcher(self) -> str | None:
        """The first built-in reward that compares a reply with the gold answer."""
        functions = self.scorer.functions if self.scorer else {}
        return next((name for name, function in functions.items() if is_matcher(function)), None)

    @property
    def sole_reward(self) -> str | None:
        """The reward that tells success if it is always 0 or 1, where nothing else does."""
        if self.outcome or self.matcher or not self.scorer or self.scorer.is_relative:
            return None
        return self.scorer.names[0] if len(self.scorer.names) == 1 else None

    def __call__(self, samples: list[Sample], calling: Calling) -> list[Step | EnvUnavailable]:
        scores = self.scorer.score(samples, calling) if self.scorer else [Score() for _ in samples]
        verdicts = self.outcome.score(samples, calling) if self.outcome else scores
        judge = self.outcome.names[0] if self.outcome else self.matcher
        if (sole := self.sole_reward) and all(score.values.get(sole, 0) in (0, 1) for score in scores):
            judge = sole
        steps = [self._step(*each, judge) for each in zip(samples, scores, verdicts, strict=True)]
        scored = [(at, step) for at, step in enumerate(steps) if isinstance(step, Step)]
        groups, failed = [samples[at].group for at, _ in scored], [bool(step.failure) for _, step in scored]
        for (at, step), reward in zip(scored, floored(groups, [s.reward for _, s in scored], failed), strict=True):
            if step.failure:
                steps[at] = replace(step, reward=reward, parts={FAILURE: reward})
        return steps

    def _step(self, sample: Sample, score: Score, verdict: Score, judge: str | None) -> Step | EnvUnavailable:
        if failure := score.failure or verdict.failure:
            return Step(done=True, success=False if judge else None, failure=failure)
        if lost := score.lost or verdict.lost:
            return EnvUnavailable(lost)
        if not (score.values or self.beside_env) or (self.outcome and not verdict.values):
            return EnvUnavailable("no reward function gave a value")
        weights = self.scorer.weights if self.scorer else {}
        parts = {name: value * weights[name] for name, value in score.values.items()}
        success = verdict.values[judge] >= 1 if judge and judge in verdict.values else None
        return Step(None, sum(parts.values()), True, success, parts, info=sample.info)


def single_sample(row: Row, reply: str, ids: list[int], group: int, neutral: str) -> Sample:
    """A reply to a one-turn row. Where that shows tools, the calls are read from `neutral`, and none is run."""
    messages = [as_message(neutral) | {"content": reply}] if schemas_in(row) else None
    return Sample(row, reply, ids, group, messages=messages)


def stand_in_ids(reply: str) -> list[int]:
    """A reply that no model wrote has no ids, and a reward may count them: four characters stand for one."""
    return [0] * (len(reply) // 4 + 1)


def floored(groups: Sequence[int], rewards: Sequence[float], failed: Sequence[bool]) -> list[float]:
    """The rewards, with each failure's set to the lowest in its group.

    Where the rest of the group all score alike, or there is no rest, as in evaluation, that would cost it nothing.
    It then gets the lowest of the whole batch, and at most zero.
    """
    others = defaultdict(set)
    for group, reward, broke in zip(groups, rewards, failed, strict=True):
        if not broke:
            others[group].add(reward)
    lowest = min([0.0, *map(min, others.values())])
    return [
        reward if not broke else min(others[group]) if len(others[group]) > 1 else min(lowest, reward)
        for group, reward, broke in zip(groups, rewards, failed, strict=True)
    ]
