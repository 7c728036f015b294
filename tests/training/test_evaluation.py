import random

import pytest

from kit.training.evaluation import compare, paired_interval, pass_at


def records(*outcomes):
    return [
        {"success": bool(outcome), "lost": "outage" if outcome is None else None, "tokens": 1, "turns": [{}]}
        for outcome in outcomes
    ]


def test_the_interval_covers_the_true_gain_19_times_in_20():
    rng, covered = random.Random(0), 0
    for _ in range(1000):
        pairs = rng.choices([(False, True), (True, False), (True, True)], [0.2, 0.05, 0.75], k=200)
        low, high = paired_interval(*zip(*pairs, strict=True))
        covered += low <= 0.15 <= high
    assert 930 <= covered <= 970


def test_a_row_lost_in_any_scoring_counts_in_none():
    result = compare(records(0, 0, None, 0), records(1, 0, 0, 0), records(1, 1, 1, None))
    assert (result["n"], result["base"], result["warm"], result["trained"]) == (2, 0, 0.5, 1)


def test_pass_at_k_is_the_chance_that_k_draws_hold_a_success():
    assert pass_at(records(1, 0, 0, 0, 0, 0, 0, 0), 4) == pytest.approx({"1": 0.125, "2": 0.25, "4": 0.5})
