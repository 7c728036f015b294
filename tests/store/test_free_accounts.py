"""A long run of a large model, mirrored to a free Drive or Hub account. Sizes are scaled, and the clock is fake."""

import errno
import json
import math
import os
import random
import shutil
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest

import kit
from kit.engine.shapes import read_shape
from kit.store import mirrors
from tests.fake_hub import fake_hub_fixture  # noqa: F401

GB = 100_000
MODEL = "Qwen/Qwen3-4B-Instruct-2507"
RANK = kit.plan(MODEL, kit.Hardware("T4", 14.5, (7, 5))).lora_rank
ADAPTER = round(4 * read_shape(MODEL).adapter_parameters(RANK) * GB / 1e9)


class Drive:
    """A mounted Drive: what is deleted or replaced goes to the Trash, which counts against the quota."""

    def __init__(self, root, monkeypatch, quota=15 * GB):
        self.root, self.quota, self.trash, self.peak = root, quota, 0, 0
        unlink, replace, copy = os.unlink, os.replace, shutil.copyfile

        def trashing(action, position):
            def act(*paths, **options):
                if (path := Path(paths[position])).is_relative_to(root) and path.is_file():
                    self.trash += path.stat().st_size
                return action(*paths, **options)

            return act

        def upload(source, path):
            copy(source, path)
            self.peak = max(self.peak, self.used())
            if path.is_relative_to(root) and self.used() > self.quota:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return path

        monkeypatch.setattr(os, "unlink", trashing(unlink, 0))
        monkeypatch.setattr(os, "replace", trashing(replace, 1))
        monkeypatch.setattr(shutil, "copyfile", upload)

    def used(self):
        return self.trash + sum(path.stat().st_size for path in self.root.rglob("*") if path.is_file())


def train(target, run, monkeypatch, minutes=90, supervised=0):
    """A checkpoint a minute, first of SFT and then of GRPO. Returns the minutes at which the mirror woke."""
    mirror, clock, woke = mirrors.open_mirror(target), SimpleNamespace(minute=-1), []
    monkeypatch.setattr(mirrors, "BYTES_AN_HOUR", mirrors.BYTES_AN_HOUR * GB / 1e9)
    monkeypatch.setattr(mirrors, "time", SimpleNamespace(monotonic=lambda: 60 * clock.minute))

    def write(name, size):
        (run / name).parent.mkdir(parents=True, exist_ok=True)
        (run / name).write_bytes(random.randbytes(size))

    def step():
        clock.minute += 1
        if supervised and clock.minute <= supervised:
            shutil.rmtree(run / "sft", ignore_errors=True)
        # The weights, the best weights and Adam's two moments.
        if clock.minute < supervised:
            write(f"sft/checkpoints/step-{clock.minute:06}/state.pt", 4 * ADAPTER)
        else:
            write(f"checkpoints/step-{clock.minute:06}/state.pt", 4 * ADAPTER)
            shutil.rmtree(run / f"checkpoints/step-{clock.minute - 2:06}", ignore_errors=True)
        if supervised and clock.minute == supervised:
            # The stage's last checkpoint is written again, with the weights alone.
            write(f"sft/checkpoints/step-{supervised - 1:06}/state.pt", ADAPTER)
        (run / "run.json").write_text(json.dumps({"id": "one", "steps": clock.minute}))
        if clock.minute == minutes:
            write("adapter/adapter_model.safetensors", ADAPTER)
        mirror.send(run)

    def rest(seconds):
        """Training goes on meanwhile."""
        for _ in range(min(math.ceil(seconds / 60), minutes - clock.minute)):
            step()
        woke.append(clock.minute)

    mirror._closing = SimpleNamespace(wait=rest, set=lambda: None, clear=lambda: None)
    while clock.minute < minutes:
        step()
        mirror.close()
    return woke


def assert_restores_the_end(target, folder):
    assert mirrors.open_mirror(target).restore(folder)
    assert (folder / "checkpoints/step-000090/state.pt").stat().st_size == 4 * ADAPTER
    assert (folder / "adapter/adapter_model.safetensors").exists()


# With 15, the mirror is sent the stage's last checkpoint in both of its forms.
with_and_without_sft = pytest.mark.parametrize("supervised", [0, 15, 25])


@with_and_without_sft
def test_ninety_minutes_fit_a_drive_and_leave_its_trash_empty(tmp_path, monkeypatch, supervised):
    drive = Drive(tmp_path / "drive", monkeypatch)
    woke = train(str(drive.root), tmp_path / "run", monkeypatch, supervised=supervised)
    print(f"Drive: {drive.peak / GB:.2f} GB at most, {drive.trash / GB:.2f} in the Trash; copied at {woke}")
    assert 0.5 * GB < 4 * ADAPTER < drive.peak < 2 * GB
    assert drive.trash < 0.1 * GB
    assert max(later - earlier for earlier, later in pairwise(woke)) <= 17
    assert_restores_the_end(str(drive.root), tmp_path / "new")


@with_and_without_sft
def test_ninety_minutes_send_the_hub_under_five_gigabytes(tmp_path, monkeypatch, fake_hub, supervised):
    fake_hub.quota, fake_hub.rate_limit = 100 * GB, 30
    train("hf://you/mirror", tmp_path / "run", monkeypatch, supervised=supervised)
    print(f"The Hub: {fake_hub.stored / GB:.2f} GB")
    assert 3 * GB < fake_hub.stored < 5 * GB
    assert fake_hub.waits
    fake_hub.rate_limit = 1000
    assert_restores_the_end("hf://you/mirror", tmp_path / "new")


@pytest.mark.parametrize("kind", ["drive", "hub"])
def test_a_full_account_is_named_once_and_keeps_the_copy_that_it_has(kind, tmp_path, monkeypatch, fake_hub, capsys):
    drive = Drive(tmp_path / "drive", monkeypatch, quota=0.8 * GB)
    fake_hub.quota = drive.quota
    target = str(drive.root) if kind == "drive" else "hf://you/mirror"
    train(target, tmp_path / "run", monkeypatch, minutes=40)
    assert capsys.readouterr().err.count("is full") == 1
    assert drive.trash < 0.1 * GB
    assert mirrors.open_mirror(target).restore(tmp_path / "new")
    assert [path.stat().st_size for path in (tmp_path / "new").rglob("state.pt")] == [4 * ADAPTER]
