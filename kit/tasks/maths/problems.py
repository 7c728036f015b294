"""Generated problems, for use without a dataset."""

import math
import random
import zlib
from typing import Any

from kit.tasks.common import data_file

LEVELS = ("easy", "medium", "hard")


def generate(count: int, level: str, split: str, seed: int) -> list[dict[str, Any]]:
    """Distinct problems. A problem's numbers alone decide its split, so no seed puts it in two."""
    rng = random.Random(f"{level} {split} {seed}")
    rows: dict[str, dict[str, Any]] = {}
    texts = data_file("maths/problems.yaml")
    kinds = texts["levels"][level]
    for _ in range(200 * count):
        kind = kinds[len(rows) % len(kinds)]
        b, c = rng.sample(range(102, 990), 2)
        numbers = {"a": b * rng.randint(12, 99), "b": b, "c": c, "k": rng.randint(3, 9)}
        numbers |= {"m": rng.randint(12, 79), "n": rng.randint(12, 79)}
        used = sorted(value for name, value in numbers.items() if f"{{{name}}}" in kind["solution"])
        if {0: "test", 1: "dev"}.get(zlib.crc32(repr(used).encode()) % 8, "train") != split:
            continue
        solution = kind["solution"].format(**numbers)
        words = {"name": rng.choice(texts["names"]), "things": rng.choice(texts["things"])}
        rows[solution] = {"prompt": kind["wording"].format(**words, **numbers), **solved(solution)}
        if "plan" in kind:
            rows[solution]["expert_plan"] = kind["plan"]
        if len(rows) == count:
            break
    return list(rows.values())[:count]


def solved(solution: str) -> dict[str, str]:
    """The answer, and the code that prints it. `solution` is from the kit's own file, never a model's."""
    *steps, last = solution.splitlines()
    variables = {"math": math}
    exec("\n".join(steps), variables)
    code = [*["import math"] * ("math." in solution), *steps, f"print({last})"]
    return {"answer": str(eval(last, variables)), "expert_code": "\n".join(code)}
