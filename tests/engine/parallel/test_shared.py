"""Two real processes, over gloo, beside one."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import torch

import kit
from kit.engine.loading import Recipe
from kit.engine.parallel import starting
from kit.engine.parallel.shared import share
from kit.envs.rollouts import roll_out
from tests.engine.fast.test_equality import tokens
from tests.engine.test_vision import play
from tests.tiny import assert_same_run, echo_task, letter_task, tiny_policy
from tests.training.test_loss import args_for, loop_on

SIZES = {"group_size": 4, "prompts_per_step": 2}
CONFIG = {"optim": "sgd", "learning_rate": 0.05, "warmup_steps": 0, "beta": 0.1, "save_steps": 1}
RUN = {"steps": 4, "batch_size": 4, "config": CONFIG, **SIZES}


@pytest.fixture(scope="module")
def team():
    with starting.workers(2) as team:
        yield team


def shared_policy(model, team, **options):
    policy = tiny_policy(model, **SIZES | options)
    share(policy, Recipe(policy.plan, None, 0, None, None), team)
    return policy


def unequal_episodes(policy):
    """The main process gets a group of one turn each, and the worker a group of three."""
    task = echo_task()
    rows = [next(row for row in task.train if row["turns"] == turns) for turns in (1, 3) for _ in range(4)]
    return roll_out(policy, task, rows, policy.decoding(6), "seed")


def update(policy, episodes, tmp_path, options, processes):
    sizes = {"per_device_train_batch_size": 8 // processes, "gradient_accumulation_steps": processes}
    return loop_on(policy, episodes, args_for(policy, sizes | options, 18, processes), format_weight=0.5)


def assert_same_update(alone, together):
    assert together.losses == pytest.approx(alone.losses, abs=1e-5)
    for one, two in zip(alone.gradients, together.gradients, strict=True):
        assert one.norm() > 0
        assert (one - two).norm() / one.norm() < 1e-4


def test_two_processes_make_the_update_of_one_whatever_the_loss(tiny, tmp_path, team):
    alone, together = tiny_policy(tiny, **SIZES), shared_policy(tiny, team)
    episodes, start, forward, passes = unequal_episodes(alone), alone.weights(), together.learner.forward, []
    together.learner.forward = lambda pack: passes.append(len(pack)) or forward(pack)
    assert [len(episode.turns) for episode in episodes] == [1] * 4 + [3] * 4
    for options in [
        *({"loss_type": name} for name in ("dapo", "grpo", "dr_grpo", "bnpo")),
        {"scale_rewards": "batch", "entropy_coef": 0.1, "top_entropy_quantile": 0.5, "temperature": 0.7},
        {"num_iterations": 2, "max_steps": 2, "beta": 0.3, "epsilon": 0.02},
    ]:
        for policy in (alone, together):
            policy.set_weights(start)
        assert_same_update(
            update(alone, episodes, tmp_path, options, 1), update(together, episodes, tmp_path, options, 2)
        )
    # The main process computed its own four episodes, and never the worker's.
    assert set(passes) == {4}


@pytest.mark.parametrize("grammar", [None, ["yes", "no", "Say yes"], r"[a-z]{2,5}"], ids=str)
def test_two_processes_sample_the_replies_of_one(tiny, team, grammar):
    def replies(policy):
        task = echo_task(stop=["e"])
        episodes = roll_out(policy, task, task.train[:5], policy.decoding(6, grammar), "seed")
        turns = [turn for episode in episodes for turn in episode.turns]
        return [(t.tokens, t.paused, t.cut_off, [mask and mask.bits for mask in t.masks]) for t in turns]

    assert replies(shared_policy(tiny, team)) == replies(tiny_policy(tiny, **SIZES))


@pytest.mark.slow
def test_pictures_reach_the_workers_sampler_and_learner(tiny_vision, tmp_path, team):
    alone, together = (
        tiny_policy(tiny_vision, image_side=512, **SIZES),
        shared_policy(tiny_vision, team, image_side=512),
    )
    episodes = play(alone, 4)
    assert tokens(play(together, 4)) == tokens(episodes)
    assert_same_update(update(alone, episodes, tmp_path, {}, 1), update(together, episodes, tmp_path, {}, 2))


def test_a_worker_has_no_dropout_on_the_reference_path(model_of, tmp_path, team):
    alone, together = tiny_policy(model_of("gpt2"), **SIZES), shared_policy(model_of("gpt2"), team)
    episodes = unequal_episodes(alone)
    assert_same_update(update(alone, episodes, tmp_path, {}, 1), update(together, episodes, tmp_path, {}, 2))


def test_running_out_of_memory_half_way_changes_nothing(tiny, tmp_path, team):
    alone, together = tiny_policy(tiny, **SIZES), shared_policy(tiny, team)
    episodes, forward, failures = unequal_episodes(alone), together.learner.forward, [torch.OutOfMemoryError()]

    def fail_once(_):
        if failures:
            raise failures.pop()

    def failing(pack):
        states, rows = forward(pack)
        if states.requires_grad:
            states.register_hook(fail_once)
        return states, rows

    together.learner.forward = failing
    assert_same_update(update(alone, episodes, tmp_path, {}, 1), update(together, episodes, tmp_path, {}, 2))
    assert together.learner.pack_tokens == alone.learner.pack_tokens // 2


def test_a_workers_error_is_raised_in_the_main_process(tiny, team):
    policy = shared_policy(tiny, team)
    with pytest.raises(kit.KitError, match=r"(?s)Worker 1: .*IndexError"):
        policy.sample([[5, 6], [5, 10**6]], ["a", "b"], policy.decoding(2))
    assert not team.broken


@pytest.mark.slow
def test_a_dead_worker_ends_the_run_with_a_message_and_it_resumes(tiny, tmp_path):
    def kill_the_worker(step, rollouts, metrics):
        if step == 2:
            (worker,) = set(psutil.Process().children()) - before
            worker.kill()

    # A class that only this process knows, as in a notebook's cell.
    task, before = echo_task(env=type("Local", (echo_task().make_env,), {})), set(psutil.Process().children())
    with pytest.raises(kit.KitError, match="Worker 1 has died"):
        kit.train(task, tiny, output_dir=tmp_path / "two", gpus=2, hooks={"on_step_complete": kill_the_worker}, **RUN)
    stopped = kit.Run.open(tmp_path / "two").summary()
    assert (stopped["status"], stopped["steps"]) == ("stopped", 2)
    assert set(psutil.Process().children()) == before
    resumed = kit.train(task, tiny, output_dir=tmp_path / "two", **RUN)
    assert_same_run(resumed, kit.train(task, tiny, output_dir=tmp_path / "one", **RUN), exactly=False)


def test_a_dead_worker_is_named_at_once_with_its_last_words(monkeypatch):
    dying = "import os, sys; from kit.engine.parallel import worker as w"
    dying += "; die = lambda *_: os._exit(os.write(2, b'no power'))"
    monkeypatch.setattr(
        starting, "WORKER", [sys.executable, "-c", f"{dying}; w.Worker.forget = die; w.main(sys.argv[1])"]
    )
    with starting.workers(2) as team, pytest.raises(kit.KitError, match=r"(?s)Worker 1 has died.*no power"):
        team.order("forget", [(False,), (False,)], bool)
    assert team.broken


def test_a_worker_that_cannot_start_says_why(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(starting, "WORKER", [sys.executable, "-c", "raise SystemExit('no driver')"])
    with pytest.raises(kit.KitError, match=r"could not start.*no driver"):
        kit.train(letter_task(), tiny, output_dir=tmp_path, gpus=2, check=False)


def test_more_gpus_than_there_are_is_refused():
    with pytest.raises(kit.KitError, match="GPU T4 x2"):
        starting.count_processes(99, "cuda")


TASK_FILE = """
import time
from tests.tiny import Echo, echo_task

class Slow(Echo):
    def step(self, reply):
        time.sleep(0.03)
        return super().step(reply)

task = echo_task(env=Slow)
"""


@pytest.mark.slow
@pytest.mark.parametrize("machines", [1, 2])
def test_under_accelerate_a_killed_run_is_restarted_and_finishes(tiny, tmp_path, machines):
    """Each machine is a launcher in a folder of its own, and only the first has the task."""
    homes = [tmp_path / f"machine-{rank}" for rank in range(machines)]
    for home in homes:
        home.mkdir()
    (homes[0] / "mine.py").write_text(TASK_FILE)
    settings = RUN | {"steps": 12}
    (homes[0] / "run.yaml").write_text(json.dumps(settings | {"task": "mine.py:task", "model": tiny}))
    metrics = homes[0] / "run/metrics.jsonl"

    def launch():
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            place = f"--main_process_ip 127.0.0.1 --main_process_port {free.getsockname()[1]}"
        line = f"-m accelerate.commands.launch --multi_gpu --num_processes 2 --num_machines {machines} {place}"
        command = "-m kit train --config run.yaml --output-dir run --json"
        environment = os.environ | {"PYTHONPATH": str(Path(kit.__file__).parents[1]), "GLOO_SOCKET_IFNAME": "lo"}
        return [
            psutil.Popen(
                [sys.executable, *f"{line} --machine_rank {rank} {command}".split()],
                cwd=home,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank, home in enumerate(homes)
        ]

    def finish(launchers):
        try:
            return [(*launcher.communicate(timeout=400), launcher.returncode) for launcher in launchers]
        finally:
            for launcher in launchers:
                with suppress(psutil.NoSuchProcess):
                    launcher.send_signal(signal.SIGTERM)

    for victim, step in (("kit.engine.parallel.worker", 2), ("train", 6)):
        launchers = launch()
        while not metrics.exists() or metrics.read_text().count("\n") < step:
            assert launchers[0].poll() is None, finish(launchers)
            time.sleep(0.02)
        next(child for own in launchers for child in own.children() if victim in child.cmdline()).kill()
        results = finish(launchers)
        assert all(status for _, _, status in results)
        assert victim == "train" or "Stopped after step" in results[0][1]
    results = finish(launch())
    assert [status for _, _, status in results] == [0] * machines, results
    assert json.loads(results[0][0])["steps"] == 12
    assert "Resuming at step" in results[0][1]
    assert not any(path for home in homes[1:] for path in home.iterdir())
    alone = kit.train(echo_task(), tiny, output_dir=tmp_path / "alone", **settings)
    assert_same_run(kit.Run.open(homes[0] / "run"), alone, exactly=False)
