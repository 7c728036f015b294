"""The supervised stage."""

import json

import pytest

import kit
from kit.engine import planning
from kit.training import sft
from tests.tiny import assert_same_run, letter_task

QUICK = {"steps": 1, "check": False, "guidance": False}


@pytest.fixture(autouse=True)
def a_rate_for_a_random_model(monkeypatch):
    monkeypatch.setattr(sft, "LEARNING_RATES", dict.fromkeys(sft.LEARNING_RATES, 1e-2))


def demonstrations(answers=("yes", "no")):
    return [{"prompt": f"{n} {'AB'[n % 2] * 4}", "answer": answers[n % 2]} for n in range(1000, 1024)]


def stage_of(run):
    return json.loads((run.path / "run.json").read_text()).get("sft")


def test_demonstrations_teach_the_task_and_grpo_gets_no_credit_for_it(tiny, tmp_path):
    task = letter_task(200, grammar=None, test=60, dev=20, demonstrations=demonstrations())
    run = kit.train(task, tiny, output_dir=tmp_path / "on", **QUICK)
    result = run.summary()["held_out"]
    assert result["base"] == 0
    assert result["warm"] >= 0.9
    assert result["gain_ci"][0] <= 0 <= result["gain_ci"][1]
    assert stage_of(run)["demonstrations"] == 24
    without = kit.train(task, tiny, output_dir=tmp_path / "off", warm_start=0, **QUICK).summary()["held_out"]
    assert (without["warm"], without["trained"]) == (None, 0)


def test_timing_the_stage_leaves_no_gradient_in_the_way_of_the_kv_cache(tiny, tmp_path, monkeypatch):
    held, validate = [], sft.Progress.validate

    def noting(progress, policy, *arguments):
        held.append(any(weight.grad is not None for weight in policy.trainable.values()))
        return validate(progress, policy, *arguments)

    monkeypatch.setattr(sft.Progress, "validate", noting)
    monkeypatch.setattr(sft, "FEWEST_STEPS", 1)
    kit.train(letter_task(40, test=4, dev=4, demonstrations=demonstrations()), tiny, output_dir=tmp_path, **QUICK)
    assert set(held) == {False}


def test_a_warm_start_pairs_each_row_with_its_own_answer(tiny, tmp_path):
    run = kit.train(letter_task(200, grammar=None, test=60), tiny, output_dir=tmp_path, warm_start=40, **QUICK)
    assert run.summary()["held_out"]["warm"] >= 0.9
    assert stage_of(run)["steps"] == 40


def test_demonstrations_that_do_harm_on_the_dev_split_are_undone(tiny, tmp_path):
    task = letter_task(200, grammar=None, test=30, dev=30)
    good = kit.train(task, tiny, output_dir=tmp_path / "good", warm_start=40, **QUICK)
    task = letter_task(200, grammar=None, test=30, dev=30, demonstrations=demonstrations(("no", "yes")))
    run = kit.train(task, adapter=good.path, output_dir=tmp_path / "bad", **QUICK)
    assert stage_of(run)["steps"] == 0
    assert run.summary()["held_out"]["warm"] >= 0.9


def test_a_model_of_a_billion_parameters_gets_the_stage_unasked_only_where_its_replies_are_bare(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(planning, "SMALL_MODEL", 0)
    monkeypatch.setattr(sft, "FEWEST_STEPS", 2)
    assert stage_of(kit.train(letter_task(), tiny, output_dir=tmp_path / "bare", **QUICK))
    rambling = letter_task(grammar=None, max_new_tokens=40)
    assert stage_of(kit.train(rambling, tiny, output_dir=tmp_path / "long", **QUICK)) is None


@pytest.mark.parametrize(("warm_start", "step"), [(6, 3), (True, 1)])
def test_a_stop_in_the_stage_keeps_its_last_step_and_resumes_exactly(
    tiny, tmp_path, monkeypatch, capsys, warm_start, step
):
    monkeypatch.setattr(sft, "FEWEST_STEPS_A_CHECK", 2)
    monkeypatch.setattr(sft, "FEWEST_STEPS", 2)
    options, next_batch, calls = QUICK | {"warm_start": warm_start}, sft.Lessons.next_batch, []
    unbroken = kit.train(letter_task(), tiny, output_dir=tmp_path / "whole", **options)

    def interrupted(self):
        calls.append(1)
        if len(calls) == 4:
            raise KeyboardInterrupt
        return next_batch(self)

    monkeypatch.setattr(sft.Lessons, "next_batch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        kit.train(letter_task(), tiny, output_dir=tmp_path / "broken", **options)
    with pytest.raises(kit.KitError, match="other settings: seed"):
        kit.train(letter_task(), tiny, output_dir=tmp_path / "broken", seed=1, **options)
    assert_same_run(kit.train(letter_task(), tiny, output_dir=tmp_path / "broken", **options), unbroken)
    assert f"Resuming the supervised stage at step {step}" in capsys.readouterr().err


def test_a_warm_start_without_right_replies_is_refused(tiny, tmp_path):
    task = kit.Task([{"prompt": f"q{n}"} for n in range(20)], lambda completion: len(completion), max_new_tokens=3)
    with pytest.raises(kit.KitError, match="needs right replies"):
        kit.train(task, tiny, output_dir=tmp_path, warm_start=True, **QUICK)
