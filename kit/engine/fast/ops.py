"""What a layer does between its matrix products, and the derivatives, in plain torch. `kernels` has the same, fused."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# Cosines, and sines signed so that rotating is `x * cos + swap_halves(x) * sin`.
Rotation = tuple[Tensor, Tensor]
# Qwen3 normalises each head's query and key, with these weights.
HeadNorms = tuple[Tensor, Tensor] | None


def add_and_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x = x if change is None else x + change
    return x, _norm(x, weight, eps)


def norm_back(
    gradient: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient of x, with the residual stream's added; and the norm's result again, which was not kept."""
    scale = _scale(x, eps)
    unit, weighted = x * scale, gradient.float() * weight
    to_x = weighted.addcmul_(unit, (weighted * unit).mean(-1, keepdim=True), value=-1).mul_(scale)
    return (to_x if residual is None else to_x.add_(residual)).to(x.dtype), unit.mul_(weight).to(x.dtype)


def rotate(qkv: Tensor, rotation: Rotation, norms: HeadNorms, eps: float, store: Tensor, slots: Tensor) -> Tensor:
    """The queries. Keys and values go to their slots in the store, which is [2, nodes, key heads, width]."""
    (cos, sin), (*pair, values) = rotation, _heads(qkv, store)
    if norms:
        pair = [_norm(x, weight, eps) for x, weight in zip(pair, norms, strict=True)]
    queries, keys = (_swap_halves(x).mul_(sin).addcmul_(x, cos) for x in pair)
    store[0].index_copy_(0, slots, keys)
    store[1].index_copy_(0, slots, values)
    return queries


def rotate_back(
    to_q: Tensor, to_store: Tensor, qkv: Tensor, rotation: Rotation, norms: HeadNorms, eps: float
) -> Tensor:
    cos, sin = rotation
    pair = [torch.addcmul(_swap_halves(gradient * sin), gradient, cos) for gradient in (to_q, to_store[0])]
    if norms:
        pair = [norm_back(*three, eps, None)[0] for three in zip(pair, _heads(qkv, to_store), norms, strict=False)]
    return torch.cat([*pair, to_store[1]], dim=1).flatten(1).to(qkv.dtype)


def swiglu(gate_and_value: Tensor) -> Tensor:
    gate, value = gate_and_value.chunk(2, dim=1)
    return F.silu(gate).mul_(value)


def swiglu_back(gradient: Tensor, gate_and_value: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient, and the result again."""
    gate, value = gate_and_value.chunk(2, dim=1)
    opened, to_both = F.silu(gate), gate.new_empty(gate_and_value.shape)
    to_gate, to_value = to_both.chunk(2, dim=1)
    torch.ops.aten.silu_backward(torch.mul(gradient, value, out=to_gate), gate, grad_input=to_gate)
    torch.mul(gradient, opened, out=to_value)
    return to_both, opened.mul_(value)


def dequantise(weight: Any, into: Tensor) -> None:
    from bitsandbytes.functional import dequantize_4bit

    into.copy_(dequantize_4bit(weight.data, weight.quant_state))


def project(x: Tensor, four_bit: Any, stack: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
    """A product and its adapter's middle, where a kernel makes them faster than the libraries do."""
    return None


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # On a CPU `F.rms_norm` makes three arrays of this size.
    return (x * _scale(x, eps)).mul_(weight).to(x.dtype)


def _scale(x: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    return length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()


def _heads(qkv: Tensor, store: Tensor) -> tuple[Tensor, ...]:
    _, _, key_heads, width = store.shape
    heads = qkv.unflatten(1, (-1, width))
    return heads.split([heads.shape[1] - 2 * key_heads, key_heads, key_heads], dim=1)


def _swap_halves(x: Tensor) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1)
