"""How a run shows itself while it trains."""

from typing import Any

from tqdm.auto import tqdm

from kit.errors import say
from kit.runs.folder import RunFolder


class Watcher:
    def __init__(self, total_steps: int, step: int) -> None:
        self._bar = tqdm(desc="GRPO", total=total_steps, initial=step, unit="step")

    def step(self, row: dict[str, Any], best: dict[str, Any], worst: dict[str, Any]) -> None:
        self._bar.set_postfix(reward=f"{row['reward']:.2f}", success=f"{row['success']:.0%}", refresh=False)
        self._bar.update()

    def dev(self, step: int, success: float) -> None:
        """The supervisor says it in words; a bar has no place for it."""

    def warn(self, text: str) -> None:
        say(text)

    def close(self) -> None:
        self._bar.close()


def watch(folder: RunFolder, total_steps: int, step: int, history: list[dict[str, Any]]) -> Watcher:
    return Watcher(total_steps, step)
