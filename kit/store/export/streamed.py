"""Models that read each weight from disk as they use it, so that one layer is in memory at a time."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.hooks import remove_hook_from_module
from peft import LoraConfig, PeftConfig, inject_adapter_in_model
from peft.tuners import lora
from safetensors import SafetensorError
from safetensors.torch import load_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from kit.core.errors import KitError
from kit.engine.families import family_of

AUTO_CLASSES = (
    (transformers.AutoModelForCausalLM, transformers.MODEL_FOR_CAUSAL_LM_MAPPING),
    (transformers.AutoModelForImageTextToText, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING),
)
NOT_PLAIN = "Use the adapter as it is, or merge it with PEFT's merge_and_unload()."
WRONG_BASE = "Name the model that the adapter was trained on as the base."


def read_adapter(folder: Path) -> tuple[LoraConfig, dict[str, torch.Tensor]]:
    """A plain LoRA adapter's config, and its float32 tensors by their names within the model."""
    try:
        tensors = load_file(folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").stat()  # PEFT would look for a missing one on the Hub.
        config = PeftConfig.from_pretrained(str(folder))
    except (OSError, ValueError, SafetensorError) as error:
        raise KitError(f"{folder} holds no whole adapter ({error}). Pass the adapter folder of a run.") from None
    for key, tensor in tensors.items():
        if not key.endswith((".lora_A.weight", ".lora_B.weight")):
            raise KitError(f"The adapter holds {key}, which is not a linear layer's LoRA matrix. {NOT_PLAIN}")
        if not tensor.isfinite().all():
            raise KitError(f"The adapter's {key} holds NaN or infinity. Train again with a lower learning rate.")
    return config, {key.removeprefix("base_model.model."): tensor.float() for key, tensor in tensors.items()}


def stream(folder: Path, stored: torch.dtype, layers: set[str], scratch: Path) -> Any:
    """Load `folder` with plain transformers, to compute in float32, as the class that has these `layers`."""
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except ValueError as error:
        raise KitError(f"transformers does not know the architecture in {folder}. {NOT_PLAIN}") from error
    # It would warn that the weights are on disk.
    logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)
    absent = layers
    for auto, supported in AUTO_CLASSES:
        if type(config) in supported:
            # In any type but the stored one, loading would convert, and so read in, the whole checkpoint.
            model = auto.from_pretrained(folder, dtype=stored, device_map={"": "disk"}, offload_folder=scratch).float()
            absent = layers - dict(model.named_modules()).keys()
            if not absent:
                _anchor_on_cpu(model)
                if table := family_of(config.model_type).large_table:
                    _hold_embeddings(model.get_decoder(), table)
                return model
    raise KitError(f"The adapter changes {min(absent)}, and the base has no such layer. {WRONG_BASE}")


def attach(model: Any, config: LoraConfig, tensors: dict[str, torch.Tensor]) -> dict[str, lora.Linear]:
    """Put the adapter on a streamed model, and return its layers by name. Every tensor finds its place."""
    tied = {name for pair in model.all_tied_weights_keys.items() for name in pair}
    for name in sorted({key.rsplit(".", 2)[0] for key in tensors}):
        if f"{name}.weight" in tied:
            raise KitError(
                f"The adapter changes {name}, whose weights are tied to the embeddings, so a merge would change both. "
                f"Use the adapter as it is, or train without {name} among the target modules."
            )
    config.init_lora_weights = False
    config.base_model_name_or_path = None
    inject_adapter_in_model(config, model, low_cpu_mem_usage=True)
    layers = {name: module for name, module in model.named_modules() if isinstance(module, lora.Linear)}
    slots = {
        f"{name}.{matrix}.weight": getattr(layer, matrix)["default"]
        for name, layer in layers.items()
        for matrix in ("lora_A", "lora_B")
    }
    if odd := slots.keys() ^ tensors.keys():
        raise KitError(f"The adapter's weights and the layers that its config picks differ in {min(odd)}. {WRONG_BASE}")
    for key, slot in slots.items():
        if slot.weight.shape != tensors[key].shape:
            raise KitError(
                f"The adapter's {key} has the shape {tuple(tensors[key].shape)}, "
                f"and the base needs {tuple(slot.weight.shape)}. {WRONG_BASE}"
            )
        slot.weight = torch.nn.Parameter(tensors[key], requires_grad=False)
    model.eval()  # The new layers have dropout on.
    return layers


def checkpoint_keys(model: Any, keys: list[str]) -> dict[str, str]:
    """Map each parameter's name to the key that transformers reads it from, unless it is fused or split on the way."""
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    parameters = model.state_dict()
    found = {}
    for key in keys:
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if not converted:
            found[name if name in parameters else key] = key
    return found


def _anchor_on_cpu(model: Any) -> None:
    """A model's `.device` is its first parameter's, here "meta", and some (SmolVLM) move their inputs to it."""
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and not list(module.parameters(recurse=False)):
            module.register_parameter("anchor", torch.nn.Parameter(torch.empty(0)))


def _hold_embeddings(decoder: Any, large_table: str) -> None:
    """Gemma 4 reads its embeddings from outside their layer. Its large table stays as it is stored, to fit in RAM."""
    for name, module in decoder.named_children():
        if isinstance(module, torch.nn.Embedding):
            stored = vars(module)["_hf_hook"].weights_map["weight"]
            remove_hook_from_module(module)
            module.weight = torch.nn.Parameter(stored if name == large_table else stored.float(), requires_grad=False)
            module.register_forward_hook(lambda _, __, rows: rows.float())
