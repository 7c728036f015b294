"""The work that is timed: models of real shapes with random weights, and prompts of exact lengths."""

import random
from itertools import islice
from pathlib import Path
from string import ascii_letters
from typing import Any, NamedTuple

import kit
from kit.engine.shapes import CPU_MODEL, KNOWN_MODELS, Shape

PROMPTS, GROUP, RANK = 4, 8, 16
REAL_MODEL, GSM8K, NO_THINKING = "SmolLM3-3B", "openai/gsm8k", "/no_think"


class Work(NamedTuple):
    prompt: int
    reply: int
    turns: int = 1
    observation: int = 0
    # Real problems for the real model, whose completions end where it likes, up to `reply`.
    real: bool = False


WORKS = {
    "action": Work(320, 48),
    "reasoning": Work(96, 256),
    "five turns": Work(320, 48, turns=5, observation=32),
    "action, 10 x prompt": Work(3200, 48),
    "action, 10 x reply": Work(320, 480),
    "GSM8K": Work(160, 512, real=True),
    "ad review": Work(0, 0, real=True),
}
SHAPES = {
    "SmolLM2-135M": KNOWN_MODELS[CPU_MODEL],
    "Qwen2.5-0.5B": KNOWN_MODELS["Qwen/Qwen2.5-0.5B-Instruct"],
    "Qwen3-1.7B": Shape("qwen3", 2048, 6144, 28, 16, 8, 128, 151936, True),
    "Qwen3-4B": KNOWN_MODELS["Qwen/Qwen3-4B-Instruct-2507"],
    "Gemma-3-4B": Shape("gemma3_text", 2560, 10240, 34, 8, 4, 256, 262208, True),
    "Qwen3.5-4B": Shape("qwen3_5_text", 2560, 9216, 32, 16, 4, 256, 248320, True),
    "Llama-3.1-8B": Shape("llama", 4096, 14336, 32, 32, 8, 128, 128256, False),
    "Qwen2.5-14B": Shape("qwen2", 5120, 13824, 48, 40, 8, 128, 152064, False),
    "Gemma-4-E2B": Shape("gemma4_text", 1536, 6144, 35, 8, 1, 256, 262144, True),
    "Granite-2B": Shape("granite", 2048, 8192, 40, 32, 8, 64, 49152, True),
    "LFM2-1.2B": Shape("lfm2", 2048, 12288, 16, 32, 8, 64, 65536, True),
    "Ministral-3-3B": Shape("ministral3", 3072, 9216, 26, 32, 8, 128, 131072, True),
    "OLMoE-7B": Shape("olmoe", 2048, 1024, 16, 16, 16, 128, 50304, False),
    "Phi-2": Shape("phi", 2560, 10240, 32, 32, 32, 80, 51200, False),
    "Phi-3-mini": Shape("phi3", 3072, 8192, 32, 32, 32, 96, 32064, False),
    "Qwen3-VL-2B": Shape("qwen3_vl", 2048, 6144, 28, 16, 8, 128, 151936, True),
    # The first layers of models that no T4 holds whole.
    "Mixtral-2-layers": Shape("mixtral", 4096, 14336, 2, 32, 8, 128, 32000, False),
    "Qwen3-MoE-6-layers": Shape("qwen3_moe", 2048, 6144, 6, 32, 4, 128, 151936, False),
    "gpt-oss-4-layers": Shape("gpt_oss", 2880, 2880, 4, 64, 8, 64, 201088, False),
}
# What a shape does not say, where the config's default is another model's.
_LAYOUTS: dict[str, dict[str, Any]] = {
    "Gemma-4-E2B": {
        "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
        "num_kv_shared_layers": 20,
        "use_double_wide_mlp": True,
    },
    "Granite-2B": {"attention_multiplier": 1 / 64},
    "LFM2-1.2B": {"full_attn_idxs": [2, 5, 8, 10, 12, 14]},
    "gpt-oss-4-layers": {"num_local_experts": 32},
}
_TOWERS = {"Qwen3-VL-2B": {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048}}
# A word is a token, and the template adds two to a message.
_TEMPLATE = "{% for m in messages %}{{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<reply>{% endif %}"
_WORDS = [first + second for first in ascii_letters for second in ascii_letters]


def words(tokens: int, rng: random.Random) -> str:
    return "".join(f" {word}" for word in rng.choices(_WORDS, k=tokens - 2))


def prompts(work: Work, gsm8k: str) -> list[dict]:
    """No two random ones share a prefix, so the kit gains nothing there from shared instructions."""
    if work.real:
        # One step's worth, so that every runner meets the same problems in every step.
        rows = kit.load_rows(gsm8k, prompt="question", system=NO_THINKING, subset="main" if gsm8k == GSM8K else None)
        return [{"prompt": row["prompt"]} for row in islice(rows, PROMPTS)]
    rng = random.Random(0)
    return [{"prompt": [{"role": "user", "content": words(work.prompt, rng)}]} for _ in range(64)]


def config_of(name: str) -> Any:
    from transformers import AutoConfig

    shape = SHAPES[name]
    text = dict(
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocabulary,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=32768,
        bos_token_id=None,
        pad_token_id=0,
        eos_token_id=1,
        **_LAYOUTS.get(name, {}),
    )
    if name in _TOWERS:
        text = {"text_config": text, "vision_config": _TOWERS[name], "tie_word_embeddings": shape.tied}
    return AutoConfig.for_model(shape.family, **text)


def build_model(name: str, folder: Path) -> None:
    """Random weights almost never write the end token, so every reply has its full length."""
    import torch
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

    shape = SHAPES[name]
    # A byte-level BPE, because transformers rebuilds a Qwen2 model's tokenizer as one, whatever it was saved as.
    merges = [("Ġ", letter) for letter in ascii_letters] + [("Ġ" + word[0], word[1]) for word in _WORDS]
    vocabulary = ["<pad>", "<end>", "<reply>", "Ġ", *ascii_letters, *map("".join, merges)]
    vocabulary += [f"w{index}" for index in range(len(vocabulary), shape.vocabulary)]
    core = Tokenizer(models.BPE({word: index for index, word in enumerate(vocabulary)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    special = {"eos_token": "<end>", "pad_token": "<pad>", "unk_token": "<pad>", "extra_special_tokens": ["<reply>"]}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **special)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind = AutoModelForImageTextToText if name in _TOWERS else AutoModelForCausalLM
        model = kind.from_config(config_of(name), dtype=torch.bfloat16)
    for own, weight in model.named_parameters():
        if shape.family == "gemma4_text" and own.endswith("q_norm.weight"):
            # Gemma 4 leaves attention's scale to these weights. At one, rounding alone would decide where a head looks.
            weight.data /= len(weight) ** 0.5
    model.save_pretrained(folder, max_shard_size="5GB")
    tokenizer.save_pretrained(folder)
