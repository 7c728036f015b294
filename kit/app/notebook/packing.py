"""A notebook that carries the kit inside it, so that it needs no repository and no second upload."""

import base64
import json
import lzma
import re
import tokenize
from pathlib import Path

from kit.app.notebook import files
from kit.app.notebook.wheel import WHEEL_NAME, build_wheel
from kit.app.sources import find_task
from kit.core.errors import KitError

_UNPACK = """# @title The kit itself, as a wheel for the next cell to install
import base64
import lzma

with open("{name}", "wb") as wheel:
    wheel.write(lzma.decompress(base64.b64decode("{content}")))
"""
# As Colab, JupyterLab and Kaggle each say it.
_HIDDEN = {"cellView": "form", "jupyter": {"source_hidden": True}, "_kg_hide-input": True}


def packed_notebook(task: str) -> files.Notebook:
    return with_kit(_for_own_task(task) if ":" in task else files.without_outputs(files.read(_shipped(task))))


def with_kit(notebook: files.Notebook) -> files.Notebook:
    unpack = _UNPACK.format(name=WHEEL_NAME, content=base64.b64encode(lzma.compress(build_wheel())).decode())
    cells = list(notebook["cells"])
    cells.insert(files.first_code(notebook), files.cell("code", "wheel", unpack, **_HIDDEN))
    return notebook | {"cells": cells}


def _shipped(task: str) -> Path:
    by_name = {}
    for path in files.shipped():
        # A notebook goes by the built-in task that it builds, or else by its file's name.
        built = re.search(r"kit\.tasks\.(\w+)\(", path.read_text(encoding="utf-8"))
        by_name[(built[1] if built else path.stem.partition("_")[2]).replace("_", "-")] = path
    if path_of_task := by_name.get(task.replace("_", "-")):
        return path_of_task
    raise KitError(f'There is no notebook for "{task}". Choose {", ".join(by_name)}, or name a task as file.py:name.')


def _for_own_task(task: str) -> files.Notebook:
    # A mistake is cheaper to find here than after the upload.
    find_task(task)
    file, _, attribute = task.rpartition(":")
    with tokenize.open(file) as source:
        code = f"%%writefile {Path(file).name}\n{source.read()}"
    template = Path(__file__).with_name("own_task.ipynb").read_text(encoding="utf-8")
    notebook = json.loads(template.replace("TASK_NAME", f"{Path(file).name}:{attribute}"))
    filled = {"set-up": files.setup_cell(), "task": files.cell("code", "task", code)}
    return notebook | {"cells": [filled.get(own["id"], own) for own in notebook["cells"]]}
