"""Tidy the many ways to write a quantity, and read plain numbers exactly."""

import re
from fractions import Fraction

MAX_CHARACTERS = 1000  # Of one answer. It also bounds the work of every pattern below.

_SYMBOLS = str.maketrans(
    {"−": "-", "–": "-", "×": r"\times ", "·": r"\cdot ", "÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm "}
    | {"≤": r"\le ", "≥": r"\ge ", "∪": r"\cup ", "²": "^2", "³": "^3", "½": " 1/2", "¼": " 1/4", "¾": " 3/4"}
)
_REWRITES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"\\?[$€£¥]|\\[()\[\]](?<!\\\\.)|\\(?:left|right|displaystyle)(?![a-z])|\\!", ""),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\s+", " "),
        (r"^[\s*`]+|[\s*`.]+$", ""),
        (r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?\{", r"\\text{"),
        (r"^\\text\{([^{}]*)\}$|\\text\{( ?[-\d.,]+ ?|[ei])\}", r"\1\2"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\varnothing|∅", r"\\emptyset"),
        (r"\{,\}", ","),
        (r"\^ ?\{? ?\\circ ?\}|\^ ?\\circ|°|\\degree", ""),
        (r" ?(?:\\?%|\\text\{ ?percent ?\}|\bpercent\b)", "%"),
        (r"^(\d+)(?:st|nd|rd|th)$", r"\1"),
        (r"\*\*", "^"),
        (r"√ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi "),
    ]
]
_UNIT = re.compile(
    r"(?<=[\w})]) ?(?:\\text\{ ?(?P<set>[a-zA-Z][a-zA-Z ./]*)\}"
    r"|(?<=[\d}] )(?P<bare>(?:[a-zA-Z]{3,}|[ckm]?m|[km]g|m[lL]|ft|in|lb|oz|hr|sq)(?:[ /][a-zA-Z]+){0,3}))"
    r"(?P<power>\^\{?[23]\}?)?$"
)
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Words that change or hedge the number before them, and so are no unit.
_NO_UNIT = re.compile(
    r"\b(?:or|and|not|no|if|maybe|perhaps|wrong|incorrect|more|less|least|most|plus|minus|squared|cubed|factorial"
    r"|halves|thirds|fourths|fifths|tenths|sin|cos|tan|log|sqrt|abc|xyz|[ap]\.?m)\b",
    re.I,
)
_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,2}(?: \d{3})+"
_DECIMAL = rf"(?:(?:{_GROUPED}|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{{1,3}})?"
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?) ?(?:(?P<plain>{_DECIMAL})|(?:(?P<whole>\d+)(?: |(?=\\)))?"
    rf"(?:(?P<top>{_DECIMAL}) ?/ ?(?P<bottom>{_DECIMAL})"
    rf"|\\frac\{{(?P<over>-?{_DECIMAL})\}}\{{(?P<under>{_DECIMAL})\}}))"
    rf"(?: ?(?:\\text\{{ ?)?(?P<scale>{'|'.join(_SCALES)})\}}?)?(?P<percent>%)?",
    re.A,
)


def tidy(text: str) -> str:
    """The same answer without money signs, spacing, emphasis and other dress. One that is too long is blank."""
    if len(text) > MAX_CHARACTERS:
        return ""
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def split_unit(text: str) -> tuple[str, str]:
    """A tidy answer as its value and its unit, which may be blank."""
    unit = _UNIT.search(text)
    if not unit or _NO_UNIT.search(words := (unit["set"] or unit["bare"]).strip()):
        return text, ""
    value = text[: unit.start()].strip()
    first, _, rest = words.partition(" ")
    if first.lower() in _SCALES:
        value, words = f"{value} {first.lower()}", rest
    return value, re.sub(r"(?<=\w\w)s\b|\W", "", words.lower() + (unit["power"] or ""))


def number(text: str) -> Fraction | None:
    """The exact value of a tidy decimal, fraction, mixed number or percentage; None for anything else."""
    if not (parts := _NUMBER.fullmatch(text)):
        return None
    top, bottom = (
        Fraction(re.sub("[, ]", "", digits))
        for digits in (parts["plain"] or parts["top"] or parts["over"], parts["bottom"] or parts["under"] or "1")
    )
    if not bottom:
        return None
    value = (int(parts["whole"] or 0) + top / bottom) * _SCALES.get(parts["scale"], 1)
    return value * (-1 if parts["sign"] == "-" else 1) / (100 if parts["percent"] else 1)


def readings(guess: str, gold: str) -> list[tuple[str, str]]:
    """The pairs to compare: where only one side has a percent sign, 50% answers both 0.5 and 50."""
    if guess.endswith("%") == gold.endswith("%"):
        return [(guess, gold)]
    return [(guess, gold), (guess.removesuffix("%"), gold.removesuffix("%"))]
