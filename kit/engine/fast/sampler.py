"""The fast sampler. Every distinct prefix is computed once and kept, from turn to turn, until the weights change."""

from typing import NamedTuple

import torch

from kit.engine.fast.cache import Cache
from kit.engine.fast.decoder import Decoder
from kit.engine.fast.generic import GenericDecoder
from kit.engine.fast.tree import Segment, Tree
from kit.engine.planning import WIDEST_WAVE
from kit.engine.sampling.completions import Completion
from kit.engine.sampling.distribution import extend

# A prefill holds up every row, so a wave takes in new ones only when it has shrunk to this share.
REFILL_AT = 0.75


class Lane(NamedTuple):
    """A completion in a wave: its place there, and its path in the tree."""

    number: int
    completion: Completion
    segment: Segment


class FastSampler:
    def __init__(self, decoder: Decoder | GenericDecoder, cache_tokens: int) -> None:
        self.decoder, self.cache_tokens = decoder, cache_tokens
        self.cache = Cache(decoder)
        self.tree = Tree()

    def forget(self, free_memory: bool = False) -> None:
        """Drop what was computed, as the weights are about to change."""
        self.tree = Tree()
        if free_memory:
            self.cache.release()

    @torch.no_grad()
    def complete(self, completions: list[Completion], stragglers: int = 0) -> None:
        """It may leave so many unfinished. A later call takes them up, from the prefixes that are kept."""
        if not self.tree:
            self.decoder.refresh()
        waiting = [c for c in completions if not c.done]
        live: list[Lane] = []
        width = 0
        while live or waiting:
            if waiting and len(live) <= REFILL_AT * width:
                refilled = self._refilled(live, waiting)
                live, waiting, width = refilled, waiting[len(refilled) - len(live) :], len(refilled)
            if waiting:
                # The cache is tight, so their prefixes might not last until then.
                stragglers = 0
            if not live:
                self.tree = Tree()
                continue
            live = self._step(live)
            if stragglers and len(live) <= stragglers:
                return
            live = list(map(self._advanced, live))

    def _refilled(self, live: list[Lane], waiting: list[Completion]) -> list[Lane]:
        """The wave, with as many more completions as the cache can see to their longest end."""
        stale = bool(self.tree) and not live
        promised = sum(_to_write(lane.completion) for lane in live)
        wave = [lane._replace(number=number) for number, lane in enumerate(live)]
        for completion in waiting[: WIDEST_WAVE - len(live)]:
            tokens = completion.context + completion.tokens
            known = self.tree.find(tokens)
            full = len(self.tree) + len(tokens) - len(known) + promised + _to_write(completion) > self.cache_tokens
            if full and stale:
                # Old prefixes save less than a narrow wave costs.
                return []
            if full and wave:
                break
            promised += _to_write(completion)
            wave.append(Lane(len(wave), completion, self.tree.extend(known, tokens[len(known) :])))
        longest = max(len(c.context) + c.decoding.max_new_tokens for _, c, _ in wave)
        self.cache.reserve(max(self.cache_tokens, len(self.tree) + promised), WIDEST_WAVE, longest)
        return wave

    def _step(self, live: list[Lane]) -> list[Lane]:
        """Sample a token for each lane, and return those that go on."""
        # Completions that are alike so far need one row of logits between them.
        rows: dict[tuple[int, int, int], int] = {}
        index = [
            rows.setdefault((segment.path[-1], len(c.tokens), id(c.decoding.grammar)), len(rows))
            for _, c, segment in live
        ]
        wanted = [node for node, *_ in rows]
        hidden = self.cache.compute(self.tree, {lane.number: lane.segment for lane in live}, wanted)
        extend([lane.completion for lane in live], self.decoder.head(hidden), index)
        return [lane for lane in live if not lane.completion.done]

    def _advanced(self, lane: Lane) -> Lane:
        """With nodes for its latest tokens, which the next step computes."""
        _, completion, (path, _) = lane
        return lane._replace(segment=self.tree.extend(path, completion.tokens[len(path) - len(completion.context) :]))


def _to_write(completion: Completion) -> int:
    """The nodes that it may yet add. Its last token needs none."""
    return completion.decoding.max_new_tokens - len(completion.tokens) - 1
