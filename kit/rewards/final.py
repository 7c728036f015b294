"""Find the one final answer in a reply."""

import re

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_OR = re.compile(r"(?:[\s$,]|\\[()]|\\quad|\\text\{)*+or\b[^.\n]{0,20}$", re.I)
_MARK = re.compile(
    r"(?P<tag><answer>)|\banswer\b[*_]{0,2}+(?:[ \t]*+[:：]|\s++is\b:?|(?=[ \t]*+\n))|(?<!#)####(?![ \t]*+[#a-z]{2})",
    re.I,
)
_PLAIN_HASHES = re.compile(r"^####[ \t]*+(.++)\Z", re.M)
# A reason or a full stop ends the answer, but not the stop of "St." or one before a second thought.
_END = re.compile(r"\n|(?<![A-Z])(?<![A-Z][a-z])\.[ \t](?!\s*+(?i:or|maybe|perhaps)\b)|,? (?:because|since)\b")


def final_answer(text: str) -> str | None:
    """The last box, or else the last marked answer; None if there is neither.

    One that is cut off, or offered as an alternative to the one before, is the empty string: it matches nothing.
    """
    if boxes := list(_BOX.finditer(text)):
        answer, _ = _box(text, boxes[-1].end())
        if len(boxes) > 1:
            earlier, end = _box(text, boxes[-2].end())
            if earlier != answer and _OR.match(text, end, boxes[-1].start()):
                return ""
        return answer
    marks = list(_MARK.finditer(text))
    if tags := [mark for mark in marks if mark["tag"]]:
        inside = re.match(r"(.*?)</answer>", text[tags[-1].end() :], re.I | re.S)
        return inside[1].strip() if inside else ""
    if marks:
        rest = text[marks[-1].end() :].lstrip("* \t\r\n")
        display = re.match(r"\$\$(.*?)\$\$|\\\[(.*?)\\\]", rest, re.S)
        return (display[1] or display[2] or "" if display else _END.split(rest, maxsplit=1)[0]).strip()
    # Words after the hashes are a Markdown heading, except on the last line.
    return last[1].strip() if (last := _PLAIN_HASHES.search(text)) else None


def stated_answer(text: str) -> str:
    """The final answer, or the whole text where nothing is marked."""
    answer = final_answer(text)
    return text.strip() if answer is None else answer


def _box(text: str, start: int) -> tuple[str, int]:
    """A box's content and its end."""
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]*", text[start:])
        return bare[0] if bare else "", start
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return "", len(text)
