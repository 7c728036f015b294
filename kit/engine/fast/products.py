"""A decode step's products with the weights and the adapter, in two Triton kernels. For compute capability 8.0 up.

So few rows would leave most of the GPU idle, so the first kernel cuts the matrices along their depth as well. The
second adds up those parts, and applies the adapter's B.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.engine.fast.layers import FEW_ROWS, FourBit


class Tiling(NamedTuple):
    columns: int
    depth: int
    stages: int
    # The depth is cut until there are about this many programs.
    programs: int


PLAIN, FOUR_BIT = Tiling(64, 256, 3, 132), Tiling(128, 128, 3, 1056)
ROWS, MOST_PARTS, WIDEST_MIDDLE = 32, 8, 128
FINISHED_ROWS, FINISHED_COLUMNS = 16, 64


def suits(x: Tensor, four_bit: FourBit | None, b: Tensor) -> bool:
    (rows, depth), (width, middle) = x.shape, b.shape
    tiling = FOUR_BIT if four_bit else PLAIN
    if four_bit and four_bit.weights[0].quant_state.blocksize != 64:
        return False
    whole_tiles = depth % tiling.depth == width % tiling.columns == 0
    return whole_tiles and rows <= (FEW_ROWS if four_bit else ROWS) and middle <= WIDEST_MIDDLE


def project(x: Tensor, four_bit: FourBit | None, stack: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """As `Fused.project`, without the bias."""
    (rows, depth), (width, middle) = x.shape, b.shape
    tiling = FOUR_BIT if four_bit else PLAIN
    tiles, row_tiles = triton.cdiv(width + middle, tiling.columns), triton.cdiv(rows, ROWS)
    count = max(1, min(MOST_PARTS, depth // tiling.depth, tiling.programs // tiles))
    # Sixteen elements to a row's alignment let Triton read it in wide words.
    parts = x.new_empty(count, rows, triton.cdiv(width + middle, 16) * 16)
    result, middles = x.new_empty(rows, width), x.new_empty(rows, middle)
    _parts[tiles, count, row_tiles](
        *(x, stack, *((four_bit.codes, four_bit.scales(x.dtype)) if four_bit else (None, None)), parts, rows),
        *(width + middle - len(stack), len(stack), depth, parts.shape[2], count),
        *(_lookup(x.dtype) if four_bit else "", ROWS, tiling.columns, tiling.depth),
        num_stages=tiling.stages,
    )
    _finish[width // FINISHED_COLUMNS, triton.cdiv(rows, FINISHED_ROWS)](
        *(parts, b, result, middles, rows, width, middle, max(16, triton.next_power_of_2(middle))),
        *(parts.shape[2], count, FINISHED_ROWS, FINISHED_COLUMNS),
    )
    return result, middles


@cache
def _lookup(dtype: torch.dtype) -> str:
    """PTX from two words of NF4 codes to their sixteen values: a register for each byte's two.

    `prmt` picks four of eight bytes at once, so the values are looked up in eight registers, not in memory.
    """
    from bitsandbytes.functional import get_4bit_type

    table = bytes(get_4bit_type("nf4", "cpu").to(dtype).view(torch.uint8).tolist())
    lines = ["{ .reg .b32 within, half, first, second, low, high;"]
    for quarter in range(4):
        if quarter % 2:
            lines += ["shr.u32 within, within, 16; shr.u32 half, half, 16;"]
        else:
            lines += [f"and.b32 within, ${8 + quarter // 2}, 0x77777777; shr.u32 half, ${8 + quarter // 2}, 1;"]
            lines += ["lop3.b32 half, half, 0x44444444, 0x32103210, 0xea;"]
        for name, plane in (("low", table[0::2]), ("high", table[1::2])):
            a, b, c, d = (hex(int.from_bytes(plane[at : at + 4], "little")) for at in range(0, 16, 4))
            lines += [f"prmt.b32 first, {a}, {b}, within; prmt.b32 second, {c}, {d}, within;"]
            lines += [f"prmt.b32 {name}, first, second, half;"]
        lines += [f"prmt.b32 ${2 * quarter}, low, high, 0x4051; prmt.b32 ${2 * quarter + 1}, low, high, 0x6273;"]
    return " ".join([*lines, "}"])


@triton.jit(do_not_specialize=["rows"])
def _parts(
    x, stack, codes, scales, out, rows,
    CODED: tl.constexpr, STACKED: tl.constexpr, DEPTH: tl.constexpr, STRIDE: tl.constexpr, PARTS: tl.constexpr,
    LOOKUP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The columns of the 4-bit weights, if any, and then the stack's."""
    columns, part = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[:, None], tl.program_id(1)
    own_rows = tl.program_id(2) * ROWS + tl.arange(0, ROWS)[None, :]
    # Past the edge the last column and row are read again.
    inputs = x + tl.minimum(own_rows, rows - 1) * DEPTH
    total = tl.zeros([COLUMNS, ROWS], tl.float32)
    if tl.program_id(0) >= CODED // COLUMNS:
        weights = stack + tl.minimum(columns - CODED, STACKED - 1) * DEPTH
        # Beside codes, a whole step of these would take the shared memory of several programs.
        SIZE: tl.constexpr = STEP // 2 if CODED else STEP
        for step in range(part, DEPTH // SIZE, PARTS):
            own = step * SIZE + tl.arange(0, SIZE)
            total = tl.dot(tl.load(weights + own[None, :]), tl.load(inputs + own[:, None]), total)
    elif CODED:
        words = tl.arange(0, STEP // 8)
        for step in range(part, DEPTH // STEP, PARTS):
            scale = tl.load(scales + columns + (step * (STEP // 64) + tl.arange(0, STEP // 64))[None, :] * CODED)
            scale = tl.broadcast_to(scale[:, :, None], (COLUMNS, STEP // 64, 8)).reshape(COLUMNS, STEP // 8)
            own_codes = tl.load(codes + columns * (DEPTH // 8) + step * (STEP // 8) + words[None, :])
            # It relies on being given neighbouring words, which the start-up check would show if it were not.
            values = tl.inline_asm_elementwise(LOOKUP, "=r," * 8 + "r,r", [own_codes], (scale.dtype,) * 8, True, 2)
            # A sum has no order, so the inputs take that of the values, which then need not change threads.
            own_inputs = tl.load(inputs + step * STEP + tl.arange(0, STEP)[:, None]).reshape(STEP // 16, 8, 2, ROWS)
            total = tl.dot(_side_by_side(values, scale), own_inputs.permute(1, 0, 2, 3).reshape(STEP, ROWS), total)
    tl.store(out + (part * rows + own_rows) * STRIDE + columns, total, (columns < STRIDE) & (own_rows < rows))


@triton.jit
def _side_by_side(values, scale):
    """Eight matrices as one, scaled. Triton joins only in pairs, along a new last axis."""
    even = tl.join(tl.join(values[0] * scale, values[4] * scale), tl.join(values[2] * scale, values[6] * scale))
    odd = tl.join(tl.join(values[1] * scale, values[5] * scale), tl.join(values[3] * scale, values[7] * scale))
    return tl.join(even, odd).permute(0, 2, 3, 4, 1).reshape(scale.shape[0], 8 * scale.shape[1])


@triton.jit(do_not_specialize=["rows"])
def _finish(
    parts, b, result, middles, rows,
    WIDTH: tl.constexpr, MIDDLE: tl.constexpr, RANKS: tl.constexpr, STRIDE: tl.constexpr, PARTS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first_row, first_column = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    own_rows, columns, ranks = first_row + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS), tl.arange(0, RANKS)
    weights = tl.load(b + (first_column + columns)[None, :] * MIDDLE + ranks[:, None], (ranks < MIDDLE)[:, None], 0)
    total = _sum(parts + first_column, first_row, rows, COLUMNS, STRIDE, PARTS, ROWS, COLUMNS)
    middle = _sum(parts + WIDTH, first_row, rows, MIDDLE, STRIDE, PARTS, ROWS, RANKS).to(weights.dtype)
    tl.store(result + own_rows * WIDTH + first_column + columns, tl.dot(middle, weights, total), own_rows < rows)
    if tl.program_id(0) == 0:
        tl.store(middles + own_rows * MIDDLE + ranks, middle, (own_rows < rows) & (ranks < MIDDLE))


@triton.jit
def _sum(
    parts, first_row, rows,
    REAL: tl.constexpr, STRIDE: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Summed flat: as a matrix, each part would be moved into the layout of the product that follows."""
    flat = tl.arange(0, ROWS * COLUMNS)
    row, column = first_row + flat // COLUMNS, flat % COLUMNS
    total = tl.zeros([ROWS * COLUMNS], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * rows + row) * STRIDE + column, (row < rows) & (column < REAL), 0)
    return total.reshape(ROWS, COLUMNS)
