"""A run's outputs, in a form that renders on GitHub."""

import copy
import json
import re

import nbformat

from kit.app.notebook import files


def keep_outputs(shipped: files.Notebook, ran: list[nbformat.NotebookNode], paths: dict[str, str]) -> None:
    """Give the shipped cells the outputs of those that ran, with each of `paths` under its other name."""
    code = [(own, cell) for own, cell in zip(shipped["cells"], ran, strict=True) if "outputs" in own]
    for number, (own, cell) in enumerate(code, 1):
        outputs: list[dict] = []
        for output in copy.deepcopy(cell.outputs):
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
        own.update(outputs=json.loads(text), execution_count=cell.execution_count and number)
