"""Training on servers, good and bad."""

import json
import threading

import pytest

import kit
from kit.app.cli import main
from kit.envs.remote.app import build_app
from kit.training import loop
from tests.envs.remote.servers import assert_true_to_the_game, global_app, openenv_app
from tests.tiny import assert_same_run, echo_task

SMALL = {"rows": 40, "test": 2, "dev": 0, "baselines": {}, "instructions": "Add."}
SHORT = {"steps": 3, "group_size": 4, "prompts_per_step": 1, "check": False}


def test_a_served_task_trains_to_the_same_weights(serve, tiny, tmp_path):
    remote = kit.connect(serve(build_app, echo_task(), 2).url, echo_task())
    tasks = {"here": echo_task(), "there": remote}
    assert_same_run(*(kit.train(task, tiny, output_dir=tmp_path / name, **SHORT) for name, task in tasks.items()))


@pytest.mark.parametrize(
    ("app", "options"), [(openenv_app, {"capacity": 2}), pytest.param(global_app, {}, marks=pytest.mark.slow)]
)
def test_a_third_of_calls_failing_and_a_restart_change_nothing(serve, flaky, tiny, tmp_path, app, options):
    server = serve(app, **options)
    calm = kit.train(kit.connect(server.url, **SMALL), tiny, output_dir=tmp_path / "calm", **SHORT)
    proxy, restart = flaky(server), threading.Thread(target=server.restart, args=(0.3,))
    hooks = {"on_step_complete": lambda step, rollouts, metrics: step == 1 and restart.start()}
    task = kit.connect(proxy.url, **SMALL)
    rough = kit.train(task, tiny, output_dir=tmp_path / "rough", hooks=hooks, log_episodes="all", **SHORT)
    restart.join()
    assert proxy.failures > 0.25 * proxy.calls
    assert_same_run(calm, rough)
    assert len(rough.episodes("train")) == 12
    for record in rough.episodes("train"):
        assert_true_to_the_game(record)


@pytest.mark.slow
def test_episodes_that_cannot_be_replayed_are_left_out_and_counted(serve, flaky, tiny, tmp_path):
    proxy = flaky(serve(openenv_app, capacity=8, seeds=False), share=0.0)
    task = kit.connect(proxy.url, **SMALL)
    hooks = {"on_step_complete": lambda step, rollouts, metrics: setattr(proxy, "share", 0.2 * (step < 3))}
    run = kit.train(task, tiny, output_dir=tmp_path, hooks=hooks, log_episodes="all", **SHORT | {"group_size": 16})
    assert sum(row["lost"] for row in run.metrics) > 0
    for row in run.metrics:
        scored = [record for record in run.episodes("train") if record["step"] == row["step"] and not record["lost"]]
        assert len(scored) == 16 - row["lost"] and all(len(record["turns"]) == 3 for record in scored)
        assert row["reward"] == pytest.approx(sum(record["reward"] for record in scored) / len(scored))


def test_a_lasting_outage_saves_and_the_run_resumes_elsewhere_and_reopens(serve, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "OUTAGE_WAITS", (0,))
    first, second = serve(openenv_app), serve(openenv_app, capacity=3)
    whole = kit.train(kit.connect(first.url, **SMALL), tiny, output_dir=tmp_path / "whole", **SHORT)
    folder = tmp_path / "cut"
    task = kit.connect(f"http://ann:hunter22@127.0.0.1:{second.port}?key=opensesame", patience=0.2, **SMALL)
    hooks = {"on_step_complete": lambda step, rollouts, metrics: second.stop()}
    with pytest.raises(kit.KitError, match="No episode can be scored"):
        kit.train(task, tiny, output_dir=folder, hooks=hooks, **SHORT)
    assert (kit.Run.open(folder).summary()["status"], len(kit.Run.open(folder).metrics)) == ("stopped", 1)
    stored = b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())
    assert str(second.port).encode() in stored and b"hunter22" not in stored and b"opensesame" not in stored

    assert_same_run(whole, kit.train(kit.connect(first.url, **SMALL), tiny, output_dir=folder, **SHORT))
    with pytest.raises(kit.KitError, match="other settings: environment"):
        kit.train(kit.connect(first.url, reward="last", **SMALL), tiny, output_dir=folder, **SHORT)
    assert kit.Run.open(whole.path).evaluate()["held_out"]["trained"] == whole.summary()["held_out"]["trained"]


@pytest.mark.slow
def test_the_command_line_trains_at_env_url_and_the_run_finds_its_task(serve, tiny, tmp_path, monkeypatch, capsys):
    url = serve(build_app, kit.tasks.ad_review(test_cases=2), 8).url
    monkeypatch.setenv("ENV_URL", f"{url}?key=opensesame")
    options = ["--task-option", "test_cases=2", "--set", "group_size=2", "--set", "prompts_per_step=1", "--no-check"]
    options += ["--model", tiny, "--steps", "1", "--output-dir", str(tmp_path), "--json"]
    assert main(["train", "ad-review", *options]) == 0
    assert json.loads(capsys.readouterr().out)["held_out"]["n"] == 2
    reopened = kit.Run.open(tmp_path).task
    assert reopened.name == "ad-review (easy)"
    assert reopened.server.http.address.route("") == f"{url}?key=opensesame"
