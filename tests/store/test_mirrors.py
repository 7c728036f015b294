import itertools
import json
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kit.core.errors import KitError
from kit.store import stores
from kit.store.mirrors import open_mirror
from tests.fake_hub import WRITE_TOKEN, Repo, fake_hub_fixture  # noqa: F401


@pytest.fixture(params=["folder", "hub"])
def target(request, tmp_path):
    if request.param == "folder":
        return str(tmp_path / "drive")
    request.getfixturevalue("fake_hub")
    return "hf://you/mirror"


@pytest.fixture
def run(tmp_path):
    return advance(tmp_path / "run", 10)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def advance(run, step, run_id="one"):
    """Train to `step`: extend the log, save a checkpoint, and keep the last two."""
    write(run / "run.json", json.dumps({"id": run_id, "step": step}))
    write(run / "metrics.jsonl", "{}\n" * step)
    for name in ("adapter.safetensors", "manifest.json"):
        write(run / f"checkpoints/step-{step:06}/{name}", f"{name} at {step}")
    for old in sorted((run / "checkpoints").glob("step-*"))[:-2]:
        shutil.rmtree(old)
    return run


def supervise(run, step, version=""):
    """The supervised stage keeps one checkpoint, and writes its last one twice."""
    write(run / "run.json", json.dumps({"id": "one"}))
    for name in ("state.pt", "manifest.json"):
        write(run / f".saving/{name}", f"{step}{version}")
    shutil.rmtree(run / "sft", ignore_errors=True)
    (run / "sft/checkpoints").mkdir(parents=True)
    (run / ".saving").rename(run / f"sft/checkpoints/step-{step:06}")
    return run


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def newest(files):
    """Without the checkpoint before the last, which is in a mirror only if it was the last once."""
    last = max(Path(name).parent for name in files if name.startswith("checkpoints/"))
    return {
        name: data for name, data in files.items() if not name.startswith("checkpoints/") or Path(name).parent == last
    }


def send(mirror, run):
    mirror.send(run)
    mirror.close()


def restored(target, tmp_path):
    folder = tmp_path / "restored"
    shutil.rmtree(folder, ignore_errors=True)
    return contents(folder) if open_mirror(target).restore(folder) else None


def test_a_new_machine_gets_the_run_without_exports_or_scratch_files(target, run, tmp_path):
    mirror = open_mirror(target)
    mirror.check()
    assert restored(target, tmp_path) is None
    send(mirror, run)
    send(mirror, advance(run, 20))
    write(run / "adapter/adapter_model.safetensors", "trained")
    expected = contents(advance(run, 30))
    for name in (".lock", "checkpoints/.step-000040/manifest.json", "merged/config.json", "model.gguf"):
        write(run / name, "skipped")
    write(run / "metrics.jsonl", "{}\n" * 30 + '{"half')
    send(mirror, run)
    assert restored(target, tmp_path) == expected


def test_restore_fills_only_an_empty_folder(target, run, tmp_path):
    mirror = open_mirror(target)
    send(mirror, run)
    before = contents(advance(run, 20))
    assert not mirror.restore(run)
    assert contents(run) == before
    write(tmp_path / "locked/.lock", "")
    assert mirror.restore(tmp_path / "locked")
    assert (tmp_path / "locked/.lock").exists()


def test_unchanged_files_are_not_sent_again_even_from_a_new_machine(target, run, tmp_path, monkeypatch):
    send(open_mirror(target), run)
    mirror, sent = open_mirror(target), set()
    mirror.restore(tmp_path / "new")
    update = mirror._store.update
    monkeypatch.setattr(mirror._store, "update", lambda *args: (sent.update(args[1]), update(*args)))
    send(mirror, tmp_path / "new")
    assert not sent
    send(mirror, advance(tmp_path / "new", 20))
    assert {Path(name).parent.name for name in sent} == {"", "step-000020"}


def test_another_run_is_never_overwritten(target, run, tmp_path, capsys):
    send(open_mirror(target), run)
    other = advance(tmp_path / "other", 50, run_id="two")
    with pytest.raises(KitError, match="different run"):
        open_mirror(target).restore(other)
    send(open_mirror(target), other)
    assert "different run" in capsys.readouterr().err
    assert restored(target, tmp_path) == contents(run)


def test_an_older_copy_of_the_run_does_not_roll_the_mirror_back(target, run, tmp_path, capsys):
    older = shutil.copytree(run, tmp_path / "older")
    send(open_mirror(target), advance(run, 20))
    send(open_mirror(target), older)
    assert "later checkpoint" in capsys.readouterr().err
    assert restored(target, tmp_path) == newest(contents(run))


def test_the_supervised_stage_comes_before_grpo_and_keeps_a_spare_checkpoint_until_then(target, tmp_path, capsys):
    def held():
        return {Path(name).parent.as_posix() for name in restored(target, tmp_path) if "checkpoints/" in name}

    run, mirror = tmp_path / "run", open_mirror(target)
    for step in (20, 40, 60):
        send(mirror, supervise(run, step))
    send(open_mirror(target), supervise(tmp_path / "older", 40))
    assert "later checkpoint" in capsys.readouterr().err
    assert held() == {"sft/checkpoints/step-000040", "sft/checkpoints/step-000060"}
    send(mirror, advance(run, 0))
    assert not capsys.readouterr().err
    send(open_mirror(target), supervise(tmp_path / "older", 60))
    assert "later checkpoint" in capsys.readouterr().err
    assert held() == {"sft/checkpoints/step-000060", "checkpoints/step-000000"}


def test_a_run_that_ended_before_its_first_checkpoint_leaves_the_mirror_free(target, run, tmp_path, capsys):
    write(tmp_path / "refused/run.json", json.dumps({"id": "refused"}))
    send(open_mirror(target), tmp_path / "refused")
    send(open_mirror(target), run)
    assert (restored(target, tmp_path), capsys.readouterr().err) == (contents(run), "")


def test_a_folder_that_will_start_afresh_is_refused_a_mirror_that_it_could_never_update(target, run, tmp_path):
    send(open_mirror(target), run)
    write(tmp_path / "afresh/rows/train.jsonl", "{}\n")
    with pytest.raises(KitError, match="different run"):
        open_mirror(target).restore(tmp_path / "afresh")


def test_unrelated_files_are_refused_and_later_ones_are_kept(run, tmp_path):
    drive = tmp_path / "drive"
    write(drive / "thesis.txt", "mine")
    with pytest.raises(KitError, match=r"holds thesis\.txt"):
        open_mirror(str(drive)).check()
    send(open_mirror(str(drive)), run)
    assert contents(drive) == {"thesis.txt": b"mine"}
    send(open_mirror(str(drive / "run")), run)
    write(drive / "run/notes.txt", "mine")
    for step in (20, 30):
        send(open_mirror(str(drive / "run")), advance(run, step))
    assert (drive / "run/notes.txt").exists()
    assert not (drive / "run/checkpoints/step-000010").exists()


def test_unusable_targets_are_refused(run, tmp_path, fake_hub, monkeypatch):
    monkeypatch.setattr(stores, "COLAB_DRIVE", tmp_path / "colab")
    fake_hub.repos = {"you/public": Repo(private=False), "you/model": Repo(files={"config.json": b"{}"})}
    for target, message in [
        ("s3://bucket/run", "cannot be a mirror"),
        ("", "cannot be a mirror"),
        (str(run / "run.json"), "cannot be written"),
        (str(tmp_path / "colab/MyDrive/run"), "not mounted"),
        ("hf://you/public", "is public"),
        ("hf://you/model", "no part of a run"),
    ]:
        with pytest.raises(KitError, match=message):
            open_mirror(target).check()
    with pytest.raises(KitError, match="overlap"):
        open_mirror(str(run / "mirror")).restore(run)


def test_send_returns_at_once_and_requests_during_a_copy_become_one(run, tmp_path, monkeypatch):
    started, release, steps = threading.Event(), threading.Event(), []
    update = stores.FolderStore.update

    def slow_update(self, folder, names, stale):
        if "run.json" in names:
            started.set()
            assert release.wait(10)
            steps.append(json.loads((folder / "run.json").read_text())["step"])
        update(self, folder, names, stale)

    monkeypatch.setattr(stores.FolderStore, "update", slow_update)
    mirror = open_mirror(str(tmp_path / "drive"))
    mirror.send(run)
    assert started.wait(10)
    for step in (20, 30, 40):
        mirror.send(advance(run, step))
    release.set()
    mirror.close()
    assert steps == [10, 40]
    assert sorted(os.listdir(tmp_path / "drive/checkpoints")) == ["step-000010", "step-000040"]


def test_training_may_prune_a_checkpoint_while_it_is_read(run, tmp_path, monkeypatch):
    copy = shutil.copyfile

    def copy_then_train(source, destination):
        copy(source, destination)
        if "step-000010" in str(source):
            advance(advance(run, 20), 30)
        return destination

    monkeypatch.setattr(shutil, "copyfile", copy_then_train)
    send(open_mirror(str(tmp_path / "drive")), run)
    assert newest(restored(str(tmp_path / "drive"), tmp_path)) == newest(contents(run))


def test_a_checkpoint_that_is_written_again_while_it_is_read_is_not_torn(tmp_path, monkeypatch):
    run, copy, versions = supervise(tmp_path / "run", 20), shutil.copyfile, [" again"]

    def copy_then_save(source, destination):
        copy(source, destination)
        if "step-000020" in str(source) and versions:
            supervise(run, 20, versions.pop())
        return destination

    monkeypatch.setattr(shutil, "copyfile", copy_then_save)
    send(open_mirror(str(tmp_path / "drive")), run)
    assert restored(str(tmp_path / "drive"), tmp_path) == contents(run)


def die_at_rename(patch, number):
    """From that rename or deletion on, nothing more happens on the disk, as after SIGKILL."""
    count = itertools.count()

    def mortal(action):
        def act(*args, **options):
            if next(count) >= number:
                raise OSError("killed")
            return action(*args, **options)

        return act

    for name in ("replace", "rename", "unlink"):
        patch.setattr(Path, name, mortal(getattr(Path, name)))


@pytest.mark.parametrize("first_copy", [True, False])
def test_a_copy_killed_at_any_point_leaves_a_mirror_that_restores(tmp_path, capsys, first_copy):
    for number in itertools.count():
        run, drive = advance(tmp_path / f"run{number}", 10), str(tmp_path / f"drive{number}")
        if not first_copy:
            send(open_mirror(drive), run)
        with pytest.MonkeyPatch.context() as patch:
            die_at_rename(patch, number)
            send(open_mirror(drive), advance(advance(run, 20), 30))
        if "killed" not in capsys.readouterr().err:
            break
        open_mirror(drive).check()
        files = restored(drive, tmp_path) or {}
        checkpoints = [Path(name).parent.name for name in files if name.startswith("checkpoints/")]
        assert checkpoints or first_copy
        if checkpoints:
            step = int(max(checkpoints).removeprefix("step-"))
            assert checkpoints.count(max(checkpoints)) == 2
            assert files["metrics.jsonl"].count(b"\n") >= step <= json.loads(files["run.json"])["step"]
        send(open_mirror(drive), run)
        assert newest(restored(drive, tmp_path)) == newest(contents(run))
    assert number >= 5


def test_a_checkpoint_that_is_sent_again_is_never_half_old_and_half_new(tmp_path, capsys):
    for number in itertools.count():
        run, drive = supervise(tmp_path / f"run{number}", 20), str(tmp_path / f"drive{number}")
        send(open_mirror(drive), run)
        with pytest.MonkeyPatch.context() as patch:
            supervise(run, 20, " again")
            die_at_rename(patch, number)
            send(open_mirror(drive), run)
        files = [data for name, data in restored(drive, tmp_path).items() if name.startswith("sft/")]
        if "killed" not in capsys.readouterr().err:
            break
        assert files in ([b"20"] * 2, [], [b"20 again"] * 2)
    assert (files, number >= 3) == ([b"20 again"] * 2, True)


@pytest.mark.parametrize("number", range(4))
def test_a_killed_restore_is_finished_by_the_next(run, tmp_path, number):
    mirror = open_mirror(str(tmp_path / "drive"))
    send(mirror, run)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KitError, match="killed"):
        die_at_rename(patch, number)
        mirror.restore(tmp_path / "new")
    assert mirror.restore(tmp_path / "new")
    assert contents(tmp_path / "new") == contents(run)


def test_an_outage_warns_and_the_next_copy_catches_up(fake_hub, run, tmp_path, capsys):
    mirror = open_mirror("hf://mirror")
    send(mirror, advance(run, 20))
    before = contents(run)
    fake_hub.fail("commit", 403)
    send(mirror, advance(run, 30))
    warning = capsys.readouterr().err
    assert "out of date" in warning and WRITE_TOKEN not in warning
    assert newest(restored("hf://you/mirror", tmp_path)) == newest(before)
    fake_hub.fail("commit", "drop after", times=1)
    send(mirror, run)
    assert "out of date" not in capsys.readouterr().err
    assert newest(restored("hf://you/mirror", tmp_path)) == newest(contents(run))


def test_an_unreachable_mirror_is_not_taken_for_an_empty_one(fake_hub, run, tmp_path):
    send(open_mirror("hf://you/mirror"), run)
    fake_hub.fail("download", 503)
    with pytest.raises(KitError, match="is failing"):
        restored("hf://you/mirror", tmp_path)


def test_a_hub_mirrors_history_and_rate_of_commits_are_bounded(fake_hub, run, monkeypatch):
    monkeypatch.setattr(stores, "COMMITS_PER_SQUASH", 3)
    mirror = open_mirror("hf://you/mirror")
    for step in range(10, 15):
        send(mirror, advance(run, step))
        assert fake_hub.repos["you/mirror"].commits <= 3
    assert fake_hub.requests.count("commit") == 5
    assert mirror._next_copy > time.monotonic() + 30


def test_importing_it_leaves_torch_out():
    subprocess.run(
        [sys.executable, "-c", "import sys, kit.store.mirrors; assert 'torch' not in sys.modules"], check=True
    )
