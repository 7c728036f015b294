import pytest
import torch

from kit.engine.fast.tree import Segment
from kit.engine.fast.work import Work
from kit.engine.shapes import T4_MODEL, read_shape
from tests.engine.fast.test_equality import play
from tests.tiny import tiny_policy


def step_seconds(rows, context):
    work = Work(read_shape(T4_MODEL), False, 16)
    work.decode([Segment([0] * context, 1)] * rows, rows, rows)
    return work.t4_seconds() / 1.3 - 0.005


def test_a_decode_step_costs_what_it_reads_until_its_arithmetic_costs_more():
    # SmolLM3-3B with its adapter has 3.105e9 weights, and 73,728 bytes of KV cache a token.
    assert step_seconds(32, 1) == pytest.approx(2 * 3.105e9 / 260e9, rel=0.01)
    assert step_seconds(64, 500) == pytest.approx((2 * 3.105e9 + 64 * 500 * 73728) / 260e9, rel=0.01)
    assert step_seconds(256, 1) == pytest.approx(2 * 3.105e9 * 256 / 25e12, rel=0.01)


def test_the_sampler_and_the_learner_feed_it_and_recomputing_counts(tiny):
    policy = tiny_policy(tiny)
    work, before = policy.work, policy.work.decode_seconds
    episodes = play(policy)
    assert work.decode_seconds - before >= 8 * 0.005

    def update(learning=True, **settings):
        vars(policy.learner).update({"pack_tokens": 10**6, "checkpointing": False} | settings)
        work.update_seconds = 0.0
        with torch.set_grad_enabled(learning):
            total = policy.learner.score(episodes, [[True] * 24] * len(episodes), entropy=False).logprobs.sum()
        if learning:
            total.backward()
        return work.update_seconds

    forward = update(learning=False)
    assert 2 < update() / forward < 2.5
    assert 2.8 < update(checkpointing=True) / forward < 3.5
    assert update(pack_tokens=100) / forward > 3
