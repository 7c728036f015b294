"""What every way to vLLM shares: token ids in and out, and the adapter sent again whenever it has changed."""

from abc import ABC, abstractmethod
from typing import Any

from kit.core.errors import KitError
from kit.engine.policy import Policy
from kit.engine.sampling.completions import Completion

# A prompt's ids with its sampling parameters; and a completion's ids with their log-probabilities.
Request = tuple[list[int], dict[str, Any]]
Output = tuple[list[int], list[Any]]


class VllmSampler(ABC):
    name: str
    # vLLM manages its own KV cache, so there is none to shrink.
    cache_tokens = 0

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self._sent: list[int] | None = None

    @abstractmethod
    def send_weights(self) -> None: ...

    @abstractmethod
    def generate(self, requests: list[Request]) -> list[Output]: ...

    def forget(self, free_memory: bool = False) -> None:  # noqa: B027
        """vLLM drops its prefixes when it gets new weights."""

    def complete(self, completions: list[Completion]) -> None:
        if (now := self.policy.fingerprint()) != self._sent:
            self.send_weights()
            self._sent = now
        # The kit alone says where a completion ends. One that vLLM ended sooner is sent again, to be continued.
        while waiting := [own for own in completions if not own.done]:
            outputs = self.generate([(own.context + own.tokens, _sampling_params(own)) for own in waiting])
            for completion, (tokens, logprobs) in zip(waiting, outputs, strict=True):
                if not tokens or None in logprobs:
                    raise KitError(
                        f"{self.name} gave an empty completion, or log-probabilities that are not finite. "
                        "See its log, and lower the learning rate if training has diverged."
                    )
                for token, logprob in zip(tokens, logprobs, strict=True):
                    if not completion.done:
                        completion.add(token, logprob, None)

    def limit_context(self, limit: int, remedy: str) -> None:
        needed = min(self.policy.plan.max_tokens, self.policy.longest_context)
        if limit < needed:
            raise KitError(f"vLLM takes {limit} tokens, and this task needs {needed}. {remedy} {needed} or more.")
        self.policy.longest_context = min(self.policy.longest_context, limit)


def _sampling_params(completion: Completion) -> dict[str, Any]:
    """Every parameter is given, as vLLM would take the rest from the model's generation_config."""
    decoding = completion.decoding
    return {
        "temperature": decoding.temperature,
        "top_p": 1.0,
        "top_k": 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "max_tokens": decoding.max_new_tokens - len(completion.tokens),
        "seed": completion.rng.getrandbits(31),
        "logprobs": 0,
        "ignore_eos": True,
        "stop_token_ids": sorted(decoding.end_ids),
        "stop": list(decoding.stop),
        # A stop string may be a special token.
        "skip_special_tokens": False,
    }
