import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import kit
from kit.training import tracking
from tests.tiny import letter_task

SECRET = "planted-7f3a9c-never-to-be-seen"


def wandb_records(folder):
    """An offline run is a LevelDB log: 32 KiB blocks of pieces, each behind a checksum, a length and a kind."""
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob(".wandb/wandb/offline-run-*/*.wandb")):
        data, place, whole = file.read_bytes(), 7, b""
        while place + 7 <= len(data):
            length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
            whole, place = whole + data[place + 7 : place + 7 + length], place + 7 + length
            if kind in (1, 4):
                yield Record.FromString(whole)
                whole = b""
            if -place % 32768 < 7:
                place += -place % 32768


@pytest.fixture(scope="module")
def tracked(tiny, tmp_path_factory):
    """A run that was stopped and resumed, with a secret in the environment, the command line and the console."""
    home = tmp_path_factory.mktemp("tracked")

    def stop(step, rollouts, metrics):
        print(SECRET)
        if step == 2:
            raise KeyboardInterrupt

    options = {"output_dir": home / "run", "steps": 4, "check": False, "hooks": {"on_step_complete": stop}}
    options |= {"tracking": {"project": "letters", "entity": "lab"}, "config": {"report_to": ["wandb", "tensorboard"]}}
    with pytest.MonkeyPatch.context() as patch:
        variables = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_RUN_GROUP": "tries"}
        variables |= {f"WANDB_{name}_DIR": str(home / name) for name in ("CACHE", "CONFIG", "DATA", "ARTIFACT")}
        for name, value in (variables | {"WANDB_PROJECT": "overruled", "MY_SERVICE": SECRET}).items():
            patch.setenv(name, value)
        patch.setattr(sys, "argv", ["train.py", "--key", SECRET])
        with pytest.raises(KeyboardInterrupt):
            kit.train(letter_task(), tiny, **options)
        yield kit.train(letter_task(), tiny, **options)
        sys.modules["wandb"].teardown()


def test_a_real_offline_wandb_run_holds_the_metrics(tracked):
    records = list(wandb_records(tracked.path))
    starts = {(r.run.run_id, r.run.project, r.run.entity, r.run.run_group) for r in records if r.HasField("run")}
    assert starts == {(json.loads((tracked.path / "run.json").read_text())["id"], "letters", "lab", "tries")}
    rows = [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
    ]
    for theirs, ours in {"train/reward": "reward", "train/loss": "loss", "rewards/right_letter": "success"}.items():
        logged = {row["step"]: row[theirs] for row in rows if theirs in row}
        assert logged == {row["step"]: row[ours] for row in tracked.metrics}
    last = {name: value for row in rows for name, value in row.items()}
    assert last["held_out/trained"] == tracked.summary()["held_out"]["trained"]
    assert {"held_out/base", "held_out/gain_low", "dev/success"} <= set(last)
    (table,) = tracked.path.glob(".wandb/wandb/offline-run-*/files/media/table/*.json")
    assert "model (reward" in json.loads(table.read_text())["data"][0][-1]


def test_a_real_tensorboard_log_holds_the_metrics(tracked):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    log = EventAccumulator(str(tracked.path / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in log.Scalars("rewards/right_letter")] == [
        (row["step"], pytest.approx(row["reward"])) for row in tracked.metrics
    ]
    assert log.Scalars("held_out/trained")[0].value == pytest.approx(tracked.summary()["held_out"]["trained"])
    assert "dev/success" in log.Tags()["scalars"]
    assert b"model (reward" in log.Tensors("episodes/best/text_summary")[0].tensor_proto.string_val[0]


def test_no_file_holds_the_planted_secret(tracked):
    files = [path for path in tracked.path.parent.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.slow
def test_no_tracker_starts_unless_asked_and_one_that_fails_is_dropped(tiny, tmp_path, monkeypatch, capsys):
    failing = SimpleNamespace(figures=mock.Mock(side_effect=OSError("no route")), close=mock.Mock())
    start = mock.Mock(return_value=failing)
    monkeypatch.setattr("kit.training.job.TRACKERS", dict.fromkeys(tracking.TRACKERS, start))
    monkeypatch.setattr(tracking, "TRACKERS", dict.fromkeys(tracking.TRACKERS, start))
    kit.train(letter_task(), tiny, output_dir=tmp_path / "quiet", steps=1, check=False)
    start.assert_not_called()
    run = kit.train(letter_task(), tiny, output_dir=tmp_path / "b", steps=2, check=False, config={"report_to": "wandb"})
    assert (run.summary()["status"], failing.figures.call_count) == ("finished", 1)
    assert "wandb failed (no route)" in capsys.readouterr().err


def test_a_tracker_that_is_dropped_lets_go_of_its_run(tmp_path, monkeypatch):
    failing = mock.Mock(**{"figures.side_effect": OSError("disk full"), "close.side_effect": OSError("disk full")})
    monkeypatch.setitem(tracking.TRACKERS, "wandb", lambda run: failing)
    trackers = tracking.Tracking(["wandb"], tracking.Tracked("id", "name", "project", None, None, tmp_path, 0, {}))
    trackers.figures(1, {"reward": 1.0})
    failing.close.assert_called_once()


def test_weave_gets_a_trace_for_an_episode_and_a_call_for_each_turn(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "weave", weave := mock.Mock())
    traces = tracking.Tracking(["weave"], tracking.Tracked("id", "name", "project", "lab", None, tmp_path, 0, {}))
    turns = [{"observation": text, "reply": "b", "reward": 1.0} for text in ("first", "second")]
    record = {"reward": 2.0, "parts": {}, "success": True, "lost": None, "turns": turns}
    traces.step({"step": 1}, record, record)
    client = weave.init.return_value
    assert weave.init.call_args.args == ("lab/project",)
    assert [call.args[0] for call in client.create_call.call_args_list] == ["episode", "turn", "turn"] * 2
    assert client.finish_call.call_count == 6


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"config": {"report_to": "wanbd"}}, 'Did you mean "wandb"'),
        ({"config": {"report_to": "all"}}, "It has wandb, tensorboard"),
        ({"config": {"report_to": ["swanlab"]}}, "pip install swanlab"),
        ({"tracking": {"projct": "x"}}, 'Did you mean "project"'),
        ({"tracking": "wandb"}, "report_to"),
    ],
)
def test_bad_tracking_is_refused_before_the_model_loads(tiny, tmp_path, monkeypatch, options, cause):
    monkeypatch.setattr("kit.engine.policy.Policy", None)
    with pytest.raises(kit.KitError, match=cause):
        kit.train(letter_task(), tiny, output_dir=tmp_path, **options)
