"""Which rows a run trains on next: new ones, and those from which there is still something to learn."""

import copy
import math
import random
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from kit.core.episodes import Row
from kit.data import STAGE
from kit.training.config import Config

# Rows return until about this share of a batch's groups differ in reward.
WANTED_SPREAD = 0.5
# A row returns after so many batches, so often in a row.
RETURN_AFTER, MOST_RETURNS = 4, 3
# A row whose group scored alike sits out one epoch, then three, then this many.
LONGEST_REST = 7


class RowOrder:
    """The rows' numbers, epoch after epoch. `shuffle` may name a column, whose equal values stay together."""

    def __init__(self, rows: list[Row], shuffle: bool | str, seed: int | str) -> None:
        self.count, self.shuffle, self.seed = len(rows), shuffle, seed
        blocks: dict[Any, list[int]] = {}
        for number, row in enumerate(rows):
            blocks.setdefault(str(row[shuffle]) if isinstance(shuffle, str) else number, []).append(number)
        self._blocks = list(blocks.values())
        self._epoch: int | None = None

    def __getitem__(self, index: int) -> int:
        epoch, place = divmod(index, self.count)
        if not self.shuffle:
            return place
        if epoch != self._epoch:
            shuffled = random.Random(f"{self.seed} {epoch}").sample(self._blocks, len(self._blocks))
            self._epoch, self._order = epoch, [number for block in shuffled for number in block]
        return self._order[place]


@dataclass
class Place:
    """Where a run is in its data. Rows go by their numbers."""

    # How many rows of the order have been taken.
    taken: int = 0
    # The batch at which a row may return, the row, and how often it has.
    returning: list[tuple[int, int, int]] = field(default_factory=list)
    # The length of a row's latest rest, and the epochs that are left of it.
    rests: dict[int, tuple[int, int]] = field(default_factory=dict)
    # The share of the latest new rows whose groups differed in reward.
    spread: float = 1.0


class Prompts:
    """A group that scores alike has no advantage, whether its row is mastered or hopeless, and so teaches nothing."""

    def __init__(self, config: Config, place: dict[str, Any], total_steps: int) -> None:
        self.config, self.rows, self.place = config, config.task.train, Place(**copy.deepcopy(place))
        self.order = RowOrder(self.rows, config.shuffle, config.seed)
        # Rows that are given in order stay in order.
        self.adapts = config.revisit and bool(config.shuffle)
        self.stride = 1.0
        if not config.shuffle and STAGE in self.rows[0]:
            # The run goes through a curriculum once, however long it is.
            self.stride = len(self.rows) / (math.ceil(total_steps / config.steps_a_batch) * config.prompts)

    def pick(self, batch: int) -> list[Row]:
        place, count = self.place, self.config.prompts
        room = int(count * max(0.0, WANTED_SPREAD - place.spread))
        due = [entry for entry in place.returning if entry[0] <= batch][:room]
        place.returning = place.returning[len(due) :]
        self._picked = [(row, returns + 1) for _, row, returns in due]
        self._picked += [(self._next_new(), 0) for _ in range(count - len(due))]
        return [self.rows[row] for row, _ in self._picked]

    def note(self, batch: int, differed: list[bool]) -> None:
        """Whether the model's own episodes differed in reward, for each row that was just picked."""
        if not self.adapts:
            return
        place, outcomes = self.place, list(zip(self._picked, differed, strict=True))
        for (row, returns), differs in outcomes:
            last_rest, _ = place.rests.pop(row, (0, 0))
            if not differs:
                rest = min(2 * last_rest + 1, LONGEST_REST)
                place.rests[row] = rest, rest
            elif returns < MOST_RETURNS:
                place.returning.append((batch + RETURN_AFTER, row, returns))
        place.returning = place.returning[-2 * RETURN_AFTER * self.config.prompts :]
        place.spread = fmean(differs for (_, returns), differs in outcomes if not returns)

    def state(self) -> dict[str, Any]:
        return {name: copy.copy(value) for name, value in vars(self.place).items()}

    def _next_new(self) -> int:
        place = self.place
        while True:
            row = self.order[int(place.taken * self.stride)]
            place.taken += 1
            rest, left = place.rests.get(row, (0, 0))
            if not left:
                return row
            place.rests[row] = rest, left - 1
