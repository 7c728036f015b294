"""The memory that a plan will take. `docs/performance.md` compares it with measured peaks."""

from kit.engine.families import family_of
from kit.engine.plans import Plan
from kit.engine.shapes import Shape

# Logits are made for this many tokens at a time. Under a grammar most are made twice, which a CPU feels more.
LOGIT_ROWS = {"cuda": 256, "cpu": 1024}
# Completions that are sampled side by side. Their logits are all in memory at once.
WIDEST_WAVE = 256


def peak_bytes(plan: Plan, shape: Shape) -> float:
    """The peak of allocated bytes: what stays, and the larger of sampling and the update."""
    cache = plan.cache_tokens * (shape.cache_values() * _width(plan) + shape.state * 4 / plan.max_tokens)
    wave = WIDEST_WAVE if plan.fast_path else plan.group_size * plan.prompts_per_step
    # Only a prefix tree's cache outlives the sampling.
    kept = cache if plan.keep_cache and not unshared(plan, shape) else 0
    sampling = cache + wave * shape.vocabulary * 16 + _unpacked_bytes(plan, shape)
    return _resident_bytes(plan, shape) + max(sampling, kept + _update_bytes(plan, shape))


def unshared(plan: Plan, shape: Shape) -> float:
    """The share of a token's activations that is kept again for each sequence that passes through it."""
    return family_of(shape.family).unshared if plan.fast_path else 1.0


def weight_bytes(plan: Plan, shape: Shape) -> float:
    width = weight_width(plan, shape)
    four_bit = plan.load_in_4bit and (plan.unsloth or not shape.experts)
    return shape.weight_bytes(width, four_bit) - (0 if plan.image_side else shape.tower * width)


def weight_width(plan: Plan, shape: Shape) -> int:
    """Asked for float32 on a T4, Unsloth keeps float16 weights and widens only what overflows."""
    mixed = plan.unsloth and not plan.hardware.has_bfloat16 and family_of(shape.family).overflows_float16
    return 2 if mixed else _width(plan)


def _resident_bytes(plan: Plan, shape: Shape) -> float:
    width = _width(plan)
    # Float32 weights, Adam's two moments, and the sampler's padded copy.
    total = weight_bytes(plan, shape) + shape.adapter_parameters(plan.lora_rank) * (12 + 2 * width)
    if plan.load_in_4bit and _is_fused(plan, shape) and plan.hardware.has_bfloat16:
        # The decode kernel's unpacked scales.
        total += shape.layer_parameters / 64 * width
    return total


def _unpacked_bytes(plan: Plan, shape: Shape) -> float:
    """The 4-bit weights that are widened at once: the gate and the value, or all of a layer's experts."""
    weights = shape.layer_parameters / shape.layers if shape.experts else 2 * shape.hidden * shape.intermediate
    return weights * weight_width(plan, shape) if plan.load_in_4bit else 0


def _update_bytes(plan: Plan, shape: Shape) -> float:
    fused, tokens, width = _is_fused(plan, shape), plan.pack_tokens, _width(plan)
    layer = tokens * shape.activation_bytes(width, fused, plan.unsloth)
    kept = shape.layers * (tokens * shape.hidden * width if plan.gradient_checkpointing else layer)
    logits = min(LOGIT_ROWS[plan.device], tokens) * shape.vocabulary * 13
    if not plan.fast_path:
        # The model's own head makes them for every token, and each has a gradient.
        logits += tokens * shape.vocabulary * 2 * weight_width(plan, shape)
    working = 2 * layer + _unpacked_bytes(plan, shape)
    # Autograd has let go of the logits by the time that it works on a layer.
    working = working + logits if fused else max(working, logits)
    return shape.adapter_parameters(plan.lora_rank) * 4 + kept + working


def _width(plan: Plan) -> int:
    return 4 if plan.dtype == "float32" else 2


def _is_fused(plan: Plan, shape: Shape) -> bool:
    return plan.fast_path and shape.tier == "fused"
