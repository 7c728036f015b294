"""Which rows a run trains on next."""

import random
from typing import Any

from kit.core.episodes import Row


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
