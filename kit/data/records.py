"""What every reader returns, and the limits that they all keep."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from kit.core.errors import KitError

# A place that the user can find, such as "line 7", and what is there.
Record = tuple[str, Any]
Part = TypeVar("Part")

MAX_BYTES = 2**30
MAX_ROWS = 5_000_000
MAX_COLUMNS = 1_000
MAX_DEPTH = 50


class BadData(KitError):
    """A fault in a source. The message reads on from the source's name, which `load_rows` puts in front."""


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise BadData(f"holds more than {MAX_BYTES / 2**30:g} GiB. Save a sample of it, and load that.")


def check_shape(rows: int, columns: int) -> None:
    if rows > MAX_ROWS:
        raise BadData(f"has more than {MAX_ROWS:,} rows. Save a sample of it, and load that.")
    if columns > MAX_COLUMNS:
        raise BadData(f"has more than {MAX_COLUMNS:,} columns. Remove some, or nest them in one column.")


def quoted(names: Iterable[object]) -> str:
    """Names as a message lists them: "a", "b" and "c"."""
    shown = [f'"{str(name)[:40]}"' for name in names]
    if len(shown) > 12:
        shown[11:] = [f"{len(shown) - 11} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def choose_part(parts: Mapping[str, Part], split: str | None) -> Part:
    """The sheet, key or split that was asked for; otherwise the only one, or the one called train."""
    if not parts:
        raise BadData("is empty. Save it again.")
    if split is None and len(parts) == 1:
        return next(iter(parts.values()))
    for name, part in parts.items():
        if name.casefold() == (split or "train").casefold():
            return part
    missing = f', and no "{split}"' if split else ""
    raise BadData(f'has the parts {quoted(parts)}{missing}. Choose one, as in split="{next(iter(parts))}".')


def refuse_split(split: str | None) -> None:
    if split is not None:
        raise BadData(f'has no parts, and so no "{split}". Leave out split=.')


def plain(value: Any, depth: int = 0) -> Any:
    """A value in Python's own types: arrays and tuples as lists, and every spelling of a gap as None."""
    if isinstance(value, str):
        if not value.isascii():
            value.encode()  # Raises on half a surrogate pair, which no tokenizer takes.
        return str(value)
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {key: plain(item, depth + 1) for key, item in value.items()}
    if hasattr(value, "tolist"):
        return plain(value.tolist(), depth + 1)
    if (isinstance(value, float) and value != value) or type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value
