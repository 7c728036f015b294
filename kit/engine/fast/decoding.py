"""Attention while decoding: each row attends along its lane's path of cache slots, up to its position."""

# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from kit.engine.fast import kernels

# The most keys at once; the most values in them, past which registers or shared memory run out; and warps.
BY_HEAD, BY_GROUP = (32, 4096, 2), (64, 16384, 4)


def attend_to_cache(
    queries: Tensor, store: Tensor, window: int | None = None, *, positions: Tensor, lanes: Tensor, paths: Tensor
) -> Tensor:
    (rows, heads, width), key_heads, out = queries.shape, store.shape[2], torch.empty_like(queries)
    grouped = kernels.has_fast_dot(queries) and heads <= 16 * key_heads
    kernel, (keys, values, warps) = (_by_group, BY_GROUP) if grouped else (_by_head, BY_HEAD)
    _, padded = kernels.padded(width)
    kernel[key_heads if grouped else heads, rows](
        *(queries, store[0], store[1], positions, lanes, paths, paths.stride(0), out),
        *(width**-0.5, min(keys, values // padded), window, heads, key_heads, width, padded),
        num_warps=warps,
    )
    return out.flatten(1)


@triton.jit
def _in_view(position, lane, paths, path_stride, WINDOW: tl.constexpr):
    """Where the slots that a row attends to begin, and how many they are."""
    path, length = paths + tl.load(lane) * path_stride, tl.load(position) + 1
    if WINDOW is not None:
        path, length = path + tl.maximum(length - WINDOW, 0), tl.minimum(length, WINDOW)
    return path, length


@triton.jit(do_not_specialize=["path_stride"])
def _by_group(
    queries, keys, values, positions, lanes, paths, path_stride, out,
    SCALE: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    """The heads that share a key read it once. They are padded to 16, the least that `tl.dot` takes."""
    head, row, own, members = (
        tl.program_id(0),
        tl.program_id(1),
        tl.arange(0, PADDED)[None, :],
        tl.arange(0, 16)[:, None],
    )
    places = (row * HEADS + head * (HEADS // KEY_HEADS) + members) * WIDTH + own
    present = (members < HEADS // KEY_HEADS) & (own < WIDTH)
    query = tl.load(queries + places, present, 0)
    path, length = _in_view(positions + row, lanes + row, paths, path_stride, WINDOW)
    highest, total, mixed = (
        tl.full([16], -1e30, tl.float32),
        tl.zeros([16], tl.float32),
        tl.zeros([16, PADDED], tl.float32),
    )
    for start in range(0, length, KEYS):
        steps = start + tl.arange(0, KEYS)
        offsets = (tl.load(path + steps, steps < length, 0).to(tl.int64)[:, None] * KEY_HEADS + head) * WIDTH + own
        real = (steps < length)[:, None] & (own < WIDTH)
        scores = SCALE * tl.dot(query, tl.trans(tl.load(keys + offsets, real, 0)))
        scores = tl.where((steps < length)[None, :], scores, -float("inf"))
        raised = tl.maximum(highest, tl.max(scores, 1))
        fade, weights = tl.exp(highest - raised), tl.exp(scores - raised[:, None])
        total = total * fade + tl.sum(weights, 1)
        mixed = tl.dot(weights.to(query.dtype), tl.load(values + offsets, real, 0), mixed * fade[:, None])
        highest = raised
    tl.store(out + places, mixed / total[:, None], present)


@triton.jit(do_not_specialize=["path_stride"])
def _by_head(
    queries, keys, values, positions, lanes, paths, path_stride, out,
    SCALE: tl.constexpr, KEYS: tl.constexpr, WINDOW: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    head, row, own = tl.program_id(0), tl.program_id(1), tl.arange(0, PADDED)
    query = SCALE * tl.load(queries + (row * HEADS + head) * WIDTH + own, own < WIDTH, 0).to(tl.float32)
    path, length = _in_view(positions + row, lanes + row, paths, path_stride, WINDOW)
    columns = head // (HEADS // KEY_HEADS) * WIDTH + own
    # A running softmax for each of the KEYS lanes, joined once at the end: the loop needs no sum across warps.
    highest = tl.full([KEYS], -1e30, tl.float32)
    total = tl.zeros([KEYS], tl.float32)
    mixed = tl.zeros([KEYS, PADDED], tl.float32)
    steps = tl.arange(0, KEYS)
    nodes = tl.load(path + steps, steps < length, 0)
    start = 0
    while start < length:
        seen = start + steps < length
        offsets = nodes.to(tl.int64)[:, None] * (KEY_HEADS * WIDTH) + columns[None, :]
        real = seen[:, None] & (own < WIDTH)[None, :]
        key, value = tl.load(keys + offsets, real, 0), tl.load(values + offsets, real, 0)
        start += KEYS
        # Asked for a round early, so that the next keys need not wait for their addresses.
        nodes = tl.load(path + start + steps, start + steps < length, 0)
        scores = tl.where(seen, tl.sum(key.to(tl.float32) * query[None, :], 1), -float("inf"))
        raised = tl.maximum(highest, scores)
        fade, weights = tl.exp(highest - raised), tl.exp(scores - raised)
        total = total * fade + weights
        mixed = mixed * fade[:, None] + weights[:, None] * value.to(tl.float32)
        highest = raised
    share = tl.exp(highest - tl.max(highest))
    result = tl.sum(mixed * share[:, None], 0) / tl.sum(total * share)
    tl.store(out + (row * HEADS + head) * WIDTH + own, result, own < WIDTH)
