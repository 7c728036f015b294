"""The command `train-logs`, which takes the flags of the GRU-Mem script."""

import argparse
import inspect
import json

from kit.app.commands import AddCommand, Result, add_json, pairs
from kit.core.errors import KitError
from kit.training.offline.training import train_from_logs

FLAGS = {
    "model": "a Hub id or a folder",
    "output_dir": "where each epoch's memory-vN goes",
    "num_epochs": "passes over the log",
    "batch_size": "trajectories in a step",
    "lora_rank": "the adapter's rank",
    "learning_rate": "at its peak; it falls linearly to zero",
    "alpha": "the episode's share of a turn's advantage",
    "seed": "for the adapter's start and the order of the log",
}


def add_commands(command: AddCommand) -> None:
    parser = command(_train_logs, "Train on logged episodes, with no environment. Prints one JSON object.")
    parser.add_argument("--corpus-path", required=True, metavar="FILE", help="JSON Lines, one trajectory a line")
    for name, purpose in FLAGS.items():
        default = inspect.signature(train_from_logs).parameters[name].default
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(flag, type=type(default), default=default, help=f"{purpose} (default: {default})")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="such as clip=0.3")
    add_json(parser)


def _train_logs(args: argparse.Namespace) -> Result:
    flags, settings = {name: getattr(args, name) for name in ("corpus_path", *FLAGS)}, pairs(args.set)
    if both := sorted(flags.keys() & settings.keys()):
        raise KitError(f"{both[0]} is not set with --set. Use --{both[0].replace('_', '-')}.")
    result = train_from_logs(**flags, **settings)
    return Result(result, json.dumps(result))
