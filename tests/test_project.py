"""What is written in two places agrees, and the layers keep to themselves."""

import json
import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = [json.loads(path.read_text(encoding="utf-8")) for path in sorted(ROOT.glob("notebooks/*.ipynb"))]


def test_requirements_txt_agrees_with_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        *project["dependencies"],
        *(name for names in project["optional-dependencies"].values() for name in names),
    }
    listed = {line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] not in "#-"}
    assert listed <= declared


def test_the_notebooks_share_one_set_up_cell_and_ship_no_output():
    code = [[cell for cell in notebook["cells"] if cell["cell_type"] == "code"] for notebook in NOTEBOOKS]
    assert len({"".join(cells[0]["source"]) for cells in code}) == 1
    assert not any(cell["outputs"] for cells in code for cell in cells)
    assert not any("widgets" in notebook["metadata"] for notebook in NOTEBOOKS)


def test_the_core_imports_no_task():
    core = [path for path in (ROOT / "kit").rglob("*.py") if "tasks" not in path.relative_to(ROOT).parts]
    assert not [
        path for path in core if re.search(r"^\s*(from|import) kit\.tasks", path.read_text(encoding="utf-8"), re.M)
    ]


@pytest.mark.parametrize("page", ["data.md", "rewards.md", "tasks.md"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {"__name__": "example"})
