"""Sampling through vLLM: token ids in and out, and the adapter sent again whenever it has changed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from kit.core.episodes import Episode, Turn
from kit.core.errors import KitError
from kit.engine.fingerprint import fingerprint
from kit.engine.sampling.drafts import Draft
from kit.engine.sampling.vllm_engines import Engine, open_engine

if TYPE_CHECKING:
    from kit.engine.policy import Policy

# Far from 1, so that log-probabilities from before the temperature show.
PROBE_TEMPERATURE, PROBE_TOKENS = 2.0, 16
# In nats a token. The rounding of bfloat16 stays well under this, whatever the learner's own precision.
MOST_GAP = 0.25


def attach_vllm(policy: "Policy", options: Mapping[str, Any]) -> None:
    """Make vLLM the policy's sampler, once it is seen to sample what the learner scores."""
    engine = open_engine(policy, options)
    policy.sampler = VllmSampler(engine, list(policy.trainable.values()))
    policy.longest_context = min(policy.longest_context, engine.longest_context)
    policy.path += f", sampled by {engine.name}"
    if not (gap := _gap_to_learner(policy)) <= MOST_GAP:
        raise KitError(
            f"{engine.name} is {gap:.2f} nats a token from the learner, so training would follow the wrong "
            f"distribution. It must run {policy.plan.model}, unquantised, with --logprobs-mode processed_logprobs."
        )


class VllmSampler:
    # vLLM manages its own cache, so there is none to shrink.
    cache_tokens = 0

    def __init__(self, engine: Engine, weights: list[torch.Tensor]) -> None:
        self.engine, self._weights = engine, weights
        self._sent: list[int] | None = None

    def forget(self, free_memory: bool = False) -> None:
        if self._sent is not None and self.engine.sleep():
            self._sent = None

    def complete(self, drafts: list[Draft]) -> None:
        if (now := fingerprint(self._weights)) != self._sent:
            self.engine.synchronise()
            self._sent = now
        # The draft alone says where a reply ends. One that vLLM ended sooner is sent again, to be continued.
        while waiting := [draft for draft in drafts if not draft.done]:
            replies = self.engine.generate([(draft.context + draft.tokens, _sampling(draft)) for draft in waiting])
            for draft, (tokens, logprobs) in zip(waiting, replies, strict=True):
                if not tokens or None in logprobs:
                    raise KitError(
                        f"{self.engine.name} gave an empty reply, or log-probabilities that are not finite. "
                        "See its log, and lower the learning rate if training has diverged."
                    )
                for token, logprob in zip(tokens, logprobs, strict=True):
                    if not draft.done:
                        draft.add(token, logprob, None)


def _sampling(draft: Draft) -> dict[str, Any]:
    """Every parameter is given, as vLLM would take the rest from the model's generation_config."""
    decoding = draft.decoding
    return {
        "temperature": decoding.temperature,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "max_tokens": decoding.max_new_tokens - len(draft.tokens),
        "seed": draft.rng.getrandbits(31),
        "logprobs": 0,
        "ignore_eos": True,
        "stop_token_ids": sorted(decoding.end_ids),
        "stop": list(decoding.stop),
        # A stop string may be a special token.
        "skip_special_tokens": False,
    }


@torch.no_grad()
def _gap_to_learner(policy: "Policy") -> float:
    contexts = [policy.chat.context(prompt) for prompt in ("Name a colour.", "Name a river and say where it flows.")]
    decoding = policy.decoding(PROBE_TOKENS, temperature=PROBE_TEMPERATURE)
    drafts = policy.sample(contexts * 2, list("abcd"), decoding)
    episodes = [Episode({}, [Turn("", "", draft.context, draft.tokens, masks=draft.masks)]) for draft in drafts]
    scores = policy.learner.score(episodes, [[True] * PROBE_TOKENS] * len(drafts), PROBE_TEMPERATURE, False).logprobs
    gaps = [row[: len(d.tokens)].cpu() - torch.tensor(d.logprobs) for row, d in zip(scores, drafts, strict=True)]
    return torch.cat(gaps).abs().mean().item()
