"""A completion while it is being sampled, and its sampling parameters."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from kit.core.episodes import Env, Mask
from kit.engine.sampling.grammars import Grammar


@dataclass(frozen=True)
class Decoding:
    """Every sampling parameter. A model's own generation_config is never consulted. Temperature 0 is greedy."""

    max_new_tokens: int
    end_ids: frozenset[int]
    grammar: Grammar | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    # Where the grammar differs from turn to turn, this gives it.
    grammar_of: Callable[[Env], Grammar | None] | None = None
    stop: tuple[str, ...] = ()
    decode: Callable[[list[int]], str] = str

    def pauses(self, tokens: list[int]) -> bool:
        """Whether the latest token has completed a stop string. No token is shorter than a byte."""
        return any(text in self.decode(tokens[-len(text.encode()) :]) for text in self.stop)


class Completion:
    """It draws from its own random stream, so it does not depend on what is sampled beside it."""

    def __init__(self, context: list[int], decoding: Decoding, seed: str) -> None:
        self.context, self.decoding, self.seed = context, decoding, seed
        self.rng = random.Random(seed)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.masks: list[Mask | None] = []
        self.done = self.paused = False
        self._cursor = decoding.grammar.start() if decoding.grammar else None
        self._take_forced()

    def allowed(self) -> Mask | None:
        return self._cursor.allowed() if self._cursor else None

    def add(self, token: int, logprob: float, mask: Mask | None) -> None:
        """Take a sampled token, and whatever the grammar forces after it."""
        self._append(token, logprob, mask)
        self._take_forced()

    def _take_forced(self) -> None:
        while self._cursor and self.decoding.grammar and not self.done and (forced := self._cursor.forced()):
            for token in forced:
                if not self.done:
                    self._append(token, 0.0, self.decoding.grammar.only(token))

    def _append(self, token: int, logprob: float, mask: Mask | None) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.masks.append(mask)
        ended = token in self.decoding.end_ids
        self.paused = not ended and self.decoding.pauses(self.tokens)
        self.done = self.paused or ended or len(self.tokens) >= self.decoding.max_new_tokens
        if self._cursor and not self.done:
            self._cursor.advance(token)
