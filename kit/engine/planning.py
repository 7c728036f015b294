"""What fits: precision, rank and batch sizes from the free memory, with the reasons."""

import math
import os
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

from kit.core.errors import KitError
from kit.core.hardware import GIB, Hardware, detect
from kit.core.options import Dtype, check_options
from kit.engine.families import family_of
from kit.engine.memory import WIDEST_WAVE, peak_bytes, unshared, weight_bytes, weight_width
from kit.engine.plans import Plan
from kit.engine.shapes import (
    CPU_MODEL,
    CPU_VISION_MODEL,
    DEFAULT_MODELS,
    DEFAULT_VISION_MODELS,
    Shape,
    located,
    read_shape,
    unquantised,
)
from kit.envs.task import Task

SMALL_MODEL, LARGE_MODEL = 1e9, 3e9
ROOMY_GIB = 38
# A longer pack is no faster a token, only larger.
FULL_PACK = {"cuda": 2048, "cpu": 1024}
# Where the update waits for kernel launches, one checkpointed pack this long beats short ones in time and memory.
LONG_PACK = 4608
# Up to this size, that is. A larger model's arithmetic hides the launches, and checkpointing would add to it.
LAUNCH_BOUND_MODEL = 9e9
AMPLE_CACHE_BYTES = 3 * GIB // 4
# The allocator's fragments and CUDA's workspaces, which the estimate leaves out.
USABLE_SHARE, WORKSPACE_GIB = 0.92, 0.4
# Of the memory that is left for it, as the KV cache is one block.
CACHE_SHARE = 0.85
AS_ASKED = "as you asked"
_FELL_BACK = "the fast one cannot be used with this model here"
_NO_4_BIT = "In 4-bit its experts overflow without bfloat16. Use an L4, an A100 or later, and leave dtype to the plan."
_SIZES = ("batch_size", "pack_tokens", "cache_tokens", "keep_cache", "gradient_checkpointing")
OVERRIDES = {
    field.name: field.type
    for field in fields(Plan)
    if field.name not in ("model", "hardware", "preset", "estimated_gib", "reasons", "overrides")
}


def plan(
    model: str | Path | None = None, hardware: Hardware | None = None, task: Task | None = None, **overrides: Any
) -> Plan:
    """Plan training from the model's config.json alone. Keywords fix any of the plan's choices."""
    overrides = check_options(overrides, OVERRIDES, "The plan")
    hardware = hardware or detect()
    if hardware.capability is not None and tuple(hardware.capability) < (7, 0):
        raise KitError(
            f"{hardware.name} is too old for Unsloth and for current torch builds, which need compute capability 7.0. "
            'On Kaggle choose Settings > Accelerator > "GPU T4 x2".'
        )
    model = located(model or (task and task.settings.get("model")) or _default_model(hardware, task))
    if model != unquantised(model):
        model, overrides = unquantised(model), {"load_in_4bit": hardware.is_gpu} | overrides
    shape = read_shape(model)
    if shape.quantised:
        raise KitError(
            f"{model} is already quantised, and an adapter merged into such weights forgets its training. "
            "Name the 16-bit model that it was made from: the kit loads that in 4-bit where it must."
        )
    if not shape.tower and ((task and task.images) or "image_side" in overrides):
        raise KitError(f"{model} reads only text, and the task has pictures. Name a vision-language model, or none.")
    options = _options(model, shape, hardware, task, overrides)
    chosen = next(filter(_fits, options), None)
    if chosen is None:
        raise KitError(_too_large(options[-1], shape, task, overrides))
    return replace(chosen, reasons=_reasons(chosen, shape, hardware, overrides), overrides=tuple(overrides.items()))


def without_fast_path(planned: Plan) -> Plan:
    """The memory planned anew for the reference path, once the model is loaded."""
    shape, asked = read_shape(planned.model), dict(planned.overrides)
    fixed = {name: asked[name] for name in _SIZES if name in asked}
    options = _sized(replace(planned, fast_path=False), shape, _Lengths(planned.max_tokens, 0), fixed)
    chosen = next(filter(_fits, options), options[-1])
    return replace(chosen, reasons=_reasons(chosen, shape, planned.hardware, asked))


def task_for(task: Task, shape: Shape) -> Task:
    """The task itself, or its stand-in for a small model."""
    return task.small() if task.small and shape.parameters < SMALL_MODEL else task


def default_image_side(shape: Shape) -> int:
    return 512 if shape.parameters < SMALL_MODEL else 1024


def _default_model(hardware: Hardware, task: Task | None) -> str:
    if hardware.is_gpu and task and task.model and _can_train(task.model, hardware, task, {}):
        return task.model
    smallest = CPU_VISION_MODEL if task and task.images else CPU_MODEL
    return (hardware.is_gpu and _largest_default(hardware, task, {"load_in_4bit": False})) or smallest


def _largest_default(hardware: Hardware, task: Task | None, overrides: dict[str, Any]) -> str | None:
    models = DEFAULT_VISION_MODELS if task and task.images else DEFAULT_MODELS
    return next((model for model in models if _can_train(model, hardware, task, overrides)), None)


def _can_train(model: str, hardware: Hardware, task: Task | None, overrides: dict[str, Any]) -> bool:
    return any(map(_fits, _options(model, read_shape(model), hardware, task, overrides)))


def _usable_gib(hardware: Hardware) -> float:
    return hardware.vram_gib * USABLE_SHARE - WORKSPACE_GIB if hardware.is_gpu else hardware.ram_gib or math.inf


def _fits(option: Plan) -> bool:
    return option.estimated_gib <= _usable_gib(option.hardware)


def _too_large(smallest: Plan, shape: Shape, task: Task | None, overrides: dict[str, Any]) -> str:
    model, hardware = smallest.model, smallest.hardware
    if _overflows_in_4_bit(shape, hardware, overrides):
        return f"{model} is too large for {hardware.name} unquantised. {_NO_4_BIT}"
    said = [
        f"{model} needs at least {smallest.estimated_gib:.1f} GiB, "
        f"and a plan may take {_usable_gib(hardware):.1f} on {hardware}."
    ]
    if shape.experts and smallest.load_in_4bit and not smallest.unsloth:
        said.append("Only Unsloth quantises its experts.")
    if fitting := _largest_default(hardware, task, {}):
        said.append(f"{fitting} would fit, as the kit plans it.")
    else:
        said.append("Free some memory, or shorten the prompts and completions.")
    if overrides:
        said.append(f"Or leave {', '.join(overrides)} to the plan.")
    return " ".join(said)


@dataclass(frozen=True)
class _Lengths:
    """A task's tokens, as far as they can be known without a tokenizer."""

    prompt: int = 512
    written: int = 256
    # The opening that all prompts have in common, such as a system prompt.
    shared: int = 0
    # Equal completions are computed once, and a list grammar allows only so many.
    variety: int = WIDEST_WAVE
    turns: int = 1
    held_out: int = 0

    @classmethod
    def of(cls, task: Task, image_tokens: int) -> "_Lengths":
        rows = [] if task.images else task.train[:: max(1, len(task.train) // 64)]
        opening = os.path.commonprefix([str(row.get("prompt", "")) for row in rows])  # noqa: RUF071
        return cls(
            prompt=task.prompt_tokens + task.images * image_tokens,
            written=task.episode_tokens,
            shared=min(len(opening) // 4, task.prompt_tokens),
            variety=len(task.grammar) if isinstance(task.grammar, list) else WIDEST_WAVE,
            turns=task.max_turns,
            held_out=max(len(task.test), len(task.dev)),
        )

    def tokens(self, episodes: int, group: int, unshared: float) -> int:
        groups = math.ceil(episodes / group)
        prompts = self.shared + groups * (self.prompt - self.shared)
        distinct = prompts + min(episodes, groups * self.variety) * self.written
        return math.ceil(distinct + unshared * (episodes * (self.prompt + self.written) - distinct))


def _options(model: str, shape: Shape, hardware: Hardware, task: Task | None, overrides: dict[str, Any]) -> list[Plan]:
    """Every way to run, from the fastest and most exact to the smallest."""
    if task is not None:
        task = task_for(task, shape)
        overrides = {name: value for name, value in task.settings.items() if name in OVERRIDES} | overrides
    if overrides.get("load_in_4bit") and not hardware.is_gpu:
        raise KitError("4-bit loading needs a CUDA GPU. Leave load_in_4bit to the plan.")
    if overrides.get("load_in_4bit") and _overflows_in_4_bit(shape, hardware, overrides):
        raise KitError(f"{model} cannot be loaded as you asked. {_NO_4_BIT}")
    preset = "small" if shape.parameters < SMALL_MODEL else "standard"
    # Without pictures, a vision-language model is loaded as its language model.
    sees = shape.tower and ((task and task.images) or "image_side" in overrides)
    image_side = overrides.get("image_side", default_image_side(shape)) if sees else 0
    lengths = _Lengths.of(task, shape.image_tokens(image_side)) if task else _Lengths()
    lengths = replace(lengths, written=max(lengths.written, overrides.get("max_tokens", 0) - lengths.prompt))
    roomy = hardware.vram_gib >= ROOMY_GIB
    group = overrides.get("group_size", 8)
    if group < 2:
        raise KitError("GRPO compares the episodes of a group, so group_size must be 2 or more.")
    # A step is whole batches and whole groups, so it grows until both divide it.
    unit = math.lcm(group, overrides.get("batch_size", 1)) // group
    prompts = math.ceil(overrides.get("prompts_per_step", _step_width(hardware, preset, lengths)) / unit) * unit
    options = []
    precisions = (False, True) if hardware.is_gpu and not _overflows_in_4_bit(shape, hardware, overrides) else (False,)
    for four_bit in [overrides["load_in_4bit"]] if "load_in_4bit" in overrides else precisions:
        draft = Plan(
            model=model,
            hardware=hardware,
            load_in_4bit=four_bit,
            dtype=overrides.get("dtype", _dtype(shape, hardware)),
            lora_rank=overrides.get("lora_rank", 32 if roomy and shape.parameters >= SMALL_MODEL else 16),
            group_size=group,
            prompts_per_step=prompts,
            batch_size=1,
            pack_tokens=0,
            cache_tokens=0,
            keep_cache=False,
            gradient_checkpointing=False,
            fast_path=overrides.get("fast_path", True),
            unsloth=False,
            max_tokens=overrides.get("max_tokens", lengths.prompt + lengths.written),
            preset=preset,
            image_side=image_side,
        )
        draft = replace(draft, unsloth=overrides.get("unsloth", _suits_unsloth(draft, shape)))
        draft = replace(draft, fast_path=draft.fast_path and not _against_fast_path(draft, shape))
        options += _sized(draft, shape, lengths, {name: overrides[name] for name in _SIZES if name in overrides})
    return options


def _step_width(hardware: Hardware, preset: str, lengths: _Lengths) -> int:
    """Groups a step. On a GPU a wide wave of short completions costs little more than a narrow one."""
    if not hardware.is_gpu or preset == "small":
        return 8 if hardware.vram_gib >= ROOMY_GIB else 4
    tokens = lengths.written * lengths.turns
    return 32 if tokens <= 64 else 16 if tokens <= 256 else 8


def _overflows_in_4_bit(shape: Shape, hardware: Hardware, overrides: dict[str, Any]) -> bool:
    """Only Unsloth quantises experts, and without bfloat16 it multiplies them in float16, whatever it is asked."""
    in_bfloat16 = hardware.has_bfloat16 and overrides.get("dtype", "bfloat16") == "bfloat16"
    return shape.family == "gpt_oss" and hardware.is_gpu and not in_bfloat16


def _suits_unsloth(draft: Plan, shape: Shape) -> bool:
    if not draft.hardware.is_gpu:
        return False
    if shape.experts and draft.load_in_4bit:
        # Transformers leaves experts unquantised.
        return True
    # Unsloth's layers ignore the generic tier's attention, and it replaces float32 with a mixture of its own.
    generic = draft.fast_path and shape.tier == "generic" and not _against_fast_path(draft, shape)
    return not generic and _dtype(shape, draft.hardware) != "float32"


def _against_fast_path(draft: Plan, shape: Shape) -> str | None:
    if shape.tier == "reference":
        return f"the fast one does not cover {shape.family}"
    if shape.tier == "generic" and draft.image_side:
        return f"the fast one reads only text for {shape.family}"
    if draft.max_tokens > (shape.rescales_at or math.inf):
        return f"this model changes its rotary embedding past {shape.rescales_at} tokens"
    if shape.tier == "generic" and draft.unsloth:
        return "the fast one cannot run Unsloth's layers of this model"
    return None


def _sized(draft: Plan, shape: Shape, lengths: _Lengths, fixed: dict[str, Any]) -> list[Plan]:
    """The draft with smaller and smaller batches, then with gradient checkpointing, then with the least KV cache."""
    group, step = draft.group_size, draft.group_size * draft.prompts_per_step
    sharing = not unshared(draft, shape)
    tokens = partial(lengths.tokens, group=group, unshared=unshared(draft, shape))
    cached = partial(lengths.tokens, group=group, unshared=0 if sharing else 1)
    # A group's prompt is paid for once a pack, so a long prompt earns a longer pack.
    longest = max(FULL_PACK[draft.device], 2 * lengths.prompt)
    sizes = [size for size in range(step, 0, -1) if step % size == 0 and (size % group == 0 or group % size == 0)]
    # Checkpointed, a token takes little memory, so there may be room for a whole group to share its prompt.
    checkpointed = [size for size in sizes if tokens(size) <= longest or size <= (group if sharing else 1)]
    long = next((size for size in sizes if tokens(size) <= LONG_PACK), 0)
    sizes = [size for size in sizes if tokens(size) <= longest] or [1]
    if "batch_size" in fixed:
        sizes = checkpointed = [fixed["batch_size"]]
    wanted = cached(step)
    if lengths.turns > 1:
        # Each turn reuses the prefixes of the one before.
        wanted = max(wanted, AMPLE_CACHE_BYTES // (4 * shape.cache_values()))
    if draft.hardware.is_gpu and sharing:
        # A wide wave is nearly free on a GPU, and an evaluation's episodes have a prompt each.
        wanted = max(wanted, cached(min(lengths.held_out, WIDEST_WAVE), group=1))
    # Freeing the cache means recording the CUDA graphs again, which is nothing beside a large model's step.
    large = draft.hardware.is_gpu and shape.parameters > LARGE_MODEL and 2 * wanted * shape.cache_values() > GIB / 2
    keeps = (False,) if large else (True, False)
    room = {True: wanted, False: cached(group)}
    ways = [(size, False, keep, room[keep]) for size in sizes for keep in keeps]
    ways += [(size, True, False, room[False]) for size in checkpointed] + [(sizes[-1], True, False, cached(1))]
    if _is_launch_bound(draft, shape) and long > sizes[0] and not fixed:
        ways.insert(0, (long, True, keeps[0], room[keeps[0]]))
    options = []
    for size, checkpointing, keep, least in ways:
        option = replace(draft, batch_size=size, pack_tokens=tokens(size), gradient_checkpointing=checkpointing)
        option = replace(option, keep_cache=keep, cache_tokens=least)
        option = replace(option, **fixed)
        cache = fixed.get("cache_tokens", wanted)
        while cache > option.cache_tokens and not _fits(_estimated(option, shape, round(cache / CACHE_SHARE))):
            cache = cache * 9 // 10
        options.append(_estimated(option, shape, max(cache, option.cache_tokens)))
    return options


def _is_launch_bound(option: Plan, shape: Shape) -> bool:
    """From an H100 up, a short pack's arithmetic takes less time than launching its kernels."""
    fast = (option.hardware.capability or (0, 0)) >= (9, 0) and option.hardware.vram_gib >= ROOMY_GIB
    return fast and option.fast_path and shape.parameters <= LAUNCH_BOUND_MODEL


def _estimated(option: Plan, shape: Shape, cache_tokens: int) -> Plan:
    option = replace(option, cache_tokens=cache_tokens)
    return replace(option, estimated_gib=round(peak_bytes(option, shape) / GIB, 2))


def _dtype(shape: Shape, hardware: Hardware) -> Dtype:
    if hardware.has_bfloat16:
        return "bfloat16"
    return "float16" if hardware.is_gpu and not family_of(shape.family).overflows_float16 else "float32"


def _reasons(chosen: Plan, shape: Shape, hardware: Hardware, overrides: dict[str, Any]) -> tuple[str, ...]:
    bits = 8 * weight_width(chosen, shape)
    mixed = chosen.dtype == "float32" and bits == 16
    full = weight_bytes(replace(chosen, load_in_4bit=False), shape) / GIB
    if not hardware.is_gpu:
        precision = "there is no GPU"
    elif chosen.load_in_4bit:
        precision = f"{bits}-bit weights take {full:.1f} of the {hardware.vram_gib:.1f} GiB, too much to train beside"
    else:
        precision = f"its {full:.1f} GiB of {bits}-bit weights fit in {hardware.vram_gib:.1f} GiB"
    dtype = {
        "bfloat16": "this GPU has it natively",
        "float16": "GPUs before compute capability 8.0 have no native bfloat16",
        "float32": "this family overflows float16" if hardware.is_gpu else "a CPU is fastest in it",
    }[chosen.dtype]
    reasons = {
        "load_in_4bit": ("4-bit weights" if chosen.load_in_4bit else "unquantised weights", precision),
        "dtype": ("float16 and float32, as Unsloth mixes them" if mixed else chosen.dtype, dtype),
        "lora_rank": (f"LoRA rank {chosen.lora_rank}", "a reward teaches few bits a step, so a low rank holds them"),
        "group_size": (
            f"{chosen.prompts_per_step} groups of {chosen.group_size} a step",
            "smaller groups too often score alike, and a group shares its prompt",
        ),
        "batch_size": (
            f"batch size {chosen.batch_size}, accumulation {chosen.accumulation}",
            f"up to {chosen.pack_tokens} tokens a batch; a longer pack would not fit, or be no faster a token",
        ),
    }
    if chosen.load_in_4bit and shape.experts:
        loader = "loaded by Unsloth" if chosen.unsloth else "without Unsloth, so the experts stay unquantised"
        reasons["unsloth"] = (loader, "only it quantises experts")
    if chosen.image_side:
        side = (
            "sized by its processor" if family_of(shape.family).picture_tokens else f"{chosen.image_side} pixels a side"
        )
        reasons["image_side"] = (
            f"pictures of up to {shape.image_tokens(chosen.image_side)} tokens, {side}",
            "each is encoded once, by a frozen tower",
        )
    if chosen.gradient_checkpointing:
        fewer = _is_launch_bound(chosen, shape) and chosen.batch_size > 1
        why = "on this GPU a few long packs are faster" if fewer else "the activations would not fit without"
        reasons["gradient_checkpointing"] = ("gradient checkpointing", why)
    if not chosen.keep_cache:
        reasons["keep_cache"] = ("the KV cache is freed for each update", "that lowers the peak, and costs little time")
    if not chosen.fast_path:
        reasons["fast_path"] = ("the slower reference path", _against_fast_path(chosen, shape) or _FELL_BACK)
    asked = {name for name, value in overrides.items() if getattr(chosen, name) == value}
    return tuple(f"{what}: {AS_ASKED if name in asked else why}" for name, (what, why) in reasons.items())
