"""The decode step as one CUDA graph. A row is a new node, so a run of forced tokens goes through in one step."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

import torch

from kit.engine.fast.decoder import Decoder
from kit.engine.fast.decoding import attend_to_cache
from kit.engine.fast.generic import GenericDecoder
from kit.engine.fast.tree import Segment, Tree

# cuBLAS keeps a workspace for every stream that it has seen, so there is one for all recordings.
_STREAM = torch.cuda.Stream()
# A decoder's latest graphs outlive their cache, never to run again, so that the next ones can reuse their memory.
_RECORDED: WeakKeyDictionary[Decoder | GenericDecoder, dict[int, torch.cuda.CUDAGraph]] = WeakKeyDictionary()


class DecodeGraphs:
    def __init__(
        self, decoder: Decoder | GenericDecoder, stores: list[torch.Tensor], rows: int, lanes: int, longest: int
    ) -> None:
        self.decoder, self.stores, self.longest = decoder, stores, longest
        # A row's token, position, rotary shift, slot and lane; and for each lane, the slots of its sequence.
        self._host_rows = torch.zeros(5, rows, dtype=torch.int32).pin_memory()
        self._host_paths = torch.zeros(lanes, longest, dtype=torch.int32).pin_memory()
        self._rows, self._paths = self._host_rows.to(decoder.device), self._host_paths.to(decoder.device)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, torch.Tensor]] = {}
        self._sent = torch.cuda.Event()
        self.start_wave()

    def start_wave(self) -> None:
        self._written = [0] * len(self._host_paths)

    def run(
        self, tree: Tree, work: dict[int, Segment], nodes: list[int], count: int, tokens: torch.Tensor | None
    ) -> torch.Tensor:
        """The hidden states of `nodes`, padded to `count` rows. The next call overwrites them."""
        # The last step's rows may not have left the host yet.
        self._sent.synchronize()
        rows, paths = self._host_rows.numpy(), self._host_paths.numpy()
        for lane, (path, _) in work.items():
            paths[lane, self._written[lane] : len(path)] = path[self._written[lane] :]
            self._written[lane] = len(path)
        lanes = [lane for lane, segment in work.items() for _ in range(segment.new)]
        rows[:, : len(nodes)] = (
            *([own[n] for n in nodes] for own in (tree.tokens, tree.positions, tree.shifts)),
            nodes,
            lanes,
        )
        rows[:, len(nodes) :] = [[0], [0], [0], [self.stores[0].shape[1] - 1], [lanes[0]]]
        self._rows.copy_(self._host_rows, non_blocking=True)
        self._paths[: lanes[-1] + 1].copy_(self._host_paths[: lanes[-1] + 1], non_blocking=True)
        self._sent.record()
        if tokens is not None:
            self._rows[0, : len(nodes)] = tokens
        if count not in self._graphs:
            self._graphs[count] = record(self.decoder, count, partial(self._forward, count))
        graph, hidden = self._graphs[count]
        graph.replay()
        return hidden[: len(nodes)]

    def _forward(self, count: int) -> torch.Tensor:
        tokens, positions, shifts, slots, lanes = self._rows[:, :count]
        read = partial(attend_to_cache, positions=positions, lanes=lanes, paths=self._paths)
        return self.decoder.decode(tokens, positions + shifts, slots, self.stores, read)


def record(
    decoder: Decoder | GenericDecoder, key: int, forward: Callable[[], torch.Tensor], warm_up: bool = True
) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
    """A graph of `forward`, and the tensor that each replay fills. It takes over the memory of that key's last one."""
    graph, earlier = torch.cuda.CUDAGraph(), _RECORDED.setdefault(decoder, {})
    pool = next((own.pool() for own in earlier.values()), None)
    _STREAM.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(_STREAM):
        # Kernels compile on their first call, which a graph cannot record.
        if warm_up and key not in earlier:
            forward()
        # Not `torch.cuda.graph`: it empties the allocator's cache, and a large model records anew every step.
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            hidden = forward()
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(_STREAM)
    earlier[key] = graph
    return graph, hidden
