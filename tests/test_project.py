"""What is written in two places agrees, and the layers keep to themselves."""

import ast
import json
import re
import tomllib
from pathlib import Path

import nbformat
import pytest

import kit
from kit.app.notebook import files
from kit.app.notebook.packing import packed_notebook

ROOT = Path(__file__).parents[1]
NOTEBOOKS = {path.name: files.read(path) for path in files.shipped()}


def test_requirements_txt_agrees_with_pyproject():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    declared = {
        *project["dependencies"],
        *(name for names in project["optional-dependencies"].values() for name in names),
    }
    listed = {line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] not in "#-"}
    assert listed <= declared


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_opens_with_the_one_set_up_cell_and_a_form_and_says_where_its_outputs_were_made(name):
    nbformat.validate(NOTEBOOKS[name])
    set_up, settings, *_ = code = [cell for cell in NOTEBOOKS[name]["cells"] if cell["cell_type"] == "code"]
    assert set_up["source"] == files.setup_cell()["source"], "Run `python -m kit stamp`."
    assert any(cell["outputs"] for cell in code) == any(cell["id"] == files.RAN_ON for cell in NOTEBOOKS[name]["cells"])
    # GitHub renders no notebook with widgets' state, and a view without it waits for ever.
    assert "jupyter.widget" not in json.dumps(NOTEBOOKS[name])
    fields = re.findall(r"^\w+ = (.*?)  # @param", "".join(settings["source"]), re.M)
    assert fields
    for default in fields:
        # Colab's form takes nothing else.
        assert isinstance(ast.literal_eval(default), str | int | float)


@pytest.mark.parametrize("task", kit.tasks.__all__)
def test_every_task_has_a_notebook(task):
    assert f"kit.tasks.{task}(" in json.dumps(packed_notebook(task))


@pytest.mark.parametrize("level", ["easy", "hard"])
def test_the_first_notebook_shows_the_prompt_and_the_rewards_that_were_measured(level):
    cells = {cell["id"]: "".join(cell["source"]) for cell in NOTEBOOKS["01_ad_review.ipynb"]["cells"]}
    names = {"kit": kit, "level": level, "SHORT": False}
    exec(f"{cells['dataset']}\n{cells['reward']}", names)
    assert vars(names["task"].env()) == vars(kit.tasks.ad_review(level).env())


def test_no_module_imports_the_kit_in_a_way_that_the_layers_contract_cannot_see():
    """By a name in a string, or through the root package, which imports every layer."""
    unseen = re.compile(r"""(import_module|__import__)\(\s*f?["'](kit\b|\.)|^\s*from kit import""", re.M)
    modules = ROOT.glob("kit/*/**/*.py")
    assert not [path for path in modules if unseen.search(path.read_text(encoding="utf-8"))]


def test_only_the_list_of_tasks_and_the_commands_name_a_tasks_package():
    tasks = ROOT / "kit/tasks"
    for package in (path.parent for path in tasks.glob("*/task.py")):
        others = [path for path in (ROOT / "kit").rglob("*.py") if path.parent.name not in (package.name, "commands")]
        naming = {path for path in others if re.search(rf"kit\.tasks\.{package.name}\b", path.read_text("utf-8"))}
        assert naming == {tasks / "__init__.py"}
