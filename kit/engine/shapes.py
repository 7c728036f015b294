"""A model's dimensions, from its config.json alone, and what they cost in memory."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kit.core.errors import KitError

# Four bits a weight, and the twice-quantised scales.
BYTES_AT_4_BITS = 0.516


@dataclass(frozen=True)
class Shape:
    family: str
    hidden: int
    intermediate: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    tied: bool
    experts: int = 1
    quantised: bool = False
    # The parameters of its vision tower, if it has one.
    tower: int = 0
    # The side of a picture's square in pixels, and the tokens that one square becomes.
    tile: tuple[int, int] = (28, 1)

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        attention = self.qkv_width + self.heads * self.head_dim
        return self.layers * self.hidden * (attention + 3 * self.intermediate * self.experts)

    @property
    def embedding_parameters(self) -> int:
        return self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.embedding_parameters + self.tower

    def layer_bytes(self, width: int, four_bit: bool) -> float:
        return self.layer_parameters * (BYTES_AT_4_BITS if four_bit else width)

    def weight_bytes(self, width: int, four_bit: bool) -> float:
        return self.layer_bytes(width, four_bit) + (self.embedding_parameters + self.tower) * width

    def image_tokens(self, side: int) -> int:
        """For a square picture. A model that cuts it into large tiles is shown a small copy of the whole as well."""
        pixels, tokens = self.tile
        tiles = math.ceil(side / pixels) ** 2
        return (tiles + (tiles > 1)) * (tokens + 2) if tokens > 1 else tiles + 2

    def adapter_parameters(self, rank: int) -> int:
        sides = 7 * self.hidden + self.qkv_width + self.heads * self.head_dim + 3 * self.intermediate
        return self.layers * rank * sides

    def cache_values(self) -> int:
        """Keys and values, for one token."""
        return 2 * self.layers * self.kv_heads * self.head_dim

    def layer_activations(self, fast_path: bool, unsloth: bool) -> int:
        """What one layer keeps of one token for the backward pass. Unsloth recomputes half of the MLP's."""
        heads = self.heads * self.head_dim
        if fast_path:
            return 2 * self.hidden + self.qkv_width + heads + 2 * self.intermediate
        head_norms = (self.heads + self.kv_heads) * self.head_dim if self.family == "qwen3" else 0
        return 4 * self.hidden + self.qkv_width + 2 * heads + head_norms + (2 if unsloth else 4) * self.intermediate


CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
T4_MODEL = "HuggingFaceTB/SmolLM3-3B"
# Apache-licensed and ungated, largest first. Their shapes are here so that a default needs no network.
DEFAULT_MODELS = {
    "Qwen/Qwen2.5-7B-Instruct": Shape("qwen2", 3584, 18944, 28, 28, 4, 128, 152064, False),
    T4_MODEL: Shape("smollm3", 2048, 11008, 36, 16, 4, 128, 128256, True),
    "Qwen/Qwen2.5-1.5B-Instruct": Shape("qwen2", 1536, 8960, 28, 12, 2, 128, 151936, True),
    "Qwen/Qwen2.5-0.5B-Instruct": Shape("qwen2", 896, 4864, 24, 14, 2, 64, 151936, True),
    CPU_MODEL: Shape("llama", 576, 1536, 30, 9, 3, 64, 49152, True),
}
CPU_VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_VISION_MODELS = {
    "Qwen/Qwen2.5-VL-7B-Instruct": Shape("qwen2_5_vl", 3584, 18944, 28, 28, 4, 128, 152064, False, tower=676_000_000),
    "Qwen/Qwen2-VL-2B-Instruct": Shape("qwen2_vl", 1536, 8960, 28, 12, 2, 128, 151936, True, tower=665_000_000),
    CPU_VISION_MODEL: Shape("idefics3", 576, 1536, 30, 9, 3, 64, 49280, False, tower=93_000_000, tile=(512, 64)),
}
_OTHER_MODELS = {
    "Qwen/Qwen3-4B-Instruct-2507": Shape("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, True),
    "Qwen/Qwen2.5-3B-Instruct": Shape("qwen2", 2048, 11008, 36, 16, 2, 128, 151936, True),
}
KNOWN_MODELS = DEFAULT_MODELS | DEFAULT_VISION_MODELS | _OTHER_MODELS


def located(model: str | Path) -> str:
    """A Hub id as it is; a folder by its whole path, so that a run finds it from another working directory."""
    folder = Path(model).expanduser()
    return str(folder.resolve() if folder.is_dir() else model)


def read_shape(model: str) -> Shape:
    if model in KNOWN_MODELS:
        return KNOWN_MODELS[model]
    path = config_path(model)
    try:
        return _shape(json.loads(path.read_text(encoding="utf-8")))
    except (KeyError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise KitError(
            f"{path} does not describe a decoder language model ({error!r}). Choose a chat model, such as {CPU_MODEL}."
        ) from None


def config_path(model: str) -> Path:
    """The model's config.json: from its folder, from the cache, or else from the Hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if (folder / "config.json").is_file():
            return folder / "config.json"
        raise KitError(f"{model} has no config.json. Give the folder of a whole model, not of an adapter or a run.")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(model, "config.json"))
    except errors.GatedRepoError:
        raise KitError(
            f"{model} is gated. Accept its licence on its Hub page and set HF_TOKEN, or leave the model to the kit."
        ) from None
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError):
        raise KitError(
            f'"{model}" is no folder, and the Hub gave no model of that name. '
            "Check the spelling and the internet connection, and set HF_TOKEN if the model is private."
        ) from None


def _shape(outer: dict[str, Any]) -> Shape:
    config = outer | outer.get("text_config", {})

    def first(*names: str) -> Any:
        return next((config[name] for name in names if config.get(name)), None)

    hidden = first("n_embd", "d_model") or config["hidden_size"]
    heads = first("n_head", "n_heads") or config["num_attention_heads"]
    return Shape(
        family=outer["model_type"],
        hidden=hidden,
        intermediate=first("moe_intermediate_size", "intermediate_size", "ffn_dim") or 8 * hidden // 3,
        layers=first("n_layer", "n_layers") or config["num_hidden_layers"],
        heads=heads,
        kv_heads=first("num_key_value_heads") or heads,
        head_dim=first("head_dim") or hidden // heads,
        vocabulary=config["vocab_size"],
        tied=config.get("tie_word_embeddings", outer["model_type"].startswith(("gemma", "gpt2"))),
        experts=first("num_experts", "num_local_experts", "n_routed_experts") or 1,
        quantised="quantization_config" in outer,
        **_tower(outer, hidden) if outer.get("vision_config") else {},
    )


def _tower(outer: dict[str, Any], text_width: int) -> dict[str, Any]:
    """A config leaves out what is as in its class, so the usual values stand in."""
    config = outer["vision_config"]
    width = config.get("embed_dim") or config.get("hidden_size", 1152)
    layers = config.get("depth") or config.get("num_hidden_layers", 12)
    gated = outer["model_type"] == "qwen2_5_vl"
    layer = width * (4 * width + (2 + gated) * config.get("intermediate_size", 4 * width))
    patch, merge = config.get("patch_size", 14), outer.get("scale_factor") or config.get("spatial_merge_size", 2)
    merged = width * merge**2
    if "scale_factor" in outer or "image_size" in config:
        side = config.get("image_size", 224)
        return {"tower": layers * layer + merged * text_width, "tile": (side, (side // patch // merge) ** 2)}
    return {"tower": layers * layer + merged * (merged + text_width), "tile": (patch * merge, 1)}
