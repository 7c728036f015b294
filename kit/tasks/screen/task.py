"""The desktop agent as a task: its prompts, rows, machines, grammar and fixed policies."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kit.core import KitError
from kit.envs import Task, repeatable
from kit.tasks.common import HARDER, check_level, data_file, rewards_with, saying, with_settings
from kit.tasks.screen.actions import FINISH, FORMS, reply_pattern, write_reply
from kit.tasks.screen.calls import setup_calls
from kit.tasks.screen.client import ROUTED_STEPS, Arena, Pool
from kit.tasks.screen.env import REWARDS, Desktop, GeneratedDesktop
from kit.tasks.screen.folders import pick, read_folder
from kit.tasks.screen.judge import make_judge
from kit.tasks.screen.layouts import SIDES, SIZES, layout_row, side_click

# The 3B model of this family is not licensed for commercial use.
T4_MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"
DEFAULTS = data_file("screen/defaults.yaml")
# Aiming is learned from many pictures, so above the easy level the supervised stage sees none twice.
TRAIN_LAYOUTS = {"easy": 1200, "medium": 4000, "hard": 1200}
DEV_LAYOUTS, TEST_LAYOUTS = 64, 200
# Each split of each seed has this many layout numbers to itself.
LAYOUTS_APART = 1_200_000


@repeatable
def desktop(
    level: str | None = None,
    *,
    folder: str | Path | None = None,
    task_ids: list[str] | str | None = None,
    test_ids: list[str] | str | None = None,
    env_url: list[str] | str | None = None,
    evaluate_url: list[str] | str | None = None,
    evaluate_timeout: float = 15.0,
    judge: Callable[[bytes, str], bool] | str | None = None,
    judge_model: str | None = None,
    prompt: str | None = None,
    form: str = "text",
    grammar: bool = True,
    rewards: dict[str, float] | None = None,
    blank: bool = False,
    test_cases: int = TEST_LAYOUTS,
    seed: int = 0,
) -> Task:
    """Work a desktop from its screenshots, one action a turn.

    level: "easy", "medium" or "hard", of the embedded desktop. Left out, it is medium, or easy for a model under 1B.
    folder: task files to train on instead. `task_ids` picks among them by id or name, and `test_ids` holds some out.
    env_url: the address of each machine: Windows Agent Arena, or `python -m kit serve-desktop`.
    evaluate_url: each machine's evaluation server, for JSON task files and for set-up steps that only it knows.
    evaluate_timeout: the seconds that one check may take.
    judge: for screenshot checks, `judge(png, description) -> bool`, or the OpenAI-compatible address of `judge_model`.
    prompt: the text beside the screenshot. {goal} and {history} are filled in.
    form: "text" or "json", as the prompt and the grammar ask. Both are always understood.
    rewards: new figures for some of the rewards, by name.
    blank: the model sees grey pictures. What it can still do, it does without looking.
    test_cases, seed: how many held-out layouts to score, and which layouts are drawn.
    """
    options: dict[str, Any] = {name: value for name, value in locals().items() if name != "level"}
    _check_options(level, options)
    if folder and isinstance(folder, str):
        # A Path is stored whole, so that the run can be opened from another working directory.
        options["folder"] = Path(folder).expanduser()
        return desktop(**options)
    small_settings = DEFAULTS["small_easy_settings" if level in (None, "easy") else "small_settings"]
    if not grammar:
        small_settings = small_settings | {"choice_entropy": 0}
    small = None if folder else partial(with_settings, partial(desktop, level or "easy", **options), small_settings)
    level = None if folder else level or "medium"
    easy = level == "easy"
    pool = _pool(env_url, evaluate_url, evaluate_timeout)
    prompt = prompt or DEFAULTS["prompts"]["easy" if easy else form]
    env = partial(
        Desktop if folder else partial(GeneratedDesktop, form),
        prompt,
        rewards_with(rewards, REWARDS, "The desktop"),
        blank=blank,
        pool=pool,
        judge=make_judge(judge, judge_model) if judge else None,
    )
    if level:
        counts = TRAIN_LAYOUTS[level], min(DEV_LAYOUTS, test_cases), test_cases
        train, dev, test = (
            [layout_row(level, (3 * seed + split) * LAYOUTS_APART + n) for n in range(count)]
            for split, count in enumerate(counts)
        )
    else:
        train, dev, test = _from_folder(options)
    clicks = {f"always click {side}": write_reply(*side_click(side), form) for side in SIDES}
    fixed = clicks if easy else {"always DONE": write_reply(*FINISH, form)} | (clicks if level else {})
    most_steps = max(row["max_steps"] for row in train + test)
    return Task(
        train,
        env=env,
        dev=dev,
        test=test,
        name=f"desktop ({level or 'task files'}{', blank' * blank})",
        grammar=None if not grammar else list(clicks.values()) if easy else reply_pattern(form),
        images=1,
        model=T4_MODEL,
        concurrency=pool.capacity if pool else None,
        max_turns=most_steps,
        max_new_tokens=96 if easy else 160,
        prompt_tokens=len(prompt) // 3 + 64 + 20 * (most_steps - 1),
        episode_tokens=32 if easy else 160,
        baselines={name: saying(reply) for name, reply in fixed.items()},
        settings=DEFAULTS["settings"],
        small=small,
        harder=HARDER.get(level or ""),
    )


def _check_options(level: str | None, given: dict[str, Any]) -> None:
    check_level(level, SIZES, "The desktop")
    if level and given["folder"]:
        raise KitError("A level is a set of generated layouts, and a folder is a set of your own. Give one of the two.")
    if not given["folder"] and (
        idle := [name for name in ("task_ids", "test_ids", "judge") if given[name] is not None]
    ):
        raise KitError(f"{idle[0]} is for task files. Name their folder too, with folder=.")
    if given["form"] not in FORMS:
        raise KitError(f'form is "text" or "json", not {given["form"]!r}.')
    if given["prompt"] and "{goal}" not in given["prompt"]:
        raise KitError("The prompt never tells the model what to do. Put {goal} in it.")
    for name in ("test_cases", "seed"):
        if type(given[name]) is not int or not 0 <= given[name] < LAYOUTS_APART:
            raise KitError(f"{name} must be a whole number from 0 to a million, not {given[name]!r}.")
    if not (isinstance(given["evaluate_timeout"], int | float) and given["evaluate_timeout"] > 0):
        raise KitError(f"evaluate_timeout must be a number of seconds above zero, not {given['evaluate_timeout']!r}.")


def _urls(given: list[str] | str | None) -> list[str]:
    return given.split(",") if isinstance(given, str) else list(given or [])


def _pool(env_url: list[str] | str | None, evaluate_url: list[str] | str | None, timeout: float) -> Pool | None:
    machines, evaluators = _urls(env_url), _urls(evaluate_url)
    if evaluators and len(evaluators) != len(machines):
        raise KitError("An evaluation server reads one machine. Give evaluate_url one address for each of env_url's.")
    arenas = [Arena(url, evaluators[n] if evaluators else None, timeout) for n, url in enumerate(machines)]
    return Pool(arenas) if arenas else None


def _from_folder(given: dict[str, Any]) -> tuple[list[dict], list[dict], list[dict]]:
    """The three splits, once it is known that every task in them can be set up and judged."""
    rows = read_folder(given["folder"])
    test = [] if given["test_ids"] is None else pick(rows, given["test_ids"], "test_ids")
    chosen = rows if given["task_ids"] is None else pick(rows, given["task_ids"], "task_ids")
    train = [row for row in chosen if row not in test]
    if not train:
        raise KitError("test_ids holds out every task. Leave some to train on.")
    if not given["env_url"]:
        raise KitError("Task files need a machine, and there is no default. Give its address as env_url.")
    for row in train + test:
        if not given["judge"] and any(check["check"] == "screenshot" for check in row["evaluate"] + row["milestones"]):
            raise KitError(
                f'The task "{row["id"]}" has a screenshot check, and nothing to judge it. Give judge= a function, or '
                "an OpenAI-compatible address with judge_model=; or leave the task out with task_ids=."
            )
        if not given["evaluate_url"] and (need := _needs_evaluator(row)):
            raise KitError(f'The task "{row["id"]}" has {need}, which needs the evaluation server. Give evaluate_url.')
    return train, [], test


def _needs_evaluator(row: dict) -> str | None:
    if "evaluator" in row:
        return "an evaluator"
    foreign = (step for step in row["setup"] if setup_calls(step) is None and step["type"] not in ROUTED_STEPS)
    return next((f'the set-up step "{step["type"]}"' for step in foreign), None)
