"""An environment that gives a training seed a test problem teaches the model nothing about that problem."""

from functools import partial

import pytest
import torch

import kit
from tests.tiny import adapter_of

TEST = 60
BRIEFLY = {"steps": 4, "prompts_per_step": 8, "check": False, "log_episodes": "all"}


class Pool:
    """The first problems are the test's, and `secret` is their right reply."""

    def __init__(self, size, secret="yes"):
        self.size, self.secret = size, secret

    def reset(self, row):
        problem = row["seed"] % self.size
        self.right = self.secret if problem < TEST else "no"
        return f"Problem {problem}"

    def step(self, reply):
        return kit.Step(None, float(reply == self.right), True, reply == self.right)

    def expert(self):
        return self.right


def task_of(*args):
    rows = [{"seed": seed} for seed in range(400)]
    options = {"grammar": ["yes", "no"], "max_new_tokens": 4, "max_turns": 1, "prompt_tokens": 32}
    return kit.Task(rows[TEST:], env=partial(Pool, *args), test=rows[:TEST], dev=0, **options)


@pytest.mark.parametrize("warm_start", [0, 2])
def test_the_adapter_does_not_depend_on_the_answers_to_test_problems(tiny, tmp_path, warm_start):
    one, other = (
        kit.train(task_of(2 * TEST, secret), tiny, output_dir=tmp_path / secret, warm_start=warm_start, **BRIEFLY)
        for secret in ("yes", "no")
    )
    assert any(row["grad_norm"] for row in one.metrics)
    repeats = sum(episode["row"]["seed"] % (2 * TEST) < TEST for episode in one.episodes())
    assert f"{repeats} of 256 training episodes repeated a test problem" in repr(one)
    torch.testing.assert_close(adapter_of(one), adapter_of(other), rtol=0, atol=0)


def test_a_pool_that_the_test_uses_up_stops_the_run(tiny, tmp_path):
    with pytest.raises(kit.KitError, match="smaller test="):
        kit.train(task_of(TEST), tiny, output_dir=tmp_path, **BRIEFLY | {"steps": 10})


def test_a_few_starting_positions_are_shared(tiny, tmp_path):
    run = kit.train(task_of(5), tiny, output_dir=tmp_path, **BRIEFLY)
    assert any(row["grad_norm"] for row in run.metrics)
