"""Attention of some segments' new nodes to their ancestors, in blocks of neighbouring sequences, and its derivative.

Queries are [new nodes, heads, width]. A store of keys and values is [2, all nodes, key heads, width].
"""

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kit.engine.fast.tree import Segment, chunks
from kit.engine.sampling.distribution import to_device

# A masked block's cost is quadratic. A GPU would rather waste some arithmetic than launch more kernels.
MASKED_KEYS = {"cpu": 256, "cuda": 2048}
# A mask is queries by keys. So that memory grows only as the prompt does, a long path's queries go in small blocks,
# and a mask of many keys is made anew for each layer.
MASK_CELLS, KEPT_MASK_KEYS = 2**21, 2048
# A block of so few queries, as when a CPU decodes, is bound by reading its keys.
FEW_QUERIES = 16
# Such blocks go side by side, few enough that their gathered keys are still in the cores' caches when they are used.
KEYS_A_CORE = 512
# A ragged block holds a copy of each sequence's keys and values.
RAGGED_KEYS = 8192
# Some of Gemma 4's heads are wider.
WIDEST_FLASH_HEAD = 256
# All but cuDNN's, which plans anew for each shape, and no two blocks have the same.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_CAUSAL_FROM_THE_END = 2
_CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_CPU_ATTENTION_BACK = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


class TreeAttention:
    def __init__(
        self,
        segments: list[Segment],
        dtype: torch.dtype,
        device: torch.device,
        ragged: bool,
        learning: bool,
        window: int | None = None,
    ) -> None:
        segments = [segment for segment in segments if segment.new]
        kind: Callable[..., Any]
        if ragged and not window:
            groups, kind = _by_length(segments), _Ragged
        else:
            longest = max(len(segment.path) for segment in segments)
            pieces = chunks(segments, max(FEW_QUERIES, MASK_CELLS // longest))
            groups = [group for piece in pieces for group in _by_shared_keys(piece, MASKED_KEYS[device.type])]
            kind = partial(_MaskedOnCpu if device.type == "cpu" else _Masked, window=window)
        self._sizes = [sum(segment.new for segment in group) for group in groups]
        self._blocks: list[Any] = [kind(group, dtype, device) for group in groups]
        if device.type == "cpu" and not learning and max(self._sizes) <= FEW_QUERIES:
            count = 2 * max(1, KEYS_A_CORE // max(len(block.nodes) for block in self._blocks))
            starts = range(0, len(groups), count)
            self._sizes = [sum(self._sizes[start : start + count]) for start in starts]
            self._blocks = [_SideBySide(self._blocks[start : start + count]) for start in starts]

    def __call__(self, queries: Tensor, store: Tensor) -> tuple[Tensor, list[Any]]:
        """The result, and what `back` needs to know of each block."""
        pieces = zip(self._blocks, queries.split_with_sizes(self._sizes), strict=True)
        results, notes = zip(*(block.attend(q, store) for block, q in pieces), strict=True)
        return _joined(list(results)).flatten(1), list(notes)

    def back(
        self, gradient: Tensor, queries: Tensor, store: Tensor, result: Tensor, notes: list[Any]
    ) -> tuple[Tensor, Tensor]:
        """The gradients of the queries and of the store. A shared key's is a long sum, and so in float32."""
        to_queries, to_store = [], torch.zeros_like(store, dtype=torch.float32)
        pieces = (tensor.view(queries.shape).split_with_sizes(self._sizes) for tensor in (gradient, queries, result))
        for block, note, to_out, q, out in zip(self._blocks, notes, *pieces, strict=True):
            to_q, to_pairs = block.back(to_out, q, _gathered(store, block.nodes), out, note)
            to_queries.append(to_q)
            to_store.index_add_(1, block.nodes, to_pairs.float())
        return _joined(to_queries), to_store


class _Masked:
    """Each key once, under a dense mask. It runs anywhere."""

    def __init__(self, segments: list[Segment], dtype: torch.dtype, device: torch.device, window: int | None) -> None:
        nodes = np.unique(np.concatenate([segment.path for segment in segments]))
        # A ragged width would make the attention kernel copy the mask in every layer.
        width = len(nodes) + -len(nodes) % 16
        depths = np.full((len(segments), width), np.iinfo(np.int32).max, dtype=np.int32)
        for row, segment in zip(depths, segments, strict=True):
            row[np.searchsorted(nodes, segment.path)] = np.arange(len(segment.path))
        owners = np.repeat(np.arange(len(segments)), [segment.new for segment in segments])
        positions = np.concatenate([np.arange(len(path) - new, len(path)) for path, new in segments])
        self._places = [to_device(own, device) for own in (depths, owners, positions.astype(np.int32)[:, None])]
        self._dtype, self._window = dtype, window
        self._bias = self._new_bias() if width <= KEPT_MASK_KEYS else None
        self.nodes = to_device(np.pad(nodes, (0, width - len(nodes)), mode="edge"), device)

    @property
    def bias(self) -> Tensor:
        return self._new_bias() if self._bias is None else self._bias

    def _new_bias(self) -> Tensor:
        depths, owners, positions = self._places
        depths = depths[owners]
        hidden = depths > positions
        if self._window:
            hidden |= depths <= positions - self._window
        return torch.zeros_like(hidden, dtype=self._dtype).masked_fill_(hidden, -torch.inf)

    def attend(self, queries: Tensor, store: Tensor) -> tuple[Tensor, None]:
        return self._attended(queries, _gathered(store, self.nodes)), None

    @torch.enable_grad()
    def back(self, gradient: Tensor, queries: Tensor, pairs: Tensor, result: Tensor, note: None) -> tuple[Tensor, ...]:
        inputs = queries.detach().requires_grad_(), pairs.requires_grad_()
        return torch.autograd.grad(self._attended(*inputs), inputs, gradient)

    def _attended(self, queries: Tensor, pairs: Tensor) -> Tensor:
        query, key, value = self._laid_out(pairs, queries)
        with sdpa_kernel(_KERNELS):
            attended = F.scaled_dot_product_attention(query, key, value, attn_mask=self.bias)
        return attended.permute(2, 0, 1, 3).flatten(1, 2).contiguous()

    @staticmethod
    def _laid_out(pairs: Tensor, *like_queries: Tensor) -> tuple[Tensor, ...]:
        """Key heads stand as the batch, so the query heads that share one can see it without a copy."""
        queries = [own.unflatten(1, (pairs.shape[2], -1)).permute(1, 2, 0, 3) for own in like_queries]
        return *queries, *pairs.transpose(1, 2)[:, :, None].expand(-1, -1, queries[0].shape[1], -1, -1)


class _MaskedOnCpu(_Masked):
    """The same through the CPU's own operators, so that the backward pass need not attend again."""

    def attend(self, queries: Tensor, store: Tensor) -> tuple[Tensor, Any]:
        result, sums = _CPU_ATTENTION(*self._laid_out(_gathered(store, self.nodes), queries), attn_mask=self.bias)
        return result.permute(2, 0, 1, 3).flatten(1, 2).contiguous(), sums

    def back(self, gradient: Tensor, queries: Tensor, pairs: Tensor, result: Tensor, note: Any) -> tuple[Tensor, ...]:
        to_queries, *to_pairs = _CPU_ATTENTION_BACK(
            *self._laid_out(pairs, gradient, queries),
            self._laid_out(pairs, result)[0],
            note,
            0.0,
            False,
            attn_mask=self.bias,
        )
        return to_queries.permute(2, 0, 1, 3).flatten(1, 2), torch.stack(
            [own.sum(1).transpose(0, 1) for own in to_pairs]
        )


class _SideBySide:
    """Small masked blocks as one padded batch, for a CPU's decoding, where a call costs more than a block."""

    def __init__(self, blocks: list[_Masked]) -> None:
        counts, width = [len(block.bias) for block in blocks], max(len(block.nodes) for block in blocks)
        # A short block repeats its last row.
        rows = [torch.arange(max(counts)).clamp(max=count - 1) for count in counts]
        self.rows = torch.stack([own + start for own, start in zip(rows, accumulate([0, *counts]), strict=False)])
        self.real = torch.cat([torch.arange(count) + n * max(counts) for n, count in enumerate(counts)])
        self.nodes = torch.stack([F.pad(b.nodes, (0, width - len(b.nodes)), value=int(b.nodes[0])) for b in blocks])
        biases = [F.pad(block.bias, (0, width - len(block.nodes)), value=-torch.inf) for block in blocks]
        self.bias = torch.stack([bias[own] for bias, own in zip(biases, rows, strict=True)])[:, None]
        self._places: tuple[Tensor, ...] = ()

    def attend(self, queries: Tensor, store: Tensor) -> tuple[Tensor, None]:
        if not self._places:
            self._lay_out(queries, store)
        of_queries, of_pairs, of_results = self._places
        pairs = _heads_at(store, of_pairs).unbind(2)
        result, _ = _CPU_ATTENTION(_heads_at(queries, of_queries), *pairs, attn_mask=self.bias)
        return _heads_at(result, of_results), None

    def _lay_out(self, queries: Tensor, store: Tensor) -> None:
        """Where each head goes, once for all layers. Those that share a key stand as more queries of it."""
        (_, nodes, key_heads, _), heads = store.shape, queries.shape[1]
        of_queries = self.rows[:, None, :, None] * heads + torch.arange(heads).view(key_heads, 1, -1)
        slots = torch.stack([self.nodes, self.nodes + nodes], 1)
        of_pairs = slots[:, None] * key_heads + torch.arange(key_heads)[:, None, None]
        of_results = torch.arange(of_queries.numel()).view(of_queries.shape).transpose(1, 2).reshape(-1, heads)
        self._places = of_queries.flatten(2), of_pairs, of_results[self.real]
        self.bias = self.bias.repeat_interleave(heads // key_heads, 2)


class _Ragged:
    """A segment's new nodes end its path, so over a copy of that path's keys its attention is simply causal.

    Only torch's CUDA operators take such sequences: FlashAttention, or else the memory-efficient one.
    """

    def __init__(self, segments: list[Segment], dtype: torch.dtype, device: torch.device) -> None:
        lengths = [segment.new for segment in segments], [len(segment.path) for segment in segments]
        starts = to_device(np.array([[0, *accumulate(own)] for own in lengths], dtype=np.int32), device)
        self.nodes = to_device(np.concatenate([segment.path for segment in segments]), device)
        self.layout = (*starts, *map(max, lengths))
        self.flash = dtype.itemsize == 2 and torch.backends.cuda.flash_sdp_enabled()
        self.flash &= torch.cuda.get_device_capability(device)[0] >= 8

    def attend(self, queries: Tensor, store: Tensor) -> tuple[Tensor, list[Tensor]]:
        pairs = _gathered(store, self.nodes)
        if self._takes_flash(queries):
            result, *note = torch.ops.aten._flash_attention_forward(queries, *pairs, *self.layout, 0.0, True, False)
            return result, note[:3]
        result, *note = torch.ops.aten._efficient_attention_forward(
            queries[None], *_for_each_head(pairs, queries), None, *self.layout, 0.0, _CAUSAL_FROM_THE_END, True
        )
        return result[0], note[:3]

    def back(
        self, gradient: Tensor, queries: Tensor, pairs: Tensor, result: Tensor, note: list[Tensor]
    ) -> tuple[Tensor, ...]:
        sums, *seeds = note
        if self._takes_flash(queries):
            to_queries, *to_pairs = torch.ops.aten._flash_attention_backward(
                gradient, queries, *pairs, result, sums, *self.layout, 0.0, True, *seeds
            )
            return to_queries, torch.stack(to_pairs)
        to_queries, *to_pairs, _ = torch.ops.aten._efficient_attention_backward(
            *(gradient[None], queries[None], *_for_each_head(pairs, queries), None, result[None], *self.layout),
            *(sums, 0.0, *seeds, _CAUSAL_FROM_THE_END, False),
        )
        return to_queries[0], torch.cat([own.unflatten(2, (pairs.shape[2], -1)).sum(3) for own in to_pairs])

    def _takes_flash(self, queries: Tensor) -> bool:
        return self.flash and queries.shape[2] <= WIDEST_FLASH_HEAD


def _gathered(store: Tensor, nodes: Tensor) -> Tensor:
    if not store.is_cpu:
        return store.index_select(1, nodes)
    # A CPU copies whole rows, on all its threads, only along the first axis.
    return store.flatten(0, 1).index_select(0, torch.cat([nodes, nodes + store.shape[1]])).unflatten(0, (2, -1))


def _heads_at(heads: Tensor, places: Tensor) -> Tensor:
    return F.embedding(places, heads.flatten(0, -2))


def _for_each_head(pairs: Tensor, queries: Tensor) -> Tensor:
    return pairs.repeat_interleave(queries.shape[1] // pairs.shape[2], dim=2)[:, None]


def _joined(pieces: list[Tensor]) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def _by_length(segments: list[Segment]) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    keys = 0
    for segment in segments:
        keys += len(segment.path)
        if not groups or keys > RAGGED_KEYS:
            groups.append([])
            keys = len(segment.path)
        groups[-1].append(segment)
    return groups


def _by_shared_keys(segments: list[Segment], most: int) -> list[list[Segment]]:
    groups: list[list[Segment]] = []
    keys: set[int] = set()
    queries = 0
    for segment in segments:
        unseen = set(segment.path) - keys
        queries += segment.new
        full = len(keys) + len(unseen) > max(most, 1.25 * len(segment.path))
        if not groups or (full and (queries > FEW_QUERIES or len(unseen) > len(segment.path) / 2)):
            groups.append([])
            keys, queries = set(), segment.new
        keys.update(segment.path)
        groups[-1].append(segment)
    return groups
