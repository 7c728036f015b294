"""Run a shipped notebook top to bottom, as a T4 would plan it, and save it with outputs that render on GitHub.

    python -m benchmarks.notebook notebooks/01_ad_review.ipynb --out ran.ipynb

It needs no network: the kit comes from its own wheel, models from folders or the Hub's cache, and the push goes to
the tests' stand-in for the Hub. Copy the result over the notebook, and run `python -m kit stamp`.
"""

import argparse
import io
import json
import os
import re
import sys
import tempfile
import time
import zipfile
from pathlib import Path

import nbformat
from huggingface_hub import try_to_load_from_cache
from nbclient import NotebookClient

from kit.app.notebook import files
from kit.app.notebook.wheel import build_wheel
from kit.engine.shapes import DEFAULT_MODELS, DEFAULT_VISION_MODELS
from tests.fake_hub import USER, FakeHub

REPO = f"{USER}/my-model"
# Only the kit is told of a T4. Triton must go on compiling for the card that is there.
AS_A_T4 = """
import dataclasses, sys, torch, kit
found, gib = kit.detect, 14.5
def detect():
    return dataclasses.replace(found(), name=f"{found().name} as a T4", capability=(7, 5))
if torch.cuda.is_available():
    torch.cuda.set_per_process_memory_fraction(min(1.0, gib * 2**30 / torch.cuda.mem_get_info()[1]))
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] == "kit" and vars(module).get("detect") is found:
            module.detect = detect
    print(f"an {torch.cuda.get_device_name()}, planned as a T4 (float16, {gib} GiB). A T4 takes longer")
else:
    print("a CPU")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("notebook", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--folder", action="append", default=[], metavar="ID=PATH", help="where a Hub model is")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help="a setting, in Python")
    parser.add_argument("--note", default="", help="more to say of how it ran")
    args = parser.parse_args()

    shipped = files.without_outputs(files.read(args.notebook))
    notebook = nbformat.reads(files.text_of(shipped), 4)
    next(cell for cell in notebook.cells if cell.id == "settings").source += "\n" + "\n".join(args.set)
    notebook.cells.insert(0, nbformat.v4.new_code_cell(AS_A_T4))
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as scratch, FakeHub() as hub:
        work = Path(scratch).resolve()
        paths = _prepare(work, dict(own.split("=", 1) for own in args.folder))
        os.environ.update(hub.env, HF_REPO=REPO, HF_HUB_DISABLE_PROGRESS_BARS="1")
        try:
            NotebookClient(
                notebook, timeout=None, on_cell_executed=_echo, resources={"metadata": {"path": work}}
            ).execute()
        finally:
            where = _text(notebook.cells.pop(0)).strip()
            minutes = (time.perf_counter() - began) / 60
            words = [f"The outputs below are from a run of {minutes:.0f} minutes on {where}."]
            words += [f"It had `{setting}`." for setting in args.set]
            words += ["It was cut to two steps."] * ("KIT_SHORT" in os.environ)
            words += ["The push went to a local stand-in for the Hub.", args.note]
            _keep_outputs(shipped, notebook, paths)
            shipped["cells"].insert(1, files.cell("markdown", files.RAN_ON, f"*{' '.join(words).strip()}*"))
            files.write(args.out, shipped)
        print(f"{REPO} holds {', '.join(hub.repos[REPO].files)}")


def _prepare(work: Path, folders: dict[str, str]) -> dict[str, str]:
    """Install the kit and the models for a kernel in `work`. Returns what to write in place of each local path."""
    zipfile.ZipFile(io.BytesIO(build_wheel())).extractall(work / "site-packages")
    others = [os.path.abspath(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(work / "site-packages"), *others])
    for model in (*DEFAULT_MODELS, *DEFAULT_VISION_MODELS):
        if isinstance(config := try_to_load_from_cache(model, "config.json"), str):
            folders.setdefault(model, os.path.dirname(config))
    paths = {}
    for model, folder in folders.items():
        # Every loader takes a folder before the Hub's repo of the same name.
        (work / model).parent.mkdir(exist_ok=True)
        (work / model).symlink_to(Path(folder).resolve())
        paths[str(Path(folder).resolve())] = model
    return paths | {f"{path}/": "" for path in (work, *others, sys.prefix)}


def _text(cell: nbformat.NotebookNode) -> str:
    return "".join(output.text for output in cell.outputs if output.get("name") == "stdout")


def _echo(cell: nbformat.NotebookNode, **_: object) -> None:
    print(f"[{time.strftime('%X')}] {cell.id}\n{_text(cell)[-1500:]}", flush=True)


def _keep_outputs(shipped: files.Notebook, ran: nbformat.NotebookNode, paths: dict[str, str]) -> None:
    code = [(own, cell) for own, cell in zip(shipped["cells"], ran.cells, strict=True) if "outputs" in own]
    for number, (own, cell) in enumerate(code, 1):
        outputs: list[dict] = []
        for output in cell.outputs:
            forms = output.get("data", {})
            # A widget leaves its still. One that has none is a progress bar.
            if forms.pop("application/vnd.jupyter.widget-view+json", None) and "text/html" not in forms:
                continue
            if outputs and "text" in output and output.name == outputs[-1].get("name"):
                outputs[-1]["text"] += output.text
            else:
                outputs.append(output)
        for stream in (output for output in outputs if "text" in output):
            # Of a line that a progress bar wrote over, what was left standing.
            stream["text"] = re.sub(r"[^\n]*\r|\x1b\[A", "", stream["text"])
        text = json.dumps([output for output in outputs if output.get("text", "shown").strip()])
        for path, name in paths.items():
            text = text.replace(path, name)
        own.update(outputs=json.loads(text), execution_count=number)


if __name__ == "__main__":
    main()
