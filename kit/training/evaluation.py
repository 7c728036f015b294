"""Playing held-out rows, choosing among checkpoints, and the result of a run."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tqdm.auto import tqdm

from kit.core.episodes import Record, Row, as_messages
from kit.core.errors import KitError, say
from kit.data import problem_ids, row_key
from kit.envs.grading import FAILURE
from kit.envs.rollouts import play_all_fixed, roll_out
from kit.envs.task import FixedPolicy, Task, always, commonest
from kit.training.figures import Figures, Stages, as_played, compare, mean, mean_of, measure, scores, sources_of_gain
from kit.training.intervals import Scores, paired_interval

if TYPE_CHECKING:
    from kit.engine.policy import Policy

__all__ = ["choose", "describe", "held_out", "mean_of", "measure", "play", "score", "scores"]

EPISODES_AT_ONCE = 256


def play(
    policy: "Policy", task: Task, rows: list[Row], label: str, *, sampled: bool = False, grammar: bool = True
) -> list[Record]:
    """One episode a row: greedy, or at temperature 1 with draws that depend only on the row's place."""
    decoding = policy.decoding(task.max_new_tokens, task.grammar if grammar else None, temperature=float(sampled))
    records: list[Record] = []
    policy.sampler.forget()
    with tqdm(total=len(rows), desc=label, unit="episode", leave=False) as bar:
        for start in range(0, len(rows), EPISODES_AT_ONCE):
            episodes = roll_out(policy, task, rows[start : start + EPISODES_AT_ONCE], decoding, f"evaluation {start}")
            records += [episode.record() for episode in episodes]
            bar.update(len(episodes))
    return records


def score(
    policy: "Policy", task: Task, rows: list[Row], label: str, *, samples: int = 0, grammar: bool = True
) -> list[Record]:
    """One episode a row; or, row after row, `samples` sampled ones."""
    rows = [row for row in rows for _ in range(samples or 1)]
    if not rows:
        return []
    records = play(policy, task, rows, label, sampled=samples > 0 or has_one_prompt(rows), grammar=grammar)
    if all(record["lost"] for record in records):
        raise KitError(f"No held-out episode could be scored: {records[0]['lost']}. Mend that, and run again.")
    return _on_equal_terms(task, {"": records})[""]


def has_one_prompt(rows: list[Row]) -> bool:
    """Greedy decoding would then give one completion, however many rows there are."""

    def asked(row: Row) -> tuple[str, list[Any]]:
        return row_key(row), [m["content"] for m in as_messages(row.get("prompt", "")) if m["role"] == "system"]

    return len(rows) > 1 and all(asked(row) == asked(rows[0]) for row in rows)


def describe(records: list[Record]) -> str:
    lost = [record["lost"] for record in records if record["lost"]]
    text = f"mean reward {mean_of(records, 'reward') or 0:.3g} on {len(records) - len(lost)} episodes"
    if measure(records) == "success":
        text = f"success {mean_of(records) or 0:.1%}, {text}"
    return f"{text}. Another {len(lost)} were not scored: {lost[0]}." if lost else f"{text}."


def choose(dev_scores: Mapping[int, Scores], rows: list[Row], split_by: str | None = None) -> int:
    """The last step, unless the one with the best mean beats it by more than a standard error."""
    means = {step: value for step, own in dev_scores.items() if (value := mean(own)) is not None}
    last = max(dev_scores)
    best = max(means, key=lambda step: (means[step], step), default=last)
    low, high = paired_interval(dev_scores[last], dev_scores[best], problem_ids(rows, by=split_by)) or (0, 0)
    # A choice is no claim. Held to the whole interval, a small dev split would keep a model that lost 20 points.
    return best if (low + high) / 2 > (high - low) / 4 else last


def held_out(policy: "Policy", task: Task, base: list[Record], warm: list[Record], trained: list[Record]) -> Figures:
    """The result. `policy` holds the weights that played `trained`; `warm` is empty without a supervised stage."""
    stages = _on_equal_terms(task, {"base": base} | ({"warm": warm} if warm else {}) | {"trained": trained})
    base, trained = stages["base"], stages["trained"]
    problems, sampled = problem_ids(task.test, by=task.split_by), has_one_prompt(task.test)
    if not sampled:
        problems = as_played(problems, *stages.values())
    result: Figures = compare(stages, problems) | sources_of_gain(base, trained, problems) | {"sampled": sampled}
    judges = _judges(task)
    # A judge only ranks the rollouts of a group, so the mean of its scores says nothing.
    result["parts"] = {name: part for name, part in result["parts"].items() if name not in (*judges, FAILURE)}
    result["judges"] = {name: _preferences(judge, stages, problems) for name, judge in judges.items()}
    field = measure(base + trained)
    name, best = (None, None) if judges and field == "reward" else _best_fixed_policy(task, trained, field)
    result |= {"constant": best if field == "success" else None, "constant_policy": name}
    if field == "reward" and name:
        result["reward"]["constant"] = best
    if task.grammar is not None and task.test:
        result["without_grammar"] = _without_grammar(policy, task, trained, field)
    return result


def _on_equal_terms(task: Task, stages: Stages) -> Stages:
    """Each stage was played apart, but whether success is known, and what a crash earns, must hold for all."""
    scored = [record for own in stages.values() for record in own if not record["lost"]]
    known = task.knows_success([record["success"] for record in scored if "failure" not in record])
    lowest = min((record["reward"] for record in scored), default=0.0)

    def settled(record: Record) -> Record:
        reward = lowest if "failure" in record else record["reward"]
        return record | {"success": bool(record["success"]) if known and not record["lost"] else None, "reward": reward}

    return {stage: list(map(settled, own)) for stage, own in stages.items()}


def _judges(task: Task) -> dict[str, Any]:
    functions = task.scorer.functions if task.scorer else {}
    return {name: function for name, function in functions.items() if hasattr(function, "compare")}


def _preferences(judge: Any, stages: Stages, problems: Sequence[str]) -> Figures:
    """How often the judge prefers the trained model's completion to each earlier one. A tie counts half."""
    *earlier, (_, trained) = stages.items()
    found = {}
    for stage, records in earlier:
        pairs = {n: pair for n, pair in enumerate(zip(records, trained, strict=True)) if all(r["turns"] for r in pair)}
        before, after = ([pair[side]["turns"][-1]["reply"] for pair in pairs.values()] for side in (0, 1))
        verdicts = dict(zip(pairs, judge.compare([records[n]["row"] for n in pairs], before, after), strict=True))
        wins = [verdicts.get(n) for n in range(len(records))]
        margin = paired_interval([None if win is None else 1 - win for win in wins], wins, problems, shares=True)
        interval = margin and [(1 + end) / 2 for end in margin]
        found[stage] = {"win_rate": mean(wins), "ci": interval, "unscored": wins.count(None)}
    return found


def _best_fixed_policy(task: Task, trained: list[Record], field: str) -> tuple[str | None, float | None]:
    policies = dict(task.baselines)
    if task.one_turn:
        # A bare gold answer may lack the wrapping that the reward asks for. The model's own favourites have it.
        policies |= always(commonest(turn["reply"] for record in trained for turn in record["turns"]))
    means = {name: _mean_of_policy(policy, task, field) for name, policy in policies.items() if task.test}
    # A policy whose every episode was lost to an outage has no mean.
    known = [(name, value) for name, value in means.items() if value is not None]
    return max(known, key=lambda entry: entry[1]) if known else (None, None)


def _mean_of_policy(policy: FixedPolicy, task: Task, field: str) -> float | None:
    if not task.one_turn:
        return mean_of([episode.record() for episode in play_all_fixed(task, task.test, policy)], field)
    try:
        steps = task.grade(task.test, [policy(None, row) for row in task.test])
    except KitError:
        # A reward that relies on its grammar may refuse a bare answer, which then was no policy to beat.
        return None
    return mean([float(getattr(step, field) or 0) for step in steps if step])


def _without_grammar(policy: "Policy", task: Task, trained: list[Record], field: str) -> Figures | None:
    """What the exported model gets from a plain `generate`."""
    try:
        free = score(policy, task, task.test, "Without the grammar", grammar=False)
    except KitError as error:
        # Code that relies on the grammar may well crash on a completion that breaks it.
        say(f"The model could not be scored without its grammar. {error}")
        return None
    rates = {"trained": mean_of(free, "success"), "with_grammar": mean_of(trained, "success")}
    unscored = scores(free).count(None)
    return (rates if field == "success" else dict.fromkeys(rates)) | {
        "n": len(free) - unscored,
        "unscored": unscored,
        "reward": mean_of(free, "reward"),
    }
