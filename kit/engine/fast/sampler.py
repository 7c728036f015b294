"""The fast sampler. Every distinct prefix is computed once and kept, from turn to turn, until the weights change."""

from typing import NamedTuple

import torch
from torch import Tensor

from kit.engine.fast.cache import Cache
from kit.engine.fast.decoder import Decoder
from kit.engine.fast.generic import GenericDecoder
from kit.engine.fast.tree import Segment, Tree
from kit.engine.memory import WIDEST_WAVE
from kit.engine.sampling.completions import Completion
from kit.engine.sampling.distribution import extend, to_device

# A prefill holds up every row, so a wave takes in new ones only when it has shrunk to this share.
REFILL_AT = 0.75
# Running ahead wastes a step when the last completions end together, as short ones do.
AHEAD_AFTER = 16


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
        # The live lanes' hidden states, where the step before has begun on them. It never does while any are waiting.
        width, ahead = 0, None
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
            live, ahead = self._step(live, ahead, may_run_ahead=not (waiting or stragglers))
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

    def _step(self, live: list[Lane], hidden: Tensor | None, may_run_ahead: bool) -> tuple[list[Lane], Tensor | None]:
        """Sample a token for each lane. Returns those that go on, and their next hidden states if it ran ahead."""
        # Completions that are alike so far need one row of logits between them.
        rows: dict[tuple[int, int, int], int] = {}
        index = [
            rows.setdefault((segment.path[-1], len(c.tokens), id(c.decoding.grammar)), len(rows))
            for _, c, segment in live
        ]
        if hidden is None:
            wanted = [node for node, *_ in rows]
            hidden = self.cache.compute(self.tree, {lane.number: lane.segment for lane in live}, wanted)
        completions, logits = [lane.completion for lane in live], self.decoder.head(hidden)
        if may_run_ahead and self.cache.graphs and len(rows) == len(live) > 1 and all(map(_is_steady, completions)):
            return self._run_ahead(live, logits)
        extend(completions, logits, index)
        return [lane for lane in live if not lane.completion.done], None

    def _run_ahead(self, live: list[Lane], logits: Tensor) -> tuple[list[Lane], Tensor]:
        """Queue the next step before the host has read this one's tokens, so that the GPU does not wait for it."""
        work, begun = {lane.number: self.tree.open(lane.segment.path) for lane in live}, []

        def begin(tokens: Tensor) -> None:
            begun.append(self.cache.compute(self.tree, work, [path[-1] for path, _ in work.values()], tokens))

        extend([lane.completion for lane in live], logits, list(range(len(live))), begin)
        for _, completion, (path, _) in live:
            self.tree.settle(path, completion.tokens[-1])
        going, (hidden,) = [row for row, lane in enumerate(live) if not lane.completion.done], begun
        if 0 < len(going) < len(live):
            hidden = hidden[to_device(going, hidden.device)]
        return [live[row] for row in going], hidden

    def _advanced(self, lane: Lane) -> Lane:
        """With nodes for its latest tokens, which the next step computes."""
        _, completion, (path, _) = lane
        return lane._replace(segment=self.tree.extend(path, completion.tokens[len(path) - len(completion.context) :]))


def _to_write(completion: Completion) -> int:
    """The nodes that it may yet add. Its last token needs none."""
    return completion.decoding.max_new_tokens - len(completion.tokens) - 1


def _is_steady(completion: Completion) -> bool:
    """Its next step adds one token, and there is room for that token's node."""
    return not completion.decoding.grammar and len(completion.tokens) >= AHEAD_AFTER and _to_write(completion) > 0
