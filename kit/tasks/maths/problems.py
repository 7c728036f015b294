"""Generated problems, for use without a dataset. Each is a wording and the expression that solves it."""

import math
import random
import zlib
from typing import Any

THINGS = ("apples", "books", "bricks", "coins", "eggs", "nails", "pens", "seeds", "shells", "stamps", "tiles", "toys")
NAMES = ("Ada", "Ben", "Chen", "Dev", "Eva", "Femi", "Hana", "Ivan", "Lena", "Omar", "Rosa", "Tom")

# One operation. `a` is always a multiple of `b`, so that only the words tell which operation it is.
EASY = (
    ("{name} has {a} {things} and buys {b} more. How many are there now?", "{a} + {b}"),
    ("{name} finds {b} {things}, then another {a}. What is the total?", "{b} + {a}"),
    ("One box holds {a} {things} and another holds {b}. How many is that altogether?", "{a} + {b}"),
    ("{name} has {a} {things} and loses {b}. How many are left?", "{a} - {b}"),
    ("{name} sells {b} out of {a} {things}. How many remain?", "{a} - {b}"),
    ("{name} needs {a} {things} and has {b}. How many are missing?", "{a} - {b}"),
    ("{name} has {b} crates of {a} {things} each. How many {things} is that?", "{b} * {a}"),
    ("A mill makes {a} {things} a day for {b} days. How many does it make?", "{a} * {b}"),
    ("{name} has {a} {things}. A shop has {b} times as many. How many has the shop?", "{a} * {b}"),
    ("{name} shares {a} {things} equally among {b} people. How many does each get?", "{a} // {b}"),
    ("{name} splits {a} {things} into piles of {b}. How many piles are there?", "{a} // {b}"),
    ("{b} shops divide {a} {things} evenly. How many go to one shop?", "{a} // {b}"),
)
# Several steps. Some numbers are not needed.
MEDIUM = (
    (
        "{name} buys {b} crates of {c} {things} at {m} cents apiece, and pays {a} cents for delivery by {n} vans. "
        "What is the bill, in cents?",
        "{b} * {c} * {m} + {a}",
    ),
    (
        "A mill makes {a} {things} a day for {m} days, then {b} fewer a day for {n} days. It packs them all in boxes "
        "of {c}. How many {things} are left over once every possible box is full?",
        "({a} * {m} + ({a} - {b}) * {n}) % {c}",
    ),
    (
        "Each of {b} shops orders {a} {things}, and {n} of the shops then cancel. A lorry carries {c} {things}. "
        "How many lorries are needed to carry the remaining orders at once?",
        "-(-({b} - {n}) * {a} // {c})",
    ),
    (
        "{name}, aged {m}, has {a} {things}. A museum has {b} more than {n} times as many, and a warehouse has {c} "
        "times as many as {name} and the museum together. How many more has the warehouse than the museum?",
        "{c} * ({a} + {n} * {a} + {b}) - ({n} * {a} + {b})",
    ),
    (
        "A field is {a} m long and {b} m wide. A path {k} m wide runs all round it, just inside its edge. Turf for "
        "the rest costs {m} cents a square metre. What does the turf cost, in cents?",
        "({a} - 2 * {k}) * ({b} - 2 * {k}) * {m}",
    ),
    (
        "{name} saves {a} cents in the first week, and each week after that {m} cents more than the week before. "
        "How many cents has {name} saved in all after {b} weeks?",
        "sum({a} + {m} * week for week in range({b}))",
    ),
    (
        "A store has {b} racks of {a} {things}. It sells {m}% of them, rounded down, and then {n}% of the rest, "
        "rounded down. How many are left?",
        "(rest := {b} * {a} - {b} * {a} * {m} // 100) - rest * {n} // 100",
    ),
    (
        "A worker sorts {b} {things} an hour, and a machine sorts {a}. {m} workers and {k} machines sort for {c} "
        "hours, but one machine is out of use for {n} of those hours. How many {things} are sorted?",
        "({m} * {b} + {k} * {a}) * {c} - {n} * {a}",
    ),
)
# A short program, or an idea.
HARD = (
    (
        "How many integers from 1 to {a} are divisible by exactly one of {k}, {m} and {b}?",
        "sum([x % {k}, x % {m}, x % {b}].count(0) == 1 for x in range(1, {a} + 1))",
    ),
    (
        "Find the remainder when {b}^({c}^{m}) + {n}! is divided by {a}.",
        "(pow({b}, {c} ** {m}, {a}) + math.factorial({n})) % {a}",
    ),
    (
        "A path from (0, 0) to ({m} + {k}, {n}) takes unit steps right or up. How many such paths avoid the point "
        "({k}, {k})? Give the remainder on division by {a}.",
        "(math.comb({m} + {k} + {n}, {n}) - math.comb(2 * {k}, {k}) * math.comb({m} + {n} - {k}, {m})) % {a}",
    ),
    (
        "In how many ways can {a} cents be paid with coins of {b}, {c} and 1 cents, if no more than {m} coins of "
        "1 cent are used? Only the number of each kind of coin matters.",
        "sum(({a} - {b} * x - z) % {c} == 0 for z in range({m} + 1) for x in range(({a} - z) // {b} + 1))",
    ),
    (
        "How many points with integer coordinates lie strictly inside the ellipse {k}x^2 + {m}y^2 = {a}, and on "
        "neither axis?",
        "4 * sum(math.isqrt(({a} - 1 - {m} * y * y) // {k}) for y in range(1, math.isqrt(({a} - 1) // {m}) + 1))",
    ),
    (
        "How many fractions in lowest terms lie strictly between 1/{m} and 1/{k} and have a denominator of at most "
        "{b}?",
        "sum(math.gcd(p, q) == 1 for q in range(1, {b} + 1) for p in range(q // {m} + 1, (q - 1) // {k} + 1))",
    ),
    (
        "Write the number of ways to choose {m} of {b} {things}, all different, in base {k}. What is the sum of its "
        "digits, written in base ten?",
        "sum(math.comb({b}, {m}) // {k} ** place % {k} for place in range({b}))",
    ),
    (
        "{m} fair dice each have faces numbered 1 to {k}. In how many of the possible rolls is the total exactly {n} "
        "more than the least possible? Give the remainder on division by {a}.",
        "sum((-1) ** j * math.comb({m}, j) * math.comb({n} - {k} * j + {m} - 1, {m} - 1) "
        "for j in range(min({m}, {n} // {k}) + 1)) % {a}",
    ),
)
LEVELS = {"easy": EASY, "medium": MEDIUM, "hard": HARD}


def generate(count: int, level: str, split: str, seed: int) -> list[dict[str, Any]]:
    """Distinct problems. A problem's numbers alone decide its split, so no seed puts it in two."""
    rng = random.Random(f"{level} {split} {seed}")
    rows: dict[str, dict[str, Any]] = {}
    kinds = LEVELS[level]
    for _ in range(200 * count):
        wording, expression = kinds[len(rows) % len(kinds)]
        b, c = rng.sample(range(102, 990), 2)
        numbers = {"a": b * rng.randint(12, 99), "b": b, "c": c, "k": rng.randint(3, 9)}
        numbers |= {"m": rng.randint(12, 79), "n": rng.randint(12, 79)}
        used = sorted(value for name, value in numbers.items() if f"{{{name}}}" in expression)
        if {0: "test", 1: "dev"}.get(zlib.crc32(repr(used).encode()) % 8, "train") != split:
            continue
        solution = expression.format(**numbers)
        rows[solution] = {
            "prompt": wording.format(name=rng.choice(NAMES), things=rng.choice(THINGS), **numbers),
            "answer": str(eval(solution, {"math": math})),  # One of the expressions above, never a model's.
            "expert_code": "import math\n" * ("math." in solution) + f"print({solution})",
        }
        if len(rows) == count:
            break
    return list(rows.values())[:count]
