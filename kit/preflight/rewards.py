"""Checks on the reward, without a model: a right reply should earn more than any that cheats or gives up."""

import random
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from kit.episodes import Episode, Row, Turn
from kit.preflight.findings import Finding
from kit.rewards.gold import gold_reply
from kit.sampling.rollouts import play_fixed
from kit.task import Task

ROWS_TRIED = 24
JUNK = "qzv lorem ipsum !!"
# A user's own reward expects the answer in some wrapping that the kit cannot know. These are the usual ones.
WRAPPINGS = ("{}", "<answer>{}</answer>", "\\boxed{{{}}}", "Answer: {}", "#### {}", '{{"answer": "{}"}}')

Plays = list[Episode]


def check_rewards(task: Task) -> Iterator[Finding]:
    # An environment's training rows may be fragments of episodes. Its dev rows are what the result is judged on.
    pool = task.dev if task.scorer is None and task.dev else task.train
    rows = random.Random(0).sample(pool, min(ROWS_TRIED, len(pool)))
    if task.scorer is None:
        return _check_environment(task, rows[: ROWS_TRIED // 2])
    answered = [row for row in rows if task.gold_reply(row) is not None]
    if not answered:
        return iter([Finding("ok", "gold", 'not tried, as the rows have no "answer" column')])
    return _check_functions(task, answered)


def _check_environment(task: Task, rows: list[Row]) -> Iterator[Finding]:
    env = task.env()
    name, has_expert = type(env).__name__, hasattr(env, "expert")
    getattr(env, "close", lambda: None)()
    if not has_expert:
        yield Finding("ok", "gold", f"not tried, as {name} has no expert()")
        return

    def play(reply: Callable[[Any, Row], str]) -> Plays:
        return [play_fixed(task, row, reply) for row in rows]

    gold = play(lambda env, row: env.expert())
    if (rate := _mean(gold, "success")) is not None and rate < 0.9:
        yield Finding(
            "stop" if rate < 0.5 else "warning",
            "gold",
            f"{name}.expert() succeeds in only {rate:.0%} of episodes. Mend it or step(), return success=True with "
            f"the last kit.Step, and check that max_turns={task.max_turns} is enough.",
        )
        return
    cheats = {"an empty reply": play(lambda env, row: ""), "junk": play(lambda env, row: JUNK)}
    yield from _compare(gold, cheats, {label: play(policy) for label, policy in task.baselines.items()}, f"{name}.step")


def _check_functions(task: Task, rows: list[Row]) -> Iterator[Finding]:
    assert task.scorer is not None
    judge = task.outcome or task.scorer
    first = task.scorer.names[0]
    answers = [str(task.gold_reply(row)) for row in rows]
    others = [next((other for other in answers[i:] + answers if other != own), JUNK) for i, own in enumerate(answers)]
    knows_its_form = gold_reply(task.scorer.functions[first], rows[0]) is not None

    def play(replies: list[str], wrapping: str = "{}") -> Plays:
        return _graded(task, rows, [wrapping.format(reply) for reply in replies])

    def telling(wrapping: str) -> tuple[float, ...]:
        """The reward's own wrapping is the one in which it tells right from wrong, whichever it prefers."""
        right, wrong = (_mean(plays, "success") or 0 for plays in tried[wrapping])
        return abs(right - wrong), right, _mean(tried[wrapping][0]) or 0

    tried = {own: (play(answers, own), play(others, own)) for own in (WRAPPINGS[:1] if knows_its_form else WRAPPINGS)}
    wrapping = max(tried, key=telling)
    gold, wrong = tried[wrapping]
    rate = _mean(gold, "success")
    if rate is None:
        yield Finding("stop", "outage", f"{', '.join(task.scorer.names)} scored no reply. Check what it calls.")
        return
    if _share_earning(wrong, gold, more=True) > 0.5:
        yield Finding(
            "stop",
            "gold",
            f"a wrong answer earns more than the gold one from {_best_payer(wrong, gold, first)}. "
            "Check its sign and its weight, and that the answer column lines up with the prompts.",
        )
        return
    if rate < 0.9:
        failed = next(episode for episode in gold if not episode.lost and not episode.success)
        yield Finding(
            "stop" if knows_its_form and rate < 0.5 else "warning",
            "gold",
            f'{judge.names[0]} gives 1 to only {rate:.0%} of the gold answers in the column "answer": '
            f"{failed.turns[0].text!r:.60} gets {failed.parts.get(first, 0):g}. Compare like with like (text or "
            "number, case, spaces), put the reward that judges the answer first, or pass success=.",
        )
        if rate < 0.5:
            return
    if len(set(answers)) > 1 and _share_earning(wrong, gold) > 0.9:
        yield Finding(
            "stop",
            "constant",
            f"a wrong answer earns as much as the gold one from {', '.join(task.scorer.names)}, so the model would "
            'learn the format and not the task. Add a reward that reads the column "answer".',
        )
        return
    hedges = [f"{own} or {other}" for own, other in zip(answers, others, strict=True)]
    lazy = {
        "the prompt, echoed": play([_last_message(row) for row in rows]),
        "a hedge between two answers": play(hedges, wrapping),
        **{label: play([policy(None, row) for row in rows], wrapping) for label, policy in task.baselines.items()},
    }
    yield from _compare(gold, {"an empty reply": play([""] * len(rows)), "junk": play([JUNK] * len(rows))}, lazy, first)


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
    steps = task.grade(rows, replies)
    return [
        Episode(row, [Turn("", reply, reward=step.reward, parts=step.parts)], bool(step.success))
        if step
        else Episode(row, lost="unscored")
        for row, reply, step in zip(rows, replies, steps, strict=True)
    ]


def _mean(plays: Plays, field: str = "reward") -> float | None:
    values = [getattr(episode, field) for episode in plays if not episode.lost]
    return fmean(values) if values else None


def _share_earning(plays: Plays, gold: Plays, more: bool = False) -> float:
    """In how many rows these plays earn as much as the gold ones, or more."""
    margins = [a.reward - b.reward for a, b in zip(plays, gold, strict=True) if not (a.lost or b.lost)]
    # A length penalty alone should not make one reply the better.
    slack = 0.02 * max((abs(episode.reward) for episode in gold), default=0.0) + 1e-9
    return fmean(margin > slack if more else margin >= -slack for margin in margins) if margins else 0.0


def _best_payer(plays: Plays, gold: Plays, default: str) -> str:
    """The named part that most favours these plays over the gold ones or, with none that does, `default`."""
    names = {name for episode in plays for name in episode.parts}
    edges = {
        n: sum(a.parts.get(n, 0) - b.parts.get(n, 0) for a, b in zip(plays, gold, strict=True)) for n in sorted(names)
    }
    best = max(edges, key=edges.__getitem__, default=default)
    return best if edges.get(best, 0) > 0 else default


def _last_message(row: Row) -> str:
    return row["prompt"] if isinstance(row["prompt"], str) else str(row["prompt"][-1]["content"])
