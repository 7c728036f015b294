"""Whole runs, from one machine to the next."""

import pytest

import kit
from kit.store import checkpoints, mirrors
from tests.fake_hub import fake_hub_fixture  # noqa: F401
from tests.tiny import assert_same_run, letter_task


@pytest.mark.parametrize("kind", ["drive", "hub"])
def test_a_machine_that_vanishes_in_the_supervised_stage_resumes_exactly_from_its_mirror(
    kind, tiny, tmp_path, monkeypatch, fake_hub, capsys
):
    monkeypatch.setattr(checkpoints, "SAVE_STEPS", 2)
    monkeypatch.setattr(checkpoints, "SAVE_SHARE", 1000)
    options = {"steps": 1, "warm_start": 6, "check": False}
    unbroken = kit.train(letter_task(), tiny, output_dir=tmp_path / "whole", **options)
    options["mirror"] = tmp_path / "drive" if kind == "drive" else "hf://you/mirror"
    send, sent = mirrors.Mirror.send, []

    def send_twice_and_vanish(mirror, run):
        if len(sent) == 2:
            raise SystemExit
        sent.append(send(mirror, run))
        mirror.close()

    with monkeypatch.context() as machine, pytest.raises(SystemExit):
        machine.setattr(mirrors.Mirror, "send", send_twice_and_vanish)
        kit.train(letter_task(), tiny, output_dir=tmp_path / "lost", **options)
    assert_same_run(kit.train(letter_task(), tiny, output_dir=tmp_path / "new", **options), unbroken)
    said = capsys.readouterr().err
    assert ("Resuming the supervised stage at step 4" in said, "Could not update" in said) == (True, False)


def test_a_budget_that_is_refused_does_not_take_the_mirror_from_the_next_try(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"steps": 1, "warm_start": 0, "check": False, "mirror": "drive"}
    with pytest.raises(kit.KitError, match="no time to train"):
        kit.train(letter_task(), tiny, minutes=1e-6, **options)
    run = kit.train(letter_task(), tiny, minutes=10, **options)
    assert (tmp_path / "drive/run.json").read_text() == (run.path / "run.json").read_text()
