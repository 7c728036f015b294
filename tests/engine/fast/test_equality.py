"""The fast path against the reference, which is the model's own forward pass and `generate`."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch

import kit
from kit.engine import learners
from kit.engine.fast import attention, cache, head, sampler
from kit.engine.fast.decoder import Decoder
from kit.engine.fast.layers import Fused
from kit.engine.fast.tree import Segment
from kit.engine.learners import ReferenceLearner
from kit.engine.policy import Policy
from kit.engine.sampling.distribution import extend
from kit.engine.sampling.reference import ReferenceSampler
from kit.envs.rollouts import roll_out
from tests.tiny import Echo, echo_task, tiny_model, tiny_policy

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "smollm3"]
GRAMMARS = [None, "[a-f]{2}-x=[0-9]", ["yes", "no", "not now"]]


def play(policy, grammar=None, rows=range(4), **sampling):
    task = echo_task()
    decoding = policy.decoding(8, grammar, **{"temperature": 0.8} | sampling)
    return roll_out(policy, task, [task.train[row] for row in rows for _ in range(3)], decoding, "seed")


def tokens(episodes):
    return [[turn.tokens for turn in episode.turns] for episode in episodes]


def scores_and_gradient(policy, learner, episodes, entropy=True):
    width = max(episode.length for episode in episodes)
    scores = torch.stack(learner.score(episodes, [[True] * width] * len(episodes), 0.8, entropy))
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)).to(scores.device)
    policy.model.zero_grad()
    (scores * weights).sum().backward()
    return scores.detach(), torch.cat([weight.grad.flatten() for weight in policy.trainable.values()])


def assert_learners_agree(policy, episodes, tolerance=1e-4):
    assert policy.path.startswith("fast")
    for entropy in (True, False):
        fast = scores_and_gradient(policy, policy.learner, episodes, entropy)
        reference = scores_and_gradient(policy, ReferenceLearner(policy.model, 10**6, policy.vision), episodes, entropy)
        for ours, theirs in zip(fast, reference, strict=True):
            assert theirs.norm() > 0
            assert (ours - theirs).norm() / theirs.norm() < tolerance
    for episode, row in zip(episodes, reference[0][0].cpu(), strict=True):
        sampled = torch.tensor([logprob for turn in episode.turns for logprob in turn.logprobs])
        assert (sampled - row[: len(sampled)]).abs().mean() < 3 * tolerance


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("grammar", GRAMMARS)
def test_log_probabilities_and_gradients_equal_the_references(model_of, family, grammar):
    policy = tiny_policy(model_of(family))
    assert_learners_agree(policy, play(policy, grammar))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_small_packs_blocks_chunks_and_caches_change_nothing(tiny, monkeypatch, checkpointing):
    roomy = tokens(play(tiny_policy(tiny)))
    monkeypatch.setitem(attention.MASKED_KEYS, "cpu", 8)
    monkeypatch.setattr(attention, "KEYS_A_CORE", 1)
    monkeypatch.setattr(attention, "MASK_CELLS", 20)
    monkeypatch.setattr(attention, "KEPT_MASK_KEYS", 32)
    monkeypatch.setattr(head, "ROWS", 5)
    monkeypatch.setitem(cache.PREFILL_TOKENS, "cpu", 7)
    monkeypatch.setitem(learners.LOGIT_ROWS, "cpu", 5)
    policy = tiny_policy(tiny, pack_tokens=70, cache_tokens=90, gradient_checkpointing=checkpointing)
    episodes = play(policy)
    assert tokens(episodes) == roomy
    assert_learners_agree(policy, episodes)


def test_the_masked_attention_that_a_gpu_falls_back_on(tiny, monkeypatch):
    monkeypatch.setattr(attention, "_MaskedOnCpu", attention._Masked)
    policy = tiny_policy(tiny)
    assert_learners_agree(policy, play(policy))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
        {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
        | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    ],
)
def test_scaled_rotary_embeddings_and_biases(tmp_path, rope):
    changes = {"rope_parameters": rope | {"rope_theta": 500.0}, "attention_bias": True, "mlp_bias": True}
    policy = tiny_policy(tiny_model(tmp_path, **changes))
    assert_learners_agree(policy, play(policy))


@pytest.mark.parametrize("grammar", GRAMMARS)
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_both_samplers_write_the_same_replies(tiny, grammar, temperature):
    policy = tiny_policy(tiny)
    fast = play(policy, grammar, temperature=temperature)
    policy.sampler = ReferenceSampler(policy.model, 10**6)
    assert tokens(play(policy, grammar, temperature=temperature)) == tokens(fast)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_a_padded_batch_samples_as_single_prompts_do(model_of, family, fast_path):
    policy = tiny_policy(model_of(family), fast_path=fast_path)
    contexts = [policy.chat.context("number " * count) for count in (1, 9, 4)]
    decoding = policy.decoding(10)
    together = policy.sample(contexts, ["a", "b", "c"], decoding)
    for context, seed, batched in zip(contexts, "abc", together, strict=True):
        policy.sampler.forget()
        (alone,) = policy.sample([context], [seed], decoding)
        assert alone.tokens == batched.tokens
        assert alone.logprobs == pytest.approx(batched.logprobs, abs=1e-4)


def test_a_shared_prefix_is_computed_once_and_kept_between_turns(tiny, monkeypatch):
    policy, counts = tiny_policy(tiny), []
    original = Decoder.layer
    monkeypatch.setattr(
        Decoder, "layer", lambda *args: counts.append(len(args[-2]) * (args[1] == 0)) or original(*args)
    )
    episodes = play(policy, rows=[row for row, own in enumerate(echo_task().train) if own["turns"] == 2][:2])
    sequences = [episode.turns[-1].context + episode.turns[-1].tokens for episode in episodes]
    distinct = {tuple(ids[:end]) for ids in sequences for end in range(1, len(ids))}
    assert sum(counts) == len(distinct) < sum(map(len, sequences)) * 0.7
    counts.clear()
    policy.learner.score(episodes, [[True] * 16] * len(episodes))
    assert sum(counts) == len(distinct)


def test_a_wave_is_refilled_as_completions_end_and_each_is_as_if_alone(tiny, monkeypatch):
    policy, widths = tiny_policy(tiny), []
    contexts = [policy.chat.context("number " * (n % 5)) for n in range(16)]
    decodings = [policy.decoding(24 if n % 4 == 0 else 3, "[a-z]{30}") for n in range(16)]
    at_once = policy.sample(contexts, list("abcdefghijklmnop"), decodings)
    monkeypatch.setattr(sampler, "WIDEST_WAVE", 4)
    monkeypatch.setattr(sampler, "extend", lambda live, *rest: widths.append(len(live)) or extend(live, *rest))
    policy.sampler.forget()
    refilled = policy.sample(contexts, list("abcdefghijklmnop"), decodings)
    assert [own.tokens for own in refilled] == [own.tokens for own in at_once]
    # Four waves, each as long as its longest, would take 96 steps.
    assert max(widths) == 4
    assert len(widths) < 60


@pytest.mark.parametrize("grammar", ["[a-z]{30}", "([a-z]{2}-and-){9}"])
def test_an_episode_goes_on_without_waiting_for_the_longest_reply(tiny, monkeypatch, grammar):
    class Uneven(Echo):
        def reset(self, row):
            self.long_turn = row["number"] % 4
            return super().reset(row)

    def grammar_of(env):
        return grammar if env.left == env.long_turn + 1 else "[a-z]{2}"

    rows = [{"text": f"number {n}", "turns": 4, "number": n} for n in range(8)]
    task, policy, steps = kit.Task(rows, env=Uneven, max_turns=4, test=0, dev=0), tiny_policy(tiny), []
    monkeypatch.setattr(sampler, "extend", lambda *args: steps.append(1) or extend(*args))
    decoding = policy.decoding(40, grammar_of, temperature=0.8)
    going_on = roll_out(policy, task, rows, decoding, "seed")
    fewer, task.is_remote = len(steps), True
    policy.sampler.forget()
    assert tokens(roll_out(policy, task, rows, decoding, "seed")) == tokens(going_on)
    assert fewer < 0.7 * (len(steps) - fewer)
    assert_learners_agree(policy, going_on)


class EagerGraphs:
    """In place of CUDA's, on a CPU."""

    longest = 10**6

    def __init__(self, cache):
        self.cache, self.steps_ahead = cache, 0

    def start_wave(self):
        pass

    def run(self, tree, work, nodes, count, tokens):
        if tokens is not None:
            self.steps_ahead += 1
            tree = deepcopy(tree)
            for node, token in zip(nodes, tokens.tolist(), strict=True):
                tree.tokens[node] = token
        return self.cache.decoder.prefill(tree, list(work.values()), self.cache.stores)


def test_running_ahead_of_the_host_changes_no_token_and_leaves_a_cache_that_the_next_turn_can_use(tiny):
    policy, seeds = tiny_policy(tiny), list("abcdefgh")
    contexts = [policy.chat.context("number " * (n % 3)) for n in range(8)]
    vocabulary = range(policy.shape.vocabulary)
    decodings = [replace(policy.decoding(30 + 4 * n), end_ids=frozenset(vocabulary[::40])) for n in range(8)]

    def two_turns():
        policy.sampler.forget()
        first = policy.sample(contexts, seeds, decodings)
        return first + policy.sample([own.context + own.tokens for own in first], seeds, decodings)

    plain, nodes = two_turns(), len(policy.sampler.tree)
    graphs = policy.sampler.cache.graphs = EagerGraphs(policy.sampler.cache)
    ahead = two_turns()
    assert graphs.steps_ahead > 20
    assert any(sampler.AHEAD_AFTER < len(own.tokens) < 30 for own in ahead)
    assert [own.tokens for own in ahead] == [own.tokens for own in plain]
    for ours, theirs in zip(ahead, plain, strict=True):
        assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-4)
    assert len(policy.sampler.tree) <= nodes + len(contexts)


def test_equal_contexts_keep_their_own_grammars(tiny):
    policy = tiny_policy(tiny)
    decodings = [policy.decoding(4, grammar) for grammar in ("[a-c]", "[1-3]")]
    letter, digit = policy.sample([policy.chat.context("Hi")] * 2, ["a", "b"], decodings)
    assert policy.chat.text(letter.tokens) in "abc"
    assert policy.chat.text(digit.tokens) in "123"


def test_a_fast_path_that_disagrees_or_fails_gives_way_to_the_reference(tiny, monkeypatch, capsys):
    plan, rotation = kit.plan(tiny, kit.Hardware("CPU")), Decoder.rotation
    monkeypatch.setattr(Decoder, "rotation", lambda self, positions: rotation(self, positions * 2))
    assert Policy(plan).path == "reference"
    assert "nats a token from the reference" in capsys.readouterr().err
    monkeypatch.setattr(Decoder, "rotation", lambda self, positions: 1 / 0)
    assert Policy(plan).path == "reference"
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("factor", [-100, 0, 2])
def test_the_start_up_check_sees_the_adapter_and_leaves_it_as_it_was(tiny, monkeypatch, factor):
    plan, build = kit.plan(tiny, kit.Hardware("CPU")), Fused.__init__
    untouched = Policy(replace(plan, fast_path=False)).weights()
    torch.testing.assert_close(Policy(plan).weights(), untouched, rtol=0, atol=0)
    monkeypatch.setattr(Fused, "__init__", lambda own, *rest: build(own, *rest) or setattr(own, "scale", 2 * factor))
    assert Policy(plan).path == "reference"


@pytest.mark.parametrize("ram_gib", [None, 0.001])
def test_falling_back_plans_the_memory_anew(tiny, monkeypatch, ram_gib):
    monkeypatch.setattr(Decoder, "rotation", lambda self, positions: 1 / 0)
    fast = kit.plan(tiny, kit.Hardware("CPU"), fast_path=True)
    policy = Policy(replace(fast, hardware=kit.Hardware("CPU", ram_gib=ram_gib)))
    assert not policy.plan.fast_path
    assert "reference path: the fast one cannot" in str(policy.plan)
    assert policy.learner.pack_tokens == policy.plan.pack_tokens != fast.pack_tokens
    scores_and_gradient(policy, policy.learner, play(policy, rows=[0]))
    assert policy.model.is_gradient_checkpointing == bool(ram_gib)


def test_a_long_prompts_masks_take_memory_in_proportion_to_it():
    def peak_and_kept(tokens):
        tree = attention.TreeAttention([Segment([*range(tokens)], tokens)], torch.float32, torch.device("cpu"), 0, 1)
        kept = sum(block._bias.numel() for block in tree._blocks if block._bias is not None)
        return max(block.bias.numel() for block in tree._blocks) + kept

    assert peak_and_kept(12_000) < 4 * peak_and_kept(3_000)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("dtype", "four_bit"), [("bfloat16", False), ("bfloat16", True), ("float16", True)])
def test_on_a_gpu_through_unsloth_and_cuda_graphs(tmp_path, monkeypatch, family, dtype, four_bit):
    # Float16 stands for a T4, which has neither FlashAttention nor a fast `tl.dot`.
    monkeypatch.setattr(torch.backends.cuda, "flash_sdp_enabled", lambda: dtype != "float16")
    monkeypatch.setattr("kit.engine.fast.kernels.has_fast_dot", lambda x: dtype != "float16")
    monkeypatch.setattr(attention, "RAGGED_KEYS", 500)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.04}
    policy = tiny_policy(tiny_model(tmp_path, family, **sizes), kit.detect(), dtype=dtype, load_in_4bit=four_bit)
    assert policy.path == "fast, with CUDA graphs"
    monkeypatch.setattr(sampler, "AHEAD_AFTER", 2)
    for grammar in GRAMMARS:
        assert_learners_agree(policy, play(policy, grammar), 0.05 if dtype == "bfloat16" else 0.01)


def test_a_gradient_repeats_bit_for_bit_on_several_threads(tmp_path):
    policy, threads = tiny_policy(tiny_model(tmp_path, hidden_size=256)), torch.get_num_threads()
    task = kit.Task([{"prompt": "Hi"}], lambda completion: 0.0)
    episodes = roll_out(policy, task, task.train[:1] * 512, policy.decoding(1, temperature=5.0), "seed")
    torch.set_num_threads(4)
    try:
        first, *others = (scores_and_gradient(policy, policy.learner, episodes, entropy=False)[1] for _ in range(8))
    finally:
        torch.set_num_threads(threads)
    assert all(torch.equal(first, other) for other in others)
