"""The functions of `ops` as one Triton kernel each."""

# Triton reads annotations as instructions, so its kernels carry only the ones that it understands.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.engine.fast import products
from kit.engine.fast.layers import FourBit
from kit.engine.fast.ops import HeadNorms, Rotation

_COLUMNS, _QUANTISED_BLOCKS = 1024, 64


def add_and_norm(x: Tensor, change: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    total, normed = x if change is None else torch.empty_like(x), torch.empty_like(x)
    stride = 0 if change is None else change.stride(0)
    _add_and_norm[(len(x),)](x, change, stride, weight, eps, total, normed, *padded(x.shape[1]), num_warps=8)
    return total, normed


def norm_back(
    gradient: Tensor, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None
) -> tuple[Tensor, Tensor]:
    to_x, normed = torch.empty_like(x), torch.empty_like(x)
    _norm_back[(len(x),)](gradient, x, weight, eps, residual, to_x, normed, *padded(x.shape[1]), num_warps=8)
    return to_x, normed


def rotate(qkv: Tensor, rotation: Rotation, norms: HeadNorms, eps: float, store: Tensor, slots: Tensor) -> Tensor:
    _, _, key_heads, width = store.shape
    heads = qkv.shape[1] // width - 2 * key_heads
    queries = qkv.new_empty(len(qkv), heads, width)
    _rotate[len(qkv), heads + key_heads](
        *(qkv, qkv.stride(0), *rotation, *(norms or (None, None)), eps, queries, store[0], store[1], slots),
        *(heads, key_heads, *padded(width)),
        num_warps=1,
    )
    return queries


def rotate_back(
    to_q: Tensor, to_store: Tensor, qkv: Tensor, rotation: Rotation, norms: HeadNorms, eps: float
) -> Tensor:
    (rows, heads, width), key_heads = to_q.shape, to_store.shape[2]
    to_qkv = qkv.new_empty(qkv.shape)
    _rotate_back[rows, heads + key_heads](
        *(qkv, qkv.stride(0), *rotation, *(norms or (None, None)), eps, to_q.contiguous(), to_store[0], to_store[1]),
        *(to_qkv, heads, key_heads, *padded(width)),
        num_warps=1,
    )
    return to_qkv


def swiglu(gate_and_value: Tensor) -> Tensor:
    return _run_swiglu(gate_and_value, None, None)


def swiglu_back(gradient: Tensor, gate_and_value: Tensor) -> tuple[Tensor, Tensor]:
    to_both = gate_and_value.new_empty(gate_and_value.shape)
    return to_both, _run_swiglu(gate_and_value, gradient, to_both)


def has_fast_dot(x: Tensor) -> bool:
    """Triton no longer uses a T4's tensor cores, so there `tl.dot` is slower than doing without."""
    return x.dtype.itemsize == 2 and torch.cuda.get_device_capability(x.device)[0] >= 8


def project(x: Tensor, four_bit: FourBit | None, stack: Tensor, b: Tensor) -> tuple[Tensor, Tensor] | None:
    return products.project(x, four_bit, stack, b) if products.suits(x, four_bit, b) and has_fast_dot(x) else None


def dequantise(weight: Any, into: Tensor) -> None:
    """NF4 as bitsandbytes stores it: two weights a byte, and a scale for each block that is itself quantised."""
    state, scales = weight.quant_state, weight.quant_state.state2
    blocks = state.absmax.numel()
    _dequantise[(-(-blocks // _QUANTISED_BLOCKS),)](
        *(weight.data, state.code, state.absmax, scales.code, scales.absmax, state.offset, into, blocks),
        *(state.blocksize, scales.blocksize, _QUANTISED_BLOCKS),
    )


def padded(width: int) -> tuple[int, int]:
    return width, 1 << (width - 1).bit_length()


def _run_swiglu(both: Tensor, gradient: Tensor | None, to_both: Tensor | None) -> Tensor:
    rows, width = len(both), both.shape[1] // 2
    result = both.new_empty(rows, width)
    _swiglu[rows, -(-width // _COLUMNS)](both, both.stride(0), result, gradient, to_both, width, _COLUMNS)
    return result


@triton.jit
def _read(pointer, own, WIDTH: tl.constexpr):
    return tl.load(pointer + own, own < WIDTH, 0).to(tl.float32)


@triton.jit
def _add_and_norm(x, change, stride, weight, eps, total, normed, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    row, own = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    value = _read(x + row * WIDTH, own, WIDTH)
    if change is not None:
        rounded = (value + _read(change + row * stride, own, WIDTH)).to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + own, rounded, own < WIDTH)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps) * _read(weight, own, WIDTH)
    tl.store(normed + row * WIDTH + own, value, own < WIDTH)


@triton.jit
def _through_norm(gradient, x, weight, eps, WIDTH: tl.constexpr):
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    unit, weighted = x * scale, gradient * weight
    return (weighted - unit * (tl.sum(weighted * unit) / WIDTH)) * scale, unit * weight


@triton.jit
def _norm_back(gradient, x, weight, eps, residual, to_x, normed, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    row, own = tl.program_id(0).to(tl.int64) * WIDTH, tl.arange(0, PADDED)
    back, result = _through_norm(
        _read(gradient + row, own, WIDTH), _read(x + row, own, WIDTH), _read(weight, own, WIDTH), eps, WIDTH
    )
    if residual is not None:
        back += _read(residual + row, own, WIDTH)
    tl.store(to_x + row + own, back, own < WIDTH)
    tl.store(normed + row + own, result, own < WIDTH)


@triton.jit
def _turn(head, cos, sin, weight, eps, target, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    own = tl.arange(0, PADDED)
    other = tl.where(own < WIDTH, (own + WIDTH // 2) % WIDTH, WIDTH)
    x, swapped = _read(head, own, WIDTH), _read(head, other, WIDTH)
    if weight is not None:
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x, swapped = x * scale * _read(weight, own, WIDTH), swapped * scale * _read(weight, other, WIDTH)
    tl.store(target + own, x * _read(cos, own, WIDTH) + swapped * _read(sin, own, WIDTH), own < WIDTH)


@triton.jit
def _rotate(
    qkv, stride, cos, sin, q_norm, k_norm, eps, queries, keys, values, slots,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source, cos, sin = qkv + row * stride + head * WIDTH, cos + row * WIDTH, sin + row * WIDTH
    if head < HEADS:
        _turn(source, cos, sin, q_norm, eps, queries + (row * HEADS + head) * WIDTH, WIDTH, PADDED)
    else:
        own, slot = tl.arange(0, PADDED), (tl.load(slots + row).to(tl.int64) * KEY_HEADS + head - HEADS) * WIDTH
        _turn(source, cos, sin, k_norm, eps, keys + slot, WIDTH, PADDED)
        tl.store(values + slot + own, _read(source + KEY_HEADS * WIDTH, own, WIDTH), own < WIDTH)


@triton.jit
def _turn_back(gradient, head, cos, sin, weight, eps, target, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    own = tl.arange(0, PADDED)
    other = tl.where(own < WIDTH, (own + WIDTH // 2) % WIDTH, WIDTH)
    back = _read(gradient, own, WIDTH) * _read(cos, own, WIDTH)
    back += _read(gradient, other, WIDTH) * _read(sin, other, WIDTH)
    if weight is not None:
        back, _ = _through_norm(back, _read(head, own, WIDTH), _read(weight, own, WIDTH), eps, WIDTH)
    tl.store(target + own, back, own < WIDTH)


@triton.jit
def _rotate_back(
    qkv, stride, cos, sin, q_norm, k_norm, eps, to_queries, to_keys, to_values, to_qkv,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source, cos, sin = qkv + row * stride + head * WIDTH, cos + row * WIDTH, sin + row * WIDTH
    target = to_qkv + (row * (HEADS + 2 * KEY_HEADS) + head) * WIDTH
    if head < HEADS:
        _turn_back(to_queries + (row * HEADS + head) * WIDTH, source, cos, sin, q_norm, eps, target, WIDTH, PADDED)
    else:
        own, slot = tl.arange(0, PADDED), (row * KEY_HEADS + head - HEADS) * WIDTH
        _turn_back(to_keys + slot, source, cos, sin, k_norm, eps, target, WIDTH, PADDED)
        tl.store(target + KEY_HEADS * WIDTH + own, _read(to_values + slot, own, WIDTH), own < WIDTH)


@triton.jit
def _swiglu(both, stride, result, gradient, to_both, WIDTH: tl.constexpr, COLUMNS: tl.constexpr):
    row, own = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    gate, value = _read(both + row * stride, own, WIDTH), _read(both + row * stride + WIDTH, own, WIDTH)
    share = 1 / (1 + tl.exp(-gate))
    tl.store(result + row * WIDTH + own, gate * share * value, own < WIDTH)
    if gradient is not None:
        back, target = _read(gradient + row * WIDTH, own, WIDTH) * share, to_both + 2 * row * WIDTH + own
        tl.store(target, back * value * (1 + gate * (1 - share)), own < WIDTH)
        tl.store(target + WIDTH, back * gate, own < WIDTH)


@triton.jit
def _dequantise(
    packed, code, scales, scale_code, scale_scales, offset, out, blocks,
    BLOCK: tl.constexpr, SCALE_BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    real, within = block < blocks, tl.minimum(block, blocks - 1)
    scale = tl.load(scale_code + tl.load(scales + within).to(tl.int32))
    scale = scale * tl.load(scale_scales + within // SCALE_BLOCK) + tl.load(offset)
    pairs = tl.load(packed + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], real, 0).to(tl.int32)
    weights = tl.load(code + tl.interleave(pairs >> 4, pairs & 15))
    tl.store(out + block * BLOCK + tl.arange(0, BLOCK)[None, :], weights * scale, real)
