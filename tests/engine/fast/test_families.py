"""Every family beyond Llama's near relatives, with a non-zero adapter, against the model's own forward pass."""

import json
import sys
from unittest import mock

import pytest
import torch
import transformers as hf

import kit
from kit.engine.families import FAMILIES
from kit.engine.fast import recurrent
from kit.engine.fast.attention import TreeAttention
from kit.engine.fast.tree import Tree
from kit.engine.learners import TokenSequence
from kit.engine.policy import Policy
from kit.engine.sampling.completions import Completion, Decoding
from kit.engine.sampling.reference import ReferenceSampler
from kit.engine.shapes import read_shape
from tests.engine.fast import test_equality
from tests.engine.fast.test_equality import assert_learners_agree, play, scores_and_gradient, tokens
from tests.tiny import echo_task, tiny_model, tiny_policy, tiny_tokenizer

WINDOW = {"sliding_window": 7}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA4 = WINDOW | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"num_kv_shared_layers": 2, "global_head_dim": 32, "final_logit_softcapping": 2.0}
GEMMA4 |= {"vocab_size_per_layer_input": 328, "hidden_size_per_layer_input": 8}
QWEN35 = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
QWEN35 |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 128.0, "original_max_position_embeddings": 16}
TEXT = {
    "granite": {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "attention_multiplier": 0.6}
    | {"logits_scaling": 2.0, "rms_norm_eps": 0.01},
    "mistral": WINDOW,
    "phi": {},
    "phi3": WINDOW,
    "ministral": MIXED,
    "ministral3": {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}},
    "gemma3_text": MIXED | {"query_pre_attn_scalar": 9},
    "gemma4_text": GEMMA4,
    "mixtral": EXPERTS | {"router_jitter_noise": 0.5},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": EXPERTS | {"moe_intermediate_size": 32},
    "qwen3_5_text": QWEN35,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}
REFERENCE = {
    "gpt_oss": EXPERTS | MIXED,
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 16},
    "nemotron_h": {"layers_block_type": ["linear_attention", "full_attention"], "mamba_num_heads": 8}
    | {"mamba_head_dim": 8, "ssm_state_size": 8, "chunk_size": 16},
}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 32, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
MULTIMODAL = {
    "gemma3": (TEXT["gemma3_text"], TOWER),
    "gemma4": (GEMMA4, TOWER | {"num_key_value_heads": 2, "head_dim": 8}),
    "mistral3": (TEXT["ministral3"] | {"model_type": "ministral3"}, TOWER | {"model_type": "pixtral"}),
    "qwen3_vl": ({}, QWEN_TOWER),
    "qwen3_5": (QWEN35, QWEN_TOWER),
    "qwen2_5_vl": ({"rope_parameters": {"rope_type": "default", "mrope_section": [2, 2, 4]}}, QWEN_TOWER),
}


def checkpoint(folder, family):
    if family not in MULTIMODAL:
        return tiny_model(folder, family, **(TEXT | REFERENCE)[family])
    text, tower = MULTIMODAL[family]
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 328, "initializer_range": 0.1}
    config = hf.AutoConfig.for_model(
        family, text_config=sizes | {"pad_token_id": 0} | text, vision_config=dict(tower), initializer_range=0.1
    )
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def test_no_family_is_fast_without_a_test():
    with_pictures = {"idefics3", "smolvlm", "qwen2_vl"}
    assert {*TEXT, *MULTIMODAL, *test_equality.FAMILIES, *with_pictures} == set(FAMILIES)


@pytest.mark.parametrize("family", [*TEXT, *MULTIMODAL])
def test_completions_scores_and_gradients_equal_the_references(tmp_path, family):
    policy = tiny_policy(checkpoint(tmp_path, family), task=echo_task())
    assert policy.vision is None
    episodes = play(policy, rows=range(2))
    assert_learners_agree(policy, episodes, 3e-4)
    policy.sampler = ReferenceSampler(policy.model, 10**6)
    assert tokens(play(policy, rows=range(2))) == tokens(episodes)
    # What was planned is what was loaded, which is no tower.
    shape, adapter = read_shape(policy.plan.model), sum(weight.numel() for weight in policy.trainable.values())
    assert shape.adapter_parameters(16) == adapter
    assert shape.parameters - shape.tower == pytest.approx(policy.model.num_parameters() - adapter, rel=0.01)


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "lfm2"])
def test_grammars_checkpointing_and_small_packs_and_caches_change_nothing(tmp_path, monkeypatch, family):
    model, grammar = checkpoint(tmp_path, family), "[a-f]{2}-x=[0-9]"
    roomy = tiny_policy(model)
    episodes = play(roomy, grammar, range(2))
    monkeypatch.setitem(recurrent.PREFILL_TOKENS, "cpu", 7)
    monkeypatch.setattr(recurrent, "NARROWEST_PREFILL", 7)
    tight = tiny_policy(model, pack_tokens=150, cache_tokens=400, gradient_checkpointing=True)
    assert tokens(play(tight, grammar, range(2))) == tokens(episodes)
    ours, theirs = (scores_and_gradient(policy, policy.learner, episodes) for policy in (tight, roomy))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)
    assert tight.model.is_gradient_checkpointing
    assert tokens(play(tight, grammar, range(2))) == tokens(episodes)


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_recurrent_rows_may_end_at_any_step(tmp_path, family, device):
    hardware = kit.detect() if device == "cuda" else kit.Hardware("CPU")
    policy = tiny_policy(checkpoint(tmp_path, family), hardware, dtype="float32", cache_tokens=10**5)
    assert (policy.path, policy.learner.decoder.tuned) == ("fast, generic", device == "cuda")
    completions = [
        Completion(policy.chat.context("ab" * (n % 5 + 1)), Decoding(1 + n // 4, frozenset()), str(n))
        for n in range(80)
    ]
    policy.sampler.complete(completions)
    assert [len(c.tokens) for c in completions] == [1 + n // 4 for n in range(80)]
    for c in completions[::7]:
        logits = policy.model(torch.tensor([c.context + c.tokens[:-1]], device=device)).logits[0, -len(c.tokens) :]
        assert c.logprobs == pytest.approx(logits.log_softmax(-1)[range(len(c.tokens)), c.tokens].tolist(), abs=0.01)


@pytest.mark.parametrize("family", ["gemma3_text", "lfm2"])
def test_the_generic_tier_in_16_bits(tmp_path, family):
    policy = tiny_policy(checkpoint(tmp_path, family), dtype="bfloat16")
    assert_learners_agree(policy, play(policy, rows=range(1)), 0.1)


@pytest.mark.parametrize("family", ["gemma4_text", "phi3", "ministral3", "granite"])
@torch.no_grad()
def test_the_step_that_a_gpu_records_equals_the_prefill(tmp_path, family):
    decoder, tree = tiny_policy(checkpoint(tmp_path, family)).learner.decoder, Tree()
    decoder.refresh()
    segment, places = tree.extend([], list(range(5, 25))), torch.arange(20, dtype=torch.int32)

    def read(queries, store, window=None):
        return TreeAttention([segment], torch.float32, places.device, False, False, window)(queries, store)[0]

    stepped = decoder.decode(places + 5, places, places.long(), decoder.allocate(20), read)
    torch.testing.assert_close(stepped, decoder.prefill(tree, [segment], decoder.allocate(20)))


def test_a_model_that_rescales_its_rotation_is_fast_only_below_that_length(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    model = tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=1000)
    assert Policy(kit.plan(model)).longest_context == 1000
    assert "past 1000 tokens" in str(kit.plan(model, max_tokens=1500))


@pytest.mark.parametrize("family", [*REFERENCE, *TEXT, *MULTIMODAL])
def test_it_trains_what_it_samples_and_merges(tmp_path, family):
    model = checkpoint(tmp_path / "model", family)
    sizes = {"steps": 2, "group_size": 4, "prompts_per_step": 1, "config": {"learning_rate": 0.01, "warmup_steps": 0}}
    run = kit.train(echo_task(test=0, dev=0), model, output_dir=tmp_path / "run", check=False, **sizes)
    assert all(row["sampler_gap"] < 1e-4 < row["grad_norm"] for row in run.metrics)
    merged = run.merge()
    assert (merged / "model.safetensors").is_file()
    assert json.loads((merged / "merge.json").read_text())["base_drift"] < 0.01


def test_a_recurrent_pack_holds_more_of_the_sequences_that_share_a_prompt(tmp_path):
    learner = tiny_policy(checkpoint(tmp_path, "lfm2"), pack_tokens=300).learner
    alike = [TokenSequence([5] * 90 + [n] * 11) for n in range(10, 26)]
    unlike = [TokenSequence([n] * 101) for n in range(10, 16)]
    # 0.85 of the distinct tokens and 0.15 of the padded ones: 76.5 + 23.5 for each sequence.
    assert [len(pack) for pack in learner.packs(alike)] == [7, 9]
    assert [len(pack) for pack in learner.packs(unlike)] == [3, 3]


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4"])
@torch.no_grad()
def test_gemma_4s_large_table_stays_in_bfloat16_and_nothing_else_changes(tmp_path, family):
    # As in the released models, the table's scale is a power of two.
    sizes = {"hidden_size_per_layer_input": 16}
    with mock.patch.dict(GEMMA4, sizes):
        folder = checkpoint(tmp_path, family)
    policy = Policy(kit.plan(folder, task=echo_task()))
    narrow = [weight for weight in policy.model.parameters() if weight.dtype != torch.float32]
    assert [(weight.dtype, weight.numel()) for weight in narrow] == [(torch.bfloat16, policy.shape.count.large_table)]
    plain, ids = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.arange(5, 25)[None]
    torch.testing.assert_close(policy.model(ids).logits, plain(ids).logits)


@pytest.mark.gpu
def test_heads_too_wide_for_flash_attention_stay_on_the_fast_path(tmp_path):
    if "unsloth" in sys.modules:
        pytest.skip("importing Unsloth has replaced these layers: run this file by itself")
    model = tiny_model(tmp_path, "gemma4_text", **GEMMA4 | {"global_head_dim": 512})
    policy = tiny_policy(model, kit.detect(), dtype="float16")
    assert policy.learner.decoder.tuned
    assert_learners_agree(policy, play(policy), 0.1)


@pytest.mark.gpu
# Granite is loaded by Unsloth, so it goes last.
@pytest.mark.parametrize("family", sorted(TEXT, key=lambda family: family == "granite"))
def test_on_a_gpu(tmp_path, family):
    if family != "granite" and "unsloth" in sys.modules:
        pytest.skip("importing Unsloth has replaced these layers: run this file by itself")
    # In bfloat16 the reference's own gradient of this Gemma 4 is a third away from float32's.
    precision = {"dtype": "float16"} if family == "gemma4_text" else {}
    policy = tiny_policy(checkpoint(tmp_path, family), kit.detect(), gradient_checkpointing=True, **precision)
    assert policy.learner.decoder.tuned
    assert_learners_agree(policy, play(policy), 0.1)
    if not FAMILIES[family].recurrent:
        assert bool(policy.sampler.cache.graphs) != bool(policy.shape.experts)
