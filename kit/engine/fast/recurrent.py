"""The sampler for models with recurrent layers, whose state cannot be kept for each node of a tree.

Equal contexts are prefilled once and their state is then copied. A row leaves the batch when its completion ends.
"""

import torch
import torch.nn.functional as F
from transformers import DynamicCache

from kit.engine.fast.cache import PREFILL_TOKENS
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
        device, contexts = self.decoder.device, list(dict.fromkeys(tuple(c.context) for c in completions))
        width = max(map(len, contexts))
        ids = to_device([(0,) * (width - len(context)) + context for context in contexts], device)
        mask = to_device([[column >= width - len(context) for column in range(width)] for context in contexts], device)
        # Checkpointed layers drop their cache in training mode.
        self.model.eval()
        cache = DynamicCache(config=self.decoder.body.config)
        columns = max(NARROWEST_PREFILL, PREFILL_TOKENS[device.type] // len(contexts))
        for start in range(0, width, columns):
            hidden = self._forward(ids[:, start : start + columns], mask[:, : start + columns], cache)
        live, written = [(completion, contexts.index(tuple(completion.context))) for completion in completions], 0
        while True:
            # The others are ahead, by tokens that their grammar forced.
            if waiting := [(c, row) for c, row in live if not c.done and len(c.tokens) == written]:
                logits = self.decoder.head(hidden[[row for _, row in waiting]])
                extend([c for c, _ in waiting], logits, list(range(len(waiting))))
            if not (live := [(c, row) for c, row in live if not c.done]):
                return
            if (rows := [row for _, row in live]) != list(range(len(mask))):
                cache.reorder_cache(to_device(rows, device))
                live, mask = [(c, row) for row, (c, _) in enumerate(live)], mask[rows]
            mask = F.pad(mask, (0, 1), value=True)
            hidden = self._forward(to_device([[c.tokens[written]] for c, _ in live], device), mask, cache)
            written += 1

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor, cache: DynamicCache) -> torch.Tensor:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        with self.decoder.autocast():
            output = self.decoder.body(
                input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True
            )
        return output.last_hidden_state[:, -1]
