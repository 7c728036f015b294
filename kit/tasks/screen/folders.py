"""A folder of task files, read into rows: OpenAdapt's YAML, and Windows Agent Arena's own JSON."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from kit.core import KitError, load_yaml
from kit.tasks.common import data_file
from kit.tasks.screen.checks import MATCHES

MAX_STEPS = 15
_TASK, _CHECKS, _STEPS = (data_file("screen/protocol.yaml")[part] for part in ("task", "checks", "steps"))
# The types of fields, by the words that errors use for them.
_TYPES: dict[str, tuple[type, ...]] = {
    "text": (str,),
    "a whole number": (int,),
    "a number": (int, float),
    "true or false": (bool,),
    "a list": (list,),
    "a mapping": (dict,),
    "text or a list": (str, list),
}
_QUOTES = "Put a Windows path in single quotes: in double ones a backslash is an escape."


def read_folder(folder: str | Path) -> list[dict[str, Any]]:
    folder = Path(folder).expanduser()
    paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".yaml", ".yml", ".json"))
    paths = [path for path in paths if not any(part.startswith(".") for part in path.relative_to(folder).parts)]
    if not paths:
        raise KitError(f"{folder} is no folder with .yaml, .yml or .json files. Give the folder of task files.")
    rows = [_read(path) for path in paths]
    first_file: dict[str, Path] = {}
    for path, row in zip(paths, rows, strict=True):
        if first_file.setdefault(row["id"], path) != path:
            raise KitError(f'{first_file[row["id"]]} and {path} both have the id "{row["id"]}". Change one.')
    return rows


def pick(rows: list[dict[str, Any]], wanted: Sequence[str] | str, option: str) -> list[dict[str, Any]]:
    """The rows with these ids or names. Each must match."""
    names = [str(name) for name in wanted] if isinstance(wanted, list | tuple) else [str(wanted)]
    known = {row[field] for row in rows for field in ("id", "name")}
    if not names or not known.issuperset(names):
        fault = f'"{next(name for name in names if name not in known)}"' if names else "an empty list"
        raise KitError(f"{option}: {fault} matches no task. The ids are {', '.join(row['id'] for row in rows)}.")
    return [row for row in rows if row["id"] in names or row["name"] in names]


def _check_paths(entry: Any) -> None:
    if isinstance(entry, list | dict):
        for name, value in entry.items() if isinstance(entry, dict) else enumerate(entry):
            if name in ("path", "dest", "open") and isinstance(value, str) and any(letter < " " for letter in value):
                raise KitError(f"the path {value!r} holds a control character. {_QUOTES}")
            _check_paths(value)


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.suffix.lower() == ".json":
            return _arena_task(json.loads(path.read_bytes(), object_pairs_hook=_once_each), path.stem)
        # Through JSON, so that a date among raw parameters can be stored and sent.
        return json.loads(json.dumps(_task(load_yaml(path.read_bytes()), path.stem), default=str))
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise KitError(f"{path}: {error}" + f". {_QUOTES}" * ("double-quoted" in str(error))) from None


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f'"{twice[0]}" is given twice')
    return dict(pairs)


def _task(data: Any, stem: str) -> dict[str, Any]:
    if isinstance(data, dict) and type(data.get("id")) is int:
        data["id"] = str(data["id"])
    task = _defaults(stem) | _fields(data, "the task", {}, _TASK)
    _check_paths(task)
    _one_of(task["combine"], ("and", "or"), "combine")
    if task["max_steps"] < 1:
        raise KitError("max_steps must be 1 or more.")
    if not (task["evaluate"] or task["milestones"]):
        raise KitError('nothing says when the task is done. Give it "evaluate", "milestones" or both.')
    return task | {
        "setup": [_step(step, f"setup step {n}") for n, step in enumerate(task["setup"], 1)],
        "evaluate": [_check(check, f"check {n} of evaluate", {}) for n, check in enumerate(task["evaluate"], 1)],
        "milestones": [
            {"name": f"milestone {n}"} | _check(check, f"milestone {n}", {"name": "text"})
            for n, check in enumerate(task["milestones"], 1)
        ],
    }


def _arena_task(data: Any, stem: str) -> dict[str, Any]:
    # These files have many fields that only the benchmark's own runner reads.
    needed, optional = (
        {"instruction": "text", "evaluator": "a mapping"},
        {"id": "text", "config": "a list", "max_steps": "a whole number"},
    )
    given = {name: data.get(name) for name in needed | optional} if isinstance(data, dict) else data
    task = _fields(given, "the task", needed, optional)
    return _defaults(stem) | {"name": task.pop("instruction"), "setup": task.pop("config", [])} | task


def _defaults(stem: str) -> dict[str, Any]:
    lists: dict[str, Any] = {"setup": [], "evaluate": [], "milestones": []}
    return {"id": stem, "name": stem, "domain": "desktop", "combine": "and", "max_steps": MAX_STEPS} | lists


def _step(step: Any, where: str) -> dict[str, Any]:
    """Any spelling of a set-up step, as {type, parameters}."""
    step = {"execute": step} if isinstance(step, str) else step
    if isinstance(step, dict) and "type" in step:
        step = {"parameters": {}} | _fields(step, where, {"type": "text"}, {"parameters": "a mapping"})
        kind, given = step["type"], step["parameters"]
    else:
        short = _fields(
            step, where, {}, {kind: type_ for kind, (_, type_) in _STEPS.items()} | {"download": "a mapping"}
        )
        if len(short) != 1:
            raise KitError(f'{where} must do one thing, and has {len(short)}. Begin each step with "- ".')
        ((kind, value),) = short.items()
        given = {_STEPS[kind][0]: value.strip() if isinstance(value, str) else value}
        if kind == "download":
            file = _fields(value, f"the download of {where}", {"url": "text", "dest": "text"}, {})
            given = {"url": file["url"], "path": file["dest"]}
    if kind == "download" and "files" not in given:
        given = {"files": [given]}
    if kind in _STEPS:
        # Commands always go through the shell.
        given = {name: value for name, value in given.items() if name != "shell"}
        given = _fields(given, where, dict([_STEPS[kind]]), {})
        for file in given.get("files", []):
            _fields(file, f"the download of {where}", {"url": "text", "path": "text"}, {})
        if not 0 <= given.get("seconds", 0) <= 3600:
            raise KitError(f"{where} sleeps for {given['seconds']} s. Give 0 to 3600.")
    return {"type": kind, "parameters": given}


def _check(check: Any, where: str, extra: Mapping[str, Any]) -> dict[str, Any]:
    kind = _one_of(check.get("check") if isinstance(check, dict) else None, list(_CHECKS), f'"check" in {where}')
    needed, optional = _CHECKS[kind]
    check = _fields(check, where, {"check": "text", **needed}, {**optional, **extra})
    if kind == "command":
        check |= {"run": check["run"].strip(), "match": check.get("match", "exact")}
        _one_of(check["match"], list(MATCHES), f'"match" in {where}')
    if kind == "file":
        check.setdefault("exists", True)
    try:
        # On the machine, a slip here would look like the model's failure.
        ast.parse(check.get("code", ""))
        re.compile(check["expect"] if check.get("match") == "regex" else "")
    except (SyntaxError, re.error) as error:
        raise KitError(f'"{"code" if kind == "python" else "expect"}" in {where} does not compile: {error}.') from None
    return check


def _fields(data: Any, where: str, needed: Mapping[str, Any], optional: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that have a value, once their names and types are found right."""
    types = {**needed, **optional}
    if not isinstance(data, dict):
        raise KitError(f"{where} must be a mapping of {', '.join(types)}, not {data!r:.60}.")
    if unknown := [name for name in data if name not in types]:
        raise KitError(f'{where} has no field "{unknown[0]}". Its fields are {", ".join(types)}.')
    given = {name: value for name, value in data.items() if value is not None}
    if missing := [name for name in needed if name not in given]:
        raise KitError(f'{where} needs the field "{missing[0]}".')
    for name, value in given.items():
        if type(value) not in _TYPES[types[name]]:
            remedy = " (put it in quotes)" if types[name] == "text" else ""
            raise KitError(f'"{name}" in {where} must be {types[name]}{remedy}, not {value!r:.60}.')
    return given


def _one_of(value: Any, choices: Sequence[str], what: str) -> str:
    if value not in choices:
        raise KitError(f"{what} must be one of {', '.join(choices)}, not {value!r:.60}.")
    return value
