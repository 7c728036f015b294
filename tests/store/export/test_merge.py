import json
import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import transformers
from huggingface_hub import constants
from peft import LoraConfig, get_peft_model
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from kit.core.errors import KitError
from kit.store.export import merge as merging
from kit.store.export.merge import merge
from tests.fake_hub import Repo, fake_hub_fixture  # noqa: F401

PROBE = [1, 5, 9, 4, 17, 8, 30, 11]
TEMPLATE = "{% for m in messages %}{{ m.content }} <end>{% endfor %}"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 40, "num_key_value_heads": 2, "initializer_range": 0.1}


def llama(**changes):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT | changes))


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=40, bos_token_id=1, eos_token_id=2)
    return transformers.GPT2LMHeadModel(config)


def llava():
    vision = transformers.CLIPVisionConfig(**SIZES, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(vision_config=vision, text_config=llama().config, image_token_index=39)
    return transformers.LlavaForConditionalGeneration(config)


def smolvlm():
    vision = {**SIZES, "image_size": 8, "patch_size": 4}
    config = transformers.Idefics3Config(vision_config=vision, text_config=llama().config, image_token_id=39)
    return transformers.Idefics3ForConditionalGeneration(config)


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(["?", "<end>", *map(str, range(38))])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def train(folder, build=llama, dtype=torch.bfloat16, shard="1GB", strength=0.1, **lora):
    """Save a base and an adapter with random weights, and keep the logits of the two together."""
    torch.manual_seed(0)
    model = build().to(dtype)
    model.save_pretrained(folder / "base", max_shard_size=shard)
    kind = type(model)
    model = kind.from_pretrained(folder / "base", dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(**{"r": 4, "target_modules": "all-linear", "lora_dropout": 0.5} | lora))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=strength)
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    save_tokenizer(folder / "adapter")

    trained = logits(model.eval())

    def run(out="out", **changes):
        options = {"base": str(folder / "base"), "revision": None, "probe": PROBE, "trained_logprobs": scores(trained)}
        return merge(folder / "adapter", folder / out, **options | changes)

    return SimpleNamespace(merge=run, logits=trained, kind=kind)


def scores(logits):
    return logits[:-1].log_softmax(-1)[range(len(PROBE) - 1), PROBE[1:]].tolist()


def logits(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor([PROBE])).logits[0]


def assert_merged(trained, folder):
    report = trained.merge()
    merged = logits(trained.kind.from_pretrained(folder / "out", dtype=torch.float32))
    assert (merged - trained.logits).norm() / trained.logits.norm() < 0.02 < report["adapter_effect"] / 5
    actual, expected = (values - values.mean(-1, keepdim=True) for values in (merged, trained.logits))
    assert report["logit_error"] == pytest.approx(
        float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()), rel=0.01
    )
    return report


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True},
        {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {"layers.1.mlp.down_proj": 32}},
        {"build": lambda: llama(tie_word_embeddings=True)},
        {"target_modules": ["lm_head", "v_proj"]},
        {"build": llava},
        {"build": smolvlm},
    ],
    ids=["rslora", "patterns", "tied embeddings", "untied head", "renamed keys", "reads its own device"],
)
def test_the_merged_model_gives_the_adapters_logits(tmp_path, options):
    assert_merged(train(tmp_path, **options), tmp_path)


@pytest.mark.parametrize(("dtype", "strength"), [(torch.bfloat16, 1e-4), (torch.float16, 1e-5)])
def test_training_that_is_finer_than_the_weights_survives_their_rounding(tmp_path, dtype, strength):
    trained = train(tmp_path, lambda: llama(hidden_size=256, intermediate_size=512), dtype, strength=strength)
    trained.merge()
    base, merged = (load_file(tmp_path / name / "model.safetensors") for name in ("base", "out"))
    lora, name = load_file(tmp_path / "adapter/adapter_model.safetensors"), "model.layers.0.mlp.up_proj"
    wanted = 2 * lora[f"base_model.model.{name}.lora_B.weight"] @ lora[f"base_model.model.{name}.lora_A.weight"]
    made = merged[f"{name}.weight"].float() - base[f"{name}.weight"].float()
    assert (made * wanted).sum() / wanted.square().sum() == pytest.approx(1, abs=0.1)
    assert torch.equal(merged["lm_head.weight"], base["lm_head.weight"])
    trained.merge(out="again")
    assert (tmp_path / "again/model.safetensors").read_bytes() == (tmp_path / "out/model.safetensors").read_bytes()


def test_transposed_weights_stored_without_the_models_prefix(tmp_path):
    trained = train(tmp_path, gpt2, fan_in_fan_out=True)
    file = tmp_path / "base/model.safetensors"
    save_file({key.removeprefix("transformer."): value.clone() for key, value in load_file(file).items()}, file)
    assert_merged(trained, tmp_path)


@pytest.mark.parametrize(
    ("stored", "written"), [("float16", "float16"), ("bfloat16", "bfloat16"), ("float32", "bfloat16")]
)
def test_shards_are_written_in_16_bits(tmp_path, monkeypatch, stored, written):
    monkeypatch.setattr(merging, "SHARD_BYTES", 10_000)
    report = assert_merged(train(tmp_path, dtype=getattr(torch, stored), shard="20KB"), tmp_path)
    shards = [load_file(path) for path in (tmp_path / "out").glob("*.safetensors")]
    assert len(shards) > 3
    assert {tensor.dtype for shard in shards for tensor in shard.values()} == {getattr(torch, written)}
    assert report["dtype"] == json.loads((tmp_path / "out/config.json").read_text())["dtype"] == written


def test_the_chat_template_and_every_end_token_are_kept(tmp_path):
    trained = train(tmp_path)
    edit(tmp_path / "base/generation_config.json", eos_token_id=[7, 8])
    (tmp_path / "adapter/generation_config.json").write_text('{"eos_token_id": 9}')
    trained.merge()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [1, 9, 7, 8, 2]
    assert not list((tmp_path / "out").glob("adapter*"))


def test_drift_from_the_model_in_training_is_reported(tmp_path):
    trained = train(tmp_path)
    shifted = torch.tensor(scores(trained.logits)) + torch.tensor([0.1, -0.1] * 3 + [0.1])
    assert trained.merge(trained_logprobs=shifted.tolist())["logprob_drift"] == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize("in_4bit", [False, True])
def test_a_merge_into_other_weights_than_were_trained_on_fails(tmp_path, in_4bit):
    trained = train(tmp_path)
    llama(initializer_range=0.5).bfloat16().save_pretrained(tmp_path / "base")
    with pytest.raises(KitError, match="nats a token from the model that was trained"):
        trained.merge(trained_in_4bit=in_4bit)
    assert names(tmp_path) == ["adapter", "base"]


def test_a_merge_says_how_far_it_is(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(merging, "SHARD_BYTES", 20_000)
    train(tmp_path).merge()
    said = re.findall(r"Merging, (\d) of 3(?:: writing file (\d of \d))?", capsys.readouterr().err)
    assert said == [("1", ""), ("2", "1 of 3"), ("2", "2 of 3"), ("2", "3 of 3"), ("3", "")]


@pytest.mark.parametrize(("limit", "kept"), [(0.0, True), (9.0, False)])
def test_a_4_bit_adapter_that_does_not_carry_over_keeps_its_bases_rounding(tmp_path, monkeypatch, limit, kept):
    from peft import PeftModel
    from transformers import BitsAndBytesConfig

    trained = train(tmp_path, lambda: llama(hidden_size=64, intermediate_size=128, initializer_range=0.2))
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    base = trained.kind.from_pretrained(tmp_path / "base", quantization_config=nf4, device_map="cpu", dtype="float32")
    # With gradients on, bitsandbytes computes as it does in training, and not with its CPU inference kernel.
    in_training = PeftModel.from_pretrained(base, tmp_path / "adapter")(torch.tensor([PROBE])).logits[0].detach()
    monkeypatch.setattr("kit.store.export.merge.MOST_DRIFT", limit)
    monkeypatch.setattr(merging, "FAILING_DRIFT", max(limit, 0.5))
    figures = trained.merge(trained_logprobs=scores(in_training), trained_in_4bit=True)
    assert figures["kept_rounding"] == kept
    assert figures["base_drift"] > 0.05
    assert (figures["logprob_drift"] < figures["base_drift"] / 4) == kept


def test_an_adapter_lost_in_rounding_is_reported(tmp_path, capsys):
    train(tmp_path, strength=1e-5).merge()
    assert "keeps little of the training" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"build": lambda: llama(tie_word_embeddings=True), "target_modules": ["lm_head"]}, "tied to the embeddings"),
        ({"use_dora": True}, "lora_magnitude_vector"),
        ({"modules_to_save": ["norm"]}, "not a linear layer's"),
        ({"strength": float("inf")}, "NaN or infinity"),
    ],
)
def test_an_adapter_that_cannot_be_summed_is_refused(tmp_path, options, message):
    with pytest.raises(KitError, match=message):
        train(tmp_path, **options).merge()
    assert names(tmp_path) == ["adapter", "base"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: edit(p / "base/config.json", quantization_config={"load_in_4bit": True}), "is quantised"),
        (lambda p: llama(num_hidden_layers=1).save_pretrained(p / "base"), "no such layer"),
        (lambda p: edit(p / "adapter/adapter_config.json", target_modules=".*(proj|head)"), "differ in lm_head"),
        (lambda p: llama(hidden_size=16).save_pretrained(p / "base"), "has the shape"),
        (lambda p: edit(p / "adapter/adapter_config.json", target_modules=["q_proj"]), "differ in"),
        (lambda p: os.truncate(p / "base/model.safetensors", 5000), "is damaged"),
        (lambda p: (p / "base/model.safetensors").unlink(), "lacks config.json or"),
        (lambda p: shutil.rmtree(p / "base"), "not a folder"),
        (lambda p: (p / "adapter/adapter_config.json").unlink(), "no whole adapter"),
        (lambda p: (p / "adapter/tokenizer_config.json").unlink(), "no tokenizer"),
    ],
)
def test_bad_input_is_refused(tmp_path, spoil, message):
    trained = train(tmp_path)
    spoil(tmp_path)
    with pytest.raises(KitError, match=message):
        trained.merge()
    assert set(names(tmp_path)) <= {"adapter", "base"}


def test_only_an_earlier_merge_is_replaced(tmp_path):
    trained = train(tmp_path)
    with pytest.raises(KitError, match="which no merge wrote"):
        trained.merge(out="base")
    (tmp_path / ".out.partial").mkdir()
    assert trained.merge() == trained.merge()
    assert names(tmp_path) == ["adapter", "base", "out"]
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(KitError, match=r"holds notes\.txt"):
        trained.merge()


def full_disk(*_, **__):
    raise SafetensorError("No space left on device")


def negated(tensors, *args, **options):
    save_file({key: -value if "q_proj" in key else value for key, value in tensors.items()}, *args, **options)


@pytest.mark.parametrize(
    ("target", "fault", "message"),
    [
        ("shutil.disk_usage", lambda _: SimpleNamespace(free=1000), "GB free"),
        ("kit.store.export.merge.save_file", full_disk, "No space left"),
        ("kit.store.export.merge.save_file", negated, "off the adapter's"),
    ],
)
def test_a_failed_merge_leaves_the_earlier_one(tmp_path, monkeypatch, target, fault, message):
    trained = train(tmp_path)
    trained.merge()
    before = (tmp_path / "out/model.safetensors").read_bytes()
    monkeypatch.setattr(target, fault)
    with pytest.raises(KitError, match=message):
        trained.merge()
    assert (tmp_path / "out/model.safetensors").read_bytes() == before
    assert names(tmp_path) == ["adapter", "base", "out"]


def test_a_hub_base_is_fetched_sparingly_and_once(tmp_path, fake_hub, monkeypatch):
    trained = train(tmp_path, shard="20KB")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    needed = {path.name: path.read_bytes() for path in (tmp_path / "base").iterdir()}
    repo = fake_hub.repos["you/base"] = Repo(
        files=needed | {"consolidated.safetensors": b"x", "onnx/config.json": b"x"}
    )
    first = trained.merge(base="you/base", revision=repo.sha)
    assert set(fake_hub.served) == set(needed)
    fake_hub.requests.clear()
    assert trained.merge(base="you/base", revision=repo.sha) == first
    assert not fake_hub.requests
    with pytest.raises(KitError, match="could not be downloaded"):
        trained.merge(base="you/absent")


def save_large_base(model, folder):
    """One file of random weights, written by hand so that they are never all in memory."""
    model.config.save_pretrained(folder)
    header, end = {}, 0
    for key, weight in model.state_dict().items():
        header[key] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    text = json.dumps(header).encode().ljust(2**16)
    noise = (0.02 * torch.randn(2**22 + 1)).bfloat16().view(torch.uint8).numpy()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, len(noise)):
            file.write(noise[: end - start])
    return end


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_a_checkpoint_larger_than_the_memory_bound_is_merged_within_it(tmp_path):
    # Qwen3-8B with a third of its layers. The peak is set by the largest tensor, which is the same.
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(
            transformers.Qwen3Config(**shape, vocab_size=151936, num_hidden_layers=12)
        )
    try:
        size = save_large_base(model, tmp_path / "base")
        model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
        weights = {key: 0.02 * torch.randn(value.shape) for key, value in model.state_dict().items() if "lora_" in key}
        model.save_pretrained(tmp_path / "adapter", state_dict=weights, save_embedding_layers=False)
        save_tokenizer(tmp_path / "adapter")
        code = (
            "from pathlib import Path; from kit.store.export import merge as m; merge, m.FAILING_DRIFT = m.merge, 99;"
            f"root = Path({str(tmp_path)!r});"
            "merge(root / 'adapter', root / 'out', base=str(root / 'base'), revision=None, "
            "probe=list(range(32)) * 4, trained_logprobs=[0.0] * 127);"
            "print(Path('/proc/self/status').read_text())"
        )
        status = subprocess.check_output([sys.executable, "-c", code], text=True)
        peak = 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])
        print(f"{size / 1e9:.1f} GB merged with a peak of {peak / 1e9:.2f} GB")
        assert peak < 6e9 < size
    finally:
        shutil.rmtree(tmp_path)
