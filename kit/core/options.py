"""Checking keywords. Pydantic decides, the wording is ours, and every fault of a call is told at once."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, TypeAdapter, ValidationError

from kit.core.errors import KitError

# The last annotation of each says what a value must be.
Count = Annotated[int, Field(gt=0), "a whole number, above zero"]
Whole = Annotated[int, Field(ge=0), "a whole number, zero or more"]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), "a number, above zero"]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False), "a number, zero or more"]
Share = Annotated[float, Field(ge=0, le=1), "a share from 0 to 1"]
Switch = Annotated[bool, "True or False"]
Text = Annotated[str, "text"]
Section = Annotated[dict, "a section of its own, of NAME: VALUE entries"]
Dtype = Annotated[Literal["float16", "bfloat16", "float32"], "one of float16, bfloat16, float32"]
_PLAIN = {int: Count, float: Positive, bool: Switch, str: Text, dict: Section}
# Names that are right in another place.
_ELSEWHERE = {
    "max_new_tokens": "It is an argument of kit.Task. For one run, set the config's max_completion_length.",
    "level": "It is an argument of the task: --level, or task_options.level in a config file.",
} | {
    name: f'It is an option of TRL: pass config={{"{name}": ...}}, or config.{name}=... on the command line.'
    for name in ("learning_rate", "beta", "temperature", "num_generations", "max_completion_length", "max_steps")
}


def unknown_names(given: Iterable[str], known: Iterable[str], owner: str) -> list[str]:
    known, faults = list(known), []
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            listed = f"It has {', '.join(known[:30])}{' and more' * (len(known) > 30)}."
            hint = f'Did you mean "{close[0]}"?' if close else listed
            faults.append(f'{owner} has no option "{name}". {_ELSEWHERE.get(name, hint)}')
    return faults


def faults_in(given: Mapping[str, Any], types: Mapping[str, Any], owner: str) -> list[str]:
    """None is always allowed: it leaves an option unset."""
    faults = unknown_names(given, types, owner)
    for name, value in without_none(given).items():
        if name in types:
            kind = _PLAIN.get(types[name], types[name])
            try:
                TypeAdapter(kind).validate_python(value, strict=True)
            except ValidationError:
                faults.append(f"{name} must be {get_args(kind)[-1]}, not {value!r:.80}.")
    return faults


def refuse(faults: list[str]) -> None:
    if faults:
        raise KitError("\n".join(faults))


def check_names(given: Iterable[str], known: Iterable[str], owner: str) -> None:
    refuse(unknown_names(given, known, owner))


def check_options(given: Mapping[str, Any], types: Mapping[str, Any], owner: str) -> dict[str, Any]:
    """The options that are set, once they are found right."""
    refuse(faults_in(given, types, owner))
    return without_none(given)


def without_none(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
