"""Runs set beside each other, on the test problems that they share."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass
from typing import Any

from kit.core.episodes import Record
from kit.core.errors import KitError
from kit.data import problem_ids, row_key
from kit.report.result import judged_by, result_of
from kit.store.folder import RunFolder
from kit.training.figures import as_played, mean, scores
from kit.training.intervals import paired_interval


@dataclass(frozen=True)
class Tested:
    """A finished run's test episodes, under keys by which another run's are paired with them."""

    name: str
    info: dict[str, Any]
    episodes: dict[str, Record]

    @classmethod
    def of(cls, folder: RunFolder) -> "Tested | None":
        info = folder.info()
        if info["status"] != "finished" or not result_of(info):
            return None
        seen: Counter[str] = Counter()
        episodes = {}
        for record in folder.read("evals/trained.jsonl"):
            row = record["row"]
            # A row such as {"seed": 7} is another problem in another environment.
            key = json.dumps([row_key(row), row.get("answer"), "prompt" in row or info["task"]["name"]])
            seen[key] += 1
            episodes[f"{key} {seen[key]}"] = record
        return cls(folder.path.name, info, episodes)

    @property
    def judged_by(self) -> str:
        return judged_by(self.info["held_out"])

    def scores(self, keys: list[str], field: str) -> list[float | None]:
        return scores([self.episodes[key] for key in keys], field)

    def problems(self, keys: list[str], *others: "Tested") -> list[str]:
        records = [self.episodes[key] for key in keys]
        problems = problem_ids([record["row"] for record in records], by=self.info["task"].get("split_by"))
        if self.info["held_out"].get("sampled"):
            return problems
        return as_played(problems, records, *([other.episodes[key] for key in keys] for other in others))

    def digest(self) -> str:
        """Of all the test rows together, so that it reveals none."""
        return hashlib.sha256("\n".join(sorted(self.episodes)).encode()).hexdigest()


def compare(this: Tested, other: Tested, keys: list[str] | None = None) -> dict[str, Any]:
    """`keys` narrows the comparison to those episodes."""
    field = _measure(this, other)
    if field is None:
        raise KitError(
            f"{this.name} and {other.name} have no measure in common: success is not known for both, and their rewards "
            "differ or only rank. Give a task success=, and score both with run.evaluate(task=task)."
        )
    keys = [key for key in keys or this.episodes if key in other.episodes]
    own, others, problems = this.scores(keys, field), other.scores(keys, field), this.problems(keys, other)
    counted = [n for n in range(len(keys)) if own[n] is not None and others[n] is not None]
    if not counted:
        raise KitError(
            f"{this.name} and {other.name} have no scored test problem in common, so their figures cannot be compared. "
            "Score both on the same rows with run.evaluate(task=task)."
        )
    return {
        "measure": field,
        "n": len(counted),
        "problems": len({problems[n] for n in counted}),
        "unscored": len(keys) - len(counted),
        "trained": mean([own[n] for n in counted]),
        "other": mean([others[n] for n in counted]),
        "gain_ci": paired_interval(others, own, problems),
    }


def beside_the_first(runs: list[Tested | None]) -> list[dict[str, Any] | None]:
    """Each run against the first, all on the same problems and by the same measure. None where one cannot be."""
    first = runs[0]
    if first is None or first.judged_by == "judge":
        return [None] * len(runs)
    keys, alike = list(first.episodes), []
    for run in runs:
        shared = [key for key in keys if key in run.episodes] if run and _measure(run, first) == first.judged_by else []
        alike.append(run if shared else None)
        keys = shared or keys
    return [compare(run, first, keys) if run else None for run in alike]


def _measure(this: Tested, other: Tested) -> str | None:
    if this.judged_by == other.judged_by == "success":
        return "success"
    same_rewards = this.info["identity"].get("rewards") == other.info["identity"].get("rewards")
    return "reward" if same_rewards and "judge" not in (this.judged_by, other.judged_by) else None
