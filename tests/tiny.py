"""Tiny random models with a real tokenizer and chat template, built without a network."""

import string
from pathlib import Path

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
    trainer = trainers.BpeTrainer(vocab_size=320, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(TEXT, trainer)
    special = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"} | special
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def tiny_model(folder, family="llama", **changes):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokenizer = tiny_tokenizer()
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 2048}
    if family != "gpt2":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": None}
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
