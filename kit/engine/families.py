"""What the kit knows of each family of models, by its `model_type`. Planner, loader and decoders all read it here."""

from typing import Literal, NamedTuple

# "fused" is the kit's own forward and backward pass, "generic" the model's own layers over the kit's prefix tree,
# and "reference" the model's own forward pass and `generate`.
Tier = Literal["fused", "generic", "reference"]

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]
# PEFT refuses to adapt their Mamba layers.
WITH_MAMBA = ("falcon_h1", "nemotron_h")


class Family(NamedTuple):
    tier: Tier = "reference"
    overflows_float16: bool = False
    # The bytes that its own layers keep for the backward pass, for each of Llama's activations: in 16 bits, where some
    # are float32 all the same, and in float32. Counted on a few layers of a real width.
    kept_bytes: tuple[float, float] = (2.5, 3.8)
    # The name of the module that some layers have in place of attention, and its share of those bytes.
    recurrent: str = ""
    unshared: float = 0.0
    # The name of an embedding table that is most of the model, and so stays in bfloat16 when the rest is float32.
    large_table: str = ""
    # The most that its processor makes of a picture, where the picture's size does not decide that.
    picture_tokens: int = 0


_KINDS = {
    ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite"): Family("fused"),
    ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl"): Family("fused"),
    ("ministral", "ministral3", "mistral3"): Family("generic"),
    # A GPU's autocast widens its GELU.
    ("phi",): Family("generic", kept_bytes=(3.6, 4.2)),
    ("phi3",): Family("generic", kept_bytes=(2.2, 3.8)),
    ("qwen3_vl",): Family("generic", kept_bytes=(2.8, 4.1)),
    ("mixtral",): Family("generic", kept_bytes=(1.9, 3.2)),
    ("olmoe",): Family("generic", kept_bytes=(2.9, 4.7)),
    ("qwen3_moe",): Family("generic", overflows_float16=True, kept_bytes=(3.1, 4.8)),
    ("gemma3", "gemma3_text"): Family("generic", overflows_float16=True, kept_bytes=(3.0, 4.4), picture_tokens=256),
    ("gemma4", "gemma4_text"): Family(
        "generic",
        overflows_float16=True,
        kept_bytes=(3.0, 4.8),
        large_table="embed_tokens_per_layer",
        picture_tokens=280,
    ),
    ("qwen3_5", "qwen3_5_text"): Family(
        "generic", overflows_float16=True, kept_bytes=(7.0, 9.2), recurrent="linear_attn", unshared=0.67
    ),
    ("lfm2",): Family("generic", kept_bytes=(2.5, 4.3), recurrent="conv", unshared=0.15),
}
FAMILIES = {name: family for names, family in _KINDS.items() for name in names}


def family_of(model_type: str) -> Family:
    overflows = model_type.startswith(("gemma", "gpt_oss", "glm4_moe", "qwen3_5"))
    return FAMILIES.get(model_type, Family(overflows_float16=overflows))
