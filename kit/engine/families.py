"""What the kit knows of each family of models, by its `model_type`. Planner, loader and decoders all read it here."""

from typing import Literal, NamedTuple

# "fused" is the kit's own forward and backward pass, "generic" the model's own layers over the kit's prefix tree,
# and "reference" the model's own forward pass and `generate`.
Tier = Literal["fused", "generic", "reference"]

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
PROJECTIONS = [*ATTENTION, "gate_proj", "up_proj", "down_proj"]


class Family(NamedTuple):
    tier: Tier = "reference"
    overflows_float16: bool = False
    # The name of the module that some layers have in place of attention.
    recurrent: str = ""
    # What its own layers keep for the backward pass, as a multiple of Llama's. Counted on small models;
    # Qwen3.5's is fitted to the peak of a 4B shape.
    activations: float = 1.0


_KINDS = {
    ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite"): Family("fused"),
    ("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl"): Family("fused"),
    ("phi", "phi3", "ministral", "ministral3", "mistral3", "qwen3_vl"): Family("generic", activations=1.1),
    ("mixtral", "olmoe"): Family("generic", activations=1.4),
    ("qwen3_moe",): Family("generic", overflows_float16=True, activations=1.4),
    ("gemma3", "gemma3_text"): Family("generic", overflows_float16=True, activations=1.5),
    ("gemma4", "gemma4_text"): Family("generic", overflows_float16=True, activations=1.7),
    ("qwen3_5", "qwen3_5_text"): Family("generic", overflows_float16=True, recurrent="linear_attn", activations=3.1),
    ("lfm2",): Family("generic", recurrent="conv", activations=1.1),
}
FAMILIES = {name: family for names, family in _KINDS.items() for name in names}


def family_of(model_type: str) -> Family:
    overflows = model_type.startswith(("gemma", "gpt_oss", "glm4_moe", "qwen3_5"))
    return FAMILIES.get(model_type, Family(overflows_float16=overflows))
