"""Decode attention over the tree's cache, in two Triton kernels. Neither uses `tl.dot`, which a T4 runs badly."""

# Triton reads annotations as instructions, so its kernels carry only the ones that it understands.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl

KEYS_AT_ONCE, WARPS = 32, 2


def attend_to_cache(
    qkv: tuple[torch.Tensor, torch.Tensor, torch.Tensor],
    rotation: tuple[torch.Tensor, torch.Tensor],
    norms: tuple[torch.Tensor, torch.Tensor] | None,
    eps: float,
    cache: torch.Tensor,
    where: tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor],
) -> torch.Tensor:
    """Store each row's key and value in its slot, then attend along its lane's path up to its position."""
    (q, k, v), (cos, sin), (positions, slots, lanes, paths) = qkv, rotation, where
    keys, values = cache
    _, key_heads, width = keys.shape
    heads = q.shape[1] // width
    q_norm, k_norm = norms or (cos, cos)
    shared = {
        "NORM": norms is not None,
        "KEY_HEADS": key_heads,
        "WIDTH": width,
        "PADDED": triton.next_power_of_2(width),
    }
    _store[len(q), key_heads](k, v, k.stride(0), cos, sin, k_norm, eps, keys, values, slots, num_warps=1, **shared)
    out = q.new_empty(q.shape)
    _attend[heads, len(q)](
        *(q, q.stride(0), cos, sin, q_norm, eps, keys, values, positions, lanes, paths, paths.stride(0), out),
        SCALE=width**-0.5,
        HEADS=heads,
        KEYS=KEYS_AT_ONCE,
        num_warps=WARPS,
        **shared,
    )
    return out


@triton.jit
def _rotated(head, cos, sin, weight, eps, NORM: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    own = tl.arange(0, PADDED)
    real = own < WIDTH
    other = (own + WIDTH // 2) % WIDTH
    x = tl.load(head + own, real, 0).to(tl.float32)
    swapped = tl.load(head + other, real, 0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
        x = x * scale * tl.load(weight + own, real, 0).to(tl.float32)
        swapped = swapped * scale * tl.load(weight + other, real, 0).to(tl.float32)
    return x * tl.load(cos + own, real, 0).to(tl.float32) + swapped * tl.load(sin + own, real, 0).to(tl.float32)


@triton.jit
def _store(
    k, v, row_stride, cos, sin, weight, eps, keys, values, slots,
    NORM: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    own = tl.arange(0, PADDED)
    source = row * row_stride + head * WIDTH
    target = (tl.load(slots + row).to(tl.int64) * KEY_HEADS + head) * WIDTH + own
    key = _rotated(k + source, cos + row * WIDTH, sin + row * WIDTH, weight, eps, NORM, WIDTH, PADDED)
    tl.store(keys + target, key, own < WIDTH)
    tl.store(values + target, tl.load(v + source + own, own < WIDTH, 0), own < WIDTH)


@triton.jit(do_not_specialize=["path_stride"])
def _attend(
    q, row_stride, cos, sin, weight, eps, keys, values, positions, lanes, paths, path_stride, out,
    SCALE: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr,
    NORM: tl.constexpr, KEY_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr,
):  # fmt: skip
    head, row = tl.program_id(0), tl.program_id(1)
    own = tl.arange(0, PADDED)
    source = q + row * row_stride + head * WIDTH
    query = SCALE * _rotated(source, cos + row * WIDTH, sin + row * WIDTH, weight, eps, NORM, WIDTH, PADDED)
    length = tl.load(positions + row) + 1
    path = paths + tl.load(lanes + row) * path_stride
    columns = head // (HEADS // KEY_HEADS) * WIDTH + own
    # A running softmax for each of the KEYS lanes, joined once at the end: the loop needs no sum across warps.
    highest = tl.full([KEYS], -1e30, tl.float32)
    total = tl.zeros([KEYS], tl.float32)
    mixed = tl.zeros([KEYS, PADDED], tl.float32)
    start = 0
    while start < length:
        steps = start + tl.arange(0, KEYS)
        seen = steps < length
        offsets = tl.load(path + steps, seen, 0).to(tl.int64)[:, None] * (KEY_HEADS * WIDTH) + columns[None, :]
        real = seen[:, None] & (own < WIDTH)[None, :]
        key, value = tl.load(keys + offsets, real, 0), tl.load(values + offsets, real, 0)
        scores = tl.where(seen, tl.sum(key.to(tl.float32) * query[None, :], 1), -float("inf"))
        raised = tl.maximum(highest, scores)
        fade, weights = tl.exp(highest - raised), tl.exp(scores - raised)
        total = total * fade + weights
        mixed = mixed * fade[:, None] + weights[:, None] * value.to(tl.float32)
        highest = raised
        start += KEYS
    share = tl.exp(highest - tl.max(highest))
    result = tl.sum(mixed * share[:, None], 0) / tl.sum(total * share)
    tl.store(out + (row * HEADS + head) * WIDTH + own, result, own < WIDTH)
