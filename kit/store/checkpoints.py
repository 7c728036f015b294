"""Checkpoints: whole or absent, verified before use, and pruned only once a newer one is safe."""

import json
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from kit.core.errors import KitError, say
from kit.store.folder import file_digest, replacing

STATE, MANIFEST = "state.pt", "manifest.json"
# One to resume from, and one in case that is damaged.
KEPT = 2
SAVE_STEPS, SAVE_SECONDS, SAVE_SHARE = 10, 60, 0.03


class Pace:
    """How often to save: every few steps, or every minute, but within a small share of the time."""

    def __init__(self, step: int) -> None:
        self.step, self._at, self._seconds = step, time.perf_counter(), 0.0

    def is_due(self, step: int) -> bool:
        waited = time.perf_counter() - self._at
        return (step - self.step >= SAVE_STEPS or waited >= SAVE_SECONDS) and self._seconds <= SAVE_SHARE * waited

    @contextmanager
    def saving(self, step: int) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.step, self._at = step, time.perf_counter()
        self._seconds = self._at - started


def save(run: Path, step: int, state: dict[str, Any], keep: int = KEPT) -> None:
    try:
        with replacing(run / "checkpoints" / f"step-{step:06d}") as scratch:
            scratch.mkdir()
            with (scratch / STATE).open("wb") as file:
                torch.save(state, file)
            (scratch / MANIFEST).write_text(json.dumps({STATE: file_digest(scratch / STATE)}))
    except (OSError, RuntimeError) as error:
        raise KitError(
            f"Could not write the checkpoint of step {step} in {run} ({error}). Earlier ones are whole: "
            "free some disk space, and train again to resume."
        ) from error
    for old in _all(run)[keep:]:
        shutil.rmtree(old)


def latest(run: Path) -> dict[str, Any] | None:
    """The newest sound checkpoint's state."""
    found = _all(run)
    for index, folder in enumerate(found):
        if _is_sound(folder):
            for damaged in found[:index]:
                shutil.rmtree(damaged)
            return torch.load(folder / STATE, map_location="cpu", weights_only=True)
        say(f"The checkpoint {folder.name} is damaged, and is passed over.")
    if found:
        raise KitError(f"Every checkpoint in {run} is damaged. Restore one, or delete checkpoints/ to start again.")
    return None


def _all(run: Path) -> list[Path]:
    return sorted((run / "checkpoints").glob("step-*"), reverse=True)


def _is_sound(folder: Path) -> bool:
    try:
        return json.loads((folder / MANIFEST).read_text())[STATE] == file_digest(folder / STATE)
    except (OSError, ValueError, KeyError, TypeError):
        return False
