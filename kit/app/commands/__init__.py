"""What the commands share. A module of them has `add_commands(command)`, and `kit.app.cli` lists it."""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from kit.app.sources import find_task
from kit.core.errors import KitError
from kit.envs.task import Task


class Result(NamedTuple):
    """`data` is printed under --json, and `text` otherwise."""

    data: Any
    text: str
    status: int = 0


# Takes a function and its purpose. The command is named after the function: `_train_logs` is `train-logs`.
AddCommand = Callable[[Callable[[argparse.Namespace], Result], str], argparse.ArgumentParser]


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_task(parser: argparse.ArgumentParser, required: bool = True, remote: bool = True) -> None:
    names = "ad-review, code-repair, math-python, memory, desktop, remote, or file.py:name"
    parser.add_argument("task", nargs=None if required else "?", help=names)
    parser.add_argument("--level", help="the task's level, such as easy, medium or hard")
    parser.add_argument(
        "--task-option", action="append", default=[], metavar="NAME=VALUE", help="an argument of the task's builder"
    )
    if remote:
        parser.add_argument("--env-url", metavar="URL", help="play the episodes on this server; by default $ENV_URL")


def task_of(args: argparse.Namespace) -> Task:
    url = (args.env_url or os.environ.get("ENV_URL")) if hasattr(args, "env_url") else None
    return find_task(args.task, task_options(args), url)


def task_options(args: argparse.Namespace) -> dict[str, Any]:
    return pairs(args.task_option) | ({"level": args.level} if args.level else {})


def pairs(texts: list[str]) -> dict[str, Any]:
    """NAME=VALUE, where the value is JSON or else text."""
    result = {}
    for pair in texts:
        name, equals, text = pair.partition("=")
        if not equals:
            raise KitError(f'A setting is NAME=VALUE, such as lora_rank=8, not "{pair}".')
        try:
            result[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            result[name] = text
    return result
