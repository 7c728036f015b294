"""What users stored with each release still opens. A folder here is as that release wrote it: add, never edit."""

import json
import shutil
from pathlib import Path

import pytest

import kit
from kit.app.cli import main
from kit.store.folder import FORMAT
from kit.training import config_file
from tests.stored.task import OPTIONS, letters

HERE = Path(__file__).resolve().parent
MODEL = str(HERE / "model")


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    """A stopped run, a finished one and its log. Only the model's path was taken out of them."""
    folder = shutil.copytree(HERE / f"format-{request.param}", tmp_path / "stored")
    for path in (*folder.rglob("*.json"), *folder.rglob("*.yaml")):
        path.write_text(path.read_text(encoding="utf-8").replace("TINY_MODEL", MODEL), encoding="utf-8")
    return folder


def test_a_finished_run_is_read_reported_scored_again_and_merged(stored):
    run = kit.Run.open(stored / "finished")
    assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
    assert [len(run.episodes(name)) for name in ("train", "base", "trained")] == [32, 4, 4]
    assert run.task.test == letters().test
    assert run.task.test[0]["prompt"] in run.report().read_text(encoding="utf-8")
    assert run.evaluate()["held_out"]["trained"] == run.summary()["held_out"]["trained"]
    assert json.loads((run.merge() / "merge.json").read_text())["logprob_drift"] < 0.05


def test_a_stopped_run_resumes_from_its_checkpoint(stored):
    before, finished = (kit.Run.open(stored / name).metrics for name in ("stopped", "finished"))
    run = kit.train(letters(), MODEL, output_dir=stored / "stopped", **OPTIONS)
    assert len(before) == 2
    assert run.metrics[:2] == before
    assert [row["step"] for row in run.metrics] == [row["step"] for row in finished]


def test_a_runs_config_repeats_it(stored):
    config, again = stored / "finished/config.yaml", stored / "again"
    assert main(["train", f"{HERE / 'task.py'}:letters", "--config", str(config), "--output-dir", str(again)]) == 0
    assert config_file.read(again / "config.yaml").items() >= OPTIONS.items()


def test_a_log_is_trained_from(stored):
    result = kit.train_from_logs(stored / "log.jsonl", MODEL, output_dir=stored / "out", num_epochs=1)
    assert result["trajectories"] > 0
    assert result["logprob_change"]["better"] > result["logprob_change"]["worse"]
