"""Read CSV and its relatives, and find the header of any grid of cells. Every cell stays text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from kit.data.columns import Wanted, fold
from kit.data.records import MAX_BYTES, BadData, Record, check_shape, quoted

Line = tuple[int, list[str]]

HEADER_WITHIN = 50  # Rows that are not empty.
_TOTALS = re.compile(r"\s*(?:(?:grand )?totals?|sum):?\s[\s\d.,%-]*", re.I)
_DELIMITERS = "\0,;\t|"  # No text holds the first: it reads a file of one column, commas and all.


def read_delimited(text: str, wanted: Wanted) -> Iterator[Record]:
    csv.field_size_limit(MAX_BYTES)
    delimiter = max(_DELIMITERS, key=lambda delimiter: _fit(text, delimiter, wanted))
    _, header = find_header(_sample(text, delimiter), wanted)
    # Spaces around cells are content, unless the header shows that the file is laid out with them.
    padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    return read_grid(_lines(text, delimiter, padded), wanted, "line")


def _lines(text: str, delimiter: str, padded: bool) -> Iterator[Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True)
    number = 1
    try:
        for cells in reader:
            yield number, [cell.strip() for cell in cells] if padded else cells
            number = reader.line_num + 1
    except csv.Error as error:
        if delimiter == "\t":  # Most programs write tab-separated text with no quoting at all.
            rest = enumerate(text.split("\n")[number - 1 :], number)
            if reader.line_num == number:
                yield from ((number, line.split("\t")) for number, line in rest)
                return
        raise BadData(
            f"line {number} has a quotation mark that is not closed at the end of its cell. "
            'Put quotation marks around the whole cell, and double those inside it ("").'
        ) from error


def _sample(text: str, delimiter: str) -> list[Line]:
    rows = enumerate(csv.reader(io.StringIO(text[:1_000_000]), delimiter=delimiter), 1)
    return list(itertools.islice((row for row in rows if _filled(row[1])), HEADER_WITHIN))


def _fit(text: str, delimiter: str, wanted: Wanted) -> tuple[tuple[bool, ...], int]:
    """How well a delimiter suits: first by the header that it reveals, then by the rows that are as wide."""
    sample = _sample(text, delimiter)
    start, header = find_header(sample, wanted)
    likeness = header_likeness(header, wanted)
    if len(header) == 1 and any(likeness):
        # One column, unless every row has several: then this "header" is more likely a title.
        widths = {len(cells) for number, cells in sample if number > start}
        return likeness, len(sample) > 2 and len(widths) == 1 and widths != {1}
    return likeness, sum(len(cells) == len(header) > 1 for _, cells in sample)


def header_likeness(cells: list[str], wanted: Wanted) -> tuple[bool, ...]:
    names = {fold(cell[:200]) for cell in cells}
    prompt, answer = not names.isdisjoint(wanted.prompts), not names.isdisjoint(wanted.answers)
    return prompt and answer, (prompt or answer) and _filled(cells) > 1, prompt


def find_header(sample: list[Line], wanted: Wanted) -> Line:
    """The first row with the wanted names or, if none has them, the first that is as full as most."""
    if not sample:
        return 0, []
    header = max(sample, key=lambda line: header_likeness(line[1], wanted))
    both, *one = header_likeness(header[1], wanted)
    if both:
        return header
    if any(one):  # A data cell may happen to read "text". A header has no row as full right above it.
        for above in reversed(sample[: sample.index(header)]):
            if above[0] == header[0] - 1 and _filled(above[1]) >= max(2, _filled(header[1])):
                header = above
        return header
    width = Counter(_filled(cells) for _, cells in sample).most_common(1)[0][0]
    return next(line for line in sample if _filled(line[1]) >= width)


def read_grid(lines: Iterable[Line], wanted: Wanted, unit: str) -> Iterator[Record]:
    """The rows under the header, less empty ones and repeats of the header."""
    filled = (line for line in lines if _filled(line[1]))
    sample = list(itertools.islice(filled, HEADER_WITHIN))
    start, header = find_header(sample, wanted)
    check_shape(0, len(header))
    names = [cell.strip().strip("\ufeff\u200b") for cell in header]
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise BadData(f"{unit} {start} names the column {quoted(twice)} twice. Rename one of them.")
    known = wanted.prompts | wanted.answers
    needed = max((index + 1 for index, name in enumerate(names) if fold(name) in known), default=0)
    width = max((index + 1 for index, name in enumerate(names) if name), default=0)

    number, cells = start, header
    for number, cells in itertools.chain((line for line in sample if line[0] > start), filled):
        if cells == header:
            continue
        if unit == "line" and (_filled(cells[width:]) or len(cells) < needed):
            raise BadData(
                f"line {number} does not fit the header of {width} columns: it holds {quoted(cells)}. "
                "Mend or remove the line. A cell that holds the separator needs quotation marks around it."
            )
        row = {}
        for index, (name, cell) in enumerate(itertools.zip_longest(names, cells, fillvalue=""), 1):
            if name or cell.strip():
                row[name or f"column_{index}"] = cell
        yield f"{unit} {number}", row
    if _TOTALS.fullmatch(" ".join(cells)):
        raise BadData(f"{unit} {number} looks like a row of totals. Remove it or, if it is data, move it up.")


def _filled(cells: list[str]) -> int:
    return sum(map(bool, map(str.strip, cells)))
