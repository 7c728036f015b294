"""Find a source's pictures, and put them in the column "image", or "images" where a row has several."""

import re
from pathlib import Path
from typing import Any

from kit.core.images import SUFFIXES, is_image, is_image_data
from kit.data.chats import parsed
from kit.data.columns import fold, named
from kit.data.records import BadData, Record

_USUAL = re.compile(r"(decoded)?(image|img|picture|photo|figure|screenshot)(path|file|url)?s?\d?")
ROWS_SAMPLED = 100


def with_pictures(records: list[Record], name: str | None, folder: Path, ask: bool) -> list[Record]:
    """A file is given by its whole path. `ask` refuses pictures whose column does not say that they are shown."""

    def listed(value: Any) -> list[Any]:
        items = value if isinstance(value := parsed(value), list) else [value]
        return [located(item) for item in items if item is not None and item != ""]

    def located(item: Any) -> Any:
        is_path = isinstance(item, str) and item.strip().lower().endswith(SUFFIXES) and "://" not in item
        return str((folder / Path(item.strip()).expanduser()).resolve()) if is_path else item

    every = list(records[0][1])
    sample = [row for _, row in records[:ROWS_SAMPLED]]
    if name:
        columns = [named(every, name, "Pass one of them as image=.")]
    else:
        usual = {c: [item for row in sample for item in listed(row[c])] for c in every if _USUAL.fullmatch(fold(c))}
        columns = [column for column, items in usual.items() if any(map(is_image, items))]
        # Addresses of pictures that are not here: each is refused below.
        columns = columns or [c for c, items in usual.items() if any(map(_is_address, items))]
        if not all(column[-1].isdigit() for column in columns):
            columns = [min(columns, key=len)]
    if not columns:
        if ask and (other := next((c for c in every if is_image_data(sample[0][c])), None)):
            raise BadData(
                f'has pictures in "{other}". Pass image="{other}" to show them, or name the prompt\'s column with '
                "prompt= to keep them for the rewards."
            )
        return records

    several = len(columns) > 1 or any(isinstance(parsed(row[columns[0]]), list) for row in sample)
    moved = []
    for place, row in records:
        found = [item for column in columns for item in listed(row[column])]
        if not all(map(is_image, found)) or not (several or found):
            raise BadData(
                f'{place} has {row[columns[0]]!r:.60} in "{columns[0]}", which is no picture here. '
                "Mend or remove the row. A picture on the web must be downloaded first."
            )
        kept = {key: value for key, value in row.items() if key not in columns}
        moved.append((place, kept | ({"images": found} if several else {"image": found[0]})))
    return moved


def _is_address(item: Any) -> bool:
    return isinstance(item, str) and (item.lower().endswith(SUFFIXES) or item.startswith(("http", "data:image")))
