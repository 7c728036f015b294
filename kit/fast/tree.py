"""Sequences as a prefix tree, and attention over it. A node is one token after one prefix."""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from kit.sampling.distribution import to_device

# A block's mask is dense, so its cost is quadratic. A GPU would rather waste some arithmetic than launch more kernels.
BLOCK_KEYS = {"cpu": 256, "cuda": 2048}
# All but cuDNN's, which plans anew for each shape, and no two blocks have the same.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Segment(NamedTuple):
    """The nodes of one sequence, of which the last `new` have yet to be computed."""

    path: list[int]
    new: int

    @property
    def fresh(self) -> list[int]:
        return self.path[len(self.path) - self.new :]


class Tree:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        # How far the pictures before a node have moved its rotary position.
        self.shifts: list[int] = []
        self._children: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def find(self, tokens: list[int]) -> list[int]:
        """The nodes of the longest prefix that the tree holds."""
        path, node = [], -1
        for token in tokens:
            node = self._children.get((node, token), -1)
            if node < 0:
                break
            path.append(node)
        return path

    def extend(self, path: list[int], tokens: list[int]) -> Segment:
        """Walk `path` on by `tokens`, in place, adding the nodes that are missing."""
        before = len(self.tokens)
        for token in tokens:
            node = self._children.setdefault((path[-1] if path else -1, token), len(self.tokens))
            if node == len(self.tokens):
                self.tokens.append(token)
                self.positions.append(len(path))
                self.shifts.append(self.shifts[path[-1]] + getattr(self.tokens[path[-1]], "shift", 0) if path else 0)
            path.append(node)
        return Segment(path, len(self.tokens) - before)


class TreeAttention:
    """Attention of the segments' new nodes to their ancestors, in blocks of neighbouring sequences."""

    def __init__(self, segments: list[Segment], dtype: torch.dtype, device: torch.device) -> None:
        groups: list[list[Segment]] = []
        keys: set[int] = set()
        for segment in segments:
            if not segment.new:
                continue
            keys.update(segment.path)
            if not groups or len(keys) > max(BLOCK_KEYS[device.type], 1.25 * len(segment.path)):
                groups.append([])
                keys = set(segment.path)
            groups[-1].append(segment)
        self._sizes = [sum(segment.new for segment in group) for group in groups]
        self._blocks = [_block(group, dtype, device) for group in groups]

    def __call__(self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        """Queries are [new nodes, heads, width]; keys and values are [all nodes, key heads, width]."""
        outputs = []
        for block, (nodes, bias) in zip(queries.split(self._sizes), self._blocks, strict=True):
            # Key heads stand as the batch, so the query heads that share one can see it without a copy.
            query = block.unflatten(1, (keys.shape[1], -1)).permute(1, 2, 0, 3)
            key, value = (
                tensor.index_select(0, nodes).transpose(0, 1)[:, None].expand(-1, query.shape[1], -1, -1)
                for tensor in (keys, values)
            )
            with sdpa_kernel(_KERNELS):
                attended = F.scaled_dot_product_attention(query, key, value, attn_mask=bias)
            outputs.append(attended.permute(2, 0, 1, 3).flatten(1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


def _block(segments: list[Segment], dtype: torch.dtype, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    nodes = np.unique(np.concatenate([segment.path for segment in segments]))
    # A ragged width would make the attention kernel copy the mask in every layer.
    width = len(nodes) + -len(nodes) % 16
    never = np.iinfo(np.int32).max
    depths = np.full((len(segments), width), never, dtype=np.int32)
    for row, segment in zip(depths, segments, strict=True):
        row[np.searchsorted(nodes, segment.path)] = np.arange(len(segment.path))
    owners = np.repeat(np.arange(len(segments)), [segment.new for segment in segments])
    positions = np.concatenate([np.arange(len(segment.path) - segment.new, len(segment.path)) for segment in segments])
    hidden = to_device(depths, device)[to_device(owners, device)] > to_device(positions, device)[:, None]
    bias = torch.zeros(hidden.shape, dtype=dtype, device=device).masked_fill_(hidden, -torch.inf)
    return to_device(np.pad(nodes, (0, width - len(nodes)), mode="edge"), device), bias
