"""The maths reward. Plain numbers and words are settled here; algebra goes to a process that can be killed."""

import re
from collections.abc import Sequence
from typing import Any

from kit.core.actions import Completion, visible_text
from kit.rewards.final import final_answer, stated_answer
from kit.rewards.gold import accepted, best, matcher
from kit.rewards.notation import number, readings, same_unit, split_unit, tidy, unbracket
from kit.rewards.worker import equivalent

_WORD = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{3,}")
# Read as algebra, words would equal their anagrams, 9:45 would equal 3:15, and dates and numerals would lose digits.
_LITERAL = re.compile(
    r"^[a-zA-Z' ]{4,}$|[a-z]'|\d:\d\d(?!\d)|\d\}?_|\d\.\d+\.\d|^\d+([-/])\d+\1\d+$|\\[lc]?dots|\.\.\."
)
_NAMED = re.compile(r"^(?:[a-zA-Z]|\\[a-zA-Z]+)(?:_\{?\w+\}?)? ?= ?")


@matcher(lambda gold, row: rf"\boxed{{{stated_answer(str(gold))}}}")
def math_answer(completions: Sequence[Completion], answer: Sequence[Any], **kwargs: Any) -> list[float | None]:
    """1 where the last box, or else the marked answer, equals the gold exactly, and 0 otherwise.

    The gold may be a worked solution with its answer boxed or marked. Where it is blank, or prose with no marked
    answer, the result is None.
    """
    guesses = (tidy(final_answer(visible_text(completion)) or "") for completion in completions)
    return [
        best(_equal(guess, tidy(stated_answer(str(gold)))) for gold in accepted(golds))
        for guess, golds in zip(guesses, answer, strict=True)
    ]


def _equal(guess: str, gold: str) -> bool | None:
    if not gold or len(_WORD.findall(re.sub(r"(?<=\d) \([^()]*\)", "", gold))) > 6:
        return None
    if not guess:
        return False
    if _spelling(gold) in (_spelling(guess), _spelling(unbracket(guess))):
        return True
    if len(parts := re.split(r" ?; ?", gold)) > 1:  # The answers to a question in several parts, in order.
        guesses = re.split(r" ?; ?|, | and ", guess)
        return len(guesses) == len(parts) and all(map(_equal, guesses, parts))
    (guess, guess_unit), (gold, gold_unit) = split_unit(guess), split_unit(gold)
    if not same_unit(guess_unit, gold_unit):
        return False
    if guess.count("=") + gold.count("=") == 1:  # x = 9 answers 9, and 9 answers x = 9.
        guess, gold = _NAMED.sub("", guess), _NAMED.sub("", gold)
    return any(_same_value(*pair) for pair in readings(guess, gold))


def _same_value(guess: str, gold: str) -> bool:
    if _spelling(guess) == _spelling(gold):
        return True
    one, other = number(guess), number(gold)
    if one is not None and other is not None:
        return one == other
    if _LITERAL.search(guess) or _LITERAL.search(gold):
        return False
    return equivalent(guess if one is None else str(one), gold if other is None else str(other))


def _spelling(text: str) -> str:
    """What must agree for two answers to be the same on sight."""
    text = re.sub(r"\\text\{([^{}]*)\}|^\(([A-Z])\)$|\b0(?=\d:\d\d)", r"\1\2", text)
    text = re.sub(r"_\{(\w+)\}|(?<=[apAP])\.(?=[mM])|(?<=[mM])\.$", lambda m: f"_{m[1]}" if m[1] else "", text)
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", lambda word: word[0].lower(), text)
    return re.sub(r"(?<!\d) | (?!\d)", "", text)
