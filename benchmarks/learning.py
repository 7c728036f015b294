"""Does a notebook learn? Runs its own cells, up to training, as a T4 would plan them, and prints one JSON object.

    python -m benchmarks.learning ad-review --seed 1
    python -m benchmarks.learning banking77 --data FOLDER
    python -m benchmarks.learning banking77 --data FOLDER --set warm_start=0 --set guidance=false

`t4_minutes` is an estimate from counted work (docs/performance.md), with the rewards' and environments' time.
"""

import argparse
import json
import os
import sys
import time
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import kit
from benchmarks.runners import GPU, T4, stand_in_for_a_t4
from kit.app.commands import pairs
from kit.app.notebook import files
from kit.core.hardware import GIB
from kit.engine.policy import Policy
from kit.envs import rollouts

NOTEBOOKS = {"ad-review": "01", "banking77": "02", "code-repair": "03", "maths": "04", "memory": "05", "sql": "07"}


class Meter:
    """Finds the run's policy, and adds up the processor time that rollouts spend outside the sampler."""

    def __init__(self) -> None:
        self.policy: Any = None
        self.seconds = 0.0

    def timed(self, function: Any) -> Any:
        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - started

        return call

    def loading(self, load: Any) -> Any:
        def call(policy: Policy, *args: Any, **kwargs: Any) -> None:
            load(policy, *args, **kwargs)
            self.policy = policy

        return call


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebook", choices=NOTEBOOKS)
    parser.add_argument("--model", default="", help="a Hub id or a folder; by default the notebook's")
    parser.add_argument("--data", default="", help="a folder with Banking77's train.csv and test.csv")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output-dir")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a keyword of kit.train")
    args = parser.parse_args()
    with redirect_stdout(sys.stderr):
        result = measure(args)
    print(json.dumps(result))


def measure(args: argparse.Namespace) -> dict[str, Any]:
    if GPU:
        stand_in_for_a_t4()
    meter, train = Meter(), kit.train

    def as_a_t4(task: kit.Task, model: Any = None, **options: Any) -> kit.Run:
        plan = kit.plan(args.model or model or None, T4 if GPU else None, task)
        return train(task, plan, **options | {"seed": args.seed, "output_dir": args.output_dir} | pairs(args.set))

    with (
        mock.patch.object(kit, "train", as_a_t4),
        mock.patch.object(kit, "play"),
        mock.patch.object(Policy, "__init__", meter.loading(Policy.__init__)),
        mock.patch.multiple(rollouts, **{name: meter.timed(getattr(rollouts, name)) for name in _OUTSIDE_THE_SAMPLER}),
    ):
        run = _run_cells(NOTEBOOKS[args.notebook], {"MODEL": args.model, "DATA": args.data})
    info = json.loads((run.path / "run.json").read_text(encoding="utf-8"))
    return (
        run.summary()
        | {name: info.get(name) for name in ("path", "sft", "guided", "dev")}
        | {"t4_minutes": meter.policy and meter.policy.work.t4_seconds(meter.seconds) / 60}
        | {"peak_gib": torch.cuda.max_memory_allocated() / GIB if GPU else None}
    )


_OUTSIDE_THE_SAMPLER = ("_call", "_grade", "run_tools")


def _run_cells(number: str, settings: dict[str, str]) -> kit.Run:
    """The notebook's code, but for its set-up cell, until there is a `run`."""
    notebook = files.read(next(path for path in files.shipped() if path.name.startswith(number)))
    _, form, *cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    names: dict[str, Any] = {"os": os, "Path": Path}
    exec(form, names)
    names.update({name: value for name, value in settings.items() if value})
    while not isinstance(names.get("run"), kit.Run):
        exec(cells.pop(0), names)
    return names["run"]


if __name__ == "__main__":
    main()
