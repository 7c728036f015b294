import json
import re
from collections import Counter

import pytest
import torch

import kit
from kit.engine.sampling.completions import Completion, Decoding
from kit.engine.sampling.distribution import extend
from tests.tiny import tiny_policy

PROBABILITIES = {3: 0.5, 255: 0.3, 256: 0.15, 699: 0.05}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.5, 0.3, 0.15, 0.05]),
        ({"temperature": 0.5}, [p**2 / 0.365 for p in PROBABILITIES.values()]),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"top_k": 2}, [0.625, 0.375, 0, 0]),
        ({"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({"min_p": 0.2}, [0.5 / 0.95, 0.3 / 0.95, 0.15 / 0.95, 0]),
    ],
)
def test_tokens_are_drawn_in_their_proportions(options, expected):
    logits = torch.full((1, 700), -100.0)
    logits[0, list(PROBABILITIES)] = torch.tensor(list(PROBABILITIES.values())).log()
    completions = [Completion([], Decoding(1, frozenset(), **options), str(seed)) for seed in range(4000)]
    extend(completions, logits, [0] * len(completions))
    counts = Counter(completion.tokens[0] for completion in completions)
    assert set(counts) <= set(PROBABILITIES)
    assert [counts[token] / 4000 for token in PROBABILITIES] == pytest.approx(expected, abs=0.025)


def test_logits_that_are_not_finite_stop_with_a_remedy():
    with pytest.raises(kit.KitError, match="not finite"):
        extend([Completion([], Decoding(1, frozenset()), "")], torch.full((1, 9), torch.nan), [0])


def replies(policy, grammar):
    completions = policy.sample([policy.chat.context("Hi")] * 12, list("abcdefghijkl"), policy.decoding(60, grammar))
    assert all(completion.tokens[-1] == policy.chat.end_of_turn for completion in completions)
    return [policy.chat.text(completion.tokens) for completion in completions]


def test_a_random_model_keeps_to_each_kind_of_grammar(tiny):
    policy = tiny_policy(tiny)
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["x", "y"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    assert {json.loads(text)["a"] for text in replies(policy, schema)} == {"x", "y"}
    assert all(re.fullmatch(r"n=\d{1,3}", text) for text in replies(policy, r"n=[0-9]{1,3}"))
    assert set(replies(policy, ["no", "no way"])) == {"no", "no way"}
    assert set(replies(policy, ["only this"])) == {"only this"}


@pytest.mark.parametrize("grammar", ["(", {"type": "nonsense"}, []])
def test_a_bad_grammar_is_refused(tiny, grammar):
    with pytest.raises(kit.KitError, match="grammar"):
        tiny_policy(tiny).decoding(8, grammar)


@pytest.mark.parametrize("fast_path", [True, False])
def test_the_models_own_generation_config_is_not_consulted(tiny, fast_path):
    policy = tiny_policy(tiny, fast_path=fast_path)
    before = replies(policy, "[a-z]{9}")
    policy.model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, no_repeat_ngram_size=1)
    assert replies(policy, "[a-z]{9}") == before
    assert len(set(before)) == len(before)
