"""The command line. Results go to standard output, and everything else to standard error."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable

from kit.app.commands import Result, desktop, logs, looking, notebooks, runs, serve, training
from kit.core.errors import KitError
from kit.core.version import __version__


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if rest:
        if not hasattr(args, "set") or any(word.startswith("-") for word in rest):
            parser.error(f"unrecognized arguments: {' '.join(rest)}")
        # NAME=VALUE needs no --set.
        args.set += rest
    try:
        # Libraries and users' rewards print too, and must not spoil the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = args.command(args)
        if output := json.dumps(result.data) if getattr(args, "json", False) else result.text:
            print(output, flush=True)
        return result.status
    except KitError as refusal:
        print(refusal, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kit", description="GRPO fine-tuning that fits a free GPU.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], Result], purpose: str) -> argparse.ArgumentParser:
        own = commands.add_parser(
            run.__name__.strip("_").replace("_", "-"), help=purpose, description=purpose, allow_abbrev=False
        )
        own.set_defaults(command=run, stdout=sys.stdout)
        return own

    for module in (training, logs, runs, looking, serve, desktop, notebooks):
        module.add_commands(command)
    return parser
