import io
import json
import subprocess
import sys

import pytest

from kit.app.cli import main

TASK_FILE = """
from tests.tiny import letter_task

print("A task file may print.")
task = letter_task()
flat = letter_task(rewards=lambda completion: 0.0)
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(TASK_FILE)
    monkeypatch.chdir(tmp_path)

    def command(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return command


def test_train_eval_and_export_each_print_one_json_object(run, tiny, tmp_path):
    status, out, _ = run(f"train mine.py:task --model {tiny} --steps 2 --set lora_rank=4 --set config.beta=0.1 --json")
    trained = json.loads(out)
    assert (status, trained["steps"]) == (0, 2)
    assert {"n", "base", "warm", "trained", "constant", "gain_ci"} <= set(trained["held_out"])
    assert json.loads((tmp_path / trained["adapter"] / "adapter_config.json").read_text())["r"] == 4
    evaluated = json.loads(run(f"eval {trained['run']} --json")[1])
    assert evaluated["held_out"].items() <= trained["held_out"].items()
    assert json.loads(run(f"export {trained['run']} --merged out --json")[1]) == {"merged": str(tmp_path / "out")}


def test_check_exits_with_1_where_training_cannot_work(run, tiny):
    assert run(f"check mine.py:task --model {tiny}")[0] == 0
    status, out, _ = run(f"check mine.py:flat --model {tiny} --json")
    assert (status, json.loads(out)["ok"]) == (1, False)


def test_rows_prints_a_line_a_row(run, tmp_path):
    (tmp_path / "sheet.csv").write_text("Problem;Answer\nWho?;007\n")
    assert [json.loads(line)["answer"] for line in run("rows sheet.csv --prompt Problem")[1].splitlines()] == ["007"]


def test_a_person_can_play(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("?\n" * 8))
    assert "Success, with a total reward" in run("play ad-review --seed 1")[1]
    monkeypatch.setattr(sys, "stdin", io.StringIO("hello\n"))
    assert "Refused: invalid action" in run("play ad-review --level easy")[1]


def test_doctor_names_what_to_mend(run, monkeypatch):
    from kit.app import doctor

    version = doctor._version
    monkeypatch.setattr(
        doctor, "_version", lambda name: {"trl": "1.15.0", "torchao": "0.10.0"}.get(name, version(name))
    )
    status, out, _ = run("doctor")
    assert status == 1
    assert "trl 1.15.0 is not supported" in out
    assert "pip uninstall -y torchao" in out


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("train ad-revue", "Choose ad-review"),
        ("train absent.py:task", "no Python file"),
        ("train mine.py:other", 'no task "other"'),
        ("train mine.py:task --level hard", "takes no level"),
        ("train ad-review --level brutal", "no level"),
        ("train ad-review --steps -1", "steps must be"),
        ("train ad-review --set beta", "NAME=VALUE"),
        ("eval .", "no run folder"),
        ("rows absent.csv", "absent.csv"),
    ],
)
def test_a_refusal_is_one_message(run, line, cause):
    status, out, err = run(line)
    assert (status, out) == (1, "")
    assert cause in err.splitlines()[-1]


def test_importing_the_kit_loads_nothing_heavy():
    code = "import sys, kit; print({'torch', 'trl', 'transformers', 'datasets', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
