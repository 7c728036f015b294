"""The commands `eval`, `predict`, `export` and `report`, which take a run folder."""

import argparse
import json
from pathlib import Path

from kit.app.commands import AddCommand, Result, add_json
from kit.app.run import Run
from kit.app.sources import find_task
from kit.core.images import as_json
from kit.report.result import written
from kit.report.text import headline
from kit.store.folder import RunFolder


def add_commands(command: AddCommand) -> None:
    evaluate = command(_eval, "Score a run's adapter on its held-out rows.")
    predict = command(_predict, "Write the trained model's completion for each row of a file.")
    export = command(_export, "Merge a run's adapter into its base, convert it or push it.")
    report = command(_report, "Write a run's curves, result and episodes as one HTML file.")
    for own in (evaluate, predict, export, report):
        own.add_argument("run", type=Path, help="the run folder")
    for own in (evaluate, export):
        add_json(own)
    for own in (evaluate, predict):
        own.add_argument("--task", metavar="FILE.py:NAME", help="the task, where the run cannot find it")
    evaluate.add_argument("--samples", type=int, default=0, help="also report pass@k, up to this k")
    evaluate.add_argument("--by", metavar="COLUMN", help="break the result down by a column")
    evaluate.add_argument("--no-grammar", action="store_true", help="decode freely, as plain generate does")
    predict.add_argument("file", help="the new rows")
    predict.add_argument("--out", metavar="FILE", help=".csv, .tsv, .xlsx, .jsonl or .json; else one JSON line a row")
    predict.add_argument("--prompt", metavar="COLUMN", help="the column of prompts, where the kit cannot tell")
    export.add_argument("--merged", metavar="DIR", help="where to merge; by default the run's merged/")
    export.add_argument("--episodes", metavar="FILE", help="write the logged episodes, for train-logs")
    export.add_argument("--gguf", metavar="FILE")
    export.add_argument("--quantization", default="q8_0", help="of the GGUF file")
    export.add_argument("--push", metavar="REPO")
    export.add_argument("--what", choices=("merged", "adapter", "both"), default="merged", help="what to push")
    export.add_argument("--public", action="store_true", help="a new repo is private unless this is given")
    export.add_argument("--force", action="store_true", help="push even over a model that is measurably better")
    report.add_argument("--out", type=Path, metavar="FILE", help="by default the run's report.html")


def _eval(args: argparse.Namespace) -> Result:
    run = Run.open(args.run, find_task(args.task) if args.task else None)
    result = run.evaluate(samples=args.samples, by=args.by, grammar=not args.no_grammar)
    lines = [headline(RunFolder(run.path).info() | result, run.path, result["next"])]
    column = "mean reward" if result["held_out"]["trained"] is None else "success"
    for value, own in result.get("slices", {}).items():
        before, after = (written(column, own[stage]) for stage in ("base", "trained"))
        lines.append(f"{args.by} {value}: {before} to {after} of {own['n']}")
    for k, rate in result.get("pass_at", {}).get("trained", {}).items():
        lines.append(f"pass@{k}: {result['pass_at']['base'].get(k, 0):.1%} to {rate:.1%}")
    return Result(result, "\n".join([*lines, "", run.side_by_side(2)]))


def _predict(args: argparse.Namespace) -> Result:
    run = Run.open(args.run, find_task(args.task) if args.task else None)
    rows = run.predict(args.file, args.out, prompt=args.prompt)
    return Result(None, args.out or "\n".join(json.dumps(row, default=as_json) for row in rows))


def _export(args: argparse.Namespace) -> Result:
    run, made = Run.open(args.run), {}
    if args.episodes:
        made["episodes"] = str(run.export_episodes(args.episodes))
    if args.merged or not (args.episodes or args.gguf or args.push):
        made["merged"] = str(run.merge(args.merged))
    if args.gguf:
        made["gguf"] = str(run.gguf(args.gguf, quantization=args.quantization))
    if args.push:
        made["pushed"] = run.push(args.push, what=args.what, private=not args.public, force=args.force)
    return Result(made, "\n".join(made.values()))


def _report(args: argparse.Namespace) -> Result:
    return Result(None, str(Run.open(args.run).report(args.out)))
