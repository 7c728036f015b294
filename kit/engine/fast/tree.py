"""Sequences as a prefix tree. A node is one token after one prefix."""

from typing import NamedTuple


class Segment(NamedTuple):
    """The nodes of one sequence, of which the last `new` have yet to be computed."""

    path: list[int]
    new: int

    @property
    def fresh(self) -> list[int]:
        return self.path[len(self.path) - self.new :]


def chunks(segments: list[Segment], limit: int) -> list[list[Segment]]:
    """The same new nodes, in order, up to `limit` at a time."""
    result: list[list[Segment]] = []
    room = 0
    for path, new in segments:
        while new:
            if not room:
                result.append([])
                room = limit
            taken = min(new, room)
            new, room = new - taken, room - taken
            result[-1].append(Segment(path[: len(path) - new], taken))
    return result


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
                self._add(path, token)
            path.append(node)
        return Segment(path, len(self.tokens) - before)

    def open(self, path: list[int]) -> Segment:
        """Walk `path` on by a new node, whose token is not known yet. `settle` gives it."""
        self._add(path, 0)
        path.append(len(self.tokens) - 1)
        return Segment(path, 1)

    def settle(self, path: list[int], token: int) -> None:
        self.tokens[path[-1]] = token
        self._children.setdefault((path[-2], token), path[-1])

    def _add(self, path: list[int], token: int) -> None:
        self.tokens.append(token)
        self.positions.append(len(path))
        self.shifts.append(self.shifts[path[-1]] + getattr(self.tokens[path[-1]], "shift", 0) if path else 0)
