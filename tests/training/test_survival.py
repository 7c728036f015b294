"""Nothing is lost: stops, kills, damage, a full disk, no memory, and a machine that is gone."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

import kit
from kit.engine.fast.decoder import Decoder
from kit.engine.learners import FastLearner
from kit.envs.identity import task_identity
from kit.store.folder import RunFolder
from kit.training import loop
from kit.training.loss import GRPOLoss
from tests.fake_hub import fake_hub_fixture  # noqa: F401
from tests.tiny import Echo, assert_same_run, echo_task, letter_task, tiny_model

CONFIG = {"save_steps": 2, "eval_steps": 3, "beta": 0.05, "learning_rate": 1e-3, "use_adaptive_entropy": True}


def train(model, folder, **options):
    options = {"steps": 8, "batch_size": 8, "config": CONFIG | {"entropy_target": 9.0}} | options
    return kit.train(echo_task(), model, output_dir=folder, **options)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    return train(tiny, tmp_path_factory.mktemp("unbroken"))


@pytest.fixture
def at_batch(monkeypatch):
    """Do something, once, when the episodes of some batch are asked for."""

    def arrange(number, action):
        collect, pending = loop.Loop.collect, [action]

        def patched(self, asked):
            if asked == number and pending:
                pending.pop()()
            return collect(self, asked)

        monkeypatch.setattr(loop.Loop, "collect", patched)

    return arrange


@pytest.fixture
def stopped(tiny, tmp_path, at_batch):
    def stop(**options):
        at_batch(5, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            train(tiny, tmp_path / "run", **options)
        return tmp_path / "run"

    return stop


@pytest.mark.parametrize(("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)])
def test_a_stop_leaves_a_usable_run_that_resumes_exactly(tiny, tmp_path, unbroken, at_batch, number, raised):
    at_batch(5, lambda: signal.raise_signal(number))
    with pytest.raises(raised):
        train(tiny, tmp_path)
    run = kit.Run.open(tmp_path)
    assert (run.summary()["status"], run.summary()["steps"]) == ("stopped", 5)
    assert (run.merge() / "config.json").exists()
    assert_same_run(train(tiny, tmp_path), unbroken)
    assert not (tmp_path / "merged").exists()


def test_a_stop_during_the_optimisers_step_waits_for_it(tiny, tmp_path, unbroken, monkeypatch):
    step, calls = torch.optim.AdamW.step, []

    def interrupted(self, *args):
        calls.append(1)
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return step(self, *args)

    monkeypatch.setattr(torch.optim.AdamW, "step", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(tiny, tmp_path)
    assert kit.Run.open(tmp_path).summary()["steps"] == 3
    assert_same_run(train(tiny, tmp_path), unbroken)


def test_a_resume_does_not_say_that_its_kept_choices_were_asked_for(tiny, stopped, capsys):
    folder = stopped()
    capsys.readouterr()
    train(tiny, folder)
    said = capsys.readouterr().err
    assert "Resuming at step 5" in said
    assert "as you asked" not in said


def test_a_damaged_checkpoint_is_passed_over(tiny, unbroken, stopped, capsys):
    folder = stopped()
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["step-000004", "step-000005"]
    state = folder / "checkpoints/step-000005/state.pt"
    state.write_bytes(state.read_bytes()[:-9])
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 6, "rew')
    assert_same_run(train(tiny, folder), unbroken)
    assert "step-000005 is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["folder", "hub"])
def test_with_the_folder_deleted_the_run_goes_on_from_its_mirror(
    tiny, tmp_path, unbroken, stopped, fake_hub, capsys, kind
):
    mirror = str(tmp_path / "drive") if kind == "folder" else "hf://you/mirror"
    shutil.rmtree(folder := stopped(mirror=mirror))
    assert_same_run(train(tiny, folder, mirror=mirror), unbroken)
    assert "Resuming at step 5" in capsys.readouterr().err


def test_a_finished_run_is_not_trained_again(tiny, unbroken, monkeypatch):
    monkeypatch.setattr("kit.engine.policy.Policy", None)
    assert train(tiny, unbroken.path).summary() == unbroken.summary()


def test_changed_settings_are_named_and_change_nothing(tiny, unbroken):
    before = (unbroken.path / "run.json").read_text()
    with pytest.raises(kit.KitError, match=r"config.beta \(was 0.05, now 0.1\).*steps \(was 8, now 7\)"):
        train(tiny, unbroken.path, steps=7, config=CONFIG | {"beta": 0.1})
    assert (unbroken.path / "run.json").read_text() == before


def test_an_edited_reward_is_a_changed_setting_and_an_edited_comment_is_not(tiny, tmp_path):
    def first():
        def reward(completion):
            return len(completion)

        return reward

    def commented():
        def reward(completion):
            # Longer is better.
            return len(completion)

        return reward

    def edited():
        def reward(completion):
            return -len(completion)

        return reward

    for version in (first, commented):
        kit.train(letter_task(rewards=version()), tiny, output_dir=tmp_path, steps=1, check=False)
    with pytest.raises(kit.KitError, match="other settings: rewards"):
        kit.train(letter_task(rewards=edited()), tiny, output_dir=tmp_path, steps=1, check=False)


class Threshold:
    def __init__(self, least):
        self.least = least

    def __call__(self, completion):
        return len(completion) > self.least


@pytest.mark.parametrize(
    "build",
    [
        lambda n: kit.rewards.regex_format("a" * n),
        lambda n: kit.rewards.json_format({"maxItems": n}),
        lambda n: kit.rewards.length_penalty(n, 9),
        lambda n: lambda completion: len(completion) * n,
        Threshold,
    ],
)
def test_a_rewards_own_settings_are_part_of_the_run(build):
    first, same, other = (task_identity(letter_task(rewards=build(n))) for n in (1, 1, 2))
    assert first == same != other


def test_a_run_that_a_reward_crashed_goes_on_once_it_is_mended(tiny, tmp_path):
    def faulty(completion, trainer_state):
        return len(completion) / (2 - trainer_state.global_step)

    options = {"output_dir": tmp_path, "steps": 4, "check": False}
    with pytest.raises(kit.KitError, match="faulty"):
        kit.train(letter_task(rewards=faulty), tiny, **options)
    before = kit.Run.open(tmp_path).metrics
    with pytest.raises(kit.KitError, match="accept_changes=True"):
        kit.train(letter_task(), tiny, **options)
    after = kit.train(letter_task(), tiny, accept_changes=True, **options).metrics
    assert (after[:2], len(after)) == (before, 4)


def test_another_runs_mirror_is_refused_and_leaves_nothing_behind(tiny, tmp_path):
    kit.train(letter_task(), tiny, output_dir=tmp_path / "one", steps=1, mirror=tmp_path / "copy")
    with pytest.raises(kit.KitError, match="a mirror of its own"):
        kit.train(letter_task(), tiny, output_dir=tmp_path / "two", steps=2, seed=1, mirror=tmp_path / "copy")
    assert kit.train(letter_task(), tiny, output_dir=tmp_path / "two", steps=2).summary()["steps"] == 2


def test_two_processes_cannot_write_one_folder(tiny, tmp_path):
    command = [sys.executable, "-m", "kit", "train", "ad-review", "--output-dir", str(tmp_path)]
    with RunFolder(tmp_path).locked():
        second = subprocess.run(command, capture_output=True, text=True, check=False)
    assert second.returncode == 1
    assert second.stderr.startswith("Another process is training")


def test_a_folder_of_other_files_is_left_alone(tiny, tmp_path):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(kit.KitError, match="is not empty"):
        train(tiny, tmp_path)


def test_a_full_disk_leaves_the_last_checkpoint_whole(tiny, tmp_path, unbroken, at_batch):
    def full(state, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with pytest.MonkeyPatch.context() as disk:
        at_batch(5, lambda: disk.setattr(torch, "save", full))
        with pytest.raises(kit.KitError, match="free some disk space"):
            train(tiny, tmp_path)
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000002", "step-000004"]
    assert_same_run(train(tiny, tmp_path), unbroken)


@pytest.mark.parametrize("where", ["sampling", "forward", "backward"])
def test_out_of_memory_repeats_the_step_with_the_same_result(
    tiny, tmp_path, unbroken, at_batch, monkeypatch, capsys, where
):
    owner, name = {
        "sampling": (Decoder, "forward"),
        "forward": (FastLearner, "forward"),
        "backward": (torch.Tensor, "backward"),
    }[where]
    original, calls = getattr(owner, name), []

    def failing(*args, **kwargs):
        result = original(*args, **kwargs)
        calls.append(torch.is_grad_enabled() or where == "sampling")
        if calls[-1] and sum(calls) == 3:
            raise torch.OutOfMemoryError
        return result

    at_batch(4, lambda: monkeypatch.setattr(owner, name, failing))
    assert_same_run(train(tiny, tmp_path), unbroken, exactly=False)
    assert "Out of memory" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_skips_its_step_and_many_stop_the_run(tiny, tmp_path, monkeypatch, capsys):
    loss = GRPOLoss._loss

    def poisoned(self, *args):
        return loss(self, *args) * (1 if self.config.task.trainer_state.global_step in (0, 2) else torch.nan)

    monkeypatch.setattr(GRPOLoss, "_loss", poisoned)
    with pytest.raises(kit.KitError, match="12 steps in a row"):
        kit.train(letter_task(), tiny, output_dir=tmp_path, steps=30)
    assert [row["skipped"] for row in kit.Run.open(tmp_path).metrics] == [False, True, False] + [True] * 12
    assert "Step 2 was skipped" in capsys.readouterr().err


def test_a_lasting_outage_saves_and_stops_with_nothing_scored(tiny, tmp_path, unbroken, at_batch, monkeypatch):
    def down(self, reply):
        raise kit.EnvUnavailable("the server is down")

    monkeypatch.setattr(loop, "OUTAGE_WAITS", (0,))
    with pytest.MonkeyPatch.context() as outage:
        at_batch(3, lambda: outage.setattr(Echo, "step", down))
        with pytest.raises(kit.KitError, match="the server is down"):
            train(tiny, tmp_path)
    assert_same_run(train(tiny, tmp_path), unbroken)


_VICTIM = """
import os, sys, time, torch
import kit.training.job
from tests.training.test_survival import train, LONG
save = torch.save
def slow_save(state, file):
    save(state, file)
    file.flush()
    time.sleep(0.05)
torch.save = slow_save
for line in sys.stdin:
    if not os.fork():
        print(os.getpid(), flush=True)
        train(*sys.argv[1:], **LONG)
        os._exit(0)
    print("ended", os.wait()[1], flush=True)
"""
LONG = {"steps": 70}


@pytest.mark.slow
def test_twenty_kills_change_nothing(tiny, tmp_path):
    """Each life is forked from a process that has done the imports, so that the kills land in the work."""
    rng, folder = random.Random(0), tmp_path / "killed"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    environment = os.environ | {"OMP_NUM_THREADS": "1"}

    def lives(folder):
        command = [sys.executable, "-c", _VICTIM, tiny, str(folder)]
        return subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes)

    def start(parent):
        print(file=parent.stdin, flush=True)
        return int(parent.stdout.readline())

    def status(parent):
        return next(int(line.split()[1]) for line in parent.stdout if line.startswith("ended"))

    with lives(tmp_path / "whole") as whole, lives(folder) as parent:
        start(whole)
        reached = set()
        for life in range(20):
            child = start(parent)
            # Waiting on progress, not on the clock, spreads the kills over the run on any machine.
            while len(RunFolder(folder).read("metrics.jsonl")) < 2 * life:
                time.sleep(0.02)
            if life % 3 == 2:
                while not any(folder.glob("checkpoints/.step-*.partial/state.pt")):
                    time.sleep(0.002)
            else:
                time.sleep(rng.uniform(0, 1))
            os.kill(child, signal.SIGKILL)
            assert status(parent) == signal.SIGKILL
            reached.add(len(RunFolder(folder).read("metrics.jsonl")))
        start(parent)
        assert status(parent) == status(whole) == 0
    assert len(reached) >= 8
    assert [row["step"] for row in kit.Run.open(folder).metrics] == list(range(1, 71))
    assert_same_run(kit.Run.open(folder), kit.Run.open(tmp_path / "whole"))


@pytest.mark.gpu
def test_a_real_cuda_out_of_memory_error_is_survived(tmp_path, at_batch, capsys):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12, "head_dim": 64}
    model = tiny_model(tmp_path / "model", **sizes, initializer_range=0.02)
    rows = [{"prompt": f"{n} " + "q" * 900} for n in range(20)]
    task = kit.Task(rows, lambda completion: len(completion), test=0, dev=0, max_new_tokens=64)

    def cap():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 6e8) / torch.cuda.mem_get_info()[1])

    at_batch(2, cap)
    try:
        run = kit.train(task, model, output_dir=tmp_path / "run", steps=5, batch_size=32, pack_tokens=8000, check=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "Out of memory in the update" in capsys.readouterr().err
    assert [row["grad_norm"] > 0 for row in run.metrics] == [True] * 5
    assert json.loads((run.path / "run.json").read_text())["path"] == "fast, with CUDA graphs"
