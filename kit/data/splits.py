"""Seeded splits that share no prompt."""

import hashlib
import json
import unicodedata
from collections import Counter
from typing import Any

from kit.core.episodes import Row
from kit.core.errors import KitError
from kit.core.images import is_image


def row_key(row: Row) -> str:
    """What makes two rows one problem: the prompt, whatever its case and spacing, or else the whole row."""
    if "prompt" not in row:
        return _written(row)
    prompt = row["prompt"]
    contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else [prompt]
    text = " ".join(content if isinstance(content, str) else _written(content) for content in contents)
    if is_image(row.get("image")):
        text += " " + _written(row["image"])
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def split_rows(
    rows: list[Row], *, test: int | float, dev: int | float, seed: int
) -> tuple[list[Row], list[Row], list[Row]]:
    """Train, dev and test rows, each in their first order. A size is a count of rows, or a fraction below 1.

    Rows that repeat a prompt stay together, so a split may miss its size slightly. The choice depends on the seed and
    the prompts alone, and not on their order.
    """
    keys = [row_key(row) for row in rows]
    repeats = Counter(keys)
    free = sorted(repeats, key=lambda key: hashlib.sha256(f"{seed}:{key}".encode(errors="replace")).digest())
    homes: dict[str, str] = {}
    for name, size in (("test", test), ("dev", dev)):
        room = wanted = _count(name, size, len(rows))
        for key in free:
            if room > 0 and (repeats[key] <= room or room == wanted):
                homes[key] = name
                room -= repeats[key]
        free = [key for key in free if key not in homes]
    if not free:
        raise KitError(
            f"{len(rows)} rows with {len(repeats)} different prompts leave none to train on after test={test} and "
            f"dev={dev}. Add rows, or hold out fewer."
        )
    splits: dict[str, list[Row]] = {"train": [], "dev": [], "test": []}
    for row, key in zip(rows, keys, strict=True):
        splits[homes.get(key, "train")].append(row)
    return splits["train"], splits["dev"], splits["test"]


def _count(name: str, size: int | float, total: int) -> int:
    if isinstance(size, int) and size >= 0:
        return size
    if isinstance(size, float) and 0 <= size < 1:
        return max(1, round(size * total)) if size else 0
    raise KitError(f"{name}={size!r} is no size. Give a whole number of rows, or a fraction below 1.")


def _written(value: Any) -> str:
    def other(item: Any) -> str:  # An image's repr holds its address, and an array's leaves out the middle.
        return hashlib.sha256(item.tobytes()).hexdigest() if hasattr(item, "tobytes") else repr(item)

    try:
        return json.dumps(value, sort_keys=True, default=other)
    except TypeError:  # Keys that JSON cannot hold or sort.
        return repr(value)
