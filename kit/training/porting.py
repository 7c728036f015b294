"""Options as Unsloth's notebooks, peft and older TRL spell them: translated, passed over, or refused.

They may stand in the config or among the keywords of `kit.train`. `docs/from-trl.md` lists them.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from kit.core.options import Count, Positive, faults_in, without_none
from kit.engine.families import PROJECTIONS

# Other names for keywords of `kit.train`.
RENAMED = {
    "model_name": "model",
    "r": "lora_rank",
    "lora_rank": "lora_rank",
    "load_in_4bit": "load_in_4bit",
    "dtype": "dtype",
    "torch_dtype": "dtype",
}
# These tune another trainer's memory, speed or printing, which the plan and the run folder see to here.
HARMLESS = (
    *("fast_inference", "gpu_memory_utilization", "max_lora_rank", "use_gradient_checkpointing", "offload_embedding"),
    *("device_map", "device_map_planner_kwargs", "load_in_8bit", "load_in_fp8", "lora_dropout", "task_type"),
    *("unsloth_num_chunks", "unsloth_logit_chunk_multiplier", "unsloth_grpo_mini_batch", "torch_empty_cache_steps"),
    *("gradient_checkpointing_kwargs", "auto_find_batch_size", "log_completions", "num_completions_to_print"),
    *("overwrite_output_dir", "logging_dir", "save_safetensors", "group_by_length", "include_tokens_per_second"),
    *("finetune_attention_modules", "finetune_mlp_modules"),
)
_PLAIN_LORA = "The kit trains plain LoRA on the projections, and everything else stays frozen. Leave it out."
_IN_THE_TASK = "The task holds the rows and the rewards: kit.Task(train_dataset, rewards=reward_funcs)."
# Each with the value that asks for nothing, and the remedy.
UNSUPPORTED = {
    **dict.fromkeys(("full_finetuning", "use_dora", "finetune_vision_layers"), (False, _PLAIN_LORA)),
    **dict.fromkeys(("modules_to_save", "loftq_config", "rank_pattern", "alpha_pattern"), (None, _PLAIN_LORA)),
    **dict.fromkeys(("reward_funcs", "train_dataset", "eval_dataset"), (None, _IN_THE_TASK)),
    **dict.fromkeys(("tokenizer", "processing_class"), (None, "The model brings its own. See chat_template=.")),
    "finetune_language_layers": (True, _PLAIN_LORA),
    "bias": ("none", _PLAIN_LORA),
    "use_rslora": (False, "For the same scale, multiply lora_alpha by the square root of r."),
    "rollout_func": (None, "Write the episode as an environment: kit.Task(rows, env=...)."),
}
_NUMBERS = {
    "warmup_ratio": Annotated[float, Field(ge=0, lt=1), "a share of the steps, from 0 to under 1"],
    "lora_alpha": Positive,
    "max_seq_length": Count,
    "max_prompt_length": Count,
}
_OTHERS = ("target_modules", "peft_config", "vllm_sampling_params", "callbacks", "random_state")
NAMES = (*RENAMED, *HARMLESS, *UNSUPPORTED, *_NUMBERS, *_OTHERS)

_OF_PEFT = ("r", "lora_alpha", "target_modules", *UNSUPPORTED)
# vLLM's defaults, which ask for nothing. Under `max_tokens` that is 16.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "max_tokens": 16}
_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0, "repetition_penalty": 1.0, "min_tokens": 0}
_RULES = ("logit_bias", "allowed_token_ids", "bad_words", "guided_decoding", "structured_outputs", "ignore_eos")
_END_OF_TURN = re.compile(r"<[|\uff5c].+[|\uff5c]>|</s>|<eos>|<end_of_turn>|<turn\|>")


@dataclass
class Ported:
    """A call in the kit's own words."""

    config: dict[str, Any]
    keywords: dict[str, Any]
    callbacks: list[Any] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)

    @property
    def line(self) -> str:
        """What the user should know of it, or nothing."""
        needless = [f"Not needed here, and passed over: {', '.join(self.passed_over)}."] if self.passed_over else []
        return " ".join(needless + self.notes)

    def settle(self, where: dict[str, Any], name: str, value: Any, source: str) -> None:
        if where.setdefault(name, value) != value:
            self.faults.append(f"{name} is {where[name]}, and {source} makes it {value}. Give one.")


def ported(config: Mapping[str, Any], keywords: Mapping[str, Any]) -> Ported:
    call = Ported(dict(config), dict(keywords))
    given: dict[str, Any] = {}
    for options in (call.config, call.keywords):
        for name in [name for name in options if name in NAMES]:
            call.settle(given, name, options.pop(name), "a keyword")
    if lora := given.get("peft_config"):
        given = without_none({name: _field(lora, name) for name in _OF_PEFT}) | given
    for name, value in given.items():
        if name in RENAMED:
            # `torch.bfloat16` is "bfloat16".
            call.settle(
                call.keywords, RENAMED[name], re.sub("^torch.", "", str(value)) if "dtype" in name else value, name
            )
        elif name in HARMLESS and value:
            call.passed_over.append(name)
        elif name in UNSUPPORTED and value not in (UNSUPPORTED[name][0], [], {}):
            call.faults.append(f'The kit cannot honour "{name}". {UNSUPPORTED[name][1]}')
    if "random_state" in given and "seed" not in call.keywords:
        call.config.setdefault("seed", given["random_state"])
    if "target_modules" in given:
        _target_modules(call, given["target_modules"])
    if "vllm_sampling_params" in given:
        _sampling(call, given["vllm_sampling_params"])
    _numbers(call, {name: given[name] for name in _NUMBERS if name in given})
    _whole_groups(call)
    callbacks = given.get("callbacks", [])
    call.callbacks = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    return call


def _numbers(call: Ported, given: dict[str, Any]) -> None:
    if faults := faults_in(given, _NUMBERS, "The config"):
        call.faults += faults
        return
    if "warmup_ratio" in given and not call.config.get("warmup_steps"):
        # Transformers takes a value under 1 for a share of the steps.
        call.config["warmup_steps"] = given["warmup_ratio"]
    if "lora_alpha" in given:
        # It scales the learning rate once the plan has a rank: see `trl_options.build`.
        call.config["lora_alpha"] = given["lora_alpha"]
    lengths = [name for name in ("max_seq_length", "max_prompt_length") if name in given]
    if len(lengths) == 2 and "max_completion_length" not in call.config:
        call.config["max_completion_length"] = given["max_seq_length"] - given["max_prompt_length"]
    elif lengths:
        call.notes.append(f"Prompts are measured and never cut, whatever {' and '.join(lengths)} may say.")


def _target_modules(call: Ported, targets: Any) -> None:
    names = set(map(str, targets)) if isinstance(targets, list | tuple | set) else {str(targets)}
    if frozen := sorted(name for name in names if re.search("embed|lm_head", name)):
        call.faults.append(f"target_modules has {' and '.join(frozen)}. {_PLAIN_LORA}")
    elif names not in ({"all-linear"}, set(PROJECTIONS)):
        call.notes.append("LoRA goes on all of the model's projections, not only on target_modules.")


def _sampling(call: Ported, params: Any) -> None:
    """As in Unsloth, what these set wins over the config."""
    for name, default in _SAMPLING.items():
        # In vLLM, a top_k of -1 is none.
        if (value := _field(params, name)) not in (None, default, -1):
            call.config["max_completion_length" if name == "max_tokens" else name] = value
    refused = [name for name, default in _PENALTIES.items() if _field(params, name) not in (None, default)]
    refused += [name for name in _RULES if _field(params, name)]
    stops = _field(params, "stop") or []
    if not all(_END_OF_TURN.fullmatch(str(stop)) for stop in ([stops] if isinstance(stops, str) else stops)):
        refused.append("stop")
    if refused:
        call.faults.append(
            f"The kit cannot honour {', '.join(refused)} in vllm_sampling_params. A completion ends with the model's "
            "own end token, and is sampled by temperature, top_p, top_k and min_p. For a format, use a grammar."
        )


def _whole_groups(call: Ported) -> None:
    """Where TRL would refuse a step that ends inside a group, Unsloth makes a batch one group."""
    config = call.config
    sizes: list[Any] = [
        config.get(name) for name in ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations")
    ]
    if {"steps_per_generation", "generation_batch_size"} & set(config) or not all(
        type(n) is int and n > 0 for n in sizes
    ):
        return
    batch, batches, group = sizes
    if batch * batches % group:
        config["per_device_train_batch_size"] = group
        call.notes.append(f"per_device_train_batch_size becomes {group}, as in Unsloth: a step holds whole groups.")


def _field(source: Any, name: str) -> Any:
    return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)
