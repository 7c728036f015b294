"""TRL's options: laying the user's over the plan, and refusing by name those that the kit cannot honour."""

import dataclasses
import importlib.util
import math
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from kit.core.errors import KitError
from kit.core.hardware import Hardware
from kit.core.options import Count, Positive, faults_in, unknown_names, without_none
from kit.engine.adapters import SCALE
from kit.engine.plans import Plan
from kit.envs.task import Task
from kit.training import porting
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
    ("label_smoothing",): _FORWARD,
    ("deepspeed", "fsdp", "parallelism_config"): "The kit trains an adapter on a whole model.",
    ("model_init_kwargs", "trust_remote_code"): "The plan loads the model: pass its keywords to kit.train.",
    ("sync_ref_model",): "The reference is the policy that training started from.",
    ("reward_weights", "multi_objective"): "Weigh rewards in the task: rewards=[(function, weight), ...].",
    ("max_tool_calling",): "Set the task's max_turns to one more, for the answer.",
    ("num_generations_eval", "eval_on_start", "metric_for_best", "load_best_model", "data_seed"): _ROWS,
    ("push_to_hub", "hub_"): "Use push= or run.push().",
    ("log_completions_",): "Sampled episodes are in the run's episodes.jsonl.",
    ("resume_from_checkpoint", "save_only_model", "ignore_data_skip"): "Train into the same output_dir to resume.",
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


_SIZES = (
    *("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps"),
    *("steps_per_generation", "generation_batch_size", "max_completion_length"),
)
_CHOICES = {
    "vllm_mode": ("colocate", "server"),
    "vllm_importance_sampling_mode": ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    "loss_type": ("grpo", "dapo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo", "vespo"),
    "importance_sampling_level": ("token", "sequence"),
    "scale_rewards": ("group", "batch", "none", True, False),
}
# TRL finds a wrong value of these only in the middle of a step, or never.
_VALUES: dict[str, Any] = {
    **{name: Annotated[Literal[values], f"one of {', '.join(map(str, values))}"] for name, values in _CHOICES.items()},
    **dict.fromkeys(("temperature", "top_p", "learning_rate", "lora_alpha"), Positive),
}


def as_options(config: Any) -> dict[str, Any]:
    """A dict of TRL's options as it is, or those that set a whole GRPOConfig apart. The folder is not among them."""
    if config is None or isinstance(config, Mapping):
        # None unsets an option, except a bound, which it lifts.
        given = dict(config or {})
        options = without_none(given) | {name: given[name] for name in given if "_sampling_clip_" in str(name)}
    elif hasattr(config, "num_generations"):
        options = _apart_from_stock(config)
    else:
        raise KitError(f"config is a {type(config).__name__}. Give a dict of TRL's options, or a GRPOConfig.")
    return {name: value for name, value in options.items() if name != "output_dir"}


def defaults_of(names: Iterable[str]) -> dict[str, Any]:
    from kit.training.stock import GRPOConfig

    return {name: value for name, value in GRPOConfig(bf16=False).to_dict().items() if name in names}


def trackers_of(options: Mapping[str, Any]) -> list[str]:
    names = options.get("report_to") or []
    return [str(name) for name in (names if isinstance(names, list | tuple) else [names]) if name != "none"]


def size_faults(options: Mapping[str, Any]) -> list[str]:
    """Of the options that the plan needs, and which are therefore checked before TRL is imported."""
    return faults_in({name: options.get(name) for name in _SIZES}, dict.fromkeys(_SIZES, Count), "GRPOConfig")


def faults(options: Mapping[str, Any], task: Task) -> list[str]:
    from kit.training.stock import GRPOConfig

    defaults = {field.name: field.default for field in dataclasses.fields(GRPOConfig) if field.init}
    found = []
    for name, value in options.items():
        reason = next((reason for starts, reason in REFUSED.items() if str(name).startswith(starts)), None)
        if reason and value and value != defaults.get(name):
            found.append(f'The kit cannot honour the config\'s "{name}". {reason}')
        elif name in _VALUES:
            found += faults_in({name: value}, _VALUES, "GRPOConfig")
        elif type(defaults.get(name)) in (int, float) and not isinstance(value, int | float | None):
            found.append(f"The config's {name} is {value!r}. Give a number.")
        else:
            found += unknown_names([name], defaults, "GRPOConfig")
    if re.search("plateau|greedy", str(options.get("lr_scheduler_type"))):
        found.append("The config's lr_scheduler_type follows an evaluation loss, and GRPO has none. Use linear.")
    found += unknown_names(trackers_of(options), [*TRACKERS, *OTHER_TRACKERS], "report_to")
    packages = [name for name in trackers_of(options) if name in (*TRACKERS, *OTHER_TRACKERS)]
    packages += ["bitsandbytes"] if re.search("8bit|paged", str(options.get("optim"))) else []
    missing = [package for package in packages if importlib.util.find_spec(package) is None]
    found += [f"The config needs {package}. Run `pip install {package}`." for package in missing]
    return found + (_vllm_faults(options, task) if options.get("use_vllm") else [])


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


def plan_overrides(options: Mapping[str, Any]) -> dict[str, Any]:
    """What these options decide for the plan."""
    if size_faults(options):
        return {}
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
    return without_none(overrides)


def build(options: Mapping[str, Any], plan: Plan, max_new_tokens: int, processes: int = 1) -> Any:
    from kit.training.stock import GRPOConfig

    planned: dict[str, Any] = {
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
        "bf16": plan.dtype == "bfloat16",
        "fp16": plan.dtype == "float16" and plan.device == "cuda",
        "use_cpu": plan.device == "cpu",
        "eval_strategy": "no",
        "report_to": [name for name in trackers_of(options) if name in OTHER_TRACKERS],
    }
    chosen: dict[str, Any] = planned | dict(options) | fixed
    if alpha := chosen.pop("lora_alpha", None):
        # The kit's alpha is fixed. Under Adam, a step moves the model in proportion to alpha times the rate.
        chosen["learning_rate"] *= alpha / (SCALE * plan.lora_rank)
    try:
        args = GRPOConfig(**chosen)
    except (ValueError, TypeError) as error:
        raise KitError(f"TRL refuses the config: {error}") from error
    if args.world_size > 1:
        raise KitError("Only training can be shared among a launcher's processes. Start this with plain python.")
    # The step stays as it is. Each pass takes a batch for every process, as far as those divide it.
    batches = math.gcd(args.gradient_accumulation_steps, args.steps_per_generation)
    at_once = max(count for count in range(1, processes + 1) if batches % count == 0)
    args.per_device_train_batch_size *= at_once
    args.gradient_accumulation_steps //= at_once
    args.steps_per_generation //= at_once
    return args


def _apart_from_stock(config: Any) -> dict[str, Any]:
    from kit.training.stock import GRPOConfig

    # `to_dict` hides tokens.
    given, stock = config.to_dict(), GRPOConfig(bf16=False).to_dict()
    names = [field.name for field in dataclasses.fields(GRPOConfig) if field.init and field.name in given]
    options = {name: given[name] for name in names if name in _PLANNED or given[name] != stock[name]}
    options.pop("generation_batch_size", None)
    # Unsloth's class has fields of its own.
    options |= without_none({name: getattr(config, name, None) for name in porting.NAMES if name not in stock})
    if config.hub_token:
        options["hub_token"] = "given"
    return options | {"steps_per_generation": config.steps_per_generation}


def _vllm_faults(options: Mapping[str, Any], task: Task) -> list[str]:
    """What would have vLLM sample from one distribution, and the learner train another."""
    found = []
    if task.grammar is not None:
        found.append(
            "use_vllm cannot serve a task with a grammar: vLLM does not say which tokens it allowed, so the learner "
            "would train another distribution. Leave use_vllm out, or drop the grammar and use a warm_start."
        )
    if task.images:
        found.append("use_vllm sends token ids alone, and this task shows pictures. Leave use_vllm out.")
    for name, whole in {"top_p": 1, "top_k": 0, "min_p": 0}.items():
        if options.get(name) not in (None, whole):
            found.append(
                f"use_vllm cannot go with {name}={options[name]}: vLLM's probabilities are then those of the tokens "
                f"that it kept, and the correction would be wrong. Set {name}={whole}, and use temperature."
            )
    if options.get("vllm_mode") != "server" and options.get("vllm_tensor_parallel_size", 1) != 1:
        found.append('Colocated vLLM holds the whole model on each GPU. To split it, use vllm_mode="server".')
    corrects = options.get("vllm_importance_sampling_correction", True)
    by_token = str(options.get("vllm_importance_sampling_mode")).startswith("token")
    if corrects and options.get("loss_type") == "vespo" and not by_token:
        found.append("The vespo loss needs a vllm_importance_sampling_mode of token_truncate or token_mask.")
    return found
