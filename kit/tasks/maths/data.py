"""The task's three splits, from a dataset or from the generator."""

from typing import Any

from kit.core import KitError, say
from kit.data import load_rows, row_key, split_rows
from kit.rewards import math_answer
from kit.tasks.maths.problems import generate

Rows = list[dict[str, Any]]

GSM8K = "openai/gsm8k"
TRAIN_PROBLEMS, DEV_PROBLEMS, TEST_PROBLEMS = 2400, 48, 200
# Where the dev split also chooses the length of a supervised stage.
WORKED_DEV_PROBLEMS = 64


def generated(level: str, dev: int | float | None, test: int | None, seed: int) -> tuple[Rows, Rows, Rows]:
    if dev is None:
        dev = DEV_PROBLEMS if level == "easy" else WORKED_DEV_PROBLEMS
    elif isinstance(dev, float):
        dev = max(1, round(dev * TRAIN_PROBLEMS))
    return (
        generate(TRAIN_PROBLEMS, level, "train", seed),
        generate(dev, level, "dev", seed),
        generate(TEST_PROBLEMS if test is None else test, level, "test", 0),
    )


def read(dataset: str, input_key: str | None, answer_key: str | None, subset: str | None, split: str | None) -> Rows:
    """The rows that have an answer to check against."""
    subset = subset or ("main" if dataset == GSM8K else None)
    rows = list(load_rows(dataset, prompt=input_key, answer=answer_key, subset=subset, split=split))
    if "answer" not in rows[0]:
        raise KitError(f"{dataset} has no column of answers. Its columns are {', '.join(rows[0])}. Pass answer_key=.")
    verdicts = math_answer([""] * len(rows), [row["answer"] for row in rows])
    usable = [row for row, verdict in zip(rows, verdicts, strict=True) if verdict is not None]
    if not usable:
        raise KitError(f"{dataset} has no final answer to check. Pass answer_key=, or box each solution's answer.")
    if len(usable) < len(rows):
        say(f"Left out {len(rows) - len(usable)} of the {len(rows)} rows of {dataset}: they have no final answer.")
    return usable


def divided(rows: Rows, held: Rows, dev: int | float | None, test: int | None, seed: int) -> tuple[Rows, Rows, Rows]:
    """Test rows come from `held`, or else from `rows`. The seed moves the dev split, and never the test split."""
    if held:
        size = TEST_PROBLEMS if test is None else test
        kept_out = set(map(row_key, held))
        rows = [row for row in rows if row_key(row) not in kept_out]
        if not rows:
            raise KitError("Every training problem is also a test problem. Give another test_dataset, or none.")
        held = held if size >= len(kept_out) else split_rows(held, test=size, dev=0, seed=0)[2]
    else:
        rows, _, held = split_rows(
            rows, test=min(TEST_PROBLEMS, len(rows) // 5) if test is None else test, dev=0, seed=0
        )
    dev = min(DEV_PROBLEMS, len(rows) // 10) if dev is None else dev
    train, dev_rows, _ = split_rows(rows, test=0, dev=dev, seed=seed)
    return train, dev_rows, held
