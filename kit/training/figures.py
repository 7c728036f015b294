"""From scored episodes to the figures of `held_out`, which `docs/evaluation.md` defines."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from statistics import fmean
from typing import Any

from kit.core.actions import visible_text
from kit.core.episodes import Record
from kit.envs.identity import digest
from kit.rewards import exact_match, numeric_match
from kit.rewards.gold import accepted
from kit.training.intervals import Scores, paired_interval

# The episodes of "base", "trained" and, after a supervised stage, "warm", on the same rows in the same order.
Stages = dict[str, list[Record]]
Figures = dict[str, Any]

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def measure(records: Sequence[Record]) -> str:
    """What these episodes are judged by: "success" where that is known, and otherwise "reward"."""
    return "success" if all(record["success"] is not None for record in records if not record["lost"]) else "reward"


def scores(records: Sequence[Record], field: str | None = None) -> list[float | None]:
    """One score an episode, by default by `measure`."""
    field = field or measure(records)
    return [None if record["lost"] else float(record[field] or 0) for record in records]


def mean(values: Scores) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def mean_of(records: Sequence[Record], field: str | None = None) -> float | None:
    return mean(scores(records, field))


def as_played(problems: Sequence[str], *stages: Sequence[Record]) -> list[str]:
    """The problems, with those joined that an environment opened alike and that no greedy episode told apart.

    Rows that differ by a seed may still be one problem. Where their episodes part, a hidden state makes them several.
    """
    by_opening = defaultdict(list)
    for place, records in enumerate(zip(*stages, strict=True)):
        if all(record["turns"] and not record["lost"] for record in records):
            played = [(record["reward"], [turn["observation"] for turn in record["turns"]]) for record in records]
            by_opening[digest(records[0]["turns"][0]["observation"])].append((problems[place], digest(played)))
    joined: dict[str, str] = {}
    for (first, course), *others in by_opening.values():
        if others and all(own == course for _, own in others):
            joined |= {problem: joined.get(first, first) for problem, _ in others}
    return [joined.get(problem, problem) for problem in problems]


def compare(stages: Stages, problems: Sequence[Hashable]) -> Figures:
    """Means are over the rows that were scored at every stage. Intervals allow for the other rows too."""
    everything = [record for records in stages.values() for record in records]
    known = measure(everything) == "success"
    counted = [n for n in range(len(problems)) if not any(records[n]["lost"] for records in stages.values())]
    scored = _taking(stages, counted)

    def means(value: Callable[[Record], float]) -> Figures:
        return {stage: mean([value(record) for record in records]) for stage, records in scored.items()}

    success = _gain(stages, problems, lambda record: record["success"])
    result: Figures = {"n": len(counted), "problems": len({problems[n] for n in counted})}
    result |= success if known else dict.fromkeys(success)
    parts = sorted({name for record in everything for name in record["parts"]})
    return result | {
        "reward": _gain(stages, problems, lambda record: record["reward"]),
        "parts": {name: _gain(stages, problems, _part(name)) for name in parts},
        "unscored": {stage: sum(bool(record["lost"]) for record in records) for stage, records in stages.items()},
        "crashed": {stage: sum("failure" in record for record in records) for stage, records in stages.items()},
        "cut_off": means(lambda record: bool(record.get("cut_off"))),
        "tokens": means(lambda record: record["tokens"]),
        "turns": means(lambda record: len(record["turns"])),
    }


def sources_of_gain(base: list[Record], trained: list[Record], problems: Sequence[Hashable]) -> Figures:
    """What remains of the gain once length is set aside, and how much of that is only the answer's form."""
    whole = [n for n, record in enumerate(base) if not record.get("cut_off")]
    own = compare(_taking({"base": base, "trained": trained}, whole), [problems[n] for n in whole])
    finished = {key: own[key] for key in ("n", "base", "trained", "gain_ci")}
    if measure(base + trained) == "reward":
        unknown = dict.fromkeys(("base", "trained", "gain_ci"))
        return {"finished": finished | unknown | {"reward": own["reward"]}, "reformatted": None}
    fixed = [(base[n], trained[n]) for n in whole if scores([base[n], trained[n]]) == [0, 1]]
    return {"finished": finished, "reformatted": sum(_is_reformatted(*pair) for pair in fixed)}


def by_slice(base: list[Record], trained: list[Record], column: str, field: str) -> dict[str, Figures]:
    slices = defaultdict(list)
    for before, after in zip(base, trained, strict=True):
        if not (before["lost"] or after["lost"]):
            slices[str(before["row"].get(column))].append(scores([before, after], field))
    return {
        value: {"n": len(pairs), "base": mean([b for b, _ in pairs]), "trained": mean([a for _, a in pairs])}
        for value, pairs in sorted(slices.items())
    }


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


def _gain(stages: Stages, problems: Sequence[Hashable], value: Callable[[Record], Any]) -> Figures:
    """`gain_ci` is what GRPO added. After a supervised stage, `total_gain_ci` is what both did."""
    values = {stage: [None if r["lost"] else float(value(r) or 0) for r in own] for stage, own in stages.items()}
    counted = [row for row in zip(*values.values(), strict=True) if None not in row]
    result: Figures = dict.fromkeys(("base", "warm", "trained"))
    result |= {stage: mean([row[place] for row in counted]) for place, stage in enumerate(values)}
    result["gain_ci"] = paired_interval(values.get("warm", values["base"]), values["trained"], problems)
    if "warm" in values:
        result["total_gain_ci"] = paired_interval(values["base"], values["trained"], problems)
    return result


def _part(name: str) -> Callable[[Record], float]:
    return lambda record: record["parts"].get(name, 0.0)


def _taking(stages: Stages, places: list[int]) -> Stages:
    return {stage: [records[n] for n in places] for stage, records in stages.items()}


def _is_reformatted(before: Record, after: Record) -> bool:
    """The reward may not read the answer at all, so the trained reply must still hold it."""
    answers = accepted(after["row"].get("answer"), objects=True)
    reply = after["turns"][-1]["reply"].casefold() if after["turns"] else ""
    kept = _states_the_answer(after) or any(str(answer).casefold() in reply for answer in answers)
    return kept and _states_the_answer(before)


def _states_the_answer(record: Record) -> bool:
    """Whether a lenient reader finds the row's answer: as the whole or the marked answer, or as the last number."""
    if not record["turns"]:
        return False
    text, answer = visible_text(record["turns"][-1]["reply"]), [record["row"].get("answer")]
    numbers = _NUMBER.findall(text)
    return bool(exact_match([text], answer)[0] or (numbers and numeric_match([numbers[-1].rstrip(",")], answer)[0]))
