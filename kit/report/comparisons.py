"""Stored episodes side by side: before and after training, or the best and a worse rollout of a group."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

from kit.core.episodes import Record

FIXED, BROKEN, UNSOLVED, SOLVED = "Fixed by training", "Broken by training", "Still failed", "Solved all along"
HIGHER, LOWER = "Higher reward", "Lower reward"
GUIDED = "Guided"


@dataclass(frozen=True)
class Comparison:
    label: str
    outcome: str
    # Episodes on one row, by title.
    sides: dict[str, Record]
    # What it is ranked by: after training, or of both rollouts.
    rewards: tuple[float, ...]
    step: int | None = None

    @property
    def row(self) -> dict[str, Any]:
        return next(iter(self.sides.values()))["row"]


def before_and_after(base: list[Record], trained: list[Record]) -> list[Comparison]:
    """The held-out rows, those whose outcome changed first. A run that has not finished has only their first half."""
    found = []
    for number, before in enumerate(base):
        sides = {"Before training": before} | ({"After training": trained[number]} if trained else {})
        after = trained[number] if trained else before
        if before["lost"] or after["lost"]:
            outcome = "Not scored"
        elif not trained:
            outcome = {True: "Solved", False: "Failed", None: "Scored"}[before["success"]]
        elif after["success"] is not None:
            outcome = [[UNSOLVED, FIXED], [BROKEN, SOLVED]][bool(before["success"])][after["success"]]
        elif after["reward"] == before["reward"]:
            outcome = "Same reward"
        else:
            outcome = HIGHER if after["reward"] > before["reward"] else LOWER
        found.append(Comparison(f"Test row {number + 1}", outcome, sides, (after["reward"],)))
    return sorted(found, key=lambda comparison: comparison.outcome not in (FIXED, BROKEN, HIGHER, LOWER))


def within_groups(logged: list[Record]) -> list[Comparison]:
    """Each logged rollout beside the best of its group, in the order of the steps."""
    found = []
    for (step, _), group in groupby(logged, lambda record: (record["step"], record.get("group"))):
        records = sorted(group, key=lambda record: (bool(record["lost"]), -record["reward"]))
        # The expert's episode is no rollout of the model's, and may be the only one logged of its group.
        for record in (record for record in records if record.get("guided")):
            found.append(Comparison(f"Step {step}", GUIDED, {"The expert": record}, (record["reward"],), step))
        best, *others = [record for record in records if not record.get("guided")]
        for other in others:
            sides = {"Best rollout": best, "Worst rollout" if other is others[-1] else "Another rollout": other}
            outcome = _outcome_of_pair(best, other)
            found.append(Comparison(f"Step {step}", outcome, sides, (best["reward"], other["reward"]), step))
    return found


def verdict(record: Record) -> str:
    if record["lost"]:
        return f"not scored: {record['lost']}"
    if record.get("guided"):
        return "guided, and counted in no success figure"
    return {True: "succeeds", False: "fails", None: f"reward {record['reward']:+.2f}"}[record["success"]]


def _outcome_of_pair(best: Record, other: Record) -> str:
    if other["lost"]:
        return "Not scored"
    if best["success"] is None and other["success"] is None:
        return "Same reward" if best["reward"] == other["reward"] else "Rewards differ"
    return ("Both fail", "One succeeds", "Both succeed")[bool(best["success"]) + bool(other["success"])]
