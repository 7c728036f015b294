"""The commands `rows`, `play` and `doctor`, which look before anything is trained."""

import argparse
import contextlib
import json

from kit.app.commands import AddCommand, Result, add_json, add_task, task_of
from kit.app.doctor import diagnose
from kit.app.play import play
from kit.data import load_rows

_ROW_OPTIONS = {
    "prompt": "the column of prompts",
    "answer": "the column of gold answers",
    "image": "the column of pictures",
    "template": "builds the prompt from columns, as in 'Translate: {text}'",
    "system": "a system message for every prompt",
    "split": "the Hub split, or the workbook's sheet",
    "subset": "the Hub dataset's configuration",
    "encoding": "the file's encoding, where it cannot be told",
}


def add_commands(command: AddCommand) -> None:
    rows = command(_rows, "Print a data file's rows as the kit reads them, one JSON object a line.")
    rows.add_argument("file")
    for name, purpose in _ROW_OPTIONS.items():
        rows.add_argument(f"--{name}", help=purpose)
    player = command(_play, "Be the model yourself for one episode.")
    add_task(player)
    player.add_argument("--seed", type=int)
    add_json(command(_doctor, "Show the hardware, the versions and what to mend."))


def _rows(args: argparse.Namespace) -> Result:
    rows = list(load_rows(args.file, **{name: getattr(args, name) for name in _ROW_OPTIONS}))
    return Result(rows, "\n".join(json.dumps(row, default=str) for row in rows))


def _play(args: argparse.Namespace) -> Result:
    with contextlib.redirect_stdout(args.stdout):
        play(task_of(args), args.seed)
    return Result(None, "")


def _doctor(args: argparse.Namespace) -> Result:
    found = diagnose()
    lines = [found["hardware"], ", ".join(map(" ".join, found["versions"].items())), found["plan"] or ""]
    lines.append("\n  ".join(["Sandbox", *map(": ".join, found["sandbox"].items())]))
    return Result(
        found, "\n\n".join([*lines, "\n".join(found["problems"]) or "Nothing to mend."]), bool(found["problems"])
    )
