"""A count of the fused path's work, priced as a T4 would do it. docs/performance.md has the method."""

from kit.engine.fast.tree import Segment
from kit.engine.shapes import Shape

BYTES_A_SECOND, FLOPS = 260e9, 25e12
# The host's share of a decode step; and what is added to the whole for all that is not counted.
STEP_SECONDS, MARGIN = 0.005, 1.3
# A T4 holds weights, keys and values in float16, whatever this machine does.
WIDTH = 2


class Work:
    def __init__(self, shape: Shape, four_bit: bool, rank: int) -> None:
        self.decode_seconds = self.prefill_seconds = self.update_seconds = 0.0
        self._adapter, self._head = shape.adapter_parameters(rank), shape.vocabulary * shape.hidden
        self._weights = shape.layer_parameters + self._adapter
        # Checkpointing does not compute a layer's last product again.
        self._last_products = shape.layers * shape.hidden * shape.intermediate
        self._weight_bytes = shape.layer_bytes(WIDTH, four_bit) + (self._adapter + self._head) * WIDTH
        self._key_bytes = shape.cache_values() * WIDTH
        self._key_flops = 4 * shape.layers * shape.heads * shape.head_dim

    def t4_seconds(self, other_seconds: float = 0.0) -> float:
        """Of all the work so far. `other_seconds` is time that needs no GPU, such as the environments'."""
        return MARGIN * (self.decode_seconds + self.prefill_seconds + self.update_seconds + other_seconds)

    def decode(self, segments: list[Segment], padded_rows: int, logit_rows: int) -> None:
        """One step, bound by what it reads or by its arithmetic. Each row reads its own prefix, shared or not."""
        read = self._weight_bytes + _attended(segments) * self._key_bytes
        flops = self._flops(segments, padded_rows, logit_rows)
        self.decode_seconds += max(read / BYTES_A_SECOND, flops / FLOPS) + STEP_SECONDS

    def prefill(self, segments: list[Segment], logit_rows: int) -> None:
        self.prefill_seconds += self._flops(segments, _tokens(segments), logit_rows) / FLOPS

    def update(self, segments: list[Segment], backward: bool, checkpointing: bool) -> None:
        """One pack. Frozen weights need no gradients, and attention's backward pass makes its scores anew."""
        tokens = _tokens(segments)
        flops = forward = self._flops(segments, tokens, 0)
        if backward:
            flops += 2 * tokens * (self._weights + self._adapter) + 2.5 * _attended(segments) * self._key_flops
            flops += forward - 2 * tokens * self._last_products if checkpointing else 0
        self.update_seconds += flops / FLOPS

    def logits(self, rows: int, backward: bool) -> None:
        self.update_seconds += (4 if backward else 2) * rows * self._head / FLOPS

    def _flops(self, segments: list[Segment], rows: int, logit_rows: int) -> float:
        return 2 * (rows * self._weights + logit_rows * self._head) + _attended(segments) * self._key_flops


def _tokens(segments: list[Segment]) -> int:
    return sum(segment.new for segment in segments)


def _attended(segments: list[Segment]) -> int:
    """Pairs of a new token and a key that it sees."""
    return sum(new * len(path) - new * (new - 1) // 2 for path, new in segments)
