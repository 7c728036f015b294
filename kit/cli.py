"""The command line. Results go to standard output, and everything else to standard error."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import kit
from kit.data import read_rows
from kit.doctor import diagnose
from kit.errors import KitError
from kit.play import play
from kit.report.text import headline
from kit.sources import find_task


class Result(NamedTuple):
    data: Any
    text: str
    status: int = 0


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        # Libraries and users' rewards print too, and must not spoil the result.
        with contextlib.redirect_stdout(sys.stdout if args.command is _play else sys.stderr):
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


def _train(args: argparse.Namespace) -> Result:
    run = kit.train(
        _task(args),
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
    report = kit.check(_task(args), args.model, **_settings(args))
    return Result(report.as_dict(), repr(report), 0 if report.ok else 1)


def _rows(args: argparse.Namespace) -> Result:
    rows = read_rows(args.file, **{name: getattr(args, name) for name in _ROW_OPTIONS})
    return Result(rows, "\n".join(json.dumps(row, default=str) for row in rows))


def _eval(args: argparse.Namespace) -> Result:
    run = kit.Run.open(args.run, find_task(args.task) if args.task else None)
    result = run.evaluate(samples=args.samples, by=args.by, grammar=not args.no_grammar)
    lines = [headline(result, run.path)]
    for value, own in result.get("slices", {}).items():
        lines.append(f"{args.by} {value}: {own['base'] or 0:.0%} to {own['trained'] or 0:.0%} of {own['n']}")
    for k, rate in result.get("pass_at", {}).get("trained", {}).items():
        lines.append(f"pass@{k}: {result['pass_at']['base'].get(k, 0):.1%} to {rate:.1%}")
    return Result(result, "\n".join([*lines, "", run.side_by_side(2)]))


def _export(args: argparse.Namespace) -> Result:
    run, made = kit.Run.open(args.run), {}
    if args.merged or not (args.gguf or args.push):
        made["merged"] = str(run.merge(args.merged))
    if args.gguf:
        made["gguf"] = str(run.gguf(args.gguf, quantization=args.quantization))
    if args.push:
        made["pushed"] = run.push(args.push, what=args.what, private=not args.public)
    return Result(made, "\n".join(made.values()))


def _play(args: argparse.Namespace) -> Result:
    play(_task(args), args.seed)
    return Result(None, "")


def _doctor(args: argparse.Namespace) -> Result:
    found = diagnose()
    lines = [found["hardware"], ", ".join(map(" ".join, found["versions"].items())), found["plan"] or ""]
    return Result(
        found, "\n\n".join([*lines, "\n".join(found["problems"]) or "Nothing to mend."]), bool(found["problems"])
    )


def _task(args: argparse.Namespace) -> kit.Task:
    return find_task(args.task, {"level": args.level} if args.level else None)


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    """`--set` pairs as keywords of `kit.train`; those that start with `config.` are TRL's."""
    settings: dict[str, Any] = {"config": {}}
    for pair in args.set:
        name, equals, text = pair.partition("=")
        if not equals:
            raise KitError(f'--set takes NAME=VALUE, such as lora_rank=8 or config.beta=0.01, not "{pair}".')
        if name in ("config", "model", "task", "check") or hasattr(args, name):
            raise KitError(f"{name} is not set with --set. See --help for its own flag.")
        try:
            value = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            value = text
        (settings["config"] if name.startswith("config.") else settings)[name.removeprefix("config.")] = value
    return settings


_ROW_OPTIONS = {
    "prompt": "the column of prompts",
    "answer": "the column of gold answers",
    "template": "builds the prompt from columns, as in 'Translate: {text}'",
    "system": "a system message for every prompt",
    "split": "the Hub split, or the workbook's sheet",
    "subset": "the Hub dataset's configuration",
    "encoding": "the file's encoding, where it cannot be told",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m kit", description="GRPO fine-tuning that fits a free GPU.")
    parser.add_argument("--version", action="version", version=kit.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(run: Callable[[argparse.Namespace], Result], purpose: str) -> argparse.ArgumentParser:
        own = commands.add_parser(run.__name__.lstrip("_"), help=purpose, description=purpose, allow_abbrev=False)
        own.set_defaults(command=run)
        return own

    train = command(_train, "Train on a task, or resume. Scores held-out episodes before and after.")
    check = command(_check, "Say whether training can work; exit with 1 where it cannot.")
    rows = command(_rows, "Print a data file's rows as the kit reads them, one JSON object a line.")
    evaluate = command(_eval, "Score a run's adapter on its held-out rows.")
    export = command(_export, "Merge a run's adapter into its base, convert it or push it.")
    player = command(_play, "Be the model yourself for one episode.")
    doctor = command(_doctor, "Show the hardware, the versions and what to mend.")
    for own in (train, check, player):
        own.add_argument("task", help="a built-in task such as ad-review, or file.py:name")
        own.add_argument("--level", help="the task's level, such as easy, medium or hard")
    for own in (train, check):
        own.add_argument("--model", help="a Hub id or a folder; by default, one that suits the hardware")
        own.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="such as config.beta=0.01")
    for own in (train, player):
        own.add_argument("--seed", type=int)
    for own in (evaluate, export):
        own.add_argument("run", type=Path, help="the run folder")
    for own in (train, check, evaluate, export, doctor):
        own.add_argument("--json", action="store_true", help="print one JSON object")
    train.add_argument("--output-dir", type=Path, help="the run folder; by default under runs/")
    train.add_argument("--steps", type=int)
    train.add_argument("--minutes", type=float, help="fit the whole run into this time")
    train.add_argument("--mirror", help="a folder, or hf://user/name, to keep a copy of the run in")
    train.add_argument("--push", metavar="REPO", help="merge and push when done; by default $HF_REPO")
    train.add_argument("--no-check", action="store_true", help="skip the preflight")
    train.add_argument("--accept-changes", action="store_true", help="resume although the task's code was edited")
    rows.add_argument("file")
    for name, purpose in _ROW_OPTIONS.items():
        rows.add_argument(f"--{name}", help=purpose)
    evaluate.add_argument("--samples", type=int, default=0, help="also report pass@k, up to this k")
    evaluate.add_argument("--by", metavar="COLUMN", help="break the result down by a column")
    evaluate.add_argument("--no-grammar", action="store_true", help="decode freely, as plain generate does")
    evaluate.add_argument("--task", metavar="FILE.py:NAME", help="the task, where the run cannot find it")
    export.add_argument("--merged", metavar="DIR", help="where to merge; by default the run's merged/")
    export.add_argument("--gguf", metavar="FILE")
    export.add_argument("--quantization", default="q8_0", help="of the GGUF file")
    export.add_argument("--push", metavar="REPO")
    export.add_argument("--what", choices=("merged", "adapter", "both"), default="merged", help="what to push")
    export.add_argument("--public", action="store_true", help="a new repo is private unless this is given")
    return parser
