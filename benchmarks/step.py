"""Seconds a GRPO step: the kit, stock Unsloth and stock TRL, each in its own process, on the same work.

    python benchmarks/step.py [--json] [--runners kit unsloth] [--long] [--only Qwen3-1.7B]
    python benchmarks/step.py --only SmolLM3-3B Gemma-3-4B Qwen3.5-4B      the real model, and the generic tier
    python benchmarks/step.py --t4      the kit alone, 0.5B to 14B, in float16 under 14.5 GiB: plan against peak
    python benchmarks/step.py --t4 --only LFM2-1.2B Phi-2      the same for other families' shapes

On a GPU the processes load and take a first step side by side, and are then timed one at a time.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import kit
from benchmarks.workloads import GSM8K, REAL_MODEL, SHAPES, WORKS, build_model
from kit.core.hardware import release_memory
from kit.engine.shapes import T4_MODEL, located

RUNNERS = ("kit", "unsloth", "trl", "vllm")
# TRL compiles nothing and is slow, so it takes one.
STEPS = {"kit": 3, "unsloth": 4, "trl": 1, "vllm": 4}
# Whether a model is loaded in 4-bit, and its work. The others do action and reasoning in 16 bits.
GPU_ROWS: dict[str, tuple[bool, tuple[str, ...]]] = {
    "Qwen3-1.7B": (False, ("action", "reasoning", "five turns")),
    "Llama-3.1-8B": (True, ("action", "reasoning")),
    REAL_MODEL: (False, ("GSM8K", "ad review")),
    "gpt-oss-4-layers": (True, ("action", "reasoning")),
}
KIT_ONLY = ("action, 10 x prompt", "action, 10 x reply", "ad review")


class Job(NamedTuple):
    runner: str
    model: str
    four_bit: bool | None
    works: tuple[str, ...]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--json", action="store_true", help="print one JSON object, not a table")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, help="vllm is Unsloth with it; by default the others")
    parser.add_argument("--long", action="store_true", help="also time the kit on ten times the prompt and the reply")
    parser.add_argument("--t4", action="store_true", help="compare planned and peak memory under a T4's cap")
    parser.add_argument("--models", type=Path, help="a folder that keeps the random models between runs")
    parser.add_argument("--only", nargs="+", choices=[REAL_MODEL, *SHAPES], metavar="MODEL", help="of %(choices)s")
    parser.add_argument("--real", default=T4_MODEL, help=f"the Hub id or the folder of {REAL_MODEL}")
    parser.add_argument("--gsm8k", default=GSM8K, help="GSM8K's Hub id, or a file of it")
    args = parser.parse_args()
    hardware = kit.detect()
    for_a_gpu = {"--t4": args.t4, "--long": args.long, "--only": args.only}
    args.runners = args.runners or (RUNNERS[:3] if hardware.is_gpu else ("kit", "trl"))
    for_a_gpu |= {f"--runners {runner}": runner in args.runners for runner in ("unsloth", "vllm")}
    for flag, given in for_a_gpu.items():
        if given and not hardware.is_gpu:
            parser.error(f"{flag} needs a GPU, and there is none. Leave it out to time the kit and TRL on the CPU.")
    if args.models and args.models.is_file():
        parser.error(f"--models takes a folder, and {args.models} is a file.")
    jobs = _jobs(args, hardware.is_gpu)
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, context.Manager() as manager:
        folder = (args.models or Path(scratch)).resolve()
        barrier = manager.Barrier(len(jobs))
        models = {job.model: str(folder / job.model) for job in jobs} | {REAL_MODEL: located(args.real)}
        missing = {name for name, path in models.items() if name != REAL_MODEL and not Path(path).exists()}
        gsm8k = args.gsm8k if args.gsm8k == GSM8K else str(Path(args.gsm8k).resolve())
        with ProcessPoolExecutor(len(jobs), context, _quietly, (scratch,), max_tasks_per_child=1) as pool:
            list(pool.map(build_model, missing, [folder / model for model in missing]))
            futures = [pool.submit(_measure, jobs, job, models[job.model], gsm8k, args.t4, barrier) for job in jobs]
            rows = _rows(jobs, [future.result() for future in futures])
    print(json.dumps({"hardware": hardware.name, "rows": rows}) if args.json else _table(hardware.name, rows))


def _jobs(args: argparse.Namespace, gpu: bool) -> list[Job]:
    both = ("action", "reasoning")
    if args.t4:
        models = args.only or ("Qwen2.5-0.5B", "Qwen3-1.7B", "Qwen3-4B", "Llama-3.1-8B", "Qwen2.5-14B")
        return [Job("kit", model, None, both) for model in models]
    if not gpu:
        return [Job(runner, "SmolLM2-135M", False, ("action",)) for runner in args.runners]
    jobs = []
    for runner in sorted(args.runners, key=RUNNERS.index):
        for model in args.only or list(GPU_ROWS)[:2]:
            four_bit, works = GPU_ROWS.get(model, (False, both))
            works += ("action, 10 x prompt", "action, 10 x reply") if args.long and model == "Qwen3-1.7B" else ()
            # The several turns of the peers are by `generate`.
            works = tuple(work for work in works if runner != "vllm" or WORKS[work].turns == 1)
            jobs.append(Job(runner, model, four_bit, tuple(w for w in works if runner == "kit" or w not in KIT_ONLY)))
    return jobs


def _quietly(scratch: str) -> None:
    # Standard output is the table's, and Unsloth leaves files in the working directory.
    os.dup2(2, 1)
    os.chdir(scratch)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = os.environ["UNSLOTH_DISABLE_STATISTICS"] = "1"


def _measure(jobs: list[Job], job: Job, model: str, gsm8k: str, t4: bool, barrier: Any) -> dict[str, dict[str, Any]]:
    started, runner, first_step = time.time(), None, None
    from benchmarks import runners

    with _tolerating_failure():
        if t4:
            runners.stand_in_for_a_t4()
        runner = getattr(runners, job.runner.title())(model, job.four_bit, t4)
        if runners.GPU and not t4:
            first_step = runner.run(WORKS[job.works[0]], 1, gsm8k)["first_step_at"] - started
            # Unsloth compiles anew for each length.
            for work in job.works[1:] if job.runner in ("unsloth", "vllm") else ():
                runner.run(WORKS[work], 1, gsm8k)
            # The other runners share the card.
            release_memory()
    steps = 2 if t4 else STEPS[job.runner] if runners.GPU else 1
    results: dict[str, dict[str, Any]] = {}
    # Memory alone is measured under --t4, so there nobody waits for a turn.
    for turn in [job] if t4 else jobs:
        barrier.wait()
        if turn == job and runner is not None:
            for work in job.works:
                with _tolerating_failure():
                    timing = runner.run(WORKS[work], steps, gsm8k)
                    results[work] = _summary(timing, WORKS[work].real) | {"first_step_seconds": first_step}
                    print(job.runner, job.model, work, results[work], file=sys.stderr, flush=True)
                first_step = None
            release_memory()
    return results


@contextmanager
def _tolerating_failure() -> Iterator[None]:
    """A runner that cannot do some work gets a null for it, and the others go on."""
    try:
        yield
    except Exception:
        traceback.print_exc()


def _summary(timing: dict[str, Any], uneven: bool) -> dict[str, Any]:
    # Of equal steps the fastest counts: a late compilation or a busy host only ever adds time.
    later = timing["steps"][1:] or timing["steps"]
    seconds, sampling = map(mean, zip(*later, strict=True)) if uneven else min(timing["steps"])
    return {name: value for name, value in timing.items() if name not in ("steps", "first_step_at")} | {
        "seconds": seconds,
        "every_step": [round(own, 2) for own, _ in timing["steps"]],
        "sampling_share": sampling / seconds,
    }


def _rows(jobs: list[Job], results: list[dict[str, dict[str, Any]]]) -> list[dict[str, Any]]:
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for job, result in zip(jobs, results, strict=True):
        for work in job.works:
            model = job.model + " 4-bit" * bool(result.get(work, {}).get("four_bit", job.four_bit))
            row = rows.setdefault(
                (model, work), {"model": model, "work": work, **dict.fromkeys(RUNNERS), "details": {}}
            )
            if work in result:
                row[job.runner], row["details"][job.runner] = result[work]["seconds"], result[work]
    return list(rows.values())


def _table(hardware: str, rows: list[dict[str, Any]]) -> str:
    columns = {
        "seconds": ("s a step", ".2f"),
        "sampling_share": ("sampling", ".0%"),
        "t4_seconds": ("estimated T4 s", ".1f"),
        "peak_gib": ("peak GiB", ".1f"),
        "estimated_gib": ("planned GiB", ".1f"),
        "first_step_seconds": ("s to first step", ".0f"),
    }
    titles = ["model", "work", "runner", *(title for title, _ in columns.values())]
    lines = [hardware, "", f"| {' | '.join(titles)} |", "|---" * len(titles) + "|"]
    for row in rows:
        for runner, own in row["details"].items():
            cells = ["" if own.get(name) is None else format(own[name], spec) for name, (_, spec) in columns.items()]
            lines.append(f"| {' | '.join([row['model'], row['work'], runner, *cells])} |")
    return "\n".join(lines)


if __name__ == "__main__":
    main()
