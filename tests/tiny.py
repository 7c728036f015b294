"""Tiny random models with a real tokenizer and chat template, built without a network."""

import string
from pathlib import Path

import kit

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
TEXT = [string.printable, 'system user assistant {"action_type": "approve"} reject Say the letter number yes no'] * 2


def tiny_tokenizer(template=CHATML, **special):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(TEXT, trainer)
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"} | special
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def tiny_model(folder, family="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
    if family != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16}
    if family == "mistral":
        sizes["sliding_window"] = None
    # Weights this large make attention sharp, so that a wrong mask or position shows.
    ids = {"vocab_size": 328, "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    config = AutoConfig.for_model(family, **sizes | ids | {"initializer_range": 0.1} | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if weight.dim() == 1:
            weight.data.normal_(float(name.endswith("weight")), 0.2)
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(Path(folder))


def tiny_policy(model, hardware=None, **overrides):
    """A policy whose adapter is not zero, as after some training."""
    import torch

    from kit.policy import Policy

    policy = Policy(kit.plan(model, hardware or kit.Hardware("CPU"), **overrides))
    generator = torch.Generator().manual_seed(1)
    policy.set_weights({name: torch.randn(w.shape, generator=generator) * 0.03 for name, w in policy.trainable.items()})
    return policy


def right_letter(completion, answer):
    return float(completion == answer)


def letter_task(count=120, rows=None, **options):
    """Answer "yes" to an A and "no" to a B. A tiny random model can learn it in seconds."""
    rows = rows or [{"prompt": f"{n} {'AB'[n % 2] * 4}", "answer": ["yes", "no"][n % 2]} for n in range(count)]
    defaults = {"rewards": [right_letter], "grammar": ["yes", "no"], "max_new_tokens": 4, "test": 20, "dev": 6}
    return kit.Task(rows, **defaults | options)


class Echo:
    """A conversation of one to three turns, paid by the share of letters in each reply."""

    def reset(self, row):
        self.left = row["turns"]
        return [{"role": "system", "content": "Say the letter."}, {"role": "user", "content": row["text"]}]

    def step(self, reply):
        self.left -= 1
        share = sum(map(str.isalpha, reply)) / max(1, len(reply))
        # Every other turn starts a fresh context.
        again = "Again." if self.left % 2 else [{"role": "user", "content": f"Anew, {self.left}."}]
        return kit.Step(again, share, self.left == 0, share > 0.5)


def echo_task(**options):
    rows = [{"text": "number " * (n % 5) + str(n), "turns": 1 + n % 3} for n in range(40)]
    return kit.Task(rows, **{"env": Echo, "max_new_tokens": 6, "prompt_tokens": 96, "test": 4, "dev": 2} | options)


def adapter_of(run):
    from safetensors.torch import load_file

    return load_file(run.adapter / "adapter_model.safetensors")


def assert_same_run(one, other, exactly=True):
    """The same adapter, metrics and result, times aside."""
    import torch

    def figures(run):
        return [{k: v for k, v in row.items() if "seconds" not in k and "gib" not in k} for row in run.metrics]

    torch.testing.assert_close(adapter_of(one), adapter_of(other), rtol=0, atol=0 if exactly else 2e-5)
    if exactly:
        assert figures(one) == figures(other)
        assert one.summary()["held_out"] == other.summary()["held_out"]
    else:
        assert [row["reward"] for row in one.metrics] == [row["reward"] for row in other.metrics]
