"""Find the one final answer in a reply."""

import re

# From the end of a reply. It bounds the work on one that repeats itself.
MARKS_READ = 16

_BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*+")
_BRACE = re.compile(r"\\.|[{}]", re.S)
_OR = re.compile(r"(?:[\s$,]|\\[()]|\\quad|\\text\{)*+or\b[^.\n]{0,20}$", re.I)
_MARK = re.compile(
    r"(?:\b(?:answer|(?:correct|best) (?:option|choice))\b|答案)[*_]{0,2}+"
    r"(?:[ \t]*+[:：]|(?P<is>\s++is\b:?)|(?P<heading>)(?=[ \t]*+\n))"
    r"|(?<!#)####(?![ \t]*+[#a-z]{2})",
    re.I,
)
_TAG = re.compile(r"<answer>(?!`?\s*+(?:tags?|and)\b)", re.I)
# The format, echoed: nothing stands where the answer would.
_PLACEHOLDER = re.compile(
    r"(?:\\text)?[\s{<\[]*+(?:(?:(?:your|the|my|final) )*answer(?: here)?|\.\.\.|…)?[\s}>\]]*", re.I
)
# Words before "answer" and after "answer is" with which a reply talks about the answer that it gave.
_ABOUT = re.compile(
    r"\b(?:this|that|your|each|an?|of|why this is the"
    r"|(?:if|why|how|whether|hope|sure|of|for|behind|(?:check|verify|explain|confirm)\w*)"
    r" (?:the|my|our)(?: final)?) $",
    re.I,
)
_REMARK = re.compile(
    r"(?:[a-z]+ly )?(?:(?:in)?correct|right|wrong|(?:un)?clear|\w+ful|valid|reasonable|exact|unique|above|\w{4,}ed)$"
    r"|(?!(?:[a-z]+ly|about|around|equal|option|choice|therefore|thus|indeed|in fact|not)\b)[a-z]+ \S+ \S"
)
# A number, a formula, an option's letter, or the word that there is none.
_VALUE = re.compile(r"(?!not )(?:.*[\d\\]|\W*[A-Z]\b(?! [a-z])|\W*[b-h]\W*$|(?i:no|none|impossible|undefined|zero)\b)")
_PLAIN_HASHES = re.compile(r"^####[ \t]*+(.++)\Z", re.M)
# A reason or a full stop ends the answer, but not the stop of "St." or one before a second thought.
_END = re.compile(r"\n|(?<![A-Z])(?<![A-Z][a-z])\.[ \t](?!\s*+(?i:or|maybe|perhaps)\b)|,? (?:because|since)\b")


def final_answer(text: str) -> str | None:
    """The last box, or else the last marked answer; None if there is neither. A later mention displaces nothing.

    One that is cut off, or offered as an alternative to the one before, is the empty string: it matches nothing.
    """
    for find in (_boxed, _tagged, _marked):
        if (answer := find(text)) is not None:
            return answer
    # Words after the hashes are a Markdown heading, except on the last line.
    return last[1].strip() if (last := _PLAIN_HASHES.search(text)) else None


def _boxed(text: str) -> str | None:
    boxes = [(found.start(), *_box(text, found.end())) for found in list(_BOX.finditer(text))[-MARKS_READ:]]
    filled = [box for box in boxes if box[1] is None or not _PLACEHOLDER.fullmatch(box[1])] or boxes
    if not filled:
        return None
    start, answer, _ = filled[-1]
    if len(filled) > 1 and filled[-2][1] != answer and _OR.match(text, filled[-2][2], start):
        return ""
    return answer or ""


def _tagged(text: str) -> str | None:
    tags = list(_TAG.finditer(text))[-MARKS_READ:]
    for tag in reversed(tags):
        inside = re.match(r"(.*?)</answer>", text[tag.end() :], re.I | re.S)
        if not inside or not _PLACEHOLDER.fullmatch(inside[1]):
            return inside[1].strip() if inside else ""
    return "" if tags else None


def _marked(text: str) -> str | None:
    answers: list[str] = []
    mentions: list[str] = []
    for mark in list(_MARK.finditer(text))[-MARKS_READ:]:
        rest = text[mark.end() :].lstrip("* \t\r\n")
        display = re.match(r"\$\$(.*?)\$\$|\\\[(.*?)\\\]", rest, re.S)
        answer = (display[1] or display[2] or "" if display else _END.split(rest, maxsplit=1)[0]).strip()
        about = _ABOUT.search(text, max(0, mark.start() - 40), mark.start())
        remark = _REMARK.match(answer.rstrip(".!")) if mark["is"] else mark["heading"] is not None and _in_prose(mark)
        # After a value, words alone describe it: "the answer is in dollars".
        describes = answer and answers and _VALUE.match(answers[-1]) and not _VALUE.match(answer)
        echo = answer and _PLACEHOLDER.fullmatch(answer)
        (mentions if about or remark or describes or echo else answers).append(answer)
    return answers[-1] if answers else mentions[0] if mentions else None


def _in_prose(mark: re.Match[str]) -> bool:
    """Whether a line that ends in "answer" is a sentence, and no heading."""
    line = mark.string[max(0, mark.start() - 80) : mark.start()].rpartition("\n")[2]
    return len(re.findall(r"[a-z]+", line, re.I)) > 2


def stated_answer(text: str) -> str:
    """The final answer, or the whole text where nothing is marked."""
    answer = final_answer(text)
    return text.strip() if answer is None else answer


def _box(text: str, start: int) -> tuple[str | None, int]:
    """A box's content, which is None if it is cut off, and its end."""
    if not text.startswith("{", start):
        bare = re.match(r"[^\s$]*", text[start:])
        return bare[0] if bare else None, start
    depth = 0
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start + 1 : brace.start()].strip(), brace.end()
    return None, len(text)
