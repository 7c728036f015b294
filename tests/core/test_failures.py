import gc
import traceback
import weakref

import pytest

import kit
from kit.core import failures
from kit.engine import policy
from tests.tiny import letter_task


@pytest.mark.parametrize("failure", [KeyboardInterrupt, ZeroDivisionError])
def test_a_notebook_that_keeps_the_exception_does_not_keep_the_model(tiny, tmp_path, monkeypatch, failure):
    monkeypatch.setattr(failures, "in_notebook", lambda: True)
    weights, steps = [], []

    def reward(completion):
        if steps:
            raise failure
        return float(completion == "yes")

    hooks = {
        "on_model_loaded": lambda model, processor: weights.extend(map(weakref.ref, model.parameters())),
        "on_step_complete": lambda step, rollouts, metrics: steps.append(step),
    }
    with pytest.raises((KeyboardInterrupt, kit.KitError)) as kept:
        kit.train(letter_task(rewards=reward), tiny, output_dir=tmp_path, steps=3, check=False, hooks=hooks)
    gc.collect()
    assert weights
    assert not [weight for weight in weights if weight() is not None]
    shown = "".join(traceback.format_exception(kept.value))
    assert "trainer.py" not in shown
    assert ("raise failure" in shown) == (failure is ZeroDivisionError)


def test_no_call_leaves_its_model_loaded_for_the_next(tiny, tmp_path, monkeypatch):
    """Two do not fit a T4, and the collector seldom runs by itself."""
    weights, load = [], policy.load_model

    def loading(*arguments, **options):
        model, processor = load(*arguments, **options)
        weights.append(weakref.ref(next(model.parameters())))
        return model, processor

    def alive():
        return [weight() is not None for weight in weights]

    monkeypatch.setattr(policy, "load_model", loading)
    gc.disable()
    try:
        run = kit.train(letter_task(test=4, dev=0), tiny, output_dir=tmp_path, steps=1, check=False)
        assert alive() == [False]
        for count, call in enumerate(
            [run.evaluate, lambda: run.predict(run.task.test), lambda: run.extend(steps=1)], 2
        ):
            call()
            assert alive() == [False] * count
    finally:
        gc.enable()
