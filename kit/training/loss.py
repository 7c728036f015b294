"""TRL's GRPO loss, on the kit's log-probabilities. This is the one file that touches TRL's private methods.

The loss sees one row an episode: the tokens that the model wrote, end to end, whatever contexts they came from.
So a batch always has the same number of rows, an episode weighs the same however many sequences it has,
and every loss type is TRL's own, unchanged.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from statistics import fmean
from types import SimpleNamespace
from typing import Any

import torch

from kit.core.episodes import MOST_OPTIONS, Episode, Turn
from kit.engine.learners import Scores
from kit.engine.policy import Policy, Weights
from kit.training.advantages import has_turn_rewards
from kit.training.config import Config
from kit.training.metrics import free_in
from kit.training.stock import GRPOTrainer

Batch = dict[str, Any]
# Entropy's pull on an option fades with that option's probability, so one that is punished early never returns,
# even where it is right. The pull of the mean log-probability does not fade. This is its share of the bonus:
# at 0.4 no state settles, and the noise of the easy ones drowns the hard one.
COVERAGE = 0.1
# The options that TRL's loss reads from its trainer, under their own names.
_READ = (
    *("beta", "loss_type", "importance_sampling_level", "off_policy_mask_threshold", "max_completion_length"),
    *("top_entropy_quantile", "entropy_coef", "use_adaptive_entropy"),
    *("use_vllm", "vllm_importance_sampling_correction"),
)


class _OneProcess:
    """Stands for Accelerate. Even with several GPUs, the main process sees the whole batch."""

    num_processes, sync_gradients = 1, False

    def gather(self, tensor: torch.Tensor, **_: Any) -> torch.Tensor:
        return tensor

    reduce = pad_across_processes = gather


class GRPOLoss(GRPOTrainer):
    """TRL's trainer with nothing set up but what its loss reads. `reference` is the KL term's policy."""

    entropy_coef: float

    def __init__(self, config: Config, policy: Policy, reference: Weights | None = None) -> None:
        self.config, self.policy, self.reference = config, policy, reference
        self.args = args = config.trl
        for name in _READ:
            setattr(self, name, getattr(args, name))
        self.epsilon_low = args.epsilon
        self.epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
        self.current_gradient_accumulation_steps = args.gradient_accumulation_steps
        self.model, self.accelerator, self.aux_loss_enabled = SimpleNamespace(training=True), _OneProcess(), False
        self._entropy_bonus_enabled = bool(args.entropy_coef or args.use_adaptive_entropy)
        self._last_world_entropy = math.inf

    def micro_batches(self, episodes: list[Episode], advantages: list[list[float]], temperature: float) -> list[Batch]:
        args, table = self.args, self._table(episodes, advantages)
        size, batches = args.per_device_train_batch_size, []
        for start in range(0, len(episodes), size):
            batch: Batch = {name: column[start : start + size] for name, column in table.items()}
            batch |= {"episodes": episodes[start : start + size], "wanted": batch["scored"].tolist()}
            batch |= {"num_items_in_batch": table["completion_mask"].sum(), "temperature": temperature}
            batches.append({k: v.to(self.policy.plan.device) if torch.is_tensor(v) else v for k, v in batch.items()})
        self.policy.sampler.forget(free_memory=not self.policy.plan.keep_cache)
        if args.gradient_accumulation_steps % (args.steps_per_generation * args.num_iterations):
            self._remember(batches, "old_per_token_logps")
        if self.reference is not None:
            with self.policy.use_weights(self.reference):
                self._remember(batches, "ref_per_token_logps")
        return batches

    def losses(self, batches: list[Batch]) -> Iterator[torch.Tensor]:
        """Of the micro-batches of one step."""
        self._metrics: dict[str, dict[str, list[float]]] = {"train": defaultdict(list)}
        self._entropy_window_stats = None
        for batch in batches:
            self.accelerator.sync_gradients = batch is batches[-1]
            yield self._loss(batch)

    def figures(self) -> dict[str, float]:
        """TRL's own, for the latest step."""
        known = {name: [v for v in values if not math.isnan(v)] for name, values in self._metrics["train"].items()}
        return {name: fmean(values) if values else math.nan for name, values in known.items()}

    def state_dict(self) -> dict[str, float]:
        """TRL's adaptive entropy control."""
        return {"entropy_coef": self.entropy_coef, "last_entropy": self._last_world_entropy}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.entropy_coef, self._last_world_entropy = state["entropy_coef"], state["last_entropy"]

    def _loss(self, batch: Batch) -> torch.Tensor:
        """TRL's loss, less the entropy bonus on choices, plus the loss that teaches the format."""
        scores = self._scores = self._score(batch)
        compared = batch["completion_mask"] * batch["scored"] * batch["sampled"]
        # A guided episode counts as if this policy had sampled it.
        sampled = batch["sampling_per_token_logps"].where(batch["sampled"], scores.logprobs.detach())
        batch = batch | {"sampling_per_token_logps": sampled}
        if self.use_vllm and self.vllm_importance_sampling_correction:
            batch = batch | {"importance_sampling_ratio": self._vllm_correction(batch, compared)}
        loss = self._compute_loss(None, batch)
        del self._scores
        if compared.any():
            gap = ((scores.logprobs - batch["sampling_per_token_logps"]).abs() * compared).sum() / compared.sum()
            self._metrics["train"]["sampler_gap"].append(gap.item())
        bonus = ((scores.entropies + COVERAGE * scores.coverage) * batch["choices"]).sum()
        format_nll = (scores.format_nll * batch["format"]).sum()
        # Both terms are means over the generation batch, as TRL's default loss is.
        share = self.args.steps_per_generation / self.args.gradient_accumulation_steps
        return loss + share * (self.config.format_weight * format_nll - self.config.choice_entropy * bonus)

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor, None]:
        """TRL's would run the rows as they are, without their contexts or their grammar."""
        return self._scores.logprobs, self._scores.entropies, None

    def _vllm_correction(self, batch: Batch, compared: torch.Tensor) -> torch.Tensor:
        """The importance ratio for a sampler whose arithmetic is not the learner's, as TRL computes it."""
        # Where no old log-probabilities were kept, the weights are still those that sampled.
        old = batch.get("old_per_token_logps", self._scores.logprobs.detach())
        difference = (old - batch["sampling_per_token_logps"]) * compared
        level, _, treatment = self.args.vllm_importance_sampling_mode.partition("_")
        ratio = (difference.sum(-1, keepdim=True) if level == "sequence" else difference).exp()
        low, high = self.args.vllm_importance_sampling_clip_min, self.args.vllm_importance_sampling_clip_max
        bounded = ratio.clamp(low or 0.0, math.inf if high is None else high)
        ratio = bounded if treatment == "truncate" else ratio.where(ratio == bounded, 0.0)
        if compared.any():
            counted = ratio.expand_as(compared)[compared.bool()]
            self._metrics["train"]["sampler_ratio"].append(counted.mean().item())
            self._metrics["train"]["sampler_dropped"].append((counted == 0).float().mean().item())
        return ratio

    @property
    def _needs_entropy(self) -> bool:
        return self._entropy_bonus_enabled or self.top_entropy_quantile < 1

    def _score(self, batch: Batch) -> Scores:
        entropy = self._needs_entropy or bool(self.config.choice_entropy)
        return self.policy.learner.score(batch["episodes"], batch["wanted"], batch["temperature"], entropy)

    @torch.no_grad()
    def _remember(self, batches: list[Batch], name: str) -> None:
        for batch in batches:
            batch[name] = self._score(batch).logprobs

    def _table(self, episodes: list[Episode], advantages: list[list[float]]) -> dict[str, torch.Tensor]:
        """One row an episode, one column a written token."""
        config, column = self.config, partial(per_token, episodes)
        # How many tokens the grammar allowed: -1 where there was no grammar, 0 in the padding.
        options = column(lambda turn: [mask.count if mask else -1 for mask in turn.masks], torch.long)
        options[[self._left_out(episode) for episode in episodes]] = 0
        free, choices = column(free_in, torch.bool) & (options != 0), (options > 1) & (options <= MOST_OPTIONS)
        by_turn = chain.from_iterable(advantages)
        gains = column(lambda turn: [next(by_turn)] * len(turn.tokens), torch.float32)
        if not has_turn_rewards(episodes):
            gains = gains[:, :1]
        # Forced tokens matter only to the format, which one episode a group is enough to teach.
        leaders = torch.arange(len(episodes))[:, None] % config.group_size == 0
        teaches_format = leaders & (options > 0) & bool(config.format_weight)
        # A token that no term of the loss depends on costs no forward pass.
        useful = (gains != 0) | bool(self.beta) | self._needs_entropy
        useful = useful | (choices.any(1, keepdim=True) & bool(config.choice_entropy))
        scored = (free & useful) | teaches_format
        nothing = torch.zeros(len(episodes), 0, dtype=torch.long)
        return {
            "prompt_ids": nothing,
            "prompt_mask": nothing,
            "completion_ids": column(lambda turn: turn.tokens, torch.long),
            "completion_mask": free.long(),
            "sampling_per_token_logps": column(lambda turn: turn.logprobs, torch.float32),
            "sampled": torch.tensor([[not episode.guided] for episode in episodes]),
            "advantages": gains,
            "choices": _shares(choices),
            # Renormalising hides a drift of probability out of the grammar, above all at its choices.
            # These are far fewer than the forced tokens, so each kind has a mean of its own.
            "format": _shares(scored & (options == 1)) + _shares(scored & (options > 1)),
            "scored": scored,
        }

    def _left_out(self, episode: Episode) -> bool:
        cut_off = any(turn.cut_off for turn in episode.turns)
        return bool(episode.lost) or (self.args.mask_truncated_completions and cut_off)


def per_token(episodes: list[Episode], values: Callable[[Turn], list], dtype: torch.dtype) -> torch.Tensor:
    """One row an episode, one column a written token, and zeros after its end."""
    rows = [[value for turn in episode.turns for value in values(turn)] for episode in episodes]
    width = max(1, *map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=dtype)


def _shares(marked: torch.Tensor) -> torch.Tensor:
    """Weights that average over the marked tokens."""
    return marked / marked.sum().clamp(min=1)
