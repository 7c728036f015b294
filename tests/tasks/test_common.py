import ast
import importlib
import math
from pathlib import Path

import pytest

import kit


@pytest.mark.parametrize("rewards", [{"step": math.nan}, {"step": -math.inf}, {"step": "-1"}, ["step"]])
@pytest.mark.parametrize("task", ["ad_review", "code_repair", "desktop"])
def test_a_reward_that_is_no_number_is_refused_as_the_task_is_built(task, rewards):
    with pytest.raises(kit.KitError, match="number"):
        getattr(kit.tasks, task)("easy", rewards=rewards)


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (("." * node.level + (node.module or ""), alias.name) for alias in node.names)


def test_the_built_in_tasks_use_only_what_the_lower_layers_export():
    layers = ["kit.core", "kit.data", "kit.envs", "kit.rewards", "kit.sandbox"]
    public = {(layer, name) for layer in layers for name in importlib.import_module(layer).__all__}
    # These would load matplotlib with `import kit`, so their package leaves them in their module.
    public |= {("kit.report.plots", name) for name in ("BLUE", "GREY", "ORANGE", "Picture")}
    used = {pair for path in Path(kit.tasks.__file__).parent.rglob("*.py") for pair in imports_of(path)}
    ours = {pair for pair in used if pair[0].split(".")[0] in ("kit", "importlib", "")}
    assert ("kit.envs", "Task") in ours
    assert {pair for pair in ours - public if not pair[0].startswith("kit.tasks.")} == set()
