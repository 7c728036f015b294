"""The commands `train` and `check`."""

import argparse
import os
from pathlib import Path
from typing import Any

import kit
from kit.commands import AddCommand, Result, add_json, add_task, pairs, task_of
from kit.errors import KitError


def add_commands(command: AddCommand) -> None:
    train = command(_train, "Train on a task, or resume. Scores held-out episodes before and after.")
    check = command(_check, "Say whether training can work; exit with 1 where it cannot.")
    for own in (train, check):
        add_task(own)
        add_json(own)
        own.add_argument("--model", help="a Hub id or a folder; by default, one that suits the hardware")
        own.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="such as config.beta=0.01")
    train.add_argument("--seed", type=int)
    train.add_argument("--output-dir", type=Path, help="the run folder; by default under runs/")
    train.add_argument("--steps", type=int)
    train.add_argument("--minutes", type=float, help="fit the whole run into this time")
    train.add_argument("--mirror", help="a folder, or hf://user/name, to keep a copy of the run in")
    train.add_argument("--push", metavar="REPO", help="merge and push when done; by default $HF_REPO")
    train.add_argument("--no-check", action="store_true", help="skip the preflight")
    train.add_argument("--accept-changes", action="store_true", help="resume although the task's code was edited")


def _train(args: argparse.Namespace) -> Result:
    run = kit.train(
        task_of(args),
        args.model,
        output_dir=args.output_dir,
        steps=args.steps,
        minutes=args.minutes,
        seed=args.seed,
        check=not args.no_check,
        accept_changes=args.accept_changes,
        mirror=args.mirror,
        push=args.push or os.environ.get("HF_REPO"),
        **_settings(args),
    )
    return Result(run.summary(), repr(run))


def _check(args: argparse.Namespace) -> Result:
    report = kit.check(task_of(args), args.model, **_settings(args))
    return Result(report.as_dict(), repr(report), 0 if report.ok else 1)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """`--set` pairs as keywords of `kit.train`; those that start with `config.` are TRL's."""
    settings: dict[str, Any] = {"config": {}}
    for name, value in pairs(args.set).items():
        if name in ("config", "model", "task", "check") or hasattr(args, name):
            raise KitError(f"{name} is not set with --set. See --help for its own flag.")
        (settings["config"] if name.startswith("config.") else settings)[name.removeprefix("config.")] = value
    return settings
