import gc
import traceback
import weakref

import pytest

import kit
from kit.core import failures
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
