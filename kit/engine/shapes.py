"""A model's dimensions, without its weights, and what they cost in memory."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from kit.core.errors import KitError
from kit.core.secrets import find_token
from kit.engine.families import ATTENTION, PROJECTIONS, WITH_MAMBA, Tier, family_of

# Four bits a weight, and the twice-quantised scales.
BYTES_AT_4_BITS = 0.516


class Count(NamedTuple):
    """Of a model that was built to be counted, as no formula holds for every family."""

    layers: int
    embeddings: int
    # The adapter's parameters at rank 1.
    adapter: int
    # Of the embeddings, those of the family's large table.
    large_table: int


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
    # Whether its MLPs are mixtures of experts. `intermediate` is then the width that one token passes through.
    experts: bool = False
    quantised: bool = False
    # The parameters of its vision tower, if it has one.
    tower: int = 0
    # The side of a picture's square in pixels, and the tokens that one square becomes.
    tile: tuple[int, int] = (28, 1)
    sliding_window: bool = False
    # Past this length its rotary embedding changes for the whole sequence, so no prefix could be kept.
    rescales_at: int | None = None
    # The layers that do not attend, and the float32 values that they hold for each sequence in place of a KV cache.
    recurrent_layers: int = 0
    state: int = 0
    count: Count | None = None

    @property
    def tier(self) -> Tier:
        tier = family_of(self.family).tier
        return "generic" if tier == "fused" and self.sliding_window else tier

    @property
    def lora_targets(self) -> list[str] | None:
        """None stands for every linear layer. Experts stay frozen, as an adapter of theirs would not merge."""
        return ATTENTION if self.experts else PROJECTIONS if self.tower or self.family in WITH_MAMBA else None

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    @property
    def layer_parameters(self) -> int:
        attention = self.qkv_width + self.heads * self.head_dim
        return self.count.layers if self.count else self.layers * self.hidden * (attention + 3 * self.intermediate)

    @property
    def embedding_parameters(self) -> int:
        return self.count.embeddings if self.count else self.vocabulary * self.hidden * (1 if self.tied else 2)

    @property
    def parameters(self) -> int:
        return self.layer_parameters + self.embedding_parameters + self.tower

    def layer_bytes(self, width: int, four_bit: bool) -> float:
        return self.layer_parameters * (BYTES_AT_4_BITS if four_bit else width)

    def weight_bytes(self, width: int, four_bit: bool) -> float:
        narrow = self.count.large_table if self.count else 0
        return (
            self.layer_bytes(width, four_bit) + (self.embedding_parameters - narrow + self.tower) * width + narrow * 2
        )

    def image_tokens(self, side: int) -> int:
        """For a square picture. A model that cuts it into large tiles is shown a small copy of the whole as well."""
        if fixed := family_of(self.family).picture_tokens:
            return fixed + 2
        pixels, tokens = self.tile
        tiles = math.ceil(side / pixels) ** 2
        return (tiles + (tiles > 1)) * (tokens + 2) if tokens > 1 else tiles + 2

    def adapter_parameters(self, rank: int) -> int:
        sides = 7 * self.hidden + self.qkv_width + self.heads * self.head_dim + 3 * self.intermediate
        return rank * (self.count.adapter if self.count else self.layers * sides)

    def cache_values(self) -> int:
        """Keys and values, for one token."""
        return 2 * (self.layers - self.recurrent_layers) * self.kv_heads * self.head_dim

    def activation_bytes(self, width: int, fused: bool, unsloth: bool) -> float:
        """What one layer keeps of one token for the backward pass. Unsloth recomputes half of the MLP's."""
        heads = self.heads * self.head_dim
        if fused:
            return (2 * self.hidden + self.qkv_width + heads + 2 * self.intermediate) * width
        head_norms = (self.heads + self.kv_heads) * self.head_dim if self.family == "qwen3" else 0
        llamas = 4 * self.hidden + self.qkv_width + 2 * heads + head_norms + (2 if unsloth else 4) * self.intermediate
        return llamas * family_of(self.family).kept_bytes[width == 4]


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


def unquantised(model: str) -> str:
    """The 16-bit original of one of Unsloth's 4-bit repositories, which is what an adapter can be merged into."""
    return model if Path(model).expanduser().is_dir() else re.sub(r"(-unsloth)?-bnb-4bit$", "", model)


def read_shape(model: str) -> Shape:
    model = unquantised(model)
    if model in KNOWN_MODELS:
        return KNOWN_MODELS[model]
    path = config_path(model)
    try:
        return _described(path, path.read_text(encoding="utf-8"))
    except Exception as error:  # A config's validation raises classes of its own.
        raise KitError(
            f"{path} does not describe a decoder language model with attention that the kit can plan ({error!r:.200}). "
            f"Choose a chat model, such as {CPU_MODEL}."
        ) from None


def config_path(model: str) -> Path:
    """The model's config.json: from its folder, from the cache, or else from the Hub."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if (folder / "config.json").is_file():
            return folder / "config.json"
        raise KitError(f"{model} has no config.json. Give the folder of a whole model, not of an adapter or a run.")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    find_token()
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


@cache
def _described(path: Path, config_json: str) -> Shape:
    outer = json.loads(config_json)
    if family_of(outer["model_type"]).tier != "fused":
        return _counted(path, outer)
    # Without importing transformers, which Unsloth must precede.
    return _shape(outer, (outer | outer.get("text_config", {})).get)


def _counted(path: Path, outer: dict[str, Any]) -> Shape:
    """From the model built on the meta device, which takes no memory."""
    import torch
    from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

    config = CONFIG_MAPPING[outer["model_type"]].from_json_file(path)
    text = config.get_text_config()
    shape = _shape(outer, lambda name: vars(text).get(text.attribute_map.get(name, name)))
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if shape.tower else AutoModelForCausalLM).from_config(config)
    language, head = model.get_decoder(), model.get_output_embeddings()
    tables = {own.weight for own in language.modules() if isinstance(own, torch.nn.Embedding)} | {head.weight}
    layers, embeddings = (sum(own.numel() for own in group) for group in ({*language.parameters()} - tables, tables))
    targets = tuple(f"{name}.weight" for name in shape.lora_targets or [""])
    matrices = [own for name, own in language.named_parameters() if own.dim() == 2 and name.endswith(targets)]
    family = family_of(shape.family)
    large_table = sum(own.weight.numel() for own in _modules(language, family.large_table))
    count = Count(layers, embeddings, sum(sum(own.shape) for own in {*matrices} - tables), large_table)
    # LFM2's MLPs are narrower than its config says, and some of Gemma 4's wider.
    widths = [] if shape.experts else [own.in_features for own in _modules(language, "down_proj", "w2")]
    recurrent = len(_modules(language, family.recurrent))
    state = [vars(text).get(f"linear_{name}", 0) for name in ("num_value_heads", "key_head_dim", "value_head_dim")]
    return replace(
        shape,
        count=count,
        tower=shape.tower and model.num_parameters() - layers - embeddings,
        intermediate=sum(widths) // shape.layers or shape.intermediate,
        recurrent_layers=recurrent,
        state=recurrent * math.prod(state),
    )


def _modules(model: Any, *names: str) -> list[Any]:
    """The outermost ones of those names."""
    return [m for name, own in model.named_children() for m in ([own] if name in names else _modules(own, *names))]


def _shape(outer: dict[str, Any], get: Callable[[str], Any]) -> Shape:
    """`get` reads the language model's config."""
    hidden, heads, active = int(get("hidden_size")), get("num_attention_heads"), get("num_experts_per_tok")
    experts = bool(get("num_experts") or get("num_local_experts") or get("n_routed_experts"))
    intermediate = (experts and get("moe_intermediate_size")) or get("intermediate_size") or 8 * hidden // 3
    window = get("use_sliding_window") is not False and get("sliding_window")
    rope = get("rope_parameters") or {}
    return Shape(
        family=outer["model_type"],
        hidden=hidden,
        intermediate=intermediate * (active if experts and active else 1),
        layers=int(get("num_hidden_layers") or len(get("layers_block_type"))),
        heads=int(heads),
        kv_heads=get("num_key_value_heads") or heads,
        head_dim=get("head_dim") or hidden // heads,
        vocabulary=int(get("vocab_size")),
        tied=bool(get("tie_word_embeddings")),
        experts=experts,
        quantised="quantization_config" in outer,
        sliding_window=bool(window) and window < (get("max_position_embeddings") or math.inf),
        rescales_at=rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None,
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
