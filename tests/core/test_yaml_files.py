import pytest
import yaml

import kit
from kit.core import load_yaml
from kit.tasks.screen.folders import read_folder
from kit.training import config_file

DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30))
BAD = {
    "deep": ("config: " + "[" * 600 + "]" * 600, "nested more than 50 deep"),
    "deep but parsed": ("config: " + "{a: " * 60 + "1" + "}" * 60, "nested more than 50 deep"),
    "inside itself": ("config: &own {again: *own}", "nested more than 50 deep"),
    "doubling aliases": (DOUBLING, "more than 200,000 values"),
    "repeated": ("evaluate: [1]\nname: x\nevaluate: [2]", '"evaluate" is given twice, the second time on line 3'),
    "repeated within": ("config:\n  - {beta: 1, 'beta': 2}", '"beta" is given twice'),
    "a list as a key": ("[a]: 1", "not a plain name"),
    "no date": ("day: !!timestamp 2024-13-01", "does not suit its type"),
    "no boolean": ("check: !!bool perhaps", "does not suit its type"),
}


@pytest.mark.parametrize("case", BAD)
@pytest.mark.parametrize("read", [config_file.read, lambda path: read_folder(path.parent)], ids=["config", "desktop"])
def test_a_file_is_refused_by_name_with_the_cause(tmp_path, read, case):
    text, cause = BAD[case]
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(kit.KitError, match=f"mine.yaml.*{cause}"):
        read(tmp_path / "mine.yaml")


@pytest.mark.parametrize(
    ("text", "cause"), [('{"id": "a", "id": "b"}', "given twice"), ("[" * 5000, "recursion")], ids=["repeated", "deep"]
)
def test_a_desktop_task_in_json_is_held_to_the_same(tmp_path, text, cause):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(kit.KitError, match=f"mine.json.*{cause}"):
        read_folder(tmp_path)


def test_a_merged_key_may_be_overridden():
    text = "base: &base {a: 1, b: 2}\nown: {<<: *base, b: 3}"
    assert load_yaml(text) == yaml.safe_load(text) == {"base": {"a": 1, "b": 2}, "own": {"a": 1, "b": 3}}
