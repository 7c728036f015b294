"""What users stored with each release still opens. A folder here is as that release wrote it: add, never edit."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch

import kit
from kit.app.cli import main
from kit.store import checkpoints, migration
from kit.store.folder import FORMAT
from kit.store.stored_task import changed_task
from kit.training import config_file
from kit.training.resolve import request_of, resolve
from tests.stored.task import CALLS, ROWS, SHORT, matched_letters
from tests.tiny import adapter_of

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model")
# Each holds a finished run, and the same run stopped after its second step.
PAIRS = sorted(path.parent.relative_to(HERE).as_posix() for path in HERE.glob("format-*/*/finished"))


def unpacked(name, tmp_path):
    """Only the model's path and the plot were taken out of what the release wrote."""
    folder = shutil.copytree(HERE / name, tmp_path / Path(name).name)
    for path in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        path.write_text(path.read_text(encoding="utf-8").replace("TINY_MODEL", MODEL), encoding="utf-8")
    return folder


@pytest.fixture(params=PAIRS)
def stored(request, tmp_path):
    return unpacked(request.param, tmp_path)


def resume(stored):
    build, options = CALLS[stored.name]
    return kit.train(build(), MODEL, output_dir=stored / "stopped", **options)


def assert_same_weights(one, other):
    # Another CPU rounds otherwise. A step moves a weight by 1e-4.
    torch.testing.assert_close(adapter_of(one), adapter_of(other), rtol=0, atol=2e-6)


def test_a_finished_run_is_read_reported_scored_again_and_merged(stored):
    run = kit.Run.open(stored / "finished")
    held_out = run.summary()["held_out"]
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    assert {episode["step"] for episode in run.episodes()} == {1, 2, 3, 4}
    assert [episode["row"] for episode in run.episodes("trained")] == run.task.test
    assert len(run.episodes("base")) == held_out["n"]
    assert run.task.name in run.report().read_text(encoding="utf-8")
    assert run.evaluate()["held_out"]["trained"] == held_out["trained"]
    assert json.loads((run.merge() / "merge.json").read_text())["logprob_drift"] < 0.05


def test_a_stopped_run_resumes_to_the_weights_of_the_unbroken_one(stored):
    before, finished = kit.Run.open(stored / "stopped").metrics, kit.Run.open(stored / "finished")
    run = resume(stored)
    assert len(before) == 2
    assert run.metrics[:2] == before
    assert [row["reward"] for row in run.metrics] == [row["reward"] for row in finished.metrics]
    assert_same_weights(run, finished)


def test_a_run_of_format_1_goes_on_without_what_its_release_lacked(tmp_path):
    build, options = CALLS["own-reward"]
    earlier = kit.Run.open(unpacked("format-1/own-reward", tmp_path) / "stopped")._folder.info()
    config = resolve(request_of(build(), MODEL, None, options), earlier)
    assert (config.guidance, config.revisit, config.patience, config.warm_start) == (False, False, 0, 0)
    assert config.thinking is None


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        ("ad-review", ["medium", "hard"]),
        ("math-python", ["medium", "hard"]),
        ("code-repair", ["medium", "hard", "all"]),
        ("memory", ["easy", "medium", "hard"]),
        ("desktop", []),
    ],
)
def test_only_the_levels_that_changed_are_refused(name, changed):
    def is_refused(level):
        info = json.loads((HERE / "format-1/built-in-task/stopped/run.json").read_text())
        info["task"]["name"] = f"{name} ({level})"
        return changed_task(migration.run_info(info))

    levels = ["easy", "medium", "hard"] + ["all"] * (name == "code-repair")
    assert list(filter(is_refused, levels)) == changed


def test_the_weights_would_show_a_lost_optimiser_state(tmp_path):
    stored = unpacked("format-1/built-in-reward", tmp_path)
    state = torch.load(stored / "stopped/checkpoints/step-000002/state.pt")
    state["optimiser"]["optimizer"]["state"].clear()
    checkpoints.save(stored / "stopped", 2, state)
    run = resume(stored)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_weights(run, kit.Run.open(stored / "finished"))


def test_opening_rewrites_nothing_and_training_on_writes_todays_format(stored):
    before = {path: path.read_bytes() for path in stored.rglob("*") if path.is_file()}
    build, options = CALLS[stored.name]
    assert kit.train(build(), MODEL, output_dir=stored / "finished", **options).summary()["steps"] == 4
    assert kit.Run.open(stored / "stopped").summary()["steps"] == 2
    assert {path: path.read_bytes() for path in before} == before
    run = resume(stored)
    written = (run.path / "run.json").read_text()
    assert (json.loads(written)["format"], '"unknown"' in written) == (FORMAT, False)
    assert resume(stored).summary() == run.summary()


def test_a_run_under_runs_is_found_by_its_call(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build, options = CALLS[stored.name]
    folder = shutil.copytree(stored / "finished", tmp_path / f"runs/{build().name.split()[0]}-0a1b2c")
    assert kit.train(build(), MODEL, **options).path == folder


def test_a_task_given_again_is_scored_on_the_runs_own_split(tmp_path):
    run = kit.Run.open(unpacked("format-1/built-in-reward", tmp_path) / "finished", matched_letters())
    assert run.task.test == [episode["row"] for episode in run.episodes("base")]
    assert run.evaluate()["held_out"]["trained"] == run.summary()["held_out"]["trained"]


def test_an_edited_reward_is_refused_though_format_1_has_no_hash_to_compare(tmp_path):
    stored = unpacked("format-1/own-reward", tmp_path)
    task = kit.Task(
        ROWS, lambda completion: float(completion == "no"), grammar=["yes", "no"], max_new_tokens=4, test=4, dev=2
    )
    with pytest.raises(kit.KitError, match="stored episodes"):
        kit.train(task, MODEL, output_dir=stored / "stopped", **CALLS["own-reward"][1])


def test_a_run_of_the_level_that_stood_in_for_a_small_model_resumes(tmp_path):
    stored = unpacked("format-1/built-in-task", tmp_path)
    info = json.loads((file := stored / "stopped/run.json").read_text())
    # As the release wrote it for a call that named no level.
    info["identity"] |= {"task": "ad-review (hard)", "rows": "0" * 16, "grammar": "0" * 16, "max_new_tokens": 128}
    file.write_text(json.dumps(info))
    with pytest.raises(kit.KitError, match="other settings: rows"):
        kit.train(kit.tasks.ad_review(test_cases=2, seed=1), MODEL, output_dir=stored / "stopped", **SHORT)
    run = kit.train(kit.tasks.ad_review(test_cases=2), MODEL, output_dir=stored / "stopped", **SHORT)
    assert_same_weights(run, kit.Run.open(stored / "finished"))


@pytest.mark.parametrize(
    ("task", "level", "as_released"),
    [
        ("ad_review", "easy", "6bb034f616b5"),
        ("code_repair", "easy", "6d012c4d2ec3"),
        ("math_python", "easy", "d4b9f216fe33"),
        ("desktop", "easy", "dfdda9af595d"),
        ("desktop", "medium", "690f4e334837"),
        ("desktop", "hard", "ea1a7678cbe5"),
    ],
)
def test_a_built_in_task_that_still_resumes_gives_format_1_its_own_rows(task, level, as_released):
    task = migration.with_first_splits(getattr(kit.tasks, task)(level=level))
    rows = json.dumps([task.train, task.dev, task.test], sort_keys=True)
    assert hashlib.sha256(rows.encode()).hexdigest().startswith(as_released)


def test_a_run_of_a_task_that_has_changed_opens_and_merges_and_is_not_resumed(tmp_path):
    stored = unpacked("format-1/ad-review-medium", tmp_path)
    run = kit.Run.open(stored / "stopped")
    for refused in (lambda: resume(stored), run.evaluate):
        with pytest.raises(kit.KitError, match=r"ad-review \(medium\) has changed since this run's release: its"):
            refused()
    assert (len(run.metrics), run.report().exists(), (run.merge() / "config.json").exists()) == (1, True, True)


@pytest.mark.parametrize("name", ["format-1/own-reward", "format-2/supervised"])
def test_a_runs_config_repeats_it(name, tmp_path):
    config, again = unpacked(name, tmp_path) / "finished/config.yaml", tmp_path / "again"
    assert main(["train", f"{HERE / 'task.py'}:letters", "--config", str(config), "--output-dir", str(again)]) == 0
    assert config_file.read(again / "config.yaml").items() >= CALLS[Path(name).name][1].items()


@pytest.mark.parametrize(("name", "task"), [("own-reward", [f"{HERE / 'task.py'}:letters"]), ("built-in-task", [])])
def test_a_runs_config_resumes_it(tmp_path, name, task):
    stopped = unpacked(f"format-1/{name}", tmp_path) / "stopped"
    assert main(["train", *task, "--config", str(stopped / "config.yaml"), "--output-dir", str(stopped)]) == 0
    assert_same_weights(kit.Run.open(stopped), kit.Run.open(stopped.with_name("finished")))


def test_a_log_is_trained_from(tmp_path):
    result = kit.train_from_logs(HERE / "format-1/log.jsonl", MODEL, output_dir=tmp_path / "out", num_epochs=1)
    assert result["trajectories"] > 0
    assert result["logprob_change"]["better"] > result["logprob_change"]["worse"]
