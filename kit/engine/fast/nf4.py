"""Triton kernels for 4-bit weights: unpacking them, and multiplying a few rows by them as they are."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import math
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS, DEPTH, WARPS, STAGES = 32, 128, 128, 4, 3
# A narrow matrix is cut along its depth as well, until there are about this many programs to fill the GPU.
PROGRAMS = 512
_QUANTISED_BLOCKS = 64


def dequantise(weight: Any, into: Tensor) -> None:
    """NF4 as bitsandbytes stores it: two weights a byte, and a scale for each block that is itself quantised."""
    state, scales = weight.quant_state, weight.quant_state.state2
    blocks = state.absmax.numel()
    _dequantise[(-(-blocks // _QUANTISED_BLOCKS),)](
        *(weight.data, state.code, state.absmax, scales.code, scales.absmax, state.offset, into, blocks),
        *(state.blocksize, scales.blocksize, _QUANTISED_BLOCKS),
    )


def product(x: Tensor, weights: list[Any]) -> Tensor:
    """x times each of the weights, side by side. For compute capability 8.0 and later."""
    (rows, depth), widths = x.shape, [weight.quant_state.shape[0] for weight in weights]
    step = math.gcd(depth, DEPTH)
    parts = max(1, min(depth // step, PROGRAMS * COLUMNS // max(widths)))
    out = x.new_empty(parts, rows, sum(widths))
    for weight, width, own in zip(weights, widths, out.split_with_sizes(widths, 2), strict=True):
        state, scales = weight.quant_state, weight.quant_state.state2
        _product[-(-width // COLUMNS), parts, -(-rows // ROWS)](
            *(x, weight.data, state.absmax, scales.code, scales.absmax, state.offset, own, rows, out.stride(1)),
            *(width, depth, parts, _lookup(x.dtype), state.blocksize, scales.blocksize, ROWS, COLUMNS, step),
            num_warps=WARPS,
            num_stages=STAGES,
        )
    return out[0] if parts == 1 else out.sum(0)


@cache
def _lookup(dtype: torch.dtype) -> str:
    """PTX from four bytes to their high nibbles' values and their low nibbles'.

    `prmt` picks four of eight bytes at once, so NF4's sixteen values are looked up in eight registers, not in memory.
    """
    from bitsandbytes.functional import get_4bit_type

    table = bytes(get_4bit_type("nf4", "cpu").to(dtype).view(torch.uint8).tolist())
    lines = ["{ .reg .b32 bits, within, half, first, second, low, high; mov.b32 bits, $4;"]
    for pair in range(2):
        lines += ["and.b32 within, bits, 0x7777; shr.u32 half, bits, 1; lop3.b32 half, half, 0x4444, 0x3210, 0xea;"]
        for name, plane in (("low", table[0::2]), ("high", table[1::2])):
            a, b, c, d = (hex(int.from_bytes(plane[at : at + 4], "little")) for at in range(0, 16, 4))
            lines += [f"prmt.b32 first, {a}, {b}, within; prmt.b32 second, {c}, {d}, within;"]
            lines += [f"prmt.b32 {name}, first, second, half;"]
        lines += [f"prmt.b32 ${pair}, low, high, 0x7351; prmt.b32 ${pair + 2}, low, high, 0x6240;"]
        lines += ["shr.u32 bits, bits, 16;"]
    return " ".join([*lines, "}"])


@triton.jit(do_not_specialize=["rows"])
def _product(
    x, packed, scales, scale_code, scale_scales, offset, out, rows, stride,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, PARTS: tl.constexpr, LOOKUP: tl.constexpr,
    BLOCK: tl.constexpr, SCALE_BLOCK: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    columns, part = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.program_id(1)
    own_rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[None, :]
    # Past the edge the last column and row are read again, and not written.
    starts, inputs = tl.minimum(columns, WIDTH - 1) * DEPTH, x + tl.minimum(own_rows, rows - 1) * DEPTH
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(part, DEPTH // STEP, PARTS):
        pairs = tl.load(packed + starts // 2 + step * (STEP // 2) + tl.arange(0, STEP // 2)[None, :])
        blocks = starts // BLOCK + step * (STEP // BLOCK) + tl.arange(0, STEP // BLOCK)[None, :]
        scale = _block_scales(blocks, scales, scale_code, scale_scales, offset, SCALE_BLOCK).to(x.dtype.element_ty)
        even, odd = tl.inline_asm_elementwise(LOOKUP, "=r,=r,=r,=r,r", [pairs], (scale.dtype, scale.dtype), True, 4)
        weights = tl.interleave(even, odd).reshape(COLUMNS, STEP // BLOCK, BLOCK) * scale[:, :, None]
        total = tl.dot(
            weights.reshape(COLUMNS, STEP), tl.load(inputs + step * STEP + tl.arange(0, STEP)[:, None]), total
        )
    tl.store(out + (part * rows + own_rows) * stride + columns, total, (columns < WIDTH) & (own_rows < rows))


@triton.jit
def _block_scales(blocks, scales, code, scale_scales, offset, SCALE_BLOCK: tl.constexpr):
    scale = tl.load(code + tl.load(scales + blocks).to(tl.int32))
    return scale * tl.load(scale_scales + blocks // SCALE_BLOCK) + tl.load(offset)


@triton.jit
def _dequantise(
    packed, code, scales, scale_code, scale_scales, offset, out, blocks,
    BLOCK: tl.constexpr, SCALE_BLOCK: tl.constexpr, AT_ONCE: tl.constexpr,
):  # fmt: skip
    block = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    real = block < blocks
    scale = _block_scales(tl.minimum(block, blocks - 1), scales, scale_code, scale_scales, offset, SCALE_BLOCK)
    pairs = tl.load(packed + block * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :], real, 0).to(tl.int32)
    weights = tl.load(code + tl.interleave(pairs >> 4, pairs & 15))
    tl.store(out + block * BLOCK + tl.arange(0, BLOCK)[None, :], weights * scale, real)
