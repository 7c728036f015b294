"""A run can be made longer: the same folder, optimiser, place in the data and curve."""

import shutil

import pytest
from safetensors.torch import load_file
from transformers import TrainerCallback

import kit
from tests.tiny import letter_task

CONSTANT = {"lr_scheduler_type": "constant", "warmup_steps": 0}


def train(model, folder, steps, task=None, **options):
    task = task or letter_task(60, test=8, dev=0)
    options |= {"group_size": 4, "prompts_per_step": 2, "check": False, "log_episodes": "all"}
    return kit.train(task, model, steps=steps, output_dir=folder, **{"config": CONSTANT} | options)


def rows_seen(run):
    return [(episode["step"], episode["row"]["prompt"]) for episode in run.episodes()]


def assert_alike(run, other):
    ours, theirs = (load_file(own.adapter / "adapter_model.safetensors") for own in (run, other))
    assert all(ours[name].equal(theirs[name]) for name in theirs)
    assert rows_seen(run) == rows_seen(other)
    assert run.summary()["held_out"] == other.summary()["held_out"]


@pytest.fixture(scope="module")
def four_steps(tiny, tmp_path_factory):
    return train(tiny, tmp_path_factory.mktemp("whole"), 4)


def test_an_extended_run_equals_one_that_was_longer_from_the_start(tiny, tmp_path, four_steps):
    steps = []
    run = train(tiny, tmp_path, 2, hooks={"on_step_complete": lambda step, *_: steps.append(step)})
    assert run.extend(steps=1) is run
    assert steps == [1, 2, 3]
    kit.Run.open(tmp_path).extend(steps=1)
    assert_alike(run, four_steps)
    assert "steps: 4" in (tmp_path / "config.yaml").read_text()
    # The notebook's training cell is run again.
    assert train(tiny, tmp_path, 2).summary()["steps"] == 4


def test_more_steps_in_a_named_folder_extend_its_run_and_fewer_are_refused(tiny, tmp_path, four_steps, capsys):
    train(tiny, tmp_path, 2)
    assert_alike(train(tiny, tmp_path, 4), four_steps)
    train(tiny, tmp_path, 4)
    assert "is not trained again" in capsys.readouterr().err
    with pytest.raises(kit.KitError, match=r"steps \(was 2, now 3\)"):
        train(tiny, tmp_path, 3)


def test_a_stopped_extension_shows_no_old_result_and_is_resumed_from_the_mirror(tiny, tmp_path, four_steps):
    def stop(step, *_):
        if step == 3:
            raise KeyboardInterrupt

    run = train(tiny, tmp_path / "a", 2, mirror=tmp_path / "mirror", hooks={"on_step_complete": stop})
    with pytest.raises(KeyboardInterrupt):
        run.extend(steps=2)
    assert (run.summary()["status"], run.summary()["held_out"], run.episodes("trained")) == ("stopped", None, [])
    assert_alike(train(tiny, tmp_path / "b", 2, mirror=tmp_path / "mirror"), four_steps)


def test_the_call_that_made_a_run_does_not_lengthen_it_after_an_early_end_and_an_extension(tiny, tmp_path):
    class EndEarly(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 1

    train(tiny, tmp_path, 5, callbacks=[EndEarly()]).extend(steps=1)
    assert train(tiny, tmp_path, 5).summary()["steps"] == 2


def test_a_decayed_rate_comes_back_and_minutes_choose_the_steps(tiny, tmp_path):
    run = train(tiny, tmp_path, 2, config={}).extend(minutes=0.05)
    assert run.summary()["steps"] > 2
    assert run.metrics[2]["learning_rate"] > 0


def test_what_cannot_be_extended_is_refused_and_stays_whole(tiny, tmp_path):
    run = train(tiny, tmp_path, 1)
    before = run.summary()
    other_code = letter_task(60, rewards=[lambda completion: 1.0], test=8, dev=0)
    for extend, cause in [
        (run.extend, "how much more"),
        (lambda: run.extend(steps=0), "steps"),
        (lambda: run.extend(minutes=1e-6), "no time to train"),
        (lambda: kit.Run.open(tmp_path, letter_task(70, test=8, dev=0)).extend(steps=1), "rows are no longer"),
        (lambda: kit.Run.open(tmp_path, other_code).extend(steps=1), "code is no longer"),
        (lambda: (shutil.rmtree(tmp_path / "checkpoints"), run.extend(steps=1)), "no checkpoint left"),
    ]:
        with pytest.raises(kit.KitError, match=cause):
            extend()
        assert run.summary() == before


def test_a_run_from_anothers_adapter_takes_the_rows_that_come_next(tiny, tmp_path):
    first = train(tiny, tmp_path / "a", 2)
    second = train(tiny, tmp_path / "b", 2, adapter=tmp_path / "a")
    assert not {prompt for _, prompt in rows_seen(first)} & {prompt for _, prompt in rows_seen(second)}


def test_rows_in_order_begin_at_their_beginning_whatever_the_adapter_has_seen(tiny, tmp_path, four_steps):
    task = letter_task(60, test=8, dev=0, shuffle=False)
    run = train(tiny, tmp_path, 1, task, adapter=four_steps.path)
    assert run.episodes()[0]["row"] == task.train[0]
