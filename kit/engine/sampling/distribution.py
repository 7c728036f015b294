"""From logits to tokens. The sampler and the learner both pass through `constrain`, so they mean one distribution."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F

from kit.core.episodes import Mask
from kit.core.errors import KitError
from kit.engine.sampling.completions import Completion, Decoding

# Finite, because minus infinity makes the entropy's gradient NaN.
FORBIDDEN = -1e9
_BLOCK = 256


def to_device(values: Sequence | np.ndarray, device: torch.device) -> torch.Tensor:
    """Send values without waiting for the GPU to finish its queue."""
    tensor = torch.from_numpy(np.asarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def constrain(logits: torch.Tensor, masks: Sequence[Mask | None]) -> torch.Tensor:
    some = next(filter(None, masks), None)
    if some is None:
        return logits
    packed = bytearray().join(mask.bits if mask else b"\xff" * len(some.bits) for mask in masks)
    bits = to_device(np.frombuffer(packed, dtype=np.uint8), logits.device).view(len(masks), -1, 1)
    allowed = (bits >> torch.arange(8, dtype=torch.uint8, device=logits.device)) & 1
    return logits.masked_fill(allowed.flatten(1)[:, : logits.shape[1]] == 0, FORBIDDEN)


def extend(
    completions: list[Completion],
    logits: torch.Tensor,
    rows: list[int],
    meanwhile: Callable[[torch.Tensor], None] | None = None,
) -> None:
    """Give each completion its next token. Completions that are alike so far share a row of the logits.

    `meanwhile` gets the tokens on their device, and may queue work there that goes on while the host reads them.
    """
    decoding = completions[0].decoding
    speakers = dict(zip(rows, completions, strict=True))
    masks = [speakers[row].allowed() for row in range(len(logits))]
    logprobs = constrain(tempered(logits, decoding.temperature), masks).log_softmax(-1)
    index = to_device(rows, logits.device)
    if decoding.temperature == 0:
        tokens = logprobs.argmax(-1)[index]
    else:
        draws = to_device([(c.rng.random(), c.rng.random()) for c in completions], logits.device)
        tokens = _draw(_truncate(logprobs.exp(), decoding), index, draws)
    picked = torch.stack([tokens.double(), logprobs[index, tokens].double()], 1).to("cpu", non_blocking=True)
    arrived = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None
    if meanwhile:
        meanwhile(tokens)
    if arrived:
        arrived.synchronize()
    for completion, row, (token, logprob) in zip(completions, rows, picked.tolist(), strict=True):
        if math.isnan(logprob):
            raise KitError(
                "The model's logits are not finite: it overflowed, or training diverged. "
                'Lower the learning rate, or pass dtype="float32".'
            )
        completion.add(int(token), logprob, masks[row])


def tempered(logits: torch.Tensor, temperature: float) -> torch.Tensor:
    return logits.float() if temperature in (0, 1) else logits.float() / temperature


def _truncate(probabilities: torch.Tensor, decoding: Decoding) -> torch.Tensor:
    if 0 < decoding.top_k < probabilities.shape[1]:
        probabilities = probabilities * (probabilities >= probabilities.topk(decoding.top_k).values[:, -1:])
    if decoding.top_p < 1:
        ordered = probabilities.sort(descending=True).values
        kept = (ordered.cumsum(-1) - ordered < decoding.top_p * ordered.sum(-1, keepdim=True)).sum(-1, keepdim=True)
        probabilities = probabilities * (probabilities >= ordered.gather(1, (kept - 1).clamp(min=0)))
    if decoding.min_p:
        probabilities = probabilities * (probabilities >= decoding.min_p * probabilities.amax(-1, keepdim=True))
    return probabilities


def _draw(probabilities: torch.Tensor, rows: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    # A block first, then a token in it: two short cumulative sums cost far less than one over the vocabulary.
    vocabulary = probabilities.shape[1]
    blocks = F.pad(probabilities, (0, -vocabulary % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block = _invert(blocks.sum(-1)[rows], draws[:, :1])
    return (block * _BLOCK + _invert(blocks[rows, block], draws[:, 1:])).clamp(max=vocabulary - 1)


def _invert(weights: torch.Tensor, draws: torch.Tensor) -> torch.Tensor:
    cumulative = weights.double().cumsum(-1)
    # Asking for a weight as well keeps rounding from ever choosing a forbidden token.
    return ((cumulative > draws * cumulative[:, -1:]) & (weights > 0)).byte().argmax(-1)
