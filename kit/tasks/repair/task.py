"""Code repair as a task: its prompts, curriculum, settings and fixed policies."""

import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

from kit.core import KitError
from kit.envs import Task, repeatable, tool_call
from kit.tasks.common import HARDER, data_file, rewards_with, saying, with_settings
from kit.tasks.repair.env import REWARDS, ChooseAnEdit, CodeRepair
from kit.tasks.repair.rows import LEVELS, rows_of, with_wrong_edits

DEFAULTS = data_file("repair/defaults.yaml")
MAX_TURNS, REPLY_TOKENS, MAX_SEQ_LEN = 8, 192, 3072
# The tools' schemas, the longest project and its failing tests, with a margin.
OPENING_TOKENS = 573
# What the expert needs at the hard level.
EXPERT_TURNS, EXPERT_TOKENS = 4, 2048
DEV_CASES = 32
# With more, a T4's KV cache could not keep their contexts from one turn to the next.
EPISODES_AT_ONCE = 32
# The easy level alone is one short turn, mostly for small models on a CPU.
EASY_SEQ_LEN, EASY_DEV_CASES = 2048, 48
# A large model soon masters the easy level, so the curriculum spends a tenth of the run there.
CURRICULUM = {"easy": 0.1, "medium": 0.45, "hard": 0.45}
CURRICULUM_ROWS = 800


@repeatable
def code_repair(
    level: str | None = None,
    *,
    instructions: str | None = None,
    rewards: dict[str, float] | None = None,
    max_turns: int | None = None,
    test_cases: int = 200,
    seed: int = 0,
) -> Task:
    """Mend a small Python project with four tools.

    level: "easy", "medium" or "hard" alone, or "all" for the three in that order. Left out, it is $TASK_FILTER;
        or else "all", and "easy" for a model under a billion parameters.
    instructions: the system prompt.
    rewards: new figures for some of the environment's rewards, by name.
    max_turns: replies an episode. Left out, it is 8, or 1 at the easy level alone.
    test_cases: how many held-out episodes to score, as far as the held-out programs give that many.

    $MODEL, $MAX_SEQ_LEN, $OUTPUT_DIR, $TRAIN_STEPS, $BATCH_SIZE, $NUM_GEN and $LR become the task's settings.
    """
    options = {"instructions": instructions, "rewards": rewards, "max_turns": max_turns, "test_cases": test_cases}
    build = partial(code_repair, seed=seed, **options)  # type: ignore[arg-type]
    small_settings = _with_variables(DEFAULTS["small_settings"])
    small = partial(with_settings, partial(build, level="easy", max_turns=None), small_settings)
    if level is None:
        # Building it again under its level's name lets a run folder reopen in any shell.
        if chosen := os.environ.get("TASK_FILTER"):
            return build(level=_checked_level(chosen, "TASK_FILTER"))
        task = build(level="all")
        task.small = small
        return task
    easy = _checked_level(level, "level") == "easy"
    if not isinstance(test_cases, int) or test_cases < 1:
        raise KitError(f"test_cases must be a whole number above zero, not {test_cases!r}.")
    turns = (1 if easy else MAX_TURNS) if max_turns is None else max_turns
    if easy and turns != 1:
        raise KitError(
            "The easy level is one choice among three edits, so more turns would win it blind. Drop max_turns."
        )
    prompt = instructions or DEFAULTS["prompts"]["easy" if easy else "tools"]
    opening = len(prompt) // 3 + (96 if easy else OPENING_TOKENS)
    # An easy reply fits even at a character a token.
    reply = 112 if easy else REPLY_TOKENS
    context = _variable("MAX_SEQ_LEN", int, least=opening + reply) or (EASY_SEQ_LEN if easy else MAX_SEQ_LEN)
    settings = {} if easy else dict(DEFAULTS["settings"])
    if turns < EXPERT_TURNS or context < EXPERT_TOKENS:
        # A number of steps would be refused where the expert finishes no episode.
        settings.pop("warm_start", None)
    originals = [{"task": f"task{number}"} for number, own in enumerate(LEVELS, 1) if level in (own, "all")]
    train = _rows(level, "train", CURRICULUM_ROWS if level == "all" else None, seed)
    return Task(
        with_wrong_edits(train, seed) if turns >= MAX_TURNS and context >= MAX_SEQ_LEN else train,
        env=partial(ChooseAnEdit if easy else CodeRepair, prompt, _checked_rewards(rewards), turns),
        # Runs with different seeds are scored on the same rows.
        dev=_rows(level, "dev", min(EASY_DEV_CASES if easy else DEV_CASES, test_cases), 0),
        test=_rows(level, "test", test_cases, 0),
        name=f"code-repair ({level})",
        grammar=ChooseAnEdit.candidates if easy else None,
        concurrency=None if easy else EPISODES_AT_ONCE,
        max_turns=turns,
        max_new_tokens=reply,
        max_context=context,
        prompt_tokens=opening,
        # The easy level's replies are three, and share all but their last tokens.
        episode_tokens=8 if easy else context - opening,
        baselines={f"always candidate {place + 1}": _candidate(place) for place in range(3)}
        if easy
        else {"change nothing": saying(tool_call("run_tests"))},
        settings=_with_variables(settings),
        remote=data_file("repair/original.yaml") | {"reset": originals, "settings": _with_variables({})},
        small=small if easy else None,
        harder=(HARDER | {"all": 'level="hard"'}).get(level),
    )


def _rows(level: str, split: str, count: int | None, seed: int) -> list[dict]:
    if level != "all":
        return rows_of(level, split, seed)[:count]
    assert count is not None
    easy, medium = (round(count * CURRICULUM[own]) for own in LEVELS[:2])
    counts = zip(LEVELS, (easy, medium, count - easy - medium), strict=True)
    # Rows with this column are taken in order, and spread over the run however long it is.
    return [row | {"curriculum_stage": own} for own, most in counts for row in rows_of(own, split, seed)[:most]]


def _candidate(place: int) -> Callable[[ChooseAnEdit, dict], str]:
    return lambda env, row: env.candidates()[place]


def _checked_level(level: str, name: str) -> str:
    if level not in (*LEVELS, "all"):
        raise KitError(f"{name} is {level!r}. Choose {', '.join(LEVELS)}, or all for the three in order.")
    return level


def _checked_rewards(changes: dict[str, float] | None) -> dict[str, float]:
    rewards = rewards_with(changes, REWARDS, "Code repair")
    for name, value in rewards.items():
        cost = REWARDS[name] < 0
        if value > 0 if cost else value < 0:
            raise KitError(f"The reward {name!r} must be zero or {'less' if cost else 'more'}, not {value!r}.")
    return rewards


def _with_variables(settings: dict[str, Any]) -> dict[str, Any]:
    given = {
        "model": os.environ.get("MODEL"),
        "output_dir": os.environ.get("OUTPUT_DIR"),
        "steps": _variable("TRAIN_STEPS", int, least=1),
        "batch_size": _variable("BATCH_SIZE", int, least=1),
        "group_size": _variable("NUM_GEN", int, least=2),
    }
    if rate := _variable("LR", float, least=1e-12):
        given["config"] = settings.get("config", {}) | {"learning_rate": rate}
    return settings | {name: value for name, value in given.items() if value}


def _variable(name: str, kind: type, least: float) -> Any:
    if not (text := os.environ.get(name)):
        return None
    try:
        if least <= (value := kind(text)) < math.inf:
            return value
    except ValueError:
        pass
    wanted = f"a whole number, {least} or more" if kind is int else "a number above zero"
    raise KitError(f"The environment variable {name} is {text!r}. Set it to {wanted}, or unset it.")
