"""The fast sampler. Every distinct prefix is computed once and kept, from turn to turn, until the weights change."""

import torch

from kit.engine.fast.cache import Cache
from kit.engine.fast.decoder import Decoder
from kit.engine.fast.tree import Segment, Tree
from kit.engine.sampling.completions import Completion
from kit.engine.sampling.distribution import extend

# The logits of a wave are all in memory at once.
WIDEST_WAVE = 256


class FastSampler:
    def __init__(self, decoder: Decoder, cache_tokens: int) -> None:
        self.decoder, self.cache_tokens = decoder, cache_tokens
        self.cache = Cache(decoder)
        self.tree = Tree()

    def forget(self, free_memory: bool = False) -> None:
        """Drop what was computed, as the weights are about to change."""
        self.tree = Tree()
        if free_memory:
            self.cache.release()

    @torch.no_grad()
    def complete(self, completions: list[Completion]) -> None:
        if not self.tree:
            self.decoder.refresh()
        waiting = [c for c in completions if not c.done]
        while waiting:
            paths = self._admit(waiting)
            if paths:
                self._decode(waiting[: len(paths)], paths)
                waiting = waiting[len(paths) :]
            else:
                self.tree = Tree()

    def _admit(self, waiting: list[Completion]) -> list[Segment]:
        """Place as many contexts in the tree as the cache can see to their longest end."""
        kept, promised = len(self.tree), 0
        segments: list[Segment] = []
        for completion in waiting[:WIDEST_WAVE]:
            tokens = completion.context + completion.tokens
            known = self.tree.find(tokens)
            to_write = completion.decoding.max_new_tokens - len(completion.tokens) - 1
            full = len(self.tree) + len(tokens) - len(known) + promised + to_write > self.cache_tokens
            if full and kept:
                # Old prefixes save less than a narrow wave costs.
                return []
            if full and segments:
                break
            promised += to_write
            segments.append(self.tree.extend(known, tokens[len(known) :]))
        longest = max(len(c.context) + c.decoding.max_new_tokens for c in waiting[: len(segments)])
        self.cache.reserve(max(self.cache_tokens, len(self.tree) + promised), WIDEST_WAVE, longest)
        return segments

    def _decode(self, completions: list[Completion], segments: list[Segment]) -> None:
        live = list(zip(range(len(completions)), completions, segments, strict=True))
        while live:
            # Completions that are alike so far need one row of logits between them.
            rows: dict[tuple[int, int], int] = {}
            index = [rows.setdefault((segment.path[-1], len(c.tokens)), len(rows)) for _, c, segment in live]
            hidden = self.cache.compute(self.tree, {lane: segment for lane, _, segment in live}, [n for n, _ in rows])
            extend([c for _, c, _ in live], self.decoder.head(hidden), index)
            live = [
                (lane, c, self.tree.extend(segment.path, c.tokens[len(segment.path) - len(c.context) :]))
                for lane, c, segment in live
                if not c.done
            ]
