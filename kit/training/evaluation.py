"""Scoring on held-out rows, by the true outcome, and comparing two scorings of the same rows."""

import math
from collections import defaultdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from kit.core.episodes import Record, Row
from kit.core.errors import KitError
from kit.envs.rollouts import play_all_fixed, roll_out
from kit.envs.task import FixedPolicy, Task, always, commonest

if TYPE_CHECKING:
    from kit.engine.policy import Policy

EPISODES_AT_ONCE = 64


def score(
    policy: "Policy", task: Task, rows: list[Row], label: str, *, samples: int = 0, grammar: bool = True
) -> list[Record]:
    """One greedy episode a row; or, row after row, `samples` episodes at temperature 1."""
    decoding = policy.decoding(task.max_new_tokens, task.grammar if grammar else None, temperature=float(samples > 0))
    rows = [row for row in rows for _ in range(samples or 1)]
    records: list[Record] = []
    if not rows:
        return records
    policy.sampler.forget()
    with tqdm(total=len(rows), desc=label, unit="episode", leave=False) as bar:
        for start in range(0, len(rows), EPISODES_AT_ONCE):
            episodes = roll_out(policy, task, rows[start : start + EPISODES_AT_ONCE], decoding, f"evaluation {start}")
            records += [episode.record() for episode in episodes]
            bar.update(len(episodes))
    if all(record["lost"] for record in records):
        raise KitError(f"No held-out episode could be scored: {records[0]['lost']}. Mend that, and run again.")
    return records


def mean_of(records: list[Record], field: str = "success") -> float | None:
    values = [record[field] or 0 for record in records if not record["lost"]]
    return fmean(values) if values else None


def held_out(task: Task, base: list[Record], warm: list[Record], trained: list[Record]) -> dict[str, Any]:
    """The comparison, beside the best of the task's fixed policies on the same rows."""
    policies = dict(task.baselines)
    if task.one_turn:
        # A bare gold answer may lack the wrapping that the reward asks for. The model's own favourites have it.
        policies |= always(commonest(turn["reply"] for record in trained for turn in record["turns"]))
    rates = {name: _success_of(policy, task) for name, policy in policies.items() if task.test}
    # A policy whose every episode was lost to an outage has no rate.
    best = max((name for name in rates if rates[name] is not None), key=lambda name: rates[name] or 0.0, default=None)
    return compare(base, warm, trained) | {"constant": rates[best] if best else None, "constant_policy": best}


def _success_of(policy: FixedPolicy, task: Task) -> float | None:
    if not task.one_turn:
        return mean_of([episode.record() for episode in play_all_fixed(task, task.test, policy)])
    try:
        steps = task.grade(task.test, [policy(None, row) for row in task.test])
    except KitError:
        # A reward that relies on its grammar may refuse a bare answer, which then was no policy to beat.
        return 0.0
    return fmean(outcomes) if (outcomes := [bool(step.success) for step in steps if step]) else None


def compare(base: list[Record], warm: list[Record], trained: list[Record]) -> dict[str, Any]:
    """Success rates over the rows that were scored every time, and what GRPO added."""
    rows = [three for three in zip(base, warm or base, trained, strict=True) if not any(r["lost"] for r in three)]
    before, start, after = ([three[index] for three in rows] for index in range(3))
    return {
        "n": len(rows),
        "base": mean_of(before),
        "warm": mean_of(start) if warm else None,
        "trained": mean_of(after),
        "gain_ci": paired_interval([r["success"] for r in start], [r["success"] for r in after]) if rows else None,
        "tokens": {"base": mean_of(before, "tokens"), "trained": mean_of(after, "tokens")},
        "turns": {
            name: fmean(len(record["turns"]) for record in records) if records else None
            for name, records in (("base", before), ("trained", after))
        },
    }


def paired_interval(before: list[bool], after: list[bool]) -> list[float]:
    """Agresti and Min's 95% interval for a difference of paired proportions. It has width even when all rows agree."""
    won = sum(b and not a for a, b in zip(before, after, strict=True)) + 0.5
    lost = sum(a and not b for a, b in zip(before, after, strict=True)) + 0.5
    count = len(before) + 2
    centre, margin = (won - lost) / count, 1.96 * math.sqrt(won + lost - (won - lost) ** 2 / count) / count
    return [max(-1.0, centre - margin), min(1.0, centre + margin)]


def pass_at(records: list[Record], samples: int) -> dict[str, float]:
    """The unbiased pass@k, for k = 1, 2, 4 and so on up to `samples`."""
    groups = [
        [r for r in records[start : start + samples] if not r["lost"]] for start in range(0, len(records), samples)
    ]
    counts = [(len(group), sum(not r["success"] for r in group)) for group in groups]
    return {
        str(k): fmean(rates)
        for k in sorted({2**power for power in range(samples.bit_length())} | {samples})
        if (rates := [1 - math.comb(wrong, k) / math.comb(tried, k) for tried, wrong in counts if tried >= k])
    }


def by_slice(base: list[Record], trained: list[Record], column: str) -> dict[str, dict[str, Any]]:
    slices: dict[str, list[tuple[Record, Record]]] = defaultdict(list)
    for before, after in zip(base, trained, strict=True):
        slices[str(before["row"].get(column))].append((before, after))
    results = {value: compare([b for b, _ in pairs], [], [a for _, a in pairs]) for value, pairs in slices.items()}
    return {value: {key: results[value][key] for key in ("n", "base", "trained")} for value in sorted(results)}
