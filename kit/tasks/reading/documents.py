"""A user's own documents as rows: cut into chunks, with the chunks that hold the evidence marked."""

import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from kit.core import KitError
from kit.data import load_rows

# Where to cut, from the best place to the worst: after a sentence, after a word.
BREAKS = (re.compile(r".*(?:[.!?][\"')”]?(?= )|[。！？](?=.))"), re.compile(r".+(?= )"))


def read_documents(source: str | Path | list[dict], chunk_size: int) -> list[dict]:
    if not isinstance(source, str | Path | list):
        raise KitError(
            f"documents is a {type(source).__name__}. A run must be able to read them again, so give a file, "
            "a Hub id or a list of dicts."
        )
    rows = []
    for number, row in enumerate(load_rows(source, template="{question}"), 1):
        for column in ("document", "evidence", "answer"):
            if not _texts(row.get(column)):
                raise KitError(
                    f'Row {number} of the documents has no "{column}". Each row needs a "question", a "document", '
                    'its "answer", and as "evidence" the words of the document that the answer rests on.'
                )
        rows.append(_chunked(row, number, chunk_size))
    return rows


def _chunked(row: dict, number: int, chunk_size: int) -> dict:
    text, starts = "", []
    for part in _texts(row["document"]):
        starts += [len(text) + start for start in _starts(part, chunk_size)]
        text += part + " "
    spans = list(pairwise([*starts, len(text)]))
    evidence = []
    for quote in _texts(row["evidence"]):
        if (begin := text.find(quote)) < 0:
            raise KitError(
                f"Row {number} of the documents has evidence that is not in its document: {quote!r:.80}. "
                "Quote it exactly, and give several quotes as a list."
            )
        # A quote that is cut in two is evidence in both chunks.
        shares = (text[max(start, begin) : min(end, begin + len(quote))].strip() for start, end in spans)
        evidence += [{"chunk": chunk, "text": share} for chunk, share in enumerate(shares) if share]
    choices, answers = row.get("choices") or [], _texts(row["answer"])
    if not isinstance(choices, list) or (choices and not set(answers) & set(_texts(choices))):
        raise KitError(
            f'Row {number} of the documents has "choices" that are no list with its answer in it. Mend them.'
        )
    return {
        "question": row["prompt"],
        "chunks": [text[start:end].strip() for start, end in spans],
        "evidence": sorted(evidence, key=lambda piece: piece["chunk"]),
        "answers": sorted(answers, key=lambda answer: answer not in _texts(choices)),
        "choices": _texts(choices),
    }


def _texts(value: Any) -> list[str]:
    """One text or several, each with its white space made single spaces."""
    items = value if isinstance(value, list) else [value]
    return [text for item in items if item is not None and (text := " ".join(str(item).split()))]


def _starts(text: str, size: int) -> list[int]:
    starts = [0]
    while len(text) - (start := starts[-1]) > size:
        # One character more, to see whether a word ends at the size.
        window = text[start : start + size + 1]
        end = start + next((cut.end() for rule in BREAKS if (cut := rule.match(window))), size)
        starts.append(end + (text[end] == " "))
    return starts
