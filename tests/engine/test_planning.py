import json

import pytest
import transformers

import kit
from kit.core.hardware import platform
from kit.engine.memory import weight_bytes
from kit.engine.shapes import CPU_MODEL, KNOWN_MODELS, read_shape

T4 = kit.Hardware(name="Tesla T4", vram_gib=14.7, capability=(7, 5))
A100 = kit.Hardware(name="A100", vram_gib=39.5, capability=(8, 0))
SIZES = {
    "3B": ("qwen2", 2048, 11008, 36, 16, 2, 151936, True),
    "8B": ("llama", 4096, 14336, 32, 32, 8, 128256, False),
    "14B": ("qwen2", 5120, 13824, 48, 40, 8, 152064, False),
    "70B": ("llama", 8192, 28672, 80, 64, 8, 128256, False),
    "gemma": ("gemma2", 2304, 9216, 26, 8, 4, 256000, True),
}
KEYS = "model_type hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"


@pytest.fixture
def model(tmp_path):
    """A folder with a config.json and no weights."""

    def write(size, **more):
        config = dict(zip([*KEYS.split(), "tie_word_embeddings"], SIZES[size], strict=True))
        (tmp_path / "config.json").write_text(json.dumps(config | more))
        return tmp_path

    return write


@pytest.mark.parametrize(
    ("size", "hardware", "four_bit", "dtype"),
    [
        ("3B", T4, False, "float16"),
        ("8B", T4, True, "float16"),
        ("14B", T4, True, "float16"),
        ("8B", A100, False, "bfloat16"),
        ("gemma", A100, False, "bfloat16"),
        ("3B", kit.Hardware("CPU"), False, "float32"),
    ],
)
def test_16_bit_where_it_fits_and_4_bit_where_it_must(model, size, hardware, four_bit, dtype):
    plan = kit.plan(model(size), hardware=hardware)
    assert (plan.load_in_4bit, plan.dtype) == (four_bit, dtype)
    assert 0 < plan.estimated_gib < (hardware.vram_gib or 99)
    assert plan.batch_size * plan.accumulation == plan.group_size * plan.prompts_per_step
    assert dtype in str(plan)


def test_gemma_never_runs_in_float16(model):
    assert kit.plan(model("gemma"), T4).dtype == "float32"


def test_a_model_that_cannot_fit_is_refused_with_one_that_would(model):
    with pytest.raises(kit.KitError, match=r"needs at least .* Qwen/Qwen2.5-7B-Instruct would fit"):
        kit.plan(model("70B"), T4)


def test_the_default_model_suits_the_hardware():
    small = kit.Hardware("RTX 2060", 5.5, (7, 5))
    chosen = [kit.plan(hardware=own, task=kit.tasks.ad_review()) for own in (A100, T4, small, kit.Hardware("CPU"))]
    assert [plan.model.split("/")[1].split("-")[1] for plan in chosen] == ["7B", "3B", "1.5B", "135M"]
    assert chosen[1].model == "HuggingFaceTB/SmolLM3-3B"
    assert [plan.preset for plan in chosen] == ["standard"] * 3 + ["small"]


def test_long_replies_bring_checkpointing_before_a_refusal(model):
    task = kit.Task([{"prompt": "q"}], lambda completion: 0.0, max_new_tokens=6000)
    plan = kit.plan(model("8B"), T4, task)
    assert (plan.gradient_checkpointing, plan.batch_size, plan.keep_cache) == (True, 2, False)


def test_anything_can_be_overridden_and_the_kit_does_the_arithmetic(model):
    plan = kit.plan(model("3B"), T4, load_in_4bit=True, lora_rank=64, group_size=6, batch_size=5)
    assert (plan.load_in_4bit, plan.lora_rank, plan.prompts_per_step, plan.accumulation) == (True, 64, 20, 24)
    assert "LoRA rank 64: as you asked" in str(plan)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: kit.plan(model("3B"), kit.Hardware("Tesla P100", 16, (6, 0))), "GPU T4 x2"),
        (lambda model: kit.plan(model("3B", quantization_config={}), T4), "already quantised"),
        (lambda model: kit.plan(model("8B"), T4, load_in_4bit=False), "leave load_in_4bit to the plan"),
        (lambda model: kit.plan(model("3B"), T4, dtype="fp16"), "dtype must be one of"),
        (lambda model: kit.plan(model("3B", hidden_size=None), T4), "does not describe"),
        (lambda model: kit.plan(model("3B").parent, T4), "no config.json"),
        (lambda model: kit.plan("./no/such/folder", T4), "is no folder"),
    ],
)
def test_refusals_name_their_cause(model, call, cause):
    with pytest.raises(kit.KitError, match=cause):
        call(model)


def test_kaggle_is_not_taken_for_colab(monkeypatch):
    monkeypatch.setenv("COLAB_RELEASE_TAG", "1")
    assert platform() == "colab"
    monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
    assert platform() == "kaggle"


def questions(system="", **options):
    rows = [
        {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": f"{n}?"}]} for n in range(900)
    ]
    return kit.Task(rows, lambda completion: 0.0, test=300, **options)


def test_a_t4s_cache_holds_a_wave_of_the_evaluation_and_as_much_of_a_longer_one_as_fits():
    short, long = (kit.plan(None, T4, questions(max_new_tokens=n), prompts_per_step=16) for n in (200, 1500))
    assert 256 * 200 < short.cache_tokens < long.cache_tokens < 128 * 1500
    assert not long.gradient_checkpointing
    assert not long.load_in_4bit
    assert 11 < long.estimated_gib < 13.2


def test_a_system_prompt_is_counted_once_in_the_cache_and_in_a_pack():
    plan = kit.plan(None, T4, questions("label " * 400, max_new_tokens=8), prompts_per_step=16)
    assert plan.cache_tokens < 256 * 200
    assert plan.batch_size >= 32


def test_a_plan_counts_a_gemma_4s_real_parameters(tmp_path):
    text = {"hidden_size": 1536, "intermediate_size": 6144, "num_hidden_layers": 35, "num_attention_heads": 8}
    text |= {"num_key_value_heads": 1, "num_kv_shared_layers": 20, "use_double_wide_mlp": True}
    config = {"model_type": "gemma4", "text_config": text, "vision_config": {"patch_size": 16}, "audio_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert read_shape(str(tmp_path)).parameters == pytest.approx(5.1e9, rel=0.02)
    plan = kit.plan(tmp_path, T4, questions(max_new_tokens=16))
    assert (plan.load_in_4bit, plan.dtype, plan.unsloth, plan.fast_path) == (True, "float32", False, True)
    assert plan.estimated_gib > 11
    asked = {"unsloth": True, "load_in_4bit": True, "batch_size": 1}
    assert kit.plan(tmp_path, T4, questions(max_new_tokens=16), **asked).estimated_gib < 10
    # The large table in bfloat16, the other in float32, and the layers in 4 bits.
    assert weight_bytes(plan, read_shape(plan.model)) / 2**30 == pytest.approx(4.4 + 1.5 + 0.9, abs=0.1)
    # Unsloth would hold both in float16.
    mixed = kit.plan(tmp_path, T4, questions(max_new_tokens=16), unsloth=True, load_in_4bit=True)
    assert weight_bytes(mixed, read_shape(plan.model)) / 2**30 == pytest.approx(4.4 + 0.75 + 0.9, abs=0.1)
    assert "8.6 GiB of 16-bit weights" in str(kit.plan(tmp_path, T4, questions(max_new_tokens=16), unsloth=True))


@pytest.mark.parametrize("asked", [{}, {"load_in_4bit": True}, {"unsloth": True}])
def test_gpt_oss_is_in_4_bit_only_where_its_experts_would_not_overflow(tmp_path, asked):
    transformers.GptOssConfig(num_hidden_layers=24, num_local_experts=32).save_pretrained(tmp_path)
    assert kit.plan(tmp_path, kit.Hardware("L4", 22, (8, 9)), **asked).load_in_4bit
    assert "Unsloth: " in str(kit.plan(tmp_path, kit.Hardware("L4", 22, (8, 9)), **asked))
    for hardware, dtype in [(kit.Hardware("V100", 32, (7, 0)), None), (A100, "float16"), (A100, "float32")]:
        with pytest.raises(kit.KitError, match="overflow without bfloat16"):
            kit.plan(tmp_path, hardware, dtype=dtype, **asked)


def test_a_refusal_names_the_limit_and_who_quantises_experts(tmp_path):
    transformers.OlmoeConfig().save_pretrained(tmp_path)
    with pytest.raises(kit.KitError, match=r"may take 13\.1 on Tesla T4.* Only Unsloth quantises"):
        kit.plan(tmp_path, T4, unsloth=False)


def test_a_config_that_holds_an_infinity_is_read(tmp_path):
    transformers.FalconH1Config(num_hidden_layers=2).save_pretrained(tmp_path)
    assert "Infinity" in (tmp_path / "config.json").read_text()
    assert "does not cover falcon_h1" in str(kit.plan(tmp_path, A100))


def test_a_multimodal_model_is_planned_for_text_unless_pictures_are_named(tmp_path):
    transformers.Gemma3Config().save_pretrained(tmp_path)
    text, seeing = kit.plan(tmp_path, A100), kit.plan(tmp_path, A100, image_side=1024)
    assert (text.image_side, text.fast_path, seeing.fast_path) == (0, True, False)
    assert "pictures of up to 258 tokens" in str(seeing)


def test_a_longer_max_tokens_is_planned_for(model):
    assert kit.plan(model("3B"), A100, max_tokens=8192).pack_tokens >= 8192


def test_the_slow_path_is_as_you_asked_only_if_you_asked_for_it(model):
    assert "reference path: the fast one does not cover gemma2" in str(kit.plan(model("gemma"), A100, fast_path=True))
    assert "reference path: as you asked" in str(kit.plan(model("3B"), A100, fast_path=False))


@pytest.mark.parametrize("suffix", ["-bnb-4bit", "-unsloth-bnb-4bit"])
def test_a_prequantised_name_means_its_original_in_4_bit(monkeypatch, suffix):
    monkeypatch.setitem(KNOWN_MODELS, "unsloth/Tiny", KNOWN_MODELS[CPU_MODEL])
    on_gpu, on_cpu = (kit.plan(f"unsloth/Tiny{suffix}", hardware) for hardware in (T4, kit.Hardware("CPU")))
    assert (on_gpu.model, on_gpu.load_in_4bit) == ("unsloth/Tiny", True)
    assert (on_cpu.model, on_cpu.load_in_4bit) == ("unsloth/Tiny", False)


@pytest.mark.parametrize(("tokens", "groups"), [(16, 32), (256, 16), (1000, 8)])
def test_a_gpu_samples_the_wider_the_shorter_the_completions_are(tokens, groups):
    assert kit.plan(None, T4, questions(max_new_tokens=tokens)).prompts_per_step == groups
    assert kit.plan(None, kit.Hardware("CPU"), questions(max_new_tokens=tokens)).prompts_per_step == 4


@pytest.mark.parametrize("layers", [18, 60])
def test_only_a_gpu_that_waits_for_launches_checkpoints_what_would_fit(model, layers):
    h100 = kit.Hardware("H100", 79, (9, 0))
    task = kit.Task(
        [{"prompt": f"{n}?"} for n in range(9)],
        env=object,
        max_turns=1,
        prompt_tokens=96,
        max_new_tokens=256,
        test=0,
        dev=0,
    )
    small = model("3B", num_hidden_layers=layers)
    fast, slower = (kit.plan(small, hardware, task) for hardware in (h100, A100))
    assert (fast.gradient_checkpointing, slower.gradient_checkpointing) == (True, False)
    assert fast.batch_size == 4 * slower.batch_size
    assert fast.estimated_gib < slower.estimated_gib
    assert "long packs are faster" in str(fast)
    assert not kit.plan(small, h100, task, gradient_checkpointing=False).gradient_checkpointing
    assert not kit.plan(model("14B"), h100, task).gradient_checkpointing
