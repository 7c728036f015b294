"""The commands `train` and `check`."""

import argparse
import os
from typing import Any

import kit
from kit.app.commands import AddCommand, Result, add_json, add_task, task_options
from kit.app.sources import find_task
from kit.core.errors import KitError
from kit.core.options import without_none
from kit.core.redaction import HIDDEN
from kit.engine.parallel.starting import launched
from kit.envs.task import Task
from kit.training import config_file
from kit.training.tracking import VARIABLES

_FLAGS = ("task", "env_url", "model", "seed", "output_dir", "steps", "minutes", "gpus", "mirror", "push")


def add_commands(command: AddCommand) -> None:
    train = command(_train, "Train on a task, or resume. Scores held-out episodes before and after.")
    check = command(_check, "Say whether training can work; exit with 1 where it cannot.")
    for own in (train, check):
        add_task(own, required=False)
        add_json(own)
        own.add_argument("--config", metavar="FILE", help="a YAML file of settings, such as a run's config.yaml")
        own.add_argument("--model", help="a Hub id or a folder; by default, one that suits the hardware")
        own.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="such as config.beta=0.01; or leave out --set",
        )
    train.add_argument("--seed", type=int)
    train.add_argument("--output-dir", help="the run folder; by default under runs/")
    train.add_argument("--steps", type=int)
    train.add_argument("--minutes", type=float, help="fit the whole run into this time")
    train.add_argument("--gpus", type=int, help="how many of this machine's GPUs share each step")
    train.add_argument("--mirror", help="a folder, or hf://user/name, to keep a copy of the run in")
    train.add_argument("--push", metavar="REPO", help="merge and push when done; by default $HF_REPO")
    train.add_argument("--no-check", dest="check", action="store_false", default=None, help="skip the preflight")
    train.add_argument(
        "--accept-changes", action="store_true", default=None, help="resume although the task's code was edited"
    )


def _train(args: argparse.Namespace) -> Result:
    # A launcher's other processes leave here, and so need neither the config nor the task's data.
    launched()
    task, settings = _asked(args)
    run = kit.train(task, **settings)
    return Result(run.summary(), repr(run))


def _check(args: argparse.Namespace) -> Result:
    task, settings = _asked(args)
    report = kit.check(task, **{name: value for name, value in settings.items() if name not in config_file.RUN_KEYS})
    return Result(report.as_dict(), repr(report), 0 if report.ok else 1)


def _asked(args: argparse.Namespace) -> tuple[Task, dict[str, Any]]:
    """The task, and keywords of `kit.train`. The later wins: the file, the environment, NAME=VALUE, the flags."""
    if args.task and "=" in args.task.partition(":")[0]:
        args.task, args.set = None, [args.task, *args.set]
    variables = without_none({"push": os.environ.get("HF_REPO") or None, "env_url": os.environ.get("ENV_URL") or None})
    if tracking := without_none({name: os.environ.get(variable) or None for name, variable in VARIABLES.items()}):
        variables["tracking"] = tracking
    flags = without_none({name: getattr(args, name, None) for name in (*_FLAGS, "check", "accept_changes")})
    settings = config_file.read(args.config) if args.config else {}
    overrides = config_file.overrides(args.set)
    for layer in (variables, overrides, flags):
        settings = config_file.merged(settings, layer)
    # Unset, so that the builder's default holds. A null in the file is the value None.
    for name, value in (overrides.get("task_options") or {}).items():
        if value is None:
            del settings["task_options"][name]
    task, options, url = (settings.pop(name, None) for name in config_file.TASK_KEYS)
    if not task:
        raise KitError(
            "Name a task, such as ad-review or file.py:name: after the command, or as `task:` in the config."
        )
    options = (options or {}) | task_options(args)
    if hidden := [name for name, value in (options | {"env_url": url}).items() if HIDDEN in str(value)]:
        raise KitError(
            f"The config's {', '.join(hidden)} held a key, which was not stored. Give it again, as with "
            f"--task-option {hidden[0]}=..., or remove it from the config."
        )
    found = find_task(task, options, url)
    return found, config_file.keywords_of(settings, found)
