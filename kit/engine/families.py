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


_FUSED, _GENERIC, _GENERIC_32 = Family("fused"), Family("generic"), Family("generic", overflows_float16=True)
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite"), _FUSED),
    **dict.fromkeys(("idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl"), _FUSED),
    **dict.fromkeys(("phi", "phi3", "ministral", "ministral3", "mistral3", "qwen3_vl", "mixtral", "olmoe"), _GENERIC),
    **dict.fromkeys(("gemma3", "gemma3_text", "gemma4", "gemma4_text", "qwen3_moe"), _GENERIC_32),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), Family("generic", overflows_float16=True, recurrent="linear_attn")),
    "lfm2": Family("generic", recurrent="conv"),
}


def family_of(model_type: str) -> Family:
    overflows = model_type.startswith(("gemma", "gpt_oss", "glm4_moe", "qwen3_5"))
    return FAMILIES.get(model_type, Family(overflows_float16=overflows))
