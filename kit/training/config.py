"""TRL's options: laying the user's over the plan, and refusing by name those that the kit cannot honour."""

import dataclasses
import importlib.util
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kit.core.errors import KitError
from kit.core.hardware import Hardware
from kit.core.options import check_names
from kit.engine.planning import Plan
from kit.envs.task import Task
from kit.training.tracking import TRACKERS

_SAMPLES = "The kit samples by itself: use temperature, top_p, top_k or min_p."
_FORWARD = "The kit runs its own forward pass."
_ROWS = "The task supplies the rows, the dev split and the rewards."
# By the start of the option's name.
REFUSED = {
    ("use_transformers_", "transformers_continuous", "cache_implementation"): _SAMPLES,
    ("generation_kwargs", "repetition_penalty"): _SAMPLES,
    ("vllm_structured_outputs",): "The learner cannot see what vLLM ruled out. Give the task a grammar, without vLLM.",
    ("use_liger", "liger_", "torch_compile", "cast_lm_head", "neftune", "router_aux", "pad_to_multiple"): _FORWARD,
    ("gradient_checkpointing_kwargs", "label_smoothing", "torch_empty_cache"): _FORWARD,
    ("deepspeed", "fsdp", "parallelism_config"): "The kit trains an adapter on a whole model.",
    ("model_init_kwargs", "trust_remote_code"): "The plan loads the model: pass its keywords to kit.train.",
    ("sync_ref_model",): "The reference is the policy that training started from.",
    ("reward_weights", "multi_objective"): "Weigh rewards in the task: rewards=[(function, weight), ...].",
    ("max_prompt_length",): "TRL has dropped it, and the kit never cuts a prompt.",
    ("max_tool_calling",): "Set the task's max_turns.",
    ("num_generations_eval", "eval_on_start", "metric_for_best", "load_best_model", "data_seed"): _ROWS,
    ("push_to_hub", "hub_"): "Use push= or run.push().",
    ("log_completions", "num_completions_to_print"): "Sampled episodes are in the run's episodes.jsonl.",
    ("resume_from_checkpoint", "save_only_model", "ignore_data_skip"): "Train into the same output_dir to resume.",
    ("auto_find_batch_size",): "The kit shrinks the batch by itself when memory runs out.",
}
# What the plan would otherwise choose. A whole GRPOConfig settles these too, even where it keeps TRL's default.
_PLANNED = (
    *("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "max_completion_length"),
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "gradient_checkpointing", "num_train_epochs", "seed"),
)
LEARNING_RATES = {"small": 2e-4, "standard": 3e-5}
# These hear of TRL's own figures alone, from Transformers.
OTHER_TRACKERS = ("clearml", "codecarbon", "comet_ml", "dagshub", "dvclive", "mlflow", "neptune", "swanlab")
# TRL's default.
VLLM_SHARE = 0.3


def as_options(config: Any) -> dict[str, Any]:
    """A dict of TRL's options as it is, or those that set a whole GRPOConfig apart."""
    if config is None or isinstance(config, Mapping):
        return dict(config or {})
    if not hasattr(config, "num_generations"):
        raise KitError(f"config is a {type(config).__name__}. Give a dict of TRL's options, or a GRPOConfig.")
    from kit.training.stock import GRPOConfig

    # `to_dict` hides tokens.
    given, stock = config.to_dict(), GRPOConfig(bf16=False).to_dict()
    names = [field.name for field in dataclasses.fields(GRPOConfig) if field.init and field.name in given]
    options = {name: given[name] for name in names if name in _PLANNED or given[name] != stock[name]}
    options.pop("generation_batch_size", None)
    if config.hub_token:
        options["hub_token"] = "given"
    return options | {"steps_per_generation": config.steps_per_generation}


def trl_defaults(names: Iterable[str]) -> dict[str, Any]:
    from kit.training.stock import GRPOConfig

    return {name: value for name, value in GRPOConfig(bf16=False).to_dict().items() if name in names}


def trackers_of(options: Mapping[str, Any]) -> list[str]:
    names = options.get("report_to") or []
    return [str(name) for name in (names if isinstance(names, list | tuple) else [names]) if name != "none"]


def check_trackers(options: Mapping[str, Any]) -> None:
    check_names(trackers_of(options), [*TRACKERS, *OTHER_TRACKERS], "report_to")
    for package in trackers_of(options):
        if importlib.util.find_spec(package) is None:
            raise KitError(f"The config's report_to needs {package}. Run `pip install {package}`.")


def check_vllm(options: Mapping[str, Any], task: Task) -> None:
    """Refuse what would have vLLM sample from one distribution, and the learner train another."""
    if not options.get("use_vllm"):
        return
    if task.grammar is not None:
        raise KitError(
            "use_vllm cannot serve a task with a grammar: vLLM does not say which tokens it allowed, so the learner "
            "would train another distribution. Leave use_vllm out, or drop the grammar and use a warm_start."
        )
    if task.images:
        raise KitError("use_vllm sends token ids alone, and this task shows pictures. Leave use_vllm out.")
    for name, whole in {"top_p": 1, "top_k": 0, "min_p": 0}.items():
        if options.get(name) not in (None, whole):
            raise KitError(
                f"use_vllm cannot go with {name}={options[name]}: vLLM's probabilities are then those of the tokens "
                f"that it kept, and the correction would be wrong. Set {name}={whole}, and use temperature."
            )
    if options.get("vllm_mode") != "server" and options.get("vllm_tensor_parallel_size", 1) != 1:
        raise KitError('Colocated vLLM holds the whole model on each GPU. To split it, use vllm_mode="server".')


def room_for_vllm(
    options: Mapping[str, Any], hardware: Hardware, overrides: dict[str, Any]
) -> tuple[Hardware, dict[str, Any]]:
    """What the plan may count on, where vLLM shares its GPU."""
    if not options.get("use_vllm") or options.get("vllm_mode") == "server" or not hardware.is_gpu:
        return hardware, overrides
    if overrides.get("unsloth", True):
        # The fast path moves the weights, which would leave vLLM holding a second copy.
        return hardware, {"fast_path": False} | overrides
    share = options.get("vllm_gpu_memory_utilization", VLLM_SHARE)
    if not isinstance(share, float) or not 0 < share < 1:
        raise KitError(f"The config's vllm_gpu_memory_utilization is {share!r}. Give a share between 0 and 1.")
    return dataclasses.replace(hardware, vram_gib=hardware.vram_gib * (1 - share)), overrides


def plan_overrides(options: Mapping[str, Any], hardware: Hardware) -> dict[str, Any]:
    """What these options decide for the plan."""
    if options.get("bf16") and hardware.is_gpu and not hardware.has_bfloat16:
        raise KitError(f"The config's bf16=True cannot be honoured: {hardware.name} has no bfloat16. Set fp16=True.")
    batch, group = options.get("per_device_train_batch_size"), options.get("num_generations")
    overrides = {
        "group_size": group,
        "batch_size": batch,
        "gradient_checkpointing": options.get("gradient_checkpointing"),
        "dtype": "bfloat16" if options.get("bf16") else "float16" if options.get("fp16") else None,
    }
    batches = options.get("steps_per_generation") or options.get("gradient_accumulation_steps")
    episodes = options.get("generation_batch_size") or (batch and batches and batch * batches)
    if episodes and group:
        overrides["prompts_per_step"] = math.ceil(episodes / group)
    return {name: value for name, value in overrides.items() if value is not None}


def build_config(options: Mapping[str, Any], plan: Plan, max_new_tokens: int, folder: Path, processes: int = 1) -> Any:
    from kit.training.stock import GRPOConfig

    defaults = {field.name: field.default for field in dataclasses.fields(GRPOConfig) if field.init}
    for name, value in options.items():
        for starts, reason in REFUSED.items():
            if name.startswith(starts) and value and value != defaults.get(name):
                raise KitError(f'The kit cannot honour the config\'s "{name}". {reason}')
        if type(defaults.get(name)) in (int, float) and not isinstance(value, int | float | None):
            raise KitError(f"The config's {name} is {value!r}. Give a number.")
    check_names(options, defaults, "GRPOConfig")
    planned = {
        "num_generations": plan.group_size,
        "per_device_train_batch_size": plan.batch_size,
        "gradient_accumulation_steps": plan.accumulation,
        "max_completion_length": max_new_tokens,
        "learning_rate": LEARNING_RATES[plan.preset],
        "warmup_steps": 5,
    }
    if plan.unsloth:
        # There vLLM's share holds the learner's weights as well.
        planned["vllm_gpu_memory_utilization"] = 2 * VLLM_SHARE
    fixed = {
        "output_dir": str(folder),
        "bf16": plan.dtype == "bfloat16",
        # The gradient scaler exists on a GPU alone.
        "fp16": plan.dtype == "float16" and plan.device == "cuda",
        "use_cpu": plan.device == "cpu",
        # The sampler has no dropout, so the learner may have none.
        "disable_dropout": True,
        "router_aux_loss_coef": 0.0,
        "eval_strategy": "no",
        "report_to": [name for name in trackers_of(options) if name in OTHER_TRACKERS],
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "logging_nan_inf_filter": False,
    }
    try:
        args = GRPOConfig(**planned | dict(options) | fixed)
    except (ValueError, TypeError) as error:
        raise KitError(f"TRL refuses the config: {error}") from error
    if args.world_size > 1:
        raise KitError("Only training can be shared among a launcher's processes. Start this with plain python.")
    # Of Kaggle's two GPUs, Transformers would otherwise copy the model to the second.
    args._n_gpu = min(args.n_gpu, 1)
    _check_values(args)
    # The step stays as it is. Each pass takes a batch for every process, as far as those divide it.
    batches = math.gcd(args.gradient_accumulation_steps, args.steps_per_generation)
    at_once = max(count for count in range(1, processes + 1) if batches % count == 0)
    args.per_device_train_batch_size *= at_once
    args.gradient_accumulation_steps //= at_once
    args.steps_per_generation //= at_once
    return args


def _check_values(args: Any) -> None:
    from kit.training.mismatch import MODES

    corrects = args.use_vllm and args.vllm_importance_sampling_correction
    allowed = {
        "vllm_mode": ("colocate", "server"),
        "vllm_importance_sampling_mode": MODES[:2] if corrects and args.loss_type == "vespo" else MODES,
        "scale_rewards": ("group", "batch", "none"),
        "loss_type": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
        "importance_sampling_level": ("token", "sequence"),
    }
    for name, values in allowed.items():
        if getattr(args, name) not in values:
            raise KitError(f"The config's {name} is {getattr(args, name)!r}. Choose one of {', '.join(values)}.")
    if re.search("8bit|paged", args.optim.value) and importlib.util.find_spec("bitsandbytes") is None:
        raise KitError("The config's optim needs bitsandbytes. Run `pip install bitsandbytes`.")
    for name in ("temperature", "top_p", "max_completion_length", "learning_rate"):
        if not isinstance(getattr(args, name), int | float) or getattr(args, name) <= 0:
            raise KitError(f"The config's {name} is {getattr(args, name)!r}. Give a number above zero.")
