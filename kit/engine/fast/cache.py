"""The KV cache: one slot for each node of the prefix tree."""

from typing import TYPE_CHECKING

import torch

from kit.engine.fast.decoder import Decoder
from kit.engine.fast.generic import GenericDecoder
from kit.engine.fast.tree import Segment, Tree, chunks
from kit.engine.sampling.distribution import to_device
from kit.engine.vision import Patch

if TYPE_CHECKING:
    from kit.engine.fast.graphs import DecodeGraphs

PREFILL_TOKENS = {"cpu": 512, "cuda": 2048}
# A decode step is padded to one of these, each a CUDA graph. Under 32 rows it only waits for the weights.
ROW_COUNTS = (32, 64, 128, 192, 256, 384, 512)


class Cache:
    def __init__(self, decoder: Decoder | GenericDecoder) -> None:
        self.decoder = decoder
        self.release()

    def release(self) -> None:
        self.graphs: DecodeGraphs | None = None
        self.stores = self.decoder.allocate(0)

    def reserve(self, nodes: int, lanes: int, longest: int) -> None:
        """Make room for a wave of up to `lanes` sequences, keeping what is stored."""
        # The last slot takes what a graph's padding rows write.
        if nodes >= self.stores[0].shape[1]:
            self.graphs = None
            earlier, self.stores = self.stores, self.decoder.allocate(nodes + 1)
            for old, new in zip(earlier, self.stores, strict=True):
                new[:, : old.shape[1]] = old
        outgrown = self.graphs is None or longest > self.graphs.longest
        if self.decoder.static and self.decoder.tuned and outgrown:
            from kit.engine.fast.graphs import DecodeGraphs

            self.graphs = DecodeGraphs(self.decoder, self.stores, ROW_COUNTS[-1], lanes, 2 * longest)
        if self.graphs:
            self.graphs.start_wave()

    def compute(
        self, tree: Tree, lanes: dict[int, Segment], wanted: list[int], tokens: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Store the new nodes of each lane's sequence, and return the hidden states of the `wanted` nodes.

        The graphs can take those nodes' `tokens` from the GPU, before the tree knows them.
        """
        covered = {node for segment in lanes.values() for node in segment.fresh}
        work = {}
        for lane, segment in lanes.items():
            if segment.path[-1] not in covered:
                # Its keys are stored from an earlier turn, but its hidden state is not.
                covered.add(segment.path[-1])
                work[lane] = Segment(segment.path, 1)
            elif segment.new:
                work[lane] = segment
        segments = list(work.values())
        nodes = [node for segment in segments for node in segment.fresh]
        padded = next((count for count in ROW_COUNTS if count >= len(nodes)), None)
        if padded:
            self.decoder.work.decode(segments, padded, len(wanted))
        else:
            self.decoder.work.prefill(segments, len(wanted))
        if self.graphs and padded and not any(isinstance(tree.tokens[node], Patch) for node in nodes):
            hidden = self.graphs.run(tree, work, nodes, padded, tokens)
        else:
            limit = PREFILL_TOKENS[self.decoder.device.type]
            hidden = torch.cat([self.decoder.prefill(tree, chunk, self.stores) for chunk in chunks(segments, limit)])
        if nodes == wanted:
            return hidden
        rows = {node: row for row, node in enumerate(nodes)}
        return hidden[to_device([rows[node] for node in wanted], hidden.device)]
