"""Loading a model with a fresh LoRA adapter: through Unsloth on a GPU, through transformers and peft elsewhere."""

import contextlib
import importlib.util
import math
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_module_registration_hook

from kit.core.errors import KitError, say
from kit.engine.adapters import SCALE
from kit.engine.families import PROJECTIONS, family_of
from kit.engine.plans import Plan
from kit.engine.sampling.templates import NO_TEMPLATE
from kit.engine.shapes import CPU_VISION_MODEL, Shape, config_path, read_shape

# Of a vision-language model, only the language model trains, and only it is quantised.
TOWERS = ("visual", "vision_model", "vision_tower", "audio_tower", "connector", "multi_modal_projector")
UNQUANTISED = ["lm_head", *(f"model.{name}" for name in TOWERS)]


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
    if plan.fast_path:
        # Only the start-up check runs Unsloth's layers then, and compiling them takes half a minute.
        os.environ.setdefault("UNSLOTH_COMPILE_DISABLE", "1")
    with contextlib.redirect_stdout(sys.stderr):
        import unsloth
    return unsloth.FastVisionModel if read_shape(plan.model).tower else unsloth.FastLanguageModel


def load_model(
    plan: Plan, revision: str | None, seed: int, has_template: bool = False, **unsloth_options: Any
) -> tuple[Any, Any]:
    """The model, whose only trainable weights are a float32 adapter, and its tokenizer or processor."""
    unsloth, shape = import_stack(plan), read_shape(plan.model)
    say(f"Loading {plan.model}")
    # The tokenizer is the model's own: Unsloth edits the one that it returns.
    processor = _processor(plan, revision)
    if not (processor.chat_template or has_template):
        raise KitError(f"{plan.model} {NO_TEMPLATE}")
    with contextlib.redirect_stdout(sys.stderr):
        model = (
            _with_unsloth(unsloth, plan, shape, revision, seed, unsloth_options)
            if unsloth
            else _with_peft(plan, shape, revision, seed)
        )
    # Unsloth may name a quantised copy of its own as the base.
    model.peft_config["default"].base_model_name_or_path = plan.model
    model.peft_config["default"].revision = revision
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    _switch_off_dropout(model)
    inner = model.get_base_model().base_model
    if shape.tower and not plan.image_side:
        for name in dict(inner.named_children()).keys() & TOWERS:
            setattr(inner, name, None)
    elif shape.family == "qwen2_5_vl" and plan.dtype == "float16":
        # The tower's last block overflows float16 on some pictures, and the norm after it would make that NaN.
        inner.visual.blocks[-1].register_forward_hook(lambda _, __, output: output.clamp(-64_000, 64_000))
    return model, processor


def _switch_off_dropout(model: Any) -> None:
    """So that the learner scores what was sampled. A rate may be a module, or a number in a layer or in its config."""
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
        for holder in (module, vars(module).get("config") or module):
            for name, value in vars(holder).items():
                if isinstance(value, float) and re.search("drop|jitter", name):
                    vars(holder)[name] = 0.0


def allow_pil_processors() -> None:
    """SmolVLM's Pillow processor needs no torchvision, but transformers 5.17 thinks so, misled by a docstring."""
    if importlib.util.find_spec("torchvision") is None:
        import transformers.models.idefics3.image_processing_pil_idefics3 as module

        for package in ("transformers", "transformers.models.idefics3"):
            sys.modules[package].Idefics3ImageProcessorPil = module.Idefics3ImageProcessorPil  # type: ignore[attr-defined]


def _processor(plan: Plan, revision: str | None) -> Any:
    from transformers import AutoProcessor, AutoTokenizer

    if not plan.image_side:
        return AutoTokenizer.from_pretrained(plan.model, revision=revision)
    allow_pil_processors()
    try:
        processor = AutoProcessor.from_pretrained(plan.model, revision=revision)
    except ImportError as error:
        raise KitError(
            f"The processor of {plan.model} needs a package that is missing, most often the torchvision that matches "
            f"this torch. Install it, or choose {CPU_VISION_MODEL}, which needs none. {str(error).strip()[:200]}"
        ) from None
    processor.tokenizer.chat_template = processor.chat_template = (
        processor.chat_template or processor.tokenizer.chat_template
    )
    # Set on the processor, the size is saved with it, so the exported model sees pictures as it did in training.
    images = processor.image_processor
    if hasattr(images, "max_image_size"):
        tile = images.max_image_size["longest_edge"]
        images.size["longest_edge"] = math.ceil(plan.image_side / tile) * tile
        images.do_image_splitting = plan.image_side > tile
    elif hasattr(images, "merge_size"):
        images.size["longest_edge"] = plan.image_side**2
        if "max_pixels" in vars(images):
            vars(images)["max_pixels"] = plan.image_side**2
    return processor


def _four_bits(plan: Plan, shape: Shape) -> Any:
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=getattr(torch, plan.dtype),
        llm_int8_skip_modules=UNQUANTISED if shape.tower else None,
    )


def _with_unsloth(
    loader: Any, plan: Plan, shape: Shape, revision: str | None, seed: int, options: dict[str, Any]
) -> Any:
    from transformers import AutoConfig

    # Asked for more than the model's own length, Unsloth rescales its rotary embedding, and so trains another model.
    config = AutoConfig.from_pretrained(plan.model, revision=revision).get_text_config()
    longest = min(plan.ample_tokens, getattr(config, "max_position_embeddings", math.inf))
    # The fast path checkpoints its own layers.
    checkpointing = plan.gradient_checkpointing and not plan.fast_path
    model, _ = loader.from_pretrained(
        plan.model,
        revision=revision,
        max_seq_length=longest,
        dtype=getattr(torch, plan.dtype),
        load_in_4bit=plan.load_in_4bit,
        use_exact_model_name=True,
        use_gradient_checkpointing=checkpointing,
        offload_embedding=False,
        device_map={"": torch.cuda.current_device()},
        **options,
        **{"quantization_config": _four_bits(plan, shape)} if shape.tower and plan.load_in_4bit else {},
    )
    # Phi-3 stores some projections side by side.
    fused = sorted({name.rpartition(".")[2] for name, _ in model.named_modules()} & {"qkv_proj", "gate_up_proj"})
    return loader.get_peft_model(
        model,
        r=plan.lora_rank,
        lora_alpha=SCALE * plan.lora_rank,
        use_gradient_checkpointing=checkpointing,
        random_state=seed,
        **{"finetune_vision_layers": False}
        if shape.tower
        else {"target_modules": shape.lora_targets or PROJECTIONS + fused},
    )


def _keep_narrow(table: str, _: Any, name: str, module: Any) -> None:
    """Before its weights are read: in float32 they would not fit in Colab's RAM on their way to the GPU."""
    if name == table and module.weight.dtype == torch.float32:
        module.bfloat16().register_forward_hook(lambda _, __, rows: rows.float())


def _with_peft(plan: Plan, shape: Shape, revision: str | None, seed: int) -> Any:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

    dtype = getattr(torch, plan.dtype)
    options: dict[str, Any] = {"dtype": dtype, "revision": revision, "device_map": {"": plan.device}}
    if plan.load_in_4bit:
        options["quantization_config"] = _four_bits(plan, shape)
    kind = AutoModelForImageTextToText if shape.tower else AutoModelForCausalLM
    with register_module_module_registration_hook(partial(_keep_narrow, family_of(shape.family).large_table)):
        model = kind.from_pretrained(plan.model, **options)
    torch.manual_seed(seed)
    targets = shape.lora_targets or "all-linear"
    if shape.tower:
        targets = rf".*\.(text_model|language_model)\..*\.({'|'.join(targets)})"
    lora = LoraConfig(
        r=plan.lora_rank, lora_alpha=SCALE * plan.lora_rank, target_modules=targets, task_type="CAUSAL_LM"
    )
    return get_peft_model(model, lora)
