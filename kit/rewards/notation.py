"""Undress an answer, tidy the many ways to write a quantity, and read plain numbers exactly."""

import re
import unicodedata
from fractions import Fraction

MAX_CHARACTERS = 1000  # Of one answer. It also bounds the work of every pattern below.

_QUOTES = str.maketrans("‘’“”", "''\"\"")
_FONT = r"\\(?:text(?:bf|it|rm|tt|sf|normal)?|math(?:rm|bf|it|sf|tt)|mbox|emph|underline|boldsymbol|boxed) ?\{"
# What stands around a whole answer: Markdown, quotation marks, a full stop, LaTeX's delimiters and its fonts.
_DRESS = re.compile(
    r"```\w*+ (.+) ```|[*`\"]++(.+)|(.*[^*`\".])[*`\".]++|'(.+)'|\$\$?([^$]+)\$\$?|\\[(\[]((?:(?!\\[)\]]).)+)\\[)\]]"
    rf"|{_FONT}((?:[^{{}}]|\{{[^{{}}]*\}})+)\}}"
)
_BRACKETS = re.compile(r"(?:\(|\[\[?|\{|<|__?)((?=.*[^\W_])[^()\[\]{}<>,]+?)(?:\)|\]\]?|\}|>|__?)")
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
        (_FONT, r"\\text{"),
        (r"^\\text\{([^{}]*)\}$|\\text\{( ?[-\d.,]+ ?|[ei])\}", r"\1\2"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\varnothing|∅", r"\\emptyset"),
        (r"\{,\}", ","),
        (r"\^ ?\{? ?\\circ ?\}|\^ ?\\circ|°|\\degree", ""),
        (r" ?(?:\\?%|\\text\{ ?percent ?\}|\bpercent\b)", "%"),
        (r"^-\(([\d./]+)\)$", r"-\1"),
        (r"^(\d+)(?:st|nd|rd|th)$", r"\1"),
        (r"\*\*", "^"),
        (r"√ ?(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
        (r"(?<![\\a-zA-Z])pi\b", r"\\pi "),
    ]
]
_SHORT_UNITS = "[ckm]?m|[km]g|m[lL]|ft|in|lb|oz|hr|sq"
_UNIT = re.compile(
    r"(?<=[\w})]) ?(?:\\text\{ ?(?P<set>[a-zA-Z][a-zA-Z ./]*)\}"
    rf"|(?<=[\d}}] )\((?P<noted>[a-zA-Z][a-zA-Z ./'-]{{2,}}+|{_SHORT_UNITS}|[gLCF]|[KMGT]B)\)"
    rf"|(?<=[\d}}] )(?P<bare>(?:[a-zA-Z]{{3,}}|{_SHORT_UNITS})(?:[ /][a-zA-Z]+){{0,3}}))"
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


def undress(text: str) -> str:
    """An answer without what stands around it, and with single spaces. Every built-in reward starts here."""
    text = " ".join(unicodedata.normalize("NFC", text).translate(_QUOTES).replace("\\_", "_").split())
    while len(text) <= MAX_CHARACTERS and (dressed := _DRESS.fullmatch(text)):
        text = next(filter(None, dressed.groups())).strip()
    return text


def unbracket(text: str) -> str:
    """Brackets dress a reply, as in [Paris]. In a gold answer they may be the point."""
    return undress(inside[1]) if len(text) <= MAX_CHARACTERS and (inside := _BRACKETS.fullmatch(text)) else text


def tidy(text: str) -> str:
    """A quantity, undressed, and without money signs and spacing. One that is too long is blank."""
    if len(text) > MAX_CHARACTERS:
        return ""
    text = undress(text).translate(_SYMBOLS)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text.strip()


def split_unit(text: str) -> tuple[str, str]:
    """A tidy answer as its value and its unit, which may be blank."""
    unit = _UNIT.search(text)
    if not unit or _NO_UNIT.search(words := (unit["set"] or unit["noted"] or unit["bare"]).strip()):
        return text, ""
    value = text[: unit.start()].strip()
    first, _, rest = words.partition(" ")
    if first.lower() in _SCALES:
        value, words = f"{value} {first.lower()}", rest
    return value, re.sub(r"(?<=\w\w)s\b|[^\w /]", "", words.lower() + (unit["power"] or ""))


def same_unit(one: str, other: str) -> bool:
    """Units are compared as written. One may be left out, or say less: "pieces" for "pieces of candy"."""
    short, long = sorted((one, other), key=len)
    return not short or short.replace(" ", "") == long.replace(" ", "") or long.startswith(f"{short} of ")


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
