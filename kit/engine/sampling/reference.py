"""The plain sampler: transformers' own `generate`, with the kit choosing each token. It serves any architecture."""

from typing import Any

import torch

from kit.engine.sampling.completions import Completion
from kit.engine.sampling.distribution import extend
from kit.engine.vision import Vision, model_inputs


class ReferenceSampler:
    def __init__(self, model: Any, cache_tokens: int, vision: Vision | None = None) -> None:
        self.model, self.cache_tokens, self.vision = model, cache_tokens, vision

    def forget(self, free_memory: bool = False) -> None:
        """Nothing outlives a call."""

    @torch.no_grad()
    def complete(self, completions: list[Completion]) -> None:
        longest = max(len(c.context) + c.decoding.max_new_tokens for c in completions)
        size = 1 if self.vision else max(1, self.cache_tokens // longest)
        for start in range(0, len(completions), size):
            self._generate(completions[start : start + size])

    def _generate(self, completions: list[Completion]) -> None:
        from transformers import GenerationConfig, LogitsProcessorList

        decoding, device = completions[0].decoding, self.model.device
        width, end = max(len(c.context) for c in completions), min(decoding.end_ids)
        ids = [[end] * (width - len(c.context)) + c.context for c in completions]
        padding = torch.tensor([width - len(c.context) for c in completions], device=device)

        def choose(so_far: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
            written = so_far.shape[1] - width
            waiting = [row for row, c in enumerate(completions) if not c.done and len(c.tokens) == written]
            if waiting:
                extend([completions[row] for row in waiting], logits[waiting], list(range(len(waiting))))
            tokens = [end if c.done else c.tokens[written] for c in completions]
            return torch.full_like(logits, -torch.inf).scatter(1, torch.tensor(tokens, device=device)[:, None], 0.0)

        # `generate` fills whatever is unset from the model's own config, a repetition penalty included.
        base = self.model.get_base_model()
        own_config, training = base.generation_config, self.model.training
        base.generation_config = GenerationConfig(eos_token_id=end, pad_token_id=end)
        try:
            with model_inputs(ids, self.vision, device) as inputs:
                self.model.eval().generate(
                    **inputs | {"attention_mask": (torch.arange(width, device=device) >= padding[:, None]).long()},
                    max_new_tokens=max(c.decoding.max_new_tokens for c in completions),
                    do_sample=False,
                    use_cache=True,
                    logits_processor=LogitsProcessorList([choose]),
                )
        finally:
            base.generation_config = own_config
            self.model.train(training)
