"""Seeded splits that share no problem."""

import hashlib
from collections import defaultdict

from kit.core.episodes import Row
from kit.core.errors import KitError, say
from kit.data.problems import groups_of, problem_ids

MOST_TEST_ROWS = 200
MOST_DEV_ROWS = 64
# A public test set shares a few problems with its training set. More than this share is a mistake.
MOST_LEAKED = 0.2


def split_rows(
    rows: list[Row],
    *,
    test: int | float | None = None,
    dev: int | float | None = None,
    seed: int = 0,
    by: str | None = None,
    repeats: bool = True,
) -> tuple[list[Row], list[Row], list[Row]]:
    """Train, dev and test rows, each in their first order. The choice does not depend on that order.

    Args:
        test, dev: A count of distinct problems, or a fraction below 1. Left out, a fifth and a tenth, up to 200 and 64.
        by: A column whose rows stay together where they share its value. A split may then miss its size.
        repeats: False keeps one row of each held-out problem, as its copies would only be scored again.
    """
    problems = problem_ids(rows)
    groups = problems if by is None else groups_of(rows, problems, by)
    members = defaultdict(set)
    for group, problem in zip(groups, problems, strict=True):
        members[group].add(problem)
    total = sum(map(len, members.values()))
    if test is None:
        test = min(MOST_TEST_ROWS, max(total // 5, int(len(rows) >= 5)))
    if dev is None:
        dev = min(MOST_DEV_ROWS, total // 10)

    free = sorted(members, key=lambda group: hashlib.sha256(f"{seed}:{group}".encode(errors="replace")).digest())
    homes: dict[str, str] = {}
    for name, size in (("test", test), ("dev", dev)):
        room = wanted = _count(name, size, total)
        for group in free:
            if room > 0 and (len(members[group]) <= room or room == wanted):
                homes[group] = name
                room -= len(members[group])
        free = [group for group in free if group not in homes]
    if not free:
        raise KitError(
            f"{len(rows)} rows with {len(members)} different {f'values of {by}' if by else 'problems'} leave none to "
            f"train on after test={test} and dev={dev}. Add rows, or hold out fewer."
        )

    splits: dict[str, list[Row]] = {"train": [], "dev": [], "test": []}
    seen = set()
    for row, group, problem in zip(rows, groups, problems, strict=True):
        if repeats or group not in homes or (group, problem) not in seen:
            splits[homes.get(group, "train")].append(row)
        seen.add((group, problem))
    return splits["train"], splits["dev"], splits["test"]


def without_leaks(train: list[Row], held_out: list[Row], by: str | None = None) -> list[Row]:
    """The training rows, less those that repeat a held-out problem. A large overlap is left to the preflight."""
    ids = problem_ids(train + held_out, by)
    shared = set(ids[: len(train)]) & set(ids[len(train) :])
    if not shared or sum(problem in shared for problem in ids[len(train) :]) > MOST_LEAKED * len(held_out):
        return train
    kept = [row for row, problem in zip(train, ids, strict=False) if problem not in shared]
    say(f"Left out {len(train) - len(kept)} of the {len(train)} training rows: they repeat held-out problems.")
    return kept


def _count(name: str, size: int | float, total: int) -> int:
    if isinstance(size, int) and size >= 0:
        return size
    if isinstance(size, float) and 0 <= size < 1:
        return max(1, round(size * total)) if size else 0
    raise KitError(f"{name}={size!r} is no size. Give a whole number of problems, or a fraction below 1.")
