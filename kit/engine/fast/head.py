"""The log-probability of one token after each hidden state, with its logits made once and not kept.

Its derivative is one vector a state, so it is worked out while the logits are there and only scaled afterwards.
"""

from typing import Any

import torch
from torch import Tensor

from kit.engine.fast.layers import linear
from kit.engine.memory import LOGIT_ROWS
from kit.engine.sampling.distribution import tempered

ROWS = min(LOGIT_ROWS.values())
# Lifts the many small probabilities out of the range where float16 loses them.
_GAIN = 256.0


def token_logprobs(states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return _TokenLogprobs.apply(states, weight, tokens, temperature or 1.0)


class _TokenLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        slopes = torch.empty_like(states) if ctx.needs_input_grad[0] else None
        lots = [slice(start, start + ROWS) for start in range(0, len(states), ROWS)]
        logprobs = [
            _lot(states[lot], weight, tokens[lot, None], temperature, None if slopes is None else slopes[lot])
            for lot in lots
        ]
        ctx.save_for_backward(slopes)
        ctx.scale = -1 / (_GAIN * temperature)
        return torch.cat(logprobs).flatten()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (slopes,) = ctx.saved_tensors
        return (slopes * (gradient[:, None] * ctx.scale)).to(slopes.dtype), None, None, None


def _lot(states: Tensor, weight: Tensor, tokens: Tensor, temperature: float, slopes: Tensor | None) -> Tensor:
    logits = linear(states, weight)
    table = tempered(logits, temperature).log_softmax(-1)
    logprobs = table.gather(1, tokens)
    if slopes is not None:
        # One is taken off before rounding to 16 bits, or a likely token's gradient would be all rounding error.
        errors = table.exp_().scatter_(1, tokens, logprobs.expm1())
        torch.mm(torch.mul(errors, _GAIN, out=logits), weight, out=slopes)
    return logprobs
