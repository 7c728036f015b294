"""The base's weights as 4-bit training saw them, for an adapter that has learned to lean on their rounding."""

from functools import partial
from typing import Any

import torch

from kit.core.errors import KitError
from kit.store.export.base import StoredTensor


def rounded(weight: torch.Tensor) -> torch.Tensor:
    try:
        from bitsandbytes.functional import dequantize_4bit, quantize_4bit
    except ImportError:
        raise KitError("Merging this 4-bit run needs bitsandbytes. Run `pip install bitsandbytes`.") from None
    on_device = weight.cuda() if torch.cuda.is_available() else weight
    return dequantize_4bit(*quantize_4bit(on_device, blocksize=64, compress_statistics=True, quant_type="nf4")).cpu()


def round_in_forward(layers: dict[str, Any], tensors: list[StoredTensor]) -> None:
    """Make a streamed model's LoRA layers, given by their keys in the checkpoint, compute with rounded weights."""
    for tensor in tensors:
        if tensor.key in layers:
            layers[tensor.key].register_forward_hook(partial(_add_rounding, tensor))


def _add_rounding(tensor: StoredTensor, layer: Any, inputs: tuple[torch.Tensor], output: torch.Tensor) -> torch.Tensor:
    weight = tensor.read()
    change = rounded(weight).float().sub_(weight)
    return output + inputs[0] @ (change if layer.fan_in_fan_out else change.T)


def stochastically_rounded(weight: torch.Tensor, dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """A float32 weight, rounded in place to `dtype`'s precision: up or down, so that it is right on average.

    Much of a fine-tune is under half a step of bfloat16, and rounding to the nearest would give the base back.
    """
    step = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    bits = weight.view(torch.int32)
    bits.add_(torch.randint(step, bits.shape, dtype=torch.int32, generator=generator)).bitwise_and_(-step)
    return weight
