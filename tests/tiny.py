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
    if family == "smollm3":
        sizes["no_rope_layers"] = [1, 0]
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


def tiny_vision_model(folder, family="idefics3", tower=None, **changes):
    """As SmolVLM, with 16 tokens a picture; or as "qwen2_5_vl", whose processor needs torchvision."""
    import torch
    import transformers as hf

    from kit.engine.models import allow_pil_processors

    allow_pil_processors()
    qwen = family != "idefics3"
    names = (
        ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
        if qwen
        else ["<image>", "<global-img>"]
    )
    shown = "<|vision_start|><|image_pad|><|vision_end|>" if qwen else "<image>"
    parts = f"{{% for p in m.content %}}{{{{ p.text if p.type == 'text' else '{shown}' }}}}{{% endfor %}}"
    template = CHATML.replace(
        "{{ m.content }}", f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}"
    )
    tokenizer = tiny_tokenizer(template)
    tokenizer.add_special_tokens({"additional_special_tokens": names})
    image, *others = tokenizer.convert_tokens_to_ids(names)
    text = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    text |= {"num_key_value_heads": 2, "vocab_size": 328, "initializer_range": 0.1, "max_position_embeddings": 4096}
    text |= {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": 0} | changes
    sizes, tower = tower or {}, {"hidden_size": 32, "intermediate_size": 64, "initializer_range": 0.1}
    if qwen:
        processor = hf.Qwen2_5_VLProcessor(
            hf.Qwen2VLImageProcessorPil(), tokenizer, hf.Qwen2VLVideoProcessor(), template
        )
        quarter = text["hidden_size"] // text["num_attention_heads"] // 8
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [quarter, quarter, 2 * quarter]}
        tower |= {
            "depth": 1,
            "num_heads": 2,
            "out_hidden_size": text["hidden_size"],
            "fullatt_block_indexes": [0],
        } | sizes
        markers = dict(zip(("video_token_id", "vision_start_token_id", "vision_end_token_id"), others, strict=True))
        config = hf.Qwen2_5_VLConfig(
            text_config=text | {"rope_parameters": rope}, vision_config=tower, image_token_id=image, **markers
        )
    else:
        processor = hf.Idefics3Processor(
            hf.models.idefics3.Idefics3ImageProcessorPil(max_image_size={"longest_edge": 512}), tokenizer, 16, template
        )
        tower |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 512, "patch_size": 64}
        config = hf.Idefics3Config(
            text_config=text | {"model_type": "llama"},
            vision_config=tower,
            image_token_id=image,
            scale_factor=2,
            pad_token_id=0,
        )
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(Path(folder))


def tiny_policy(model, hardware=None, **overrides):
    """A policy whose adapter is not zero, as after some training."""
    import torch

    from kit.engine.policy import Policy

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
