"""Refusing misspelt or mistyped keywords, with the nearest right one."""

import difflib
import math
from collections.abc import Iterable, Mapping
from typing import Any

from kit.core.errors import KitError

DTYPES = ("float16", "bfloat16", "float32")
MAY_BE_ZERO = ("seed", "warm_start", "choice_entropy", "format_weight", "alpha", "images")
# Names that are right in another place.
_ELSEWHERE = {
    "max_new_tokens": "It is an argument of kit.Task. For one run, set the config's max_completion_length.",
    "level": "It is an argument of the task: --level, or task_options.level in a config file.",
}


def check_names(given: Iterable[str], known: Iterable[str], owner: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = (
                f'Did you mean "{close[0]}"?'
                if close
                else f"It has {', '.join(known[:30])}{' and more' * (len(known) > 30)}."
            )
            raise KitError(f'{owner} has no option "{name}". {_ELSEWHERE.get(name, hint)}')


def check_options(given: Mapping[str, Any], types: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options that are not None, once their names, types and signs are found right."""
    check_names(given, types, owner)
    options = {name: value for name, value in given.items() if value is not None}
    for name, value in options.items():
        kind = types[name]
        if name == "dtype" and value not in DTYPES:
            raise KitError(f"dtype must be one of {', '.join(DTYPES)}, not {value!r}.")
        if kind is bool and not isinstance(value, bool):
            raise KitError(f"{name} must be True or False, not {value!r}.")
        if kind in (int, float):
            right_type = isinstance(value, int | kind) and not isinstance(value, bool) and math.isfinite(value)
            if not right_type or value < 0 or (value == 0 and name not in MAY_BE_ZERO):
                least = "zero or more" if name in MAY_BE_ZERO else "above zero"
                raise KitError(f"{name} must be a {'whole ' if kind is int else ''}number, {least}, not {value!r}.")
    return options
