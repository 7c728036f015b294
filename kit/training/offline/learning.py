"""The clipped policy gradient on samples that were written earlier, perhaps by another policy."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from kit.engine.policy import Policy
from kit.training.advantages import groups_of
from kit.training.offline.samples import Sample
from kit.training.optimiser import Optimiser

# The clip does not bound a bad reply that this model likes far more than its writer did. This does.
MOST_RATIO = 3.0
# Episodes in one pass of the learner. Forced tokens matter only to the format, which the first of them teaches.
AT_ONCE = 64
# At the rates that a small model needs, more momentum swings it from one reply to another.
MOMENTUM = {"small": 0.7, "standard": 0.9}


def clipped_loss(
    logprobs: torch.Tensor, anchors: torch.Tensor, advantages: torch.Tensor, clip: float, beta: float
) -> torch.Tensor:
    """GRPO's loss for each token. A ratio above `MOST_RATIO` is held there, and keeps its gradient."""
    log_ratio = logprobs - anchors.maximum(logprobs.detach() - math.log(MOST_RATIO))
    ratio = log_ratio.exp()
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
    # The gain's pull on a token fades with its probability, so alone it never recovers a choice that it has dropped,
    # and ends on one reply for every prompt. The pull of the KL term does not fade.
    return beta * (ratio - 1 - log_ratio) - gain


class Student:
    def __init__(
        self, policy: Policy, steps: int, learning_rate: float, clip: float, beta: float, format_weight: float
    ) -> None:
        self.policy, self.clip, self.beta, self.format_weight = policy, clip, beta, format_weight
        self.optimiser = Optimiser.adamw(policy, learning_rate, steps, (MOMENTUM[policy.plan.preset], 0.999))
        self.steps = 0

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> list[list[float]]:
        """Of each sample's tokens, under the weights as they are. A forced token's is zero."""

        def score(some: list[Sample]) -> list[list[float]]:
            wanted = self._table([[count != 1 for count in sample.options] for sample in some]).bool().tolist()
            rows = self.policy.learner.score([s.episode for s in some], wanted, entropy=False).logprobs.tolist()
            return [row[: len(sample.options)] for row, sample in zip(rows, some, strict=True)]

        return [row for some in groups_of(samples, AT_ONCE) for row in score(some)]

    def step(self, batch: list[Sample]) -> float | None:
        """The policy loss, a mean over the tokens that were chosen; None where the gradient was not finite."""
        self.optimiser.backward(partial(self._losses, batch))
        skipped = self.optimiser.step(self.steps)["skipped"]
        self.optimiser.check_progress()
        self.steps += 1
        return None if skipped else self._policy_loss

    def _losses(self, batch: list[Sample]) -> Iterator[torch.Tensor]:
        chosen_tokens = sum(count != 1 for sample in batch for count in sample.options)
        self._policy_loss = 0.0
        for some in groups_of(batch, AT_ONCE):
            options = self._table([sample.options for sample in some])
            chosen, forced = (options == -1) | (options > 1), (options == 1) & bool(self.format_weight)
            forced[1:] = False
            scores = self.policy.learner.score([s.episode for s in some], (chosen | forced).tolist(), entropy=False)
            anchors, advantages = self._table([s.anchors for s in some]), self._table([s.advantages for s in some])
            loss = (
                clipped_loss(scores.logprobs, anchors, advantages, self.clip, self.beta)[chosen].sum() / chosen_tokens
            )
            # As in a live run, a log that a grammar wrote would otherwise never teach the format.
            format_nll = sum(scores.format_nll[kind].mean() for kind in (forced, options > 1) if kind.any())
            self._policy_loss += loss.item()
            yield loss + self.format_weight * format_nll * len(some) / len(batch)

    def _table(self, rows: list[list]) -> torch.Tensor:
        width = max(map(len, rows))
        padded = [row + [0] * (width - len(row)) for row in rows]
        return torch.tensor(padded, dtype=torch.float32, device=self.policy.learner.device)
