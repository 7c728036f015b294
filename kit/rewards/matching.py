"""Rewards that compare a reply with the row's `answer`: they give None where it has no usable one."""

import json
import re
import string
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from kit.core.actions import Completion, parse_action, visible_text
from kit.rewards.final import stated_answer
from kit.rewards.gold import accepted, best, matcher
from kit.rewards.notation import MAX_CHARACTERS, number, readings, split_unit, tidy, unbracket, undress

_NUMERAL = re.compile(r"(?:(?<![\w)])-|(?<![\w.]))\.?\d(?:[\d.,/:]|[eE][-+]?(?=\d))*+%?(?: (?:thousand|[mb]illion))?")
_MARKUP = re.compile(r"\\(?:text|math)[a-z]{0,2} ?\{([^{}]*)\}|\*\*|\$|\\[()]|\\(?= )")
_TOKEN = re.compile(r"[\u3040-\u9fff]|[^\W_\u3040-\u9fff]+(?:[.,]\d+)*")
_LETTER = re.compile(r"(?:option |choice )?[(\[]?([a-z])(?:[)\]]?|[)\].:] (.*))")
_ANOTHER_LETTER = re.compile(r"(?:^| )\(?[a-z][).:] |(?:^|\b(?:or|and) )\(?[a-z](?:$|[).,])")


@matcher(lambda gold, row: str(gold))
def exact_match(completions: Sequence[Completion], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """The reply, or its marked answer, is the gold text. Letter case, spacing and dress do not count."""
    scores = []
    for text, golds in zip(map(visible_text, completions), answer, strict=True):
        forms = {_plain(text), _plain(stated_answer(text))}
        forms |= set(map(unbracket, forms))
        scores.append(best(_plain(str(gold)) in forms for gold in accepted(golds)))
    return scores


@matcher(lambda gold, row: stated_answer(str(gold)))
def numeric_match(
    completions: Sequence[Completion],
    answer: Sequence[Any],
    tolerance: float | Sequence[float | str | None] = 0.0,
    **kwargs: Any,
) -> list[float | None]:
    """The reply's marked answer, or its only number, is within `tolerance` (a number or a column) of the gold."""
    margins = tolerance if isinstance(tolerance, list | tuple) else [tolerance] * len(completions)
    return [
        best(_close(_quantity(text), _quantity(str(gold)), Fraction(str(margin or 0))) for gold in accepted(golds))
        for text, golds, margin in zip(map(visible_text, completions), answer, margins, strict=True)
    ]


@matcher(lambda gold, row: _option(gold, _options(row.get("choices"))).upper())
def choice_match(
    completions: Sequence[Completion], answer: Sequence[Any], choices: Sequence[Any] | None = None, **kwargs: Any
) -> list[float | None]:
    """The reply picks the gold option and no other: "B", "(b)", "B) Paris" or "Answer: B".

    With a `choices` column of lists, an option may also be given by its text, and the gold by its index from 0.
    """
    scores = []
    for completion, golds, listed in zip(completions, answer, choices or [None] * len(answer), strict=True):
        options = _options(listed)
        picked = _option(stated_answer(visible_text(completion)), options)
        scores.append(best(picked == right if (right := _option(gold, options)) else None for gold in accepted(golds)))
    return scores


@matcher(lambda gold, row: json.dumps(_fields(gold, row.get("action_key", "action_type"))))
def action_match(
    completions: Sequence[Completion], answer: Sequence[Any], action_key: str = "action_type", **kwargs: Any
) -> list[float | None]:
    """The reply's one JSON action has the gold name or, where the gold is an object, all of its fields."""
    scores = []
    for completion, golds in zip(completions, answer, strict=True):
        action, wanted = parse_action(completion, key=action_key), accepted(golds, objects=True)
        scores.append(best(bool(action and _fields(g, action_key).items() <= action.items()) for g in wanted))
    return scores


def f1(completions: Sequence[Completion], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """From 0 to 1: the F1 score of the words of the reply, or of its marked answer, against the gold's."""
    stated = (_words(stated_answer(visible_text(completion))) for completion in completions)
    return [
        best(2 * (ours & theirs).total() / (ours + theirs).total() for theirs in map(_words, accepted(golds)))
        for ours, golds in zip(stated, answer, strict=True)
    ]


def _words(text: Any) -> Counter[str]:
    """As SQuAD counts them, without case, punctuation or articles. An answer of those alone is one word."""
    plain = _plain(str(text))
    return Counter([word for word in _TOKEN.findall(plain) if word not in ("a", "an", "the")] or [plain])


def _plain(text: str) -> str:
    return undress(text).casefold()


def _quantity(text: str) -> str:
    """The one number that a text states, in tidy form, or the empty string."""
    text = tidy(stated_answer(text))
    value, _ = split_unit(text)
    if number(value) is not None:
        return value
    numerals = {numeral.rstrip(".,:") for numeral in _NUMERAL.findall(text)}
    return numerals.pop() if len(numerals) == 1 and "\\" not in text else ""


def _close(guess: str, gold: str, margin: Fraction) -> bool | None:
    if number(gold) is None:
        return None
    for ours, theirs in readings(guess, gold):
        one, other = number(ours), number(theirs)
        scale = 100 if theirs.endswith("%") else 1  # Around a percentage, the margin is in points.
        if one is not None and other is not None and abs(one - other) * scale <= margin:
            return True
    return False


def _options(choices: Any) -> dict[str, str]:
    listed = choices if isinstance(choices, list | tuple) else []
    return {
        letter: _plain(_MARKUP.sub(r"\1", str(text)))
        for letter, text in zip(string.ascii_lowercase, listed, strict=False)
    }


def _option(choice: Any, options: dict[str, str]) -> str:
    """The letter that a choice names, or else its plain text; the empty string if it is none of the `options`."""
    if options and isinstance(choice, int):
        return dict(enumerate(options)).get(choice, "")
    text = _plain(_MARKUP.sub(r"\1", undress(str(choice)[:MAX_CHARACTERS])))
    text = text if text in options.values() else unbracket(text)
    by_text = {option: letter for letter, option in options.items()}
    if text in by_text and text not in options:
        return by_text[text]
    if (pick := _LETTER.fullmatch(text)) and not _ANOTHER_LETTER.search(pick[2] or ""):
        letter = pick[1]
        return letter if not options or (letter in options and by_text.get(pick[2], letter) == letter) else ""
    return "" if options else text


def _fields(gold: Any, key: str) -> dict[str, Any]:
    return gold if isinstance(gold, dict) else parse_action(str(gold), key=key) or {key: str(gold).strip()}
