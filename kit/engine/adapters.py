"""Reading a saved LoRA adapter, the kit's or another trainer's, into the kit's own layout."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.core.errors import KitError
from kit.core.secrets import find_token

if TYPE_CHECKING:
    import torch

# The kit's lora_alpha is always this many times the rank.
SCALE = 2
_UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "modules_to_save", "lora_bias")
_IN_A_LAYER = re.compile(r"\.(?:layers|h)\.\d+\..*")


def adapter_config(adapter: str) -> dict[str, Any]:
    path = _file(adapter, "adapter_config.json")
    try:
        config = json.loads(path.read_text(encoding="utf-8"))
        kind = config["peft_type"]
    except (ValueError, KeyError, TypeError):
        raise KitError(f"The adapter_config.json of {adapter} is damaged. Restore it from a copy.") from None
    if odd := next(filter(config.get, _UNSUPPORTED), None) if kind == "LORA" else kind:
        raise KitError(f"The adapter {adapter} uses {odd}, and the kit trains plain LoRA. {_MERGE}")
    return config


def adapter_weights(adapter: str, like: Mapping[str, "torch.Tensor"]) -> dict[str, "torch.Tensor"]:
    """Weights with the names of `like` that give the adapter's function. A projection that it lacks adds nothing."""
    from safetensors.torch import load_file

    config = adapter_config(adapter)
    scale = config["lora_alpha"] / (math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]) / SCALE
    ours = {_place(name): name for name in like}
    weights = {name: weight * 0 if ".lora_B." in name else weight for name, weight in like.items()}
    for saved_name, weight in load_file(_file(adapter, "adapter_model.safetensors")).items():
        name = ours.get(_place(saved_name))
        if name is None:
            raise KitError(f"The adapter {adapter} changes {saved_name}, which the kit keeps frozen. {_MERGE}")
        if weight.shape != like[name].shape:
            raise KitError(
                f"The adapter {adapter} does not fit this model at rank {min(like[name].shape)}: it is of rank "
                f"{config['r']}, for {config.get('base_model_name_or_path')}. Leave model and lora_rank to it."
            )
        weights[name] = weight.float() * scale if ".lora_B." in name else weight.float()
    return weights


_MERGE = "Merge it into its base with peft, and give the result as the model."


def _place(name: str) -> str:
    # What comes before the layers differs between versions of transformers.
    name = name.replace(".default.", ".")
    found = _IN_A_LAYER.search(name)
    return found[0] if found and not re.search(r"vis(ion|ual)", name) else name


def _file(adapter: str, name: str) -> Path:
    folder = Path(adapter).expanduser()
    for path in (folder / name, folder / "adapter" / name):
        if path.is_file():
            return path
    from huggingface_hub import errors, hf_hub_download

    try:
        if not folder.exists():
            find_token()
            return Path(hf_hub_download(adapter, name))
    except (OSError, errors.HFValidationError, errors.EntryNotFoundError):
        pass
    raise KitError(f"{adapter} has no {name}. Give the folder or the Hub id of a LoRA adapter, or a run folder.")
