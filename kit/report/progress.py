"""How a run shows itself while it trains. In a notebook the dashboard takes the bar's place."""

from typing import Any, Protocol

from tqdm import tqdm

from kit.core.episodes import Record
from kit.core.errors import say


class Watcher(Protocol):
    """`close` may be called twice, and the last `dev` comes after it."""

    def step(self, row: dict[str, Any], best: Record, worst: Record) -> None: ...

    def dev(self, step: int, score: float) -> None: ...

    def warn(self, text: str) -> None: ...

    def close(self) -> None: ...


class Bar:
    def __init__(self, total_steps: int, step: int) -> None:
        self._bar = tqdm(desc="GRPO", total=total_steps, initial=step, unit="step")

    def step(self, row: dict[str, Any], best: Record, worst: Record) -> None:
        success = "" if row.get("success") is None else f", success={row['success']:.0%}"
        self._bar.set_postfix_str(f"reward={row['reward']:.2f}{success}", refresh=False)
        self._bar.update()

    def dev(self, step: int, score: float) -> None:
        """The loop says it in words; a bar has no place for it."""

    def warn(self, text: str) -> None:
        say(text)

    def close(self) -> None:
        self._bar.close()
