"""TRL's GRPO trainer, fed with episodes. This is the one file that touches TRL's private methods.

TRL's loss sees one row an episode: the tokens that the model wrote, end to end, whatever contexts they came from.
So a batch always has the same number of rows, an episode weighs the same however many sequences it has,
and every loss type is TRL's own, unchanged.
"""

import copy
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from datasets import Dataset
from transformers import PrinterCallback, ProgressCallback

from kit.core.episodes import MOST_OPTIONS, Episode
from kit.engine.learners import Scores
from kit.engine.policy import Policy, Weights
from kit.training.advantages import ALPHA, advantages, has_turn_rewards
from kit.training.mismatch import importance_ratio
from kit.training.stock import GRPOTrainer
from kit.training.updating import free_in, per_token, within_memory

Batch = dict[str, Any]
# Entropy's pull on an option fades with that option's probability, so one that is punished early never returns,
# even where it is right. The pull of the mean log-probability does not fade. This is its share of the bonus:
# at 0.4 no state settles, and the noise of the easy ones drowns the hard one.
COVERAGE = 0.1


class EpisodeTrainer(GRPOTrainer):
    """`collect` plays the episodes of the nth generation batch, group after group. `start` is the KL term's policy."""

    _step: int
    temperature: float

    def __init__(
        self,
        policy: Policy,
        args: Any,
        collect: Callable[[int], list[Episode]],
        start: Weights | None = None,
        choice_entropy: float = 0.0,
        format_weight: float = 0.0,
        callbacks: list[Any] | None = None,
        alpha: float = ALPHA,
        temperature_of: Callable[[int], float] | None = None,
    ) -> None:
        self.alpha, self.temperature_of = alpha, temperature_of
        self.policy, self.collect, self.start = policy, collect, start
        self.choice_entropy, self.format_weight = choice_entropy, format_weight
        self._batches: list[Batch] = []
        self._window: list[Batch] = []
        beta, use_vllm, weights = args.beta, args.use_vllm, [weight.data for weight in policy.trainable.values()]
        args = copy.copy(args)
        # With a KL term TRL would add a second adapter, and Transformers would checkpoint and evaluate by itself.
        args.beta, args.gradient_checkpointing, args.save_strategy, args.eval_strategy = 0.0, False, "no", "no"
        # The policy has its own link to vLLM. TRL only has to correct for it.
        args.use_vllm = False
        # `collect` chooses the rows, so TRL's loader only has to tick.
        ticks = Dataset.from_dict({"prompt": [""] * (args.generation_batch_size * 64)})
        super().__init__(
            model=policy.model,
            reward_funcs=_scored_by_the_task,
            args=args,
            train_dataset=ticks,
            processing_class=copy.copy(policy.tokenizer),
            callbacks=callbacks,
        )
        self.beta = args.beta = beta
        self.use_vllm = use_vllm
        # TRL casts a 4-bit model's adapter to bfloat16, which float16's gradient scaler cannot take.
        for weight, data in zip(policy.trainable.values(), weights, strict=True):
            weight.data = data
        for printer in (PrinterCallback, ProgressCallback):
            self.remove_callback(printer)

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        """Replaces TRL's, which samples by itself, shuffles a group away from its prefix, and dies out of memory."""
        if not self.model.training:
            self.model.train()
        if self._step % self.args.gradient_accumulation_steps == 0:
            self._window = []
            # A resumed run starts with these two at zero, and every step is logged.
            self._globalstep_last_logged = self.state.global_step
            self._step = self.state.global_step * self.args.gradient_accumulation_steps
        generation, used = divmod(self._step, self.args.steps_per_generation * self.num_iterations)
        if used == 0 or not self._batches:
            if self.temperature_of:
                self.temperature = self.temperature_of(generation)
            self._batches = self.micro_batches(self.collect(generation))
        self._window.append(self._batches[used % len(self._batches)])
        self._step += 1
        return within_memory(
            self.policy,
            lambda: self._backward(model, self._window[-1]),
            again=lambda: [self._backward(model, batch) for batch in self._window][-1],
        )

    def micro_batches(self, episodes: list[Episode]) -> list[Batch]:
        self.policy.sampler.forget(free_memory=not self.policy.plan.keep_cache)
        table = self._table(episodes)
        size = self.args.per_device_train_batch_size
        batches = []
        for start in range(0, len(episodes), size):
            batch: Batch = {name: column[start : start + size] for name, column in table.items()}
            batch |= {"episodes": episodes[start : start + size], "wanted": batch["scored"].tolist()}
            batch |= {"num_items_in_batch": table["completion_mask"].sum()}
            batches.append({k: v.to(self.args.device) if torch.is_tensor(v) else v for k, v in batch.items()})
        if self.args.gradient_accumulation_steps % (self.args.steps_per_generation * self.num_iterations):
            self._remember(batches, "old_per_token_logps")
        if self.beta and self.start is not None:
            with self.policy.use_weights(self.start):
                self._remember(batches, "ref_per_token_logps")
        return batches

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """TRL's loss, less the entropy bonus on choices, plus the pull towards writing the grammar unaided."""
        scores = self._scores = self._score(inputs)
        compared = inputs["completion_mask"] * inputs["scored"]
        if self.use_vllm and self.vllm_importance_sampling_correction:
            inputs = inputs | {"importance_sampling_ratio": self._correction(inputs, compared)}
        loss = super().compute_loss(model, inputs)
        del self._scores
        bonus = ((scores.entropies + COVERAGE * scores.coverage) * inputs["choices"]).sum()
        format_nll = (scores.format_nll * inputs["format"]).sum()
        if compared.any():
            gap = ((scores.logprobs - inputs["sampling_per_token_logps"]).abs() * compared).sum() / compared.sum()
            self._metrics["train"]["sampler_gap"].append(gap.item())
        # Both terms are means over the generation batch, as TRL's default loss is.
        share = self.args.steps_per_generation / self.args.gradient_accumulation_steps
        return loss + share * (self.format_weight * format_nll - self.choice_entropy * bonus)

    def state_dict(self) -> dict[str, float]:
        """TRL's adaptive entropy control, for checkpoints."""
        return {"entropy_coef": self.entropy_coef, "last_entropy": self._last_world_entropy}

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.entropy_coef, self._last_world_entropy = state["entropy_coef"], state["last_entropy"]

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, torch.Tensor, None]:
        """TRL's would run the rows as they are, without their contexts or their grammar."""
        return self._scores.logprobs, self._scores.entropies, None

    def _backward(self, model: Any, batch: Batch) -> torch.Tensor:
        loss = self.compute_loss(model, batch)
        if not loss.requires_grad:
            # Nothing was worth computing. The optimiser still steps on zeros, as it would in TRL.
            loss = loss + sum(weight.flatten()[0] * 0 for weight in self.policy.trainable.values())
        self.accelerator.backward(loss)
        return loss.detach()

    def _correction(self, batch: Batch, compared: torch.Tensor) -> torch.Tensor:
        # Where no old log-probabilities were kept, the weights are still those that sampled.
        old = batch.get("old_per_token_logps", self._scores.logprobs.detach())
        ratio = importance_ratio((old - batch["sampling_per_token_logps"]) * compared, self.args)
        if compared.any():
            counted = ratio.expand_as(compared)[compared.bool()]
            self._metrics["train"]["sampler_ratio"].append(counted.mean().item())
            self._metrics["train"]["sampler_dropped"].append((counted == 0).float().mean().item())
        return ratio

    def _score(self, batch: Batch) -> Scores:
        entropy = bool(self.choice_entropy or self._entropy_bonus_enabled or self.top_entropy_quantile < 1)
        return self.policy.learner.score(batch["episodes"], batch["wanted"], self.temperature, entropy)

    @torch.no_grad()
    def _remember(self, batches: list[Batch], name: str) -> None:
        for batch in batches:
            batch[name] = self._score(batch).logprobs

    def _table(self, episodes: list[Episode]) -> dict[str, torch.Tensor]:
        """One row an episode, one column a written token."""
        column = partial(per_token, episodes)
        # How many tokens the grammar allowed: -1 where there was no grammar, 0 in the padding.
        options = column(lambda turn: [mask.count if mask else -1 for mask in turn.masks], torch.long)
        options[[self._left_out(episode) for episode in episodes]] = 0
        free, choices = column(free_in, torch.bool) & (options != 0), (options > 1) & (options <= MOST_OPTIONS)
        by_turn = chain.from_iterable(advantages(episodes, self.num_generations, self.scale_rewards, self.alpha))
        gains = column(lambda turn: [next(by_turn)] * len(turn.tokens), torch.float32)
        if not has_turn_rewards(episodes):
            gains = gains[:, :1]
        # Forced tokens matter only to the format, which one episode a group is enough to teach.
        leaders = torch.arange(len(episodes))[:, None] % self.num_generations == 0
        teaches_format = leaders & (options > 0) & bool(self.format_weight)
        always = bool(self.beta or self._entropy_bonus_enabled or self.top_entropy_quantile < 1)
        useful = (gains != 0) | always | (choices.any(1, keepdim=True) & bool(self.choice_entropy))
        scored = (free & useful) | teaches_format
        nothing = torch.zeros(len(episodes), 0, dtype=torch.long)
        return {
            "prompt_ids": nothing,
            "prompt_mask": nothing,
            "completion_ids": column(lambda turn: turn.tokens, torch.long),
            "completion_mask": free.long(),
            "sampling_per_token_logps": column(lambda turn: turn.logprobs, torch.float32),
            "advantages": gains,
            "choices": _shares(choices),
            # Renormalising hides a drift of probability out of the grammar, above all at its choices.
            # These are far fewer than the forced tokens, so each kind has a mean of its own.
            "format": _shares(scored & (options == 1)) + _shares(scored & (options > 1)),
            "scored": scored,
        }

    def _left_out(self, episode: Episode) -> bool:
        return bool(episode.lost) or (self.mask_truncated_completions and any(turn.cut_off for turn in episode.turns))


def _shares(marked: torch.Tensor) -> torch.Tensor:
    """Weights that average over the marked tokens."""
    return marked / marked.sum().clamp(min=1)


def _scored_by_the_task(**_: Any) -> list[float]:
    raise AssertionError("TRL requires a reward function, but episodes arrive with their rewards.")
