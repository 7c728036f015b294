"""The clipped policy gradient on samples that were written earlier, perhaps by another policy."""

import math

import torch

from kit.core.errors import KitError
from kit.engine.policy import Policy
from kit.training.advantages import groups_of
from kit.training.offline.samples import Sample
from kit.training.updating import within_memory

# The clip does not bound a bad reply that this model likes far more than its writer did. This does.
MOST_RATIO = 3.0
# Episodes in one pass of the learner. Forced tokens matter only to the format, which the first of them teaches.
AT_ONCE = 64
WARM_UP_STEPS = 5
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
        betas = MOMENTUM[policy.plan.preset], 0.999
        self.optimizer = torch.optim.AdamW(policy.trainable.values(), learning_rate, betas, weight_decay=0)
        warm_up = min(WARM_UP_STEPS, 1 + steps // 10)
        self.rates = (learning_rate * min((step + 1) / warm_up, 1 - step / steps) for step in range(steps))
        scaled = policy.plan.dtype == "float16" and policy.plan.device == "cuda"
        self.scaler = torch.amp.GradScaler(init_scale=1024, enabled=scaled)

    @torch.no_grad()
    def logprobs(self, samples: list[Sample]) -> list[list[float]]:
        """Of each sample's tokens, under the weights as they are. A forced token's is zero."""

        def score(some: list[Sample]) -> list[list[float]]:
            wanted = self._table([[count != 1 for count in sample.options] for sample in some]).bool().tolist()
            rows = self.policy.learner.score([s.episode for s in some], wanted, entropy=False).logprobs.tolist()
            return [row[: len(sample.options)] for row, sample in zip(rows, some, strict=True)]

        return within_memory(self.policy, lambda: [row for some in groups_of(samples, AT_ONCE) for row in score(some)])

    def step(self, batch: list[Sample]) -> float | None:
        """The policy loss, a mean over the tokens that were chosen; None where the gradient was not finite."""
        loss = within_memory(self.policy, lambda: self._backward(batch))
        self.optimizer.param_groups[0]["lr"] = next(self.rates)
        self.scaler.unscale_(self.optimizer)
        finite = bool(torch.nn.utils.clip_grad_norm_(self.policy.trainable.values(), 1.0).isfinite())
        if not (finite or self.scaler.is_enabled()):
            raise KitError('The gradient is not finite. Lower the learning rate, or pass dtype="float32".')
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss if finite else None

    def _backward(self, batch: list[Sample]) -> float:
        self.optimizer.zero_grad()
        chosen_tokens = sum(count != 1 for sample in batch for count in sample.options)
        total = 0.0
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
            self.scaler.scale(loss + self.format_weight * format_nll * len(some) / len(batch)).backward()
            total += loss.item()
        return total

    def _table(self, rows: list[list]) -> torch.Tensor:
        width = max(map(len, rows))
        padded = [row + [0] * (width - len(row)) for row in rows]
        return torch.tensor(padded, dtype=torch.float32, device=self.policy.learner.device)
