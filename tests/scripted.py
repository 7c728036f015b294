"""A policy that needs no model, and real chat templates over the tiny tokenizer."""

from importlib.resources import files

import pytest

from kit.engine.sampling.chat import Chat
from kit.engine.sampling.completions import Completion, Decoding
from kit.envs.rollouts import roll_out
from tests.tiny import tiny_tokenizer

# For each family, the tokens that end a reply, and its other special ones.
TOKENS = {
    "llama3_1": (["<|eot_id|>"], ["<|start_header_id|>", "<|end_header_id|>"]),
    "gemma": (["<end_of_turn>"], ["<start_of_turn>"]),
    "phi3": (["<|end|>"], ["<|user|>", "<|assistant|>"]),
    "idefics3": (["<end_of_utterance>"], []),
    "gptoss": (["<|return|>", "<|call|>"], ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]),
}


def family_tokenizer(name):
    """TRL ships these templates, but for SmolLM3's."""
    if name == "smollm3":
        from huggingface_hub import hf_hub_download

        try:
            with open(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "chat_template.jinja"), encoding="utf-8") as file:
                template = file.read()
        except OSError:
            pytest.skip("SmolLM3's template cannot be downloaded")
    else:
        template = (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    ends, others = TOKENS.get(name, (["<|im_end|>"], []))
    tokenizer = tiny_tokenizer(template, bos_token="<|endoftext|>", eos_token=ends[0])
    tokenizer.add_special_tokens({"additional_special_tokens": ends + others})
    return tokenizer


def family_chat(name, **options):
    tokenizer = family_tokenizer(name)
    return Chat(tokenizer, tokenizer.convert_tokens_to_ids(TOKENS.get(name, ([], []))[0]), **options)


class Scripted:
    """Episode n gives the replies of script n, in order."""

    longest_context = 10**5

    def __init__(self, scripts, chat):
        self.scripts, self.chat = scripts, chat

    def sample(self, contexts, seeds, decodings, begun, stragglers):
        completions = list(map(Completion, contexts, decodings, seeds))
        for completion, seed in zip(completions, seeds, strict=True):
            episode, turn = map(int, seed.split())
            completion.tokens = [*self.chat.encode(self.scripts[episode][turn]), self.chat.end_of_turn]
            completion.masks = [None] * len(completion.tokens)
            completion.done = True
        return completions


def play_scripts(task, scripts, rows=None, chat=None):
    """An episode for each script: a reply, or a list of them. They are one group, unless `rows` are given."""
    chat = chat or Chat(tiny_tokenizer())
    policy = Scripted([[script] if isinstance(script, str) else script for script in scripts], chat)
    return roll_out(policy, task, rows or task.train[:1] * len(scripts), Decoding(256, chat.end_ids), "")
