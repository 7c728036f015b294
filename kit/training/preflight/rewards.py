"""Checks on the reward, without a model: a right reply should earn more than any that cheats or gives up."""

import math
import random
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from statistics import fmean

from kit.core.actions import content_text
from kit.core.episodes import Episode, Row, Turn, as_messages
from kit.envs.rollouts import open_game, play_all_fixed
from kit.envs.task import Task, always
from kit.rewards import json_format
from kit.rewards.gold import gold_reply
from kit.training.evaluation import mean_of
from kit.training.preflight.findings import Finding

ROWS_TRIED = 24
BARRED = "barred by the grammar"
JUNK = "qzv lorem ipsum !!"
# A user's own reward expects the answer in some wrapping that the kit cannot know. These are the usual ones.
WRAPPINGS = ("{}", "<answer>{}</answer>", "\\boxed{{{}}}", "Answer: {}", "#### {}", '{{"answer": "{}"}}')

Plays = list[Episode]


def check_rewards(task: Task) -> Iterator[Finding]:
    # An environment's training rows may be fragments of episodes. Its dev rows are what the result is judged on.
    pool = task.dev if not task.one_turn and task.dev else task.train
    rows = random.Random(0).sample(pool, min(ROWS_TRIED, len(pool)))
    if not task.one_turn:
        return _check_environment(task, rows[: ROWS_TRIED // 2])
    answered = [row for row in rows if task.gold_reply(row) is not None]
    if not answered:
        return iter([Finding("ok", "gold", 'not tried, as the rows have no "answer" column')])
    return _check_functions(task, answered)


def _check_environment(task: Task, rows: list[Row]) -> Iterator[Finding]:
    with open_game(task, rows[0]) as game:
        name, has_expert = type(game.env).__name__, hasattr(game.env, "expert")
    if not has_expert:
        yield Finding("ok", "gold", f"not tried, as {name} has no expert()")
        return

    play = partial(play_all_fixed, task, rows)
    gold = play(lambda env, row: env.expert())
    if (rate := _mean(gold, "success")) is not None and rate < 0.9:
        yield Finding(
            "stop" if rate < 0.5 else "warning",
            "gold",
            f"{name}.expert() succeeds in only {rate:.0%} of episodes. Mend it or step(), return success=True with "
            f"the last kit.Step, and check that max_turns={task.max_turns} is enough.",
        )
        return
    worthless = {"an empty reply": "", "junk": JUNK}
    cheats = {
        label: play(*always([text]).values()) for label, text in worthless.items() if _can_write(task, rows[0], text)
    }
    yield from _compare(gold, cheats, {label: play(policy) for label, policy in task.baselines.items()}, f"{name}.step")


def _check_functions(task: Task, rows: list[Row]) -> Iterator[Finding]:
    assert task.scorer is not None
    first = task.scorer.names[0]
    answers = [str(task.gold_reply(row)) for row in rows]
    others = [next((other for other in answers[i:] + answers if other != own), JUNK) for i, own in enumerate(answers)]
    knows_its_form = gold_reply(task.scorer.functions[first], rows[0]) is not None

    def play(replies: list[str], wrapping: str = "{}") -> Plays:
        return _graded(task, rows, [wrapping.format(reply) for reply in replies])

    def telling(wrapping: str) -> tuple[float, ...]:
        """The reward's own wrapping is the one in which it tells right from wrong, whichever it prefers."""
        right, wrong = (_mean(plays, "success") or 0 for plays in tried[wrapping])
        reward = _mean(tried[wrapping][0])
        return abs(right - wrong), right, -math.inf if reward is None else reward

    wrappings = WRAPPINGS[:1] if knows_its_form or isinstance(task.grammar, list) else WRAPPINGS
    tried = {own: (play(answers, own), play(others, own)) for own in wrappings}
    wrapping = max(tried, key=telling)
    gold, wrong = tried[wrapping]
    if barred := [answer for answer, episode in zip(answers, gold, strict=True) if episode.lost == BARRED]:
        yield Finding(
            "warning",
            "grammar",
            f"it cannot write {len(barred)} of {len(answers)} gold answers as they stand, such as {barred[0]!r:.60}. "
            "Make sure that it allows a right reply to every row.",
        )
        if len(barred) == len(answers):
            return
    if fault := _judging_fault(task, gold, wrong, knows_its_form, len(set(answers)) > 1):
        yield fault
        # Unless the gold answer is paid for, in the wrapping tried, nothing can be compared with it.
        if fault.level == "stop" or _share_earning(wrong, gold) > 0.5:
            return
    hedges = [f"{own} or {other}" for own, other in zip(answers, others, strict=True)]
    lazy = {
        "the prompt, echoed": play([content_text(as_messages(row["prompt"])[-1]["content"]) for row in rows]),
        "a hedge between two answers": play(hedges, wrapping),
        **{label: play([policy(None, row) for row in rows], wrapping) for label, policy in task.baselines.items()},
    }
    yield from _compare(gold, {"an empty reply": play([""] * len(rows)), "junk": play([JUNK] * len(rows))}, lazy, first)


def _judging_fault(task: Task, gold: Plays, wrong: Plays, knows_its_form: bool, answers_vary: bool) -> Finding | None:
    """Whether the rewards tell a right answer from a wrong one."""
    assert task.scorer is not None
    names, judge = ", ".join(task.scorer.names), (task.outcome or task.scorer).names[0]
    rate, wrong_rate = _mean(gold, "success"), _mean(wrong, "success")
    if rate is None:
        return Finding(
            "stop",
            "outage",
            f'{names} gave no value for any gold answer. Check that it returns a number, that the column "answer" '
            "holds what it expects, and that whatever it calls is running.",
        )
    if wrong_rate is None and wrong[0].lost != BARRED:
        return Finding("stop", "gold", f"{names} returns None for a wrong answer, which leaves it unscored. Return 0.")
    if _share_earning(wrong, gold, more=True) > 0.5:
        return Finding(
            "stop",
            "gold",
            f"a wrong answer earns more than the gold one from {_best_payer(wrong, gold, judge)}. "
            "Check its sign and its weight, and that the answer column lines up with the prompts.",
        )
    if rate < 0.9:
        failed = next(episode for episode in gold if not episode.lost and not episode.success)
        return Finding(
            "stop" if knows_its_form and rate < 0.5 else "warning",
            "gold",
            f'{judge} gives 1 to only {rate:.0%} of the gold answers in the column "answer": '
            f"{failed.turns[0].text!r:.60} earns {failed.reward:g}. Compare like with like (text or number, case, "
            "spaces), put the reward that judges the answer first, or pass success=.",
        )
    if answers_vary and _share_earning(wrong, gold) > 0.9:
        return Finding(
            "stop",
            "constant",
            f"a wrong answer earns as much as the gold one from {names}, so the model would learn the format and "
            'not the task. Add a reward that reads the column "answer".',
        )
    if answers_vary and (wrong_rate or 0) > 0.9:
        return Finding(
            "stop",
            "success",
            f"wrong answers count as successes, because the outcome is judged by {judge}. "
            "Put the reward that judges the answer first, or pass it as success=.",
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
    tried = [index for index, reply in enumerate(replies) if _can_write(task, rows[index], reply)]
    for index, step in zip(tried, task.grade([rows[i] for i in tried], [replies[i] for i in tried]), strict=True):
        turns = [Turn("", replies[index], reward=step.reward, parts=step.parts)] if step else []
        episodes[index] = Episode(rows[index], turns, bool(step and step.success), None if step else "unscored")
    return episodes


def _can_write(task: Task, row: Row, reply: str) -> bool:
    grammar = task.grammar
    if callable(grammar):
        with open_game(task, row) as game:
            grammar = [] if game.episode.lost else task.grammar_for(game.env)
    if isinstance(grammar, Mapping):
        return bool(json_format(dict(grammar))([reply])[0])
    if isinstance(grammar, str):
        with suppress(re.error):  # The sampler's own compiler will say what is wrong with it.
            return re.fullmatch(grammar, reply) is not None
        return False
    return grammar is None or reply in grammar


def _mean(plays: Plays, field: str = "reward") -> float | None:
    return mean_of([episode.record() for episode in plays], field)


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
