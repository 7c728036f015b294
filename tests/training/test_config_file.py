import json
import re
from pathlib import Path
from unittest import mock

import pytest

import kit
from kit.app.cli import main
from kit.training import config_file
from tests.tiny import assert_same_run, letter_task

TASK_FILE = """
from tests.tiny import letter_task

def build(count=120, name="letters"):
    return letter_task(count, name=name, settings={"format_weight": 0.25, "config": {"learning_rate": 2e-3}})
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(TASK_FILE)
    monkeypatch.chdir(tmp_path)


def test_a_task_option_that_json_cannot_hold_leaves_the_task_to_be_stored_by_its_rows(monkeypatch):
    Path("mine.py").write_text(TASK_FILE + "\ndef since(day):\n    return build(name=str(day.year))\n")
    Path("run.yaml").write_text("task: mine.py:since\ntask_options: {day: !!timestamp 2024-05-01}\n")
    monkeypatch.setattr(kit, "train", train := mock.Mock())
    assert main(["train", "--config", "run.yaml"]) == 0
    (task,), _ = train.call_args
    assert (task.name, task.source) == ("2024", None)


def test_the_later_wins_among_file_environment_settings_and_flags(monkeypatch):
    Path("run.yaml").write_text(
        "task: mine.py:build\ntask_options: {count: 100, name: file}\nsteps: 1\nseed: 1\nminutes: 1\nlora_rank: 4\n"
        "push: me/file\ntracking: {project: file, entity: file, group: file}\nconfig: {beta: 0.1, temperature: 0.5}\n"
    )
    for name in ("HF_REPO", "WANDB_ENTITY", "WANDB_RUN_GROUP"):
        monkeypatch.setenv(name, "variable")
    monkeypatch.setattr(kit, "train", train := mock.Mock())
    line = "train seed=2 --config run.yaml --steps 3 steps=2 config.beta=1e-2 tracking.group=word minutes=null"
    assert main([*line.split(), "--task-option", "name=flag"]) == 0
    (task,), keywords = train.call_args
    assert (task.name, len(task.train)) == ("flag", 74)
    assert keywords == {
        "steps": 3,
        "seed": 2,
        "lora_rank": 4,
        "push": "variable",
        "tracking": {"project": "file", "entity": "variable", "group": "word"},
        "config": {"beta": 0.01, "temperature": 0.5},
    }


@pytest.mark.parametrize(
    "value",
    [1e-5, 3, 0, -2.5, float("inf"), True, None, "no", "1e-5", "007", "", r"${\frac12} ${HOME}", "é: #\n", [[0, 1.2]]],
    ids=repr,
)
def test_a_value_is_read_back_as_it_was_written(value):
    config = {"task_options": {"x": value}}
    Path("run.yaml").write_text(config_file.text_of(config), encoding="utf-8")
    assert repr(config_file.read("run.yaml")) == repr(config)


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e-5", 1e-5), ("no", "no"), ("False", False), ("010", "010"), ("[wandb,tensorboard]", ["wandb", "tensorboard"])],
)
def test_a_bare_value_means_the_same_in_a_file_and_on_the_line(text, value):
    Path("run.yaml").write_text(f"config:\n  x: {text}\n")
    assert config_file.read("run.yaml") == config_file.overrides([f"config.x={text}"]) == {"config": {"x": value}}


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("lora_rnk: 8", "", 'run.yaml has no option "lora_rnk". Did you mean "lora_rank"'),
        ("", "confg.beta=1", 'Did you mean "config"'),
        ("config: {learning_rat: 1}", "", 'Did you mean "learning_rate"'),
        ("learning_rate: 1e-5", "", "config.learning_rate"),
        ("config: 3", "", "a section of its own"),
        ("check: no", "", "True or False"),
        ("steps: many", "", "steps must be a whole number"),
        ("task_options: {cont: 1}", "", "cont"),
        ("steps: 1\nsteps: 2", "", '"steps" is given twice'),
        ("steps: [1", "", "not valid YAML.*line 1"),
        ("steps: !!python/name:os.getcwd", "", "not valid YAML"),
        ("- steps", "", "NAME: VALUE lines"),
        ("format: 3", "", "Upgrade"),
        ("", "--config absent.yaml", "Cannot read the config absent.yaml"),
    ],
)
def test_a_bad_config_is_refused_by_name(tiny, capsys, text, line, cause):
    Path("run.yaml").write_text(text)
    assert main(f"train mine.py:build --model {tiny} --no-check --config run.yaml {line}".split()) == 1
    assert re.search(cause, capsys.readouterr().err.splitlines()[-1])


@pytest.mark.parametrize(
    ("text", "keywords"),
    [
        ("format: 1\ntask: mine.py:build", {"guidance": False, "revisit": False, "patience": 0, "warm_start": 0}),
        ("format: 1\ntask: mine.py:warmed\npatience: 5", {"guidance": False, "revisit": False, "patience": 5}),
        ("format: 2\ntask: mine.py:build", {}),
        ("task: mine.py:build", {}),
    ],
)
def test_a_file_of_format_1_keeps_the_defaults_of_its_day(monkeypatch, text, keywords):
    Path("mine.py").write_text(TASK_FILE + "\nwarmed = letter_task(settings={'warm_start': 3})\n")
    Path("run.yaml").write_text(text)
    monkeypatch.setattr(kit, "train", train := mock.Mock())
    assert main(["train", "--config", "run.yaml"]) == 0
    assert train.call_args.kwargs == keywords


def test_a_task_must_be_named_somewhere(capsys):
    assert main(["check", "steps=1"]) == 1
    assert "Name a task" in capsys.readouterr().err


@pytest.mark.parametrize("words", ["seed=3 temperature_schedule=[[0,1.2],[2,0.7]]", "config.seed=3 config.beta=0.1"])
def test_a_runs_own_config_repeats_it_and_resumes_it(tiny, capsys, words):
    line = f"train mine.py:build --model {tiny} --steps 2 --no-check --output-dir a task_options.count=100 {words}"
    assert main([*line.split(), "config.num_generations=4"]) == 0
    saved = config_file.read("a/config.yaml")
    assert (saved["lora_rank"], saved["format_weight"], saved["config"]["learning_rate"]) == (16, 0.25, 2e-3)
    assert main(["train", "--config", "a/config.yaml", "--no-check", "--output-dir", "b"]) == 0
    assert_same_run(kit.Run.open("a"), kit.Run.open("b"))
    assert main(["train", "--config", "a/config.yaml", "--output-dir", "a"]) == 0
    assert "is finished" in capsys.readouterr().err
    assert main(["train", "--config", "a/config.yaml", "--output-dir", "a", "lora_rank=8"]) == 1
    assert "lora_rank (was 16, now 8)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_whole_grpo_config_is_saved_so_that_it_repeats(tiny, capsys):
    from trl import GRPOConfig

    Path("plain.py").write_text(
        "from tests.tiny import letter_task\ntask = letter_task(settings={'config': {'temperature': 0.3}})"
    )
    config = GRPOConfig(use_cpu=True, bf16=False, max_steps=2, num_generations=4, learning_rate=1e-3)
    first = kit.train(letter_task(settings={"config": {"temperature": 0.3}}), tiny, output_dir="a", config=config)
    assert "train file.py:name --config" in Path("a/config.yaml").read_text()
    assert main(["train", "plain.py:task", "--config", "a/config.yaml", "--output-dir", "b", "--json"]) == 0
    assert_same_run(first, kit.Run.open(json.loads(capsys.readouterr().out)["run"]))
    assert first.metrics[0]["temperature"] == 1


def test_null_unsets_an_option_of_trl(tiny):
    Path("run.yaml").write_text("config: {max_steps: 9, learning_rate: 0.5, warmup_steps: 0}")
    line = f"train mine.py:build --model {tiny} --config run.yaml --no-check --output-dir a steps=1"
    assert main([*line.split(), "config.max_steps=null", "config.learning_rate=null"]) == 0
    assert [row["learning_rate"] for row in kit.Run.open("a").metrics] == [2e-3]


@pytest.mark.parametrize(("word", "name"), [("task_options.name=null", "letters"), ("task_options.count=null", "file")])
def test_null_gives_a_task_option_its_default_back(monkeypatch, word, name):
    Path("run.yaml").write_text("task: mine.py:build\ntask_options: {count: 120, name: file}")
    monkeypatch.setattr(kit, "train", train := mock.Mock())
    assert main(["train", "--config", "run.yaml", word]) == 0
    (task,), _ = train.call_args
    assert (task.name, task.train) == (name, letter_task(120).train)


def test_a_key_that_was_not_stored_is_asked_for(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("task: ad-review\ntask_options: {api_key: (hidden)}\n")
    assert main(["train", "--config", str(tmp_path / "config.yaml")]) == 1
    assert "api_key held a key" in capsys.readouterr().err
