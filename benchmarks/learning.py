"""Does a notebook learn? Runs it with the GPU standing in for a T4, and prints its result as one JSON object.

    python -m benchmarks.learning 01 seed=1 --plain
    python -m benchmarks.learning 02 warm_start=0 guidance=false
    python -m benchmarks.learning 01 --push --save notebooks/01_ad_review.ipynb

A NAME=VALUE in capitals is a setting of the notebook, and any other a keyword of `kit.train`. `t4_minutes` is an
estimate from counted work (docs/performance.md). The kit runs from its own wheel, as it does on Colab.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path
from typing import Any

import nbformat
from huggingface_hub import snapshot_download
from nbclient import NotebookClient

from benchmarks.outputs import keep_outputs
from benchmarks.runners import GPU
from kit.app.commands import pairs
from kit.app.notebook import files
from kit.app.notebook.wheel import build_wheel
from kit.engine.shapes import CPU_MODEL, T4_MODEL
from tests.fake_hub import USER, FakeHub

REPO, RESULT = f"{USER}/my-model", "result.json"


def main(words: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebook", help="its number, such as 01")
    parser.add_argument("settings", nargs="*", metavar="NAME=VALUE")
    parser.add_argument("--save", type=Path, metavar="FILE", help="run it to its end, and write it with its outputs")
    parser.add_argument("--note", default="", help="more for the saved notebook to say of how it ran")
    parser.add_argument("--push", action="store_true", help="to a local stand-in for the Hub")
    parser.add_argument("--plain", action="store_true", help="also score the merged model by plain generate")
    parser.add_argument("--own-kernels", action="store_true", help="this GPU's attention kernels, not a T4's: faster")
    parser.add_argument("--folder", action="append", default=[], metavar="NAME=PATH", help="for a Hub model or data")
    parser.add_argument("--work", type=Path, help="where to run, and leave the run; by default a temporary folder")
    args = parser.parse_intermixed_args(words)
    with tempfile.TemporaryDirectory() as scratch, FakeHub() as hub:
        work = (args.work or Path(scratch)).resolve()
        folders, model = pairs(args.folder), pairs(args.settings).get("MODEL") or (T4_MODEL if GPU else CPU_MODEL)
        if args.push and model not in folders and not Path(model).is_dir():
            # The stand-in for the Hub holds no models.
            folders[model] = snapshot_download(model, allow_patterns=["*.safetensors", "*.json", "*.jinja"])
        environment, paths = _prepare(work, folders)
        environment |= hub.env | {"HF_REPO": REPO} if args.push else {}
        result = _run(args, work, environment, paths)
        if args.push:
            result["pushed"] = list(hub.repos[REPO].files)
        if args.plain:
            # In a process that Unsloth has not rewritten.
            command = [sys.executable, "-m", "benchmarks.plain", result["run"]]
            result["plain_generate"] = float(subprocess.check_output(command, cwd=work, env=environment))
    print(json.dumps(result))


def _run(args: argparse.Namespace, work: Path, environment: dict[str, str], paths: dict[str, str]) -> dict[str, Any]:
    shipped = files.without_outputs(files.read(next(p for p in files.shipped() if p.name.startswith(args.notebook))))
    notebook, given = nbformat.reads(files.text_of(shipped), 4), pairs(args.settings)
    cells, ids = list(notebook.cells), [cell.id for cell in notebook.cells]
    cells[ids.index("settings")].source += "".join(f"\n{k} = {v!r}" for k, v in given.items() if k.isupper())
    keywords, trained = {name: value for name, value in given.items() if not name.isupper()}, ids.index("train") + 1
    before = f"from benchmarks.stand_in import StandIn\n_stand_in = StandIn({keywords!r}, {args.own_kernels})"
    after = f"import json, pathlib\npathlib.Path({RESULT!r}).write_text(json.dumps(_stand_in.result))"
    code = nbformat.v4.new_code_cell
    notebook.cells = [code(before), *cells[:trained], code(after), *cells[trained:] * bool(args.save)]

    def after_cell(cell: nbformat.NotebookNode, **_: object) -> None:
        text = "".join(output.get("text", "") for output in cell.outputs)
        print(f"[{time.strftime('%X')}] {cell.id}\n{text}", file=sys.stderr, flush=True)
        # Each time, so that a run that is cut short keeps what it has shown.
        if args.save and (work / RESULT).exists():
            keep_outputs(shipped, cells, paths)
            how = files.cell("markdown", files.RAN_ON, _how_it_ran(args, json.loads((work / RESULT).read_bytes())))
            files.write(args.save, shipped | {"cells": [shipped["cells"][0], how, *shipped["cells"][1:]]})

    (work / RESULT).unlink(missing_ok=True)
    client = NotebookClient(notebook, timeout=None, on_cell_executed=after_cell, resources={"metadata": {"path": work}})
    client.execute(env=environment)
    return json.loads((work / RESULT).read_bytes())


def _how_it_ran(args: argparse.Namespace, result: dict[str, Any]) -> str:
    words = [f"The outputs below are from a run on {'an ' + result['gpu'] if result['gpu'] else 'a CPU'}."]
    if result["gpu"]:
        words += [
            "It stood in for a T4, in float16 and 14.5 GiB. The times of steps are estimates for a T4, "
            f"where training would take about {result['t4_minutes']:.0f} minutes."
        ]
    words += [f"It had `{setting}`." for setting in args.settings]
    words += ["It was cut to two steps."] * ("KIT_SHORT" in os.environ)
    words += ["The push went to a local stand-in for the Hub."] * args.push
    return f"*{' '.join([*words, args.note]).strip()}*"


def _prepare(work: Path, folders: dict[str, str]) -> tuple[dict[str, str], dict[str, str]]:
    """Install the kit for a kernel in `work`. Returns its environment, and what to show in place of each local path."""
    site = work / "site-packages"
    zipfile.ZipFile(io.BytesIO(build_wheel())).extractall(site)
    others = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    # Every loader takes a folder before the Hub's repo of the same name.
    for name, folder in (folders | {"benchmarks": str(Path(__file__).parent)}).items():
        (work / name).parent.mkdir(exist_ok=True)
        (work / name).unlink(missing_ok=True)
        (work / name).symlink_to(Path(folder).resolve())
    paths = {str(Path(folder).resolve()): name for name, folder in folders.items()}
    own = {"PYTHONPATH": os.pathsep.join([str(site), *others]), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    return dict(os.environ) | own, paths | {f"{path}/": "" for path in (site, work, *others, sys.prefix)}


if __name__ == "__main__":
    main()
