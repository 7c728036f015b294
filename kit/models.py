"""Loading a model with a fresh LoRA adapter: through Unsloth on a GPU, through transformers and peft elsewhere."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any

import torch

from kit.errors import KitError, say
from kit.planning import Plan
from kit.shapes import config_path

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def revision_of(model: str) -> str | None:
    """The commit of a Hub model, so that the adapter is later merged into the very weights it was trained on."""
    return None if Path(model).expanduser().is_dir() else config_path(model).parent.name


def import_stack(plan: Plan) -> Any:
    """Import Unsloth where the plan uses it, before transformers as it requires. Returns its loader, or None."""
    for switch in ("HF_HUB_DISABLE_TELEMETRY", "UNSLOTH_DISABLE_STATISTICS"):
        os.environ.setdefault(switch, "1")
    if "huggingface_hub" in sys.modules:
        # It read the switch when it was first imported.
        from huggingface_hub import constants

        constants.HF_HUB_DISABLE_TELEMETRY = os.environ["HF_HUB_DISABLE_TELEMETRY"] != "0"
    if not plan.unsloth:
        return None
    if importlib.util.find_spec("unsloth") is None:
        raise KitError("Unsloth is not installed. Run `pip install unsloth`, or pass unsloth=False to do without.")
    with contextlib.redirect_stdout(sys.stderr):
        from unsloth import FastLanguageModel
    return FastLanguageModel


def load_model(plan: Plan, revision: str | None, seed: int) -> tuple[Any, Any]:
    """The model, whose only trainable weights are a float32 adapter, and its tokenizer."""
    unsloth = import_stack(plan)
    from transformers import AutoTokenizer

    say(f"Loading {plan.model}")
    # The tokenizer is the model's own: Unsloth edits the one that it returns.
    tokenizer = AutoTokenizer.from_pretrained(plan.model, revision=revision)
    if not tokenizer.chat_template:
        raise KitError(f"{plan.model} has no chat template. Choose its instruction-tuned version.")
    with contextlib.redirect_stdout(sys.stderr):
        model = _with_unsloth(unsloth, plan, revision, seed) if unsloth else _with_peft(plan, revision, seed)
    # Unsloth may name a quantised copy of its own as the base.
    model.peft_config["default"].base_model_name_or_path = plan.model
    model.peft_config["default"].revision = revision
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return model, tokenizer


def _with_unsloth(loader: Any, plan: Plan, revision: str | None, seed: int) -> Any:
    # The fast path checkpoints its own layers.
    checkpointing = plan.gradient_checkpointing and not plan.fast_path
    model, _ = loader.from_pretrained(
        plan.model,
        revision=revision,
        max_seq_length=max(4096, 2 * plan.max_tokens),
        dtype=getattr(torch, plan.dtype),
        load_in_4bit=plan.load_in_4bit,
        use_exact_model_name=True,
        use_gradient_checkpointing=checkpointing,
        offload_embedding=False,
        device_map={"": torch.cuda.current_device()},
    )
    return loader.get_peft_model(
        model,
        r=plan.lora_rank,
        lora_alpha=2 * plan.lora_rank,
        target_modules=PROJECTIONS,
        use_gradient_checkpointing=checkpointing,
        random_state=seed,
    )


def _with_peft(plan: Plan, revision: str | None, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, BitsAndBytesConfig

    dtype = getattr(torch, plan.dtype)
    options: dict[str, Any] = {"dtype": dtype, "revision": revision, "device_map": {"": plan.device}}
    if plan.load_in_4bit:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    model = AutoModelForCausalLM.from_pretrained(plan.model, **options)
    if plan.gradient_checkpointing and not plan.fast_path:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.manual_seed(seed)
    lora = LoraConfig(
        r=plan.lora_rank, lora_alpha=2 * plan.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    return get_peft_model(model, lora)
