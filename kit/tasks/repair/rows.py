"""Rows: a program and the faults seeded in it. A program belongs to one split."""

import random
from functools import cache
from itertools import combinations

from kit.tasks.repair.programs import Program, one_liners, projects

LEVELS = ("easy", "medium", "hard")
ROWS_A_PROGRAM = 30
TRIED_SHARE = 0.5


@cache
def programs() -> dict[str, Program]:
    return {own.name: own for split in ("train", "dev", "test") for own in (*one_liners(split), *projects(split))}


def rows_of(level: str, split: str, seed: int) -> list[dict]:
    """Shuffled, and with no two alike."""
    rng = random.Random(f"{level} {split} {seed}")
    rows = []
    for program in one_liners(split) if level == "easy" else projects(split):
        sets = _fault_sets(program, level)
        chosen = rng.sample(sets, min(ROWS_A_PROGRAM, len(sets)))
        rows += [{"level": level, "program": program.name, "faults": list(faults)} for faults in chosen]
    return rng.sample(rows, len(rows))


def with_wrong_edits(rows: list[dict], seed: int) -> list[dict]:
    """Some of the rows open after tries that failed. A model that never saw one repeats its edit to the end."""
    rng = random.Random(f"tried {seed}")

    def tried(row: dict) -> dict:
        if row["level"] == "easy" or rng.random() >= TRIED_SHARE:
            return row
        faults = programs()[row["program"]].faults
        nearby = [index for index, own in enumerate(faults) if own.function == faults[row["faults"][0]].function]
        # With three faults, the turns would not suffice for two tries.
        return row | {"tried": rng.sample(nearby, 1 if len(row["faults"]) > 2 else rng.randint(1, 2))}

    return list(map(tried, rows))


def _fault_sets(program: Program, level: str) -> list[tuple[int, ...]]:
    sizes, files = {"easy": ((1,), 1), "medium": ((1, 2), 1), "hard": ((2, 3), 2)}[level]
    faults = program.faults
    return [
        chosen
        for size in sizes
        for chosen in combinations(range(len(faults)), size)
        # Two faults in one function could cancel out. In different ones, the innermost always shows.
        if len({faults[index].function for index in chosen}) == size
        and len({faults[index].path for index in chosen}) == files
    ]
