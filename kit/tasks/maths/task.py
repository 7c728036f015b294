"""Maths with Python as a task: its prompts, its limits, the easy level's grammar and the fixed policies."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from kit.core import KitError
from kit.envs import Task, repeatable
from kit.tasks.common import HARDER, check_level, data_file, saying, with_settings
from kit.tasks.maths import data
from kit.tasks.maths.env import CLOSE, REWARDS, MathWithPython, right_answer, write_call
from kit.tasks.maths.problems import LEVELS

OPERATORS = ("+", "-", "*", "//")
BOXED_NUMBER = r"\\boxed\{-?[0-9]{1,12}\}"
DEFAULTS = data_file("maths/defaults.yaml")
# Each open episode may hold a process.
EPISODES_AT_ONCE = 64


@repeatable
def math_python(
    level: str | None = None,
    *,
    dataset: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    input_key: str | None = None,
    answer_key: str | None = None,
    test_dataset: str | None = None,
    test_split: str | None = None,
    test_cases: int | None = None,
    dev_split: int | float | None = None,
    seed: int = 0,
    instructions: str | None = None,
    template: str = "{question}",
    examples: str | None = None,
    tool: bool = True,
    rewards: dict[str, float] | None = None,
    max_calls: int | None = None,
    max_tokens: int | None = None,
    seconds: float = 20,
    output_chars: int = 500,
    temp_a_step: int = 0,
    temp_a: float = 1.0,
    temp_b_step: int = 100,
    temp_b: float = 0.7,
) -> Task:
    """Solve maths problems, with calls to Python in the middle of the reply.

    level: "easy", "medium" or "hard", for generated problems. With neither a level nor a dataset it is medium,
        or easy for a model under a billion parameters.
    dataset, subset, split: a Hub id or a file, as `kit.load_rows` takes them.
    input_key, answer_key: the columns of questions and answers. Left out, they are found by name.
    test_dataset, test_split: where the test rows come from, if they are not to be cut from the training rows.
    test_cases, dev_split: how many test rows; how many dev rows, or what share. `seed` chooses the dev rows.
    instructions: the system prompt.
    template: the user's message, in which {question} stands for the problem.
    examples: a text file of worked examples. They follow the instructions, or replace {examples} in them.
    tool: False switches Python off.
    rewards: weights by name, of "accuracy" and "code_format". One that is left out is not paid.
    max_calls, max_tokens: for a whole reply. Left out, 50 calls, and 1,024 tokens, or 5,000 on your own dataset.
    seconds, output_chars: for each call.
    temp_a_step, temp_a, temp_b_step, temp_b: the temperature is flat, then linear between the two steps, then flat.
    """
    arguments = dict(locals())
    _check(arguments)
    del arguments["level"]
    small = partial(with_settings, partial(math_python, "easy", **arguments), DEFAULTS["small_settings"])
    has_small = level in (None, "easy") and not dataset
    if dataset:
        rows = data.read(dataset, input_key, answer_key, subset, split)
        test_split = test_split or ("test" if (test_dataset or dataset) == data.GSM8K else None)
        source = (test_dataset or dataset, input_key, answer_key, None if test_dataset else subset, test_split)
        held = data.read(*source) if test_dataset or test_split else []
        train, dev, test = data.divided(rows, held, dev_split, test_cases, seed)
    else:
        level = level or "medium"
        train, dev, test = data.generated(level, dev_split, test_cases, seed)
    max_tokens = max_tokens or (72 if level == "easy" else 5000 if dataset else 1024)

    easy = level == "easy"
    if instructions is None:
        instructions = DEFAULTS["prompts"]["easy" if easy else "tool" if tool else "no_tool"]
    system = _with_examples(instructions, examples)
    calls = (max_calls or (1 if easy else 50)) if tool else 0
    limits = {"seconds": seconds, "output_chars": output_chars, "preload": () if easy else ("numpy", "sympy")}
    lengths = sorted(len(str(row["prompt"])) for row in train)
    return Task(
        train,
        env=partial(MathWithPython, system, template, rewards or REWARDS, calls, **limits),
        dev=dev,
        test=test,
        name=f"math-python ({level or Path(str(dataset)).stem}{'' if tool else ', no tool'})",
        grammar=_easy_grammar if easy else None,
        stop=[CLOSE] if tool else [],
        concurrency=EPISODES_AT_ONCE if tool and not easy else None,
        # One more call is answered with a refusal, and then comes the answer.
        max_turns=calls + 2 if tool else 1,
        max_new_tokens=max_tokens,
        prompt_tokens=(len(system + template) + lengths[len(lengths) * 98 // 100]) // 3 + 32,
        episode_tokens=max_tokens + (24 if easy else min(calls, 4) * output_chars // 3),
        baselines=_fixed_policies(train, easy and tool),
        settings={"temperature_schedule": [(temp_a_step, temp_a), (temp_b_step, temp_b)]}
        | ({} if easy or dataset else DEFAULTS["settings"]),
        small=small if has_small else None,
        harder=HARDER.get(level or "", "a harder dataset="),
    )


def _check(given: dict[str, Any]) -> None:
    def number(value: Any, kind: Any = int | float) -> bool:
        return isinstance(value, kind) and not isinstance(value, bool) and 0 <= value < math.inf

    for name in ("dataset", "test_dataset", "examples", "instructions", "template", "level"):
        if not isinstance(given[name], str | None):
            raise KitError(f"{name} must be a string, not a {type(given[name]).__name__}. Give data by a file's path.")
    check_level(given["level"], LEVELS, "Maths with Python")
    for name in ("dataset", "subset", "split", "input_key", "answer_key", "test_dataset", "test_split"):
        if given[name] and given["level"]:
            raise KitError(f"A level means generated problems, which take no {name}. Give one or the other.")
        if given[name] and not given["dataset"]:
            raise KitError(f'{name} needs a dataset. Name one, such as dataset="{data.GSM8K}".')
    for name in ("max_calls", "max_tokens", "output_chars", "seconds", "test_cases", "temp_a", "temp_b"):
        kind = int | float if name in ("seconds", "temp_a", "temp_b") else int
        left_out = given[name] is None and name in ("max_calls", "max_tokens", "test_cases")
        if not (left_out or (number(given[name], kind) and given[name] > 0)):
            raise KitError(f"{name} must be a {'whole ' * (kind is int)}number above 0, not {given[name]!r}.")
    if (dev := given["dev_split"]) is not None and not (number(dev, int) or (number(dev) and dev < 1)):
        raise KitError(f"dev_split is a whole number of rows or a share below 1, not {dev!r}.")
    first, last = given["temp_a_step"], given["temp_b_step"]
    if not (number(first, int) and number(last, int) and first < last):
        raise KitError(f"temp_a_step and temp_b_step are steps, the first the earlier, not {first!r} and {last!r}.")
    if not isinstance(given["tool"], bool):
        raise KitError(f"tool is True or False, not {given['tool']!r}.")
    if "{question}" not in (given["template"] or ""):
        raise KitError('The template has no place for the problem. Write it as in "Question: {question}".')
    rewards = REWARDS if given["rewards"] is None else given["rewards"]
    if not isinstance(rewards, dict) or not rewards.keys() <= REWARDS.keys() or not all(map(number, rewards.values())):
        raise KitError(f"rewards are weights of 0 or more by name, as in {REWARDS}, not {rewards!r}.")
    if not rewards.get("accuracy"):
        raise KitError('Without a reward for accuracy there is nothing to learn. Add "accuracy": 1.0 to rewards.')


def _with_examples(instructions: str, examples: str | None) -> str:
    try:
        text = Path(examples).expanduser().read_text(encoding="utf-8-sig").strip() if examples else ""
    except (OSError, UnicodeError) as error:
        raise KitError(f"The examples cannot be read: {error}. Give the path of a UTF-8 text file.") from error
    if "{examples}" in instructions:
        return instructions.replace("{examples}", text)
    return f"{instructions}\n\n{text}".strip()


def _numbers(env: MathWithPython) -> list[str]:
    return re.findall(r"\d+", env.question)


def _easy_grammar(env: MathWithPython) -> list[str] | str:
    """First one operation on the problem's numbers, in either order. Then any boxed number."""
    if env.outputs or not env.max_calls:
        return BOXED_NUMBER
    pairs = itertools.permutations(_numbers(env), 2)
    return [write_call(f"print({a} {operator} {b})") for a, b in pairs for operator in OPERATORS]


def _fixed_policies(train: data.Rows, operations: bool) -> dict[str, Callable[[Any, dict], str]]:
    def operate(operator: str) -> Callable[[Any, dict], str]:
        """The best that a policy can do without reading the words."""

        def policy(env: MathWithPython, row: dict) -> str:
            small, large = sorted(map(int, _numbers(env)))
            return rf"\boxed{{{env.outputs[0]}}}" if env.outputs else write_call(f"print({large} {operator} {small})")

        return policy

    common = Counter(map(right_answer, train[:2000])).most_common(3)
    policies = {f"always {reply}": saying(reply) for reply, _ in common}
    return policies | {
        f"larger {operator} smaller, by Python": operate(operator) for operator in OPERATORS if operations
    }
