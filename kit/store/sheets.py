"""Rows written for a person to open. A spreadsheet holds text, never a formula."""

import csv
import json
import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kit.core.episodes import Row
from kit.core.errors import KitError, say
from kit.core.images import as_json
from kit.store.folder import file_digest, replacing

# A spreadsheet runs a cell that starts with one of these signs, unless it is a plain number.
_FORMULA = re.compile(r"(?![-+]?\d+(\.\d+)?\Z)\s*[-+=@]")
LONGEST_CELL = 32_767
# In the run folder, an empty file for each file of predictions, named by its hash.
WRITTEN = ".predictions"


def writer_for(out: str | Path, source: Any, run: Path) -> Callable[[list[Row]], None]:
    """Asked for before the model loads, so that a bad name costs nothing. It replaces only what this run wrote."""
    path, written = Path(out).expanduser().resolve(), run / WRITTEN
    write = _WRITERS.get(path.suffix.lower())
    if write is None or path.is_dir():
        raise KitError(f"Predictions cannot be written to {path.name}. End its name in {', '.join(_WRITERS)}.")
    if isinstance(source, str | Path) and Path(source).expanduser().resolve() == path:
        raise KitError(f"{path} is the file of new rows. Name another file for the predictions.")
    if path.exists() and path.stat().st_size and not (written / file_digest(path)).exists():
        raise KitError(f"{path} is not this run's own predictions, unedited. Name another file, or delete that one.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise KitError(f"Cannot write {path} ({error.strerror}). Name another file for the predictions.") from None

    def save(rows: list[Row]) -> None:
        with replacing(path) as scratch:
            write(rows, scratch)
        # The run folder may be read-only.
        with suppress(OSError):
            written.mkdir(exist_ok=True)
            (written / file_digest(path)).touch()

    return save


def _json_lines(rows: list[Row], path: Path) -> None:
    path.write_text("".join(json.dumps(row, default=as_json) + "\n" for row in rows), encoding="utf-8")


def _json(rows: list[Row], path: Path) -> None:
    path.write_text(json.dumps(rows, default=as_json, indent=2) + "\n", encoding="utf-8")


def _csv(rows: list[Row], path: Path, dialect: str = "excel") -> None:
    # Excel needs the byte-order mark to read UTF-8, and takes a leading apostrophe to mean text.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        lines = ([f"'{cell}" if _FORMULA.match(cell) else cell for cell in line] for line in _cells(rows))
        csv.writer(file, dialect).writerows(lines)


def _workbook(rows: list[Row], path: Path) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    book = Workbook()
    for number, line in enumerate(_cells(rows), 1):
        for place, text in enumerate(line, 1):
            if len(text) > LONGEST_CELL:
                say(f"A cell of row {number} is cut to Excel's {LONGEST_CELL} characters. A .jsonl file keeps all.")
            book.worksheets[0].cell(number, place, ILLEGAL_CHARACTERS_RE.sub("\ufffd", text)).data_type = "s"
    book.save(path)


def _cells(rows: list[Row]) -> list[list[str]]:
    def text(value: Any) -> str:
        return json.dumps(value, default=as_json, ensure_ascii=False) if isinstance(value, list | dict) else str(value)

    return [list(rows[0]), *(["" if value is None else text(value) for value in row.values()] for row in rows)]


_WRITERS: dict[str, Callable[[list[Row], Path], None]] = {
    ".csv": _csv,
    ".tsv": lambda rows, path: _csv(rows, path, "excel-tab"),
    ".xlsx": _workbook,
    ".jsonl": _json_lines,
    ".json": _json,
}
