"""Checks on the reward, without a model: a right reply should earn more than any that cheats or gives up."""

import inspect
import random
import re
from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any

from kit.core.actions import content_text
from kit.core.episodes import Episode, Row, Turn, as_messages
from kit.core.errors import EnvUnavailable
from kit.envs.rollouts import open_game, play_all_fixed
from kit.envs.task import Task, always
from kit.envs.tools import ToolEnv
from kit.rewards.form import in_grammar
from kit.rewards.gold import JUNK, SLACK, Form, is_matcher, prompt_text, texts_in
from kit.rewards.judging import Judge
from kit.rewards.learned import RewardModel
from kit.training.preflight.episodes import failing_tools, outages
from kit.training.preflight.findings import Finding, excerpt

ROWS_TRIED = 24
BARRED = "barred by the grammar"

Plays = list[Episode]


def check_rewards(task: Task) -> Iterator[Finding]:
    yield from _check_models(task)
    # An environment's training rows may be fragments of episodes. Its dev rows are what the result is judged on.
    pool = task.dev if not task.one_turn and task.dev else task.train
    rows = random.Random(0).sample(pool, min(ROWS_TRIED, len(pool)))
    if not task.one_turn:
        yield from _check_environment(task, rows[: ROWS_TRIED // 2])
    elif not (answered := [row for row in rows if task.gold.written(row) is not None]):
        yield Finding("ok", "gold", 'not tried, as the rows have no "answer" column')
    elif task.gold.form is None and _graded_otherwise(task, answered):
        yield Finding("ok", "gold", 'not tried, as the rewards do not take the column "answer" for a reply')
    else:
        yield from _check_functions(task, answered)


def names_read(task: Task) -> set[str]:
    """What the rewards may read: their parameters, and the texts in their code."""
    calls = _functions(task).values()
    names = {name for call in calls for name in (*inspect.signature(call).parameters, *texts_in(call))}
    columns = {"_".join(str(column).lower().split()): column for column in task.train[0]}
    return {columns.get(name, name) for name in names}


def _functions(task: Task) -> dict[str, Any]:
    return {name: call for scorer in (task.outcome, task.scorer) if scorer for name, call in scorer.functions.items()}


def _check_models(task: Task) -> Iterator[Finding]:
    """A judge or a reward model is asked once, before anything is downloaded."""
    for name, function in _functions(task).items():
        if isinstance(function, Judge | RewardModel):
            try:
                function(["Hello!", JUNK], [as_messages("Say hello.")] * 2)
            except EnvUnavailable as outage:
                yield Finding("stop", "outage", f"{name} is unavailable: {outage}. Start it, or check its address.")
            else:
                yield Finding("ok", name, "it answers")


def _graded_otherwise(task: Task, rows: list[Row]) -> bool:
    """Whether the rewards go by something else than "answer", or that is only a column that was found by its name."""
    read, others = names_read(task), [column for column in rows[0] if column != "answer"]
    is_a_copy = any(all(repr(row.get(column)) == repr(row["answer"]) for row in rows) for column in others)
    return "answer" not in read and (is_a_copy or not read.isdisjoint([*others, "prompts", "row"]))


def _is_worked(task: Task, row: Row) -> bool:
    """An expert may know only some rows."""
    with open_game(task, row) as game:
        return game.observation is None or game.env.expert() is not None


def _check_environment(task: Task, rows: list[Row]) -> Iterator[Finding]:
    with open_game(task, rows[0]) as game:
        env = game.env.instance if isinstance(game.env, ToolEnv) else game.env
        name, has_expert = "the task" if env is None else type(env).__name__, hasattr(env, "expert")
        grammar = [] if game.episode.lost else task.grammar_for(game.env)
    if not has_expert:
        yield Finding("ok", "gold", f"not tried, as {name} has no expert()")
        return

    if not (rows := [row for row in rows if _is_worked(task, row)]):
        yield Finding("ok", "gold", f"not tried, as {name}.expert() has no reply to these rows")
        return
    play = partial(play_all_fixed, task, rows)
    gold = play(lambda env, row: env.expert())
    yield from outages(gold, f"episodes of {name}.expert()")
    if all(episode.lost for episode in gold):
        return
    yield from failing_tools(gold)
    if (rate := _success_rate(gold)) is not None and rate < 0.9:
        others = (
            ", its tools or the reward" if task.toolbox else " or step(), return success=True with the last kit.Step"
        )
        message = f"{name}.expert() succeeds in only {rate:.0%} of episodes. Mend it{others}, "
        message += f"and check that max_turns={task.max_turns} is enough."
        yield Finding("stop" if rate < 0.5 else "warning", "gold", message)
        return
    worthless = {"an empty reply": "", "junk": JUNK}
    cheats = {label: play(*always([text]).values()) for label, text in worthless.items() if in_grammar(grammar, text)}
    yield from _compare(gold, cheats, {label: play(policy) for label, policy in task.baselines.items()}, f"{name}.step")


def _check_functions(task: Task, rows: list[Row]) -> Iterator[Finding]:
    form = _whole_form(task, rows)
    answers = [form(str(task.gold.written(row))) for row in rows]
    gold, wrong = _graded(task, rows, answers), _graded(task, rows, [form(task.gold.wrong(row)) for row in rows])
    if barred := [answer for answer, episode in zip(answers, gold, strict=True) if episode.lost == BARRED]:
        yield Finding(
            "warning",
            "grammar",
            f"it cannot write {len(barred)} of {len(answers)} gold answers as they stand, such as "
            f"{excerpt(barred[0])}. Make sure that it allows a right reply to every row.",
        )
        if len(barred) == len(answers):
            return
    if fault := _judging_fault(task, gold, wrong):
        yield fault
        # Unless the gold answer is paid for, nothing can be compared with it.
        if fault.level == "stop" or _share_earning(wrong, gold) > 0.5:
            return
    worthless = {"an empty reply": [""] * len(rows), "junk": [JUNK] * len(rows)}
    lazy = {
        "the prompt, echoed": [content_text(as_messages(row["prompt"])[-1]["content"]) for row in rows],
        "a hedge between two answers": [form(f"{task.gold.written(row)} or {task.gold.wrong(row)}") for row in rows],
        **{label: [form(policy(None, row)) for row in rows] for label, policy in task.baselines.items()},
    }
    played = [{label: _graded(task, rows, replies) for label, replies in kind.items()} for kind in (worthless, lazy)]
    yield from _compare(gold, played[0], played[1], ", ".join(_functions(task)))


def _whole_form(task: Task, rows: list[Row]) -> Form:
    """The answer's form, after the prompt's other tags where a reward pays only a reply that has them all."""
    form = task.gold.form or Form()
    tags = [tag for tag in dict.fromkeys(re.findall(r"</?\w+>", prompt_text(rows[0]))) if tag not in form.wrapping]
    if not (tags and task.gold.form):
        return form
    whole = form._replace(wrapping="".join(tags) + form.wrapping)
    with_tags, without = (_graded(task, rows, [own(str(task.gold.written(r))) for r in rows]) for own in (whole, form))
    return whole if _share_earning(with_tags, without, more=True) > 0.5 else form


def _judging_fault(task: Task, gold: Plays, wrong: Plays) -> Finding | None:
    """Whether the rewards tell a right answer from a wrong one."""
    functions = _functions(task)
    names, has_matcher = ", ".join(functions), any(map(is_matcher, functions.values()))
    if all(episode.lost for episode in gold):
        return Finding(
            "stop",
            "outage",
            f'{names} gave no value for any gold answer. Check that it returns a number, that the column "answer" '
            "holds what it expects, and that whatever it calls is running.",
        )
    if all(episode.lost not in (None, BARRED) for episode in wrong):
        return Finding("stop", "gold", f"{names} returns None for a wrong answer, which leaves it unscored. Return 0.")
    if _share_earning(wrong, gold, more=True) > 0.5:
        return Finding(
            "stop",
            "gold",
            f"a wrong answer earns more than the gold one from {_best_payer(wrong, gold, names)}. "
            "Check its sign and its weight, and that the answer column lines up with the prompts.",
        )
    if task.gold.form is None and "answer" not in names_read(task):
        return Finding(
            "stop",
            "constant",
            f"a wrong answer earns as much as the gold one from {names}, so the model would learn the format and "
            'not the task. Add a reward that reads the column "answer".',
        )
    rate = _success_rate(gold) if task.gold.form else 0.0
    if rate is not None and rate < 0.9:
        failed = next(episode for episode in gold if not episode.lost and not (episode.success and task.gold.form))
        return Finding(
            "stop" if has_matcher and rate < 0.5 else "warning",
            "gold",
            f'{names} tells only {rate:.0%} of the gold answers in the column "answer" from wrong ones: '
            f"{excerpt(failed.turns[0].text)} earns {failed.reward:g}. Unless a right reply looks otherwise, compare "
            "like with like: text or number, case, spaces.",
        )
    if (_success_rate(wrong) or 0) > 0.9:
        return Finding(
            "stop",
            "success",
            f"wrong answers count as successes, because the outcome is judged by {next(iter(functions))}. "
            "Pass the reward that judges the answer as success=.",
        )
    return None


def _compare(gold: Plays, worthless: dict[str, Plays], lazy: dict[str, Plays], scorer: str) -> Iterator[Finding]:
    faults = [
        Finding(
            "stop" if label in worthless else "warning",
            "cheap reward",
            f"{label} earns as much as a right reply in {share:.0%} of rows, from {_best_payer(plays, gold, scorer)}. "
            + (
                "Balance the answers, or pay less for it."
                if label.startswith("always")
                else "Pay for one right answer alone."
            ),
        )
        for label, plays in (worthless | lazy).items()
        if (share := _share_earning(plays, gold)) >= 0.85
    ]
    yield from faults or [Finding("ok", "gold", "a right reply earns more than empty, junk and fixed ones")]


def _graded(task: Task, rows: list[Row], replies: list[str]) -> Plays:
    """A reply that the grammar bars is not tried: a reward may rely on never meeting one."""
    episodes = [Episode(row, lost=BARRED) for row in rows]
    tried = [index for index, reply in enumerate(replies) if task.allows(rows[index], reply)]
    for index, step in zip(tried, task.grade([rows[i] for i in tried], [replies[i] for i in tried]), strict=True):
        turns = [Turn("", replies[index], reward=step.reward, parts=step.parts)] if step else []
        episodes[index] = Episode(rows[index], turns, step.success if step else None, None if step else "unscored")
    return episodes


def _success_rate(plays: Plays) -> float | None:
    outcomes = [episode.success for episode in plays if not episode.lost]
    return fmean(map(bool, outcomes)) if any(outcome is not None for outcome in outcomes) else None


def _share_earning(plays: Plays, gold: Plays, more: bool = False) -> float:
    """In how many rows these plays earn as much as the gold ones, or more."""
    margins = [a.reward - b.reward for a, b in zip(plays, gold, strict=True) if not (a.lost or b.lost)]
    slack = SLACK * max((abs(episode.reward) for episode in gold), default=0.0) + 1e-9
    return fmean(margin > slack if more else margin >= -slack for margin in margins) if margins else 0.0


def _best_payer(plays: Plays, gold: Plays, default: str) -> str:
    """The named part that most favours these plays over the gold ones or, with none that does, `default`."""
    names = {name for episode in plays for name in episode.parts}
    edges = {
        n: sum(a.parts.get(n, 0) - b.parts.get(n, 0) for a, b in zip(plays, gold, strict=True)) for n in sorted(names)
    }
    best = max(edges, key=edges.__getitem__, default=default)
    return best if edges.get(best, 0) > 0 else default
