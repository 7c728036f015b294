"""The commands `eval`, `export` and `report`, which take a run folder."""

import argparse
from pathlib import Path

from kit.app.commands import AddCommand, Result, add_json
from kit.app.run import Run
from kit.app.sources import find_task
from kit.report.text import headline


def add_commands(command: AddCommand) -> None:
    evaluate = command(_eval, "Score a run's adapter on its held-out rows.")
    export = command(_export, "Merge a run's adapter into its base, convert it or push it.")
    for own in (evaluate, export):
        own.add_argument("run", type=Path, help="the run folder")
        add_json(own)
    evaluate.add_argument("--samples", type=int, default=0, help="also report pass@k, up to this k")
    evaluate.add_argument("--by", metavar="COLUMN", help="break the result down by a column")
    evaluate.add_argument("--no-grammar", action="store_true", help="decode freely, as plain generate does")
    evaluate.add_argument("--task", metavar="FILE.py:NAME", help="the task, where the run cannot find it")
    export.add_argument("--merged", metavar="DIR", help="where to merge; by default the run's merged/")
    export.add_argument("--episodes", metavar="FILE", help="write the logged episodes, for train-logs")
    export.add_argument("--gguf", metavar="FILE")
    export.add_argument("--quantization", default="q8_0", help="of the GGUF file")
    export.add_argument("--push", metavar="REPO")
    export.add_argument("--what", choices=("merged", "adapter", "both"), default="merged", help="what to push")
    export.add_argument("--public", action="store_true", help="a new repo is private unless this is given")
    report = command(_report, "Write a run's curves, result and episodes as one HTML file.")
    report.add_argument("run", type=Path, help="the run folder")
    report.add_argument("--out", type=Path, metavar="FILE", help="by default the run's report.html")


def _eval(args: argparse.Namespace) -> Result:
    run = Run.open(args.run, find_task(args.task) if args.task else None)
    result = run.evaluate(samples=args.samples, by=args.by, grammar=not args.no_grammar)
    lines = [headline(result, run.path)]
    for value, own in result.get("slices", {}).items():
        lines.append(f"{args.by} {value}: {own['base'] or 0:.0%} to {own['trained'] or 0:.0%} of {own['n']}")
    for k, rate in result.get("pass_at", {}).get("trained", {}).items():
        lines.append(f"pass@{k}: {result['pass_at']['base'].get(k, 0):.1%} to {rate:.1%}")
    return Result(result, "\n".join([*lines, "", run.side_by_side(2)]))


def _export(args: argparse.Namespace) -> Result:
    run, made = Run.open(args.run), {}
    if args.episodes:
        made["episodes"] = str(run.export_episodes(args.episodes))
    if args.merged or not (args.episodes or args.gguf or args.push):
        made["merged"] = str(run.merge(args.merged))
    if args.gguf:
        made["gguf"] = str(run.gguf(args.gguf, quantization=args.quantization))
    if args.push:
        made["pushed"] = run.push(args.push, what=args.what, private=not args.public)
    return Result(made, "\n".join(made.values()))


def _report(args: argparse.Namespace) -> Result:
    return Result(None, str(Run.open(args.run).report(args.out)))
