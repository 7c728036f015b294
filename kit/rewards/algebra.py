"""Decide whether two LaTeX answers are equal. `worker.py` runs this file as a script, so it imports nothing of the kit.

math-verify supplies the parser and compares inequalities and unions. Numbers, tuples and equations are compared
here, because it rounds the first, reorders the second, and judges the third by their right sides.
"""

import contextlib
import functools
import json
import re
import signal
import sys
from fractions import Fraction
from typing import Any

import math_verify
import sympy
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy

CPU_SECONDS = 1.0
MEMORY_BYTES = 2 * 2**30

_DECIMAL = re.compile(r"(?:\d*\.\d+|\d+(?=[eE][-+]?\d))(?:[eE][-+]?\d{1,3})?")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\overline\{(\d+)\}")
_NORMALIZATION = NormalizationConfig(basic_latex=True, malformed_operators=True, units=False, nits=False, boxed="none")


def equal(guess: str, gold: str) -> bool:
    if gold.startswith("(") and "," in guess and not re.search(r"[(\[]|\\\{|=", guess):
        guess = f"({guess})"  # 1, 2 answers (1, 2), in that order.
    return _same(_parse(guess), _parse(gold))


@functools.lru_cache(maxsize=1024)
def _parse(text: str) -> Any:
    # The parser adds numbers that stand side by side: it reads both "2 3" and "2(3)" as 5.
    if re.search(r"\d +\d", re.sub(r"(\\frac|[_^]) ?\d ", "", text)):
        raise ValueError("two numbers with no sign between them")
    text = re.sub(r"(?<![_^])(\d|\)) ?\((?=[-\d./ ]+\))", r"\1\\cdot(", text)
    text = _REPEATING.sub(lambda m: _exact(_repeating(*m.groups())), text)
    text = _DECIMAL.sub(lambda m: _exact(Fraction(m[0])), text)
    text = re.sub(r"(?<![\\a-zA-Z])(?=(?:sin|cos|tan|log|ln|exp)\b)", r"\\", text).replace("%", r"\%")
    value = latex2sympy(
        text, normalization_config=_NORMALIZATION, conversion_config=ConversionConfig(lowercase_symbols=False)
    )
    if isinstance(value, sympy.And) and all(isinstance(link, sympy.Eq) for link in value.args):
        first, *_, last = value._unsorted_args  # x = 2 + 3 = 5 says that x is 5.
        return sympy.Eq(first.lhs, last.rhs, evaluate=False)
    return value


def _repeating(whole: str, fixed: str, period: str) -> Fraction:
    return (int(whole + fixed or 0) + Fraction(int(period), 10 ** len(period) - 1)) / 10 ** len(fixed)


def _exact(value: Fraction) -> str:
    return rf"{{\frac{{{value.numerator}}}{{{value.denominator}}}}}"


def _same(guess: Any, gold: Any) -> bool:
    if isinstance(guess, sympy.Eq) != isinstance(gold, sympy.Eq):
        guess, gold = _solved(guess), _solved(gold)
    if isinstance(guess, sympy.Eq) or isinstance(gold, sympy.Eq):
        return isinstance(guess, sympy.Eq) and isinstance(gold, sympy.Eq) and _same_equation(guess, gold)
    if any(isinstance(side, sympy.Rel | sympy.And | sympy.Union | sympy.Complement) for side in (guess, gold)):
        return math_verify.verify(gold, guess, allow_set_relation_comp=True, timeout_seconds=None)
    if isinstance(guess, sympy.FiniteSet) or isinstance(gold, sympy.FiniteSet):
        ours, theirs = (side.args if isinstance(side, sympy.FiniteSet) else [side] for side in (guess, gold))
        same = [[_same(one, other) for other in theirs] for one in ours]
        return all(map(any, same)) and all(map(any, zip(*same, strict=True)))
    (shape, ours), (gold_shape, theirs) = _entries(guess), _entries(gold)
    if shape or gold_shape:
        return shape == gold_shape and all(map(_same, ours, theirs))
    return _same_expression(guess, gold)


def _solved(value: Any) -> Any:
    """The right side of `x = ...`, `f(x) = ...`, `(x, y) = ...` or `2 + 3 = 5`; any other value as it is."""
    if not isinstance(value, sympy.Eq):
        return value
    names = isinstance(value.lhs, sympy.Symbol | sympy.core.function.AppliedUndef | sympy.Tuple | sympy.Interval)
    return value.rhs if names or _same(value.lhs, value.rhs) else value


def _entries(value: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """The shape and the entries of an ordered value. The parser takes (1, 2) for an interval, and (2, 1) for a pair."""
    if isinstance(value, sympy.Interval):
        return (2, bool(value.left_open), bool(value.right_open)), [value.start, value.end]
    if isinstance(value, sympy.Tuple) or (isinstance(value, sympy.MatrixBase) and value.cols == 1):
        return (len(value), True, True), list(value)
    return (value.shape, list(value)) if isinstance(value, sympy.MatrixBase) else ((), [])


def _same_equation(guess: Any, gold: Any) -> bool:
    if _same(guess.lhs, gold.lhs):
        return _same(guess.rhs, gold.rhs)
    ratio = sympy.simplify((guess.lhs - guess.rhs) / (gold.lhs - gold.rhs))
    return bool(ratio.is_number and ratio.is_finite and ratio != 0)


def _same_expression(guess: Any, gold: Any) -> bool:
    guess, gold = (side.subs(sympy.Symbol("i"), sympy.I).doit() for side in (guess, gold))
    if guess.has(sympy.nan, sympy.zoo):
        return False
    if guess == gold:
        return True
    # Most wrong answers differ at any one point, which is far quicker to see than to prove.
    difference = guess - gold
    point = {name: sympy.Rational(7 + 4 * n, 11) for n, name in enumerate(sorted(difference.free_symbols, key=str))}
    gap = abs(difference.evalf(30, subs=point))
    if gap.is_Float and gap > 1e-20:
        return False
    return difference.equals(0) is True


def _serve() -> None:
    if sys.platform == "linux":
        import resource

        with contextlib.suppress(ValueError):  # A lower limit is in force already.
            resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    equal(r"\sin^2 x + \cos^2 x", "1")  # SymPy's lazy imports must not count against the first answer.
    for line in sys.stdin:
        if sys.platform != "win32":
            # This signal ends the process. It counts CPU time, so that a busy machine makes no right answer wrong.
            signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            verdict = equal(*json.loads(line))
        except Exception:  # The parser raises plain Exception for what is not maths.
            verdict = False
        print(verdict, flush=True)


if __name__ == "__main__":
    _serve()
