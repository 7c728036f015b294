"""Scoring stored episodes again. No hash of code sees a file, a variable or a library that a reward depends on."""

import re
from typing import Any

from kit.core.episodes import Record, Row, Turn
from kit.core.errors import KitError
from kit.core.redaction import redact
from kit.envs.code_digest import Reading
from kit.envs.identity import digest, environment_of
from kit.envs.rollouts import open_game
from kit.envs.task import Task

MOST_REPLIES, MOST_EPISODES = 64, 8
# Code that reads one of these may score the same reply otherwise tomorrow, with no edit.
_UNREPEATABLE = re.compile(r"trainer_state|completion_ids|random|\btime\b")

Stored = list[tuple[Row, Record]]


def share_rescored(task: Task, records: list[Record]) -> float:
    """The share of some of these episodes that the task now scores otherwise. Zero where that would prove nothing."""
    if not _is_repeatable(task) or not (stored := _sample(task, records)):
        return 0.0
    before = [_outcome(task, record) for _, record in stored]
    try:
        now = _play_again(task, stored)
        # In other company too, so that a reward that is noisy, or relative to its batch, disagrees with itself.
        if now == before or now != _play_again(task, stored[:1]) + _play_again(task, stored[1:]):
            return 0.0
    except KitError:  # Training will meet it too, and say what it is.
        return 0.0
    return sum(new not in (None, old) for new, old in zip(now, before, strict=True)) / len(stored)


def _is_repeatable(task: Task) -> bool:
    rewards = [call for scorer in (task.scorer, task.outcome) if scorer for call in scorer.functions.values()]
    scoring, playing = Reading(rewards), Reading(environment_of(task))
    # An environment's attributes begin anew with each episode.
    has_memory = scoring.state or any(not name.startswith(".") for name in playing.state)
    return (
        not (task.is_remote or task.images or has_memory)
        and all(getattr(call, "repeatable", True) for call in rewards)
        and not _UNREPEATABLE.search("\n".join(scoring.source + playing.source))
    )


def _sample(task: Task, records: list[Record]) -> Stored:
    """Spread over the records, each with the task's own row, whose values JSON may not have kept as they were."""
    rows = {digest(row): row for row in task.test + task.train * task.one_turn}
    whole = [own for own in records if own["turns"] and not any(map(own.get, ("lost", "failure", "cut_off")))]
    stored = [(rows[key], record) for record in whole if (key := digest(record["row"])) in rows]
    most = MOST_REPLIES if task.one_turn else MOST_EPISODES
    return stored[:: max(1, len(stored) // most)][:most]


def _play_again(task: Task, stored: Stored) -> list[Any]:
    if not task.one_turn:
        return [_outcome(task, _replay(task, row, record)) for row, record in stored]
    rows, replies = [row for row, _ in stored], [record["turns"][0]["reply"] for _, record in stored]
    steps = task.grade(rows, replies, [[0] * record["tokens"] for _, record in stored]) if stored else []
    return [step and _outcome(task, {"reward": step.reward, "success": step.success}) for step in steps]


def _replay(task: Task, row: Row, record: Record) -> Record:
    with open_game(task, row) as game:
        for turn in record["turns"]:
            if game.observation is not None:
                game.play(Turn(game.observation, turn["reply"]))
    return game.episode.record()


def _outcome(task: Task, record: Record) -> Any:
    if record.get("lost"):
        return None
    reward = round(record["reward"], 6)
    if task.one_turn:
        return reward, task.outcome and bool(record["success"])
    return reward, bool(record["success"]), digest(redact(record["turns"][0]["observation"]))
