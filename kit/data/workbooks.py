"""Read an Excel workbook as the text that its cells show, so that it gives the same rows as its CSV export."""

import contextlib
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from kit.data.columns import Wanted
from kit.data.records import BadData, Record, check_size, choose_part
from kit.data.tables import HEADER_WITHIN, Line, header_likeness, read_grid


def read_workbook(data: bytes, wanted: Wanted, split: str | None) -> Iterator[Record]:
    with _open(data, data_only=True) as book:
        sheets = {sheet.title: sheet for sheet in book.worksheets if split or sheet.sheet_state == "visible"}
        if split is None:  # Pass over sheets of notes.
            tables = {name: sheet for name, sheet in sheets.items() if _has_header(sheet, wanted)}
            sheets = tables or {book.active.title: book.active}
        sheet = choose_part(sheets, split)
        gaps: list[Any] = []
        yield from read_grid(_lines(sheet, gaps), wanted, "row")
    if gaps:
        _refuse_uncalculated(data, sheet.title, set(gaps))


@contextlib.contextmanager
def _open(data: bytes, data_only: bool) -> Iterator[Any]:
    import openpyxl

    try:
        check_size(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        with warnings.catch_warnings(action="ignore"):  # They are about styles, which do not matter here.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)
        with contextlib.closing(book):
            yield book
    except BadData:
        raise
    except Exception as error:  # Damage surfaces from the zip, zlib and XML layers, which share no base class.
        raise BadData(f"is no readable xlsx workbook ({error}). Save it again as xlsx or CSV.") from error


def _has_header(sheet: Any, wanted: Wanted) -> bool:
    return any(any(header_likeness(cells, wanted)) for _, cells in itertools.islice(_lines(sheet, []), HEADER_WITHIN))


def _lines(sheet: Any, gaps: list[str]) -> Iterator[Line]:
    """The sheet's rows. Cells that exist and hold no value are noted in `gaps`."""
    sheet.reset_dimensions()  # Many programs record a wrong size.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        gaps += [c.coordinate for c in cells if c.value is None and c.data_type == "n" and hasattr(c, "coordinate")]
        yield number, [_shown(cell) for cell in cells]


def _refuse_uncalculated(data: bytes, title: str, gaps: set[str]) -> None:
    with _open(data, data_only=False) as book:
        book[title].reset_dimensions()
        for cell in itertools.chain.from_iterable(book[title].iter_rows()):
            if cell.data_type == "f" and cell.coordinate in gaps:
                raise BadData(
                    f"cell {cell.coordinate} is a formula that was never calculated. "
                    "Open the workbook in a spreadsheet program and save it."
                )


def _shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    if isinstance(value, datetime.time) and not value.second:
        return f"{value.hour}:{value.minute:02}"
    if isinstance(value, int | float):
        if cell.number_format.endswith("%"):
            return f"{value * 100:.15g}%"
        # Excel keeps 15 digits, and shows 7 as 007 under the format 000.
        digits = str(value) if isinstance(value, int) else f"{value:.15g}"
        return digits.zfill(len(cell.number_format)) if re.fullmatch("0+", cell.number_format) else digits
    return str(value).replace("_x000D_", "").replace("\r\n", "\n")
