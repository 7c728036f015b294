"""How far a stage of training has come, and which of its checkpoints the dev split prefers."""

from dataclasses import dataclass, field
from typing import Any

import torch

from kit.core.errors import say
from kit.engine.policy import Policy
from kit.envs.task import Task
from kit.training import evaluation


@dataclass
class Progress:
    """What a checkpoint holds besides the adapter and the optimiser."""

    total_steps: int
    # The KL term's reference, kept only where there is such a term.
    start: dict[str, torch.Tensor] | None = None
    # Of the time budget, how much the steps may take; and how much they have taken.
    seconds_allowed: float | None = None
    seconds: float = 0.0
    step: int = 0
    skipped_in_a_row: int = 0
    # The place in the data.
    place: dict[str, Any] = field(default_factory=dict)
    # For each of the latest steps, the share of its groups that had an advantage.
    taught: list[float] = field(default_factory=list)
    # By step: the mean score on the dev split, and each row's. They are successes, or else rewards.
    dev: dict[int, float] = field(default_factory=dict)
    dev_scores: dict[int, list[float | None]] = field(default_factory=dict)
    dev_measure: str | None = None
    best: dict[str, torch.Tensor] | None = None
    best_step: int = 0

    def validate(self, policy: Policy, task: Task, label: str) -> bool:
        """Score the dev split, and keep the weights if none did better. False if there was nothing to do."""
        if not task.dev or self.step in self.dev_scores:
            return False
        records = evaluation.score(policy, task, task.dev, "Dev")
        if (measure := evaluation.measure(records)) != self.dev_measure:
            # Rewards and successes do not compare.
            self.dev_scores, self.dev_measure = {}, measure
        score = evaluation.mean_of(records) or 0.0
        if all(score >= self.dev[step] for step in self.dev_scores):
            self.best, self.best_step = policy.weights(), self.step
        self.dev[self.step], self.dev_scores[self.step] = score, evaluation.scores(records)
        say(f"{label} {self.step}, dev split: {evaluation.describe(records)}")
        return True

    def validate_the_best_again(self, policy: Policy, task: Task) -> None:
        """After a change of the rewards, which makes all earlier scores void. The policy is left with those weights."""
        step, self.dev_scores = self.step, {}
        if self.best:
            policy.set_weights(self.best)
            self.step = self.best_step
            self.validate(policy, task, "Step")
            self.step = step

    def keep_the_best(self, policy: Policy, task: Task) -> int:
        """Go back to the best weights if they beat the last on evidence. Returns the step that the policy is of."""
        if self.best and self.dev_scores and evaluation.choose(self.dev_scores, task.dev, task.split_by) != self.step:
            policy.set_weights(self.best)
            return self.best_step
        return self.step
