"""The sampler for models with recurrent layers, whose state cannot be kept for each node of a tree.

Equal contexts are prefilled once and their state is then copied. Rows leave the batch as their completions end.
"""

import torch
from torch import Tensor
from transformers import StaticCache

from kit.engine.fast.cache import PREFILL_TOKENS, ROW_COUNTS
from kit.engine.fast.generic import GenericDecoder
from kit.engine.sampling.completions import Completion
from kit.engine.sampling.distribution import extend, to_device
from kit.engine.sampling.reference import ReferenceSampler

# Columns of a prefill. Transformers would take a single one for a decode step, and read its padding.
NARROWEST_PREFILL = 64


class RecurrentSampler(ReferenceSampler):
    def __init__(self, decoder: GenericDecoder, cache_tokens: int) -> None:
        super().__init__(decoder.model, cache_tokens)
        self.decoder = decoder

    def _generate(self, completions: list[Completion]) -> None:
        contexts = list(dict.fromkeys(tuple(c.context) for c in completions))
        # Checkpointed layers drop their cache in training mode.
        self.model.eval()
        batch = _Batch(self.decoder, contexts, max(c.decoding.max_new_tokens for c in completions))
        places = [contexts.index(tuple(completion.context)) for completion in completions]
        hidden, written = batch.prefill()[places], 0
        batch.keep(places)
        while True:
            # The others are ahead, by tokens that their grammar forced.
            if waiting := [row for row, c in enumerate(completions) if not c.done and len(c.tokens) == written]:
                logits = self.decoder.head(hidden[waiting])
                extend([completions[row] for row in waiting], logits, list(range(len(waiting))))
            if not (live := [row for row, c in enumerate(completions) if not c.done]):
                return
            # Fewer rows need another graph, which pays only once half have ended.
            if len(completions) > (max(ROW_COUNTS[0], 2 * len(live)) if batch.recorded else len(live)):
                batch.keep(live)
                completions = [completions[row] for row in live]
            hidden = batch.decode([0 if c.done else c.tokens[written] for c in completions])
            written += 1


class _Batch:
    """Rows that are padded at the left, in a cache of a fixed size, so that a decode step can be a CUDA graph."""

    def __init__(self, decoder: GenericDecoder, contexts: list[tuple[int, ...]], new_tokens: int) -> None:
        self.decoder, self.recorded, width = decoder, decoder.static and decoder.tuned, max(map(len, contexts))
        self._ids = to_device([(0,) * (width - len(context)) + context for context in contexts], decoder.device)
        self._padding = to_device([[width - len(context)] for context in contexts], decoder.device)
        self._columns = torch.arange(width + new_tokens, device=decoder.device)
        self._column = to_device([width], decoder.device)
        self._cache = StaticCache(decoder.body.config, len(self._columns))

    def prefill(self) -> Tensor:
        """The hidden state after each context."""
        rows, width = self._ids.shape
        positions = self._columns[:width] - self._padding
        size = max(NARROWEST_PREFILL, PREFILL_TOKENS[self.decoder.device.type] // rows)
        for start in range(0, width, size):
            own = slice(start, start + size)
            hidden = self._forward(self._ids[:, own], positions[:, own].clamp(min=0), positions[:, : own.stop] >= 0)
        return hidden

    def keep(self, rows: list[int]) -> None:
        """Go on with these rows, of which some may be repeated."""
        index = to_device(rows, self.decoder.device)
        self._cache.reorder_cache(index)
        self._ids, self._padding = self._ids[index, -1:], self._padding[index]
        self._warm = False
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def decode(self, tokens: list[int]) -> Tensor:
        """The hidden state after one more token in each row. The next call may overwrite it."""
        self._ids.copy_(to_device(tokens, self.decoder.device)[:, None])
        # Kernels are chosen on their first call, which a graph cannot record.
        if not self._warm:
            self._warm = self.recorded
            return self._step()
        from kit.engine.fast.graphs import record

        graph, hidden = self._graph = self._graph or record(self.decoder, 0, self._step, warm_up=False)
        graph.replay()
        return hidden

    def _step(self) -> Tensor:
        seen = (self._padding <= self._columns) & (self._columns <= self._column)
        hidden = self._forward(self._ids, self._column - self._padding, seen[:, None, None])
        self._column += 1
        return hidden

    def _forward(self, ids: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
        with self.decoder.autocast():
            output = self.decoder.body(
                input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=self._cache, use_cache=True
            )
        return output.last_hidden_state[:, -1]
