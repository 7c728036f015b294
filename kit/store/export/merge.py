"""Merge a LoRA adapter into its 16-bit base, one tensor at a time, and check the result."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import AutoTokenizer

from kit.core.errors import KitError, say
from kit.store.export.base import COMPANIONS, INDEX, StoredTensor, find_base, stored_tensors
from kit.store.export.rounding import round_in_forward, rounded, stochastically_rounded
from kit.store.export.streamed import NOT_PLAIN, attach, checkpoint_keys, read_adapter, stream
from kit.store.folder import exporting

RECORD = "merge.json"
SHARD_BYTES = 10**9  # A shard is in memory until it is written.
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
TOLERANCE_IN_EPS = 8
MOST_DRIFT = 0.2  # Nats a token. 16-bit arithmetic alone accounts for about a quarter of this.
FAILING_DRIFT = 0.5
COMPARED_POSITIONS = 64


def merge(
    adapter: Path,
    out: Path,
    *,
    base: str,
    revision: str | None,
    probe: list[int],
    trained_logprobs: list[float],
    trained_in_4bit: bool = False,
) -> dict[str, Any]:
    """Write base + adapter to `out` as a plain transformers model, and return how closely the two agree.

    `probe` holds the token ids to compare them on. `trained_logprobs` holds the log-probability that the model in
    training gave each of `probe[1:]`. The figures returned are described in docs/export.md.
    """
    out = out.expanduser().resolve()
    _refuse_to_replace(out)
    config, lora_tensors = read_adapter(adapter)
    if not (adapter / "tokenizer_config.json").exists():
        raise KitError(f"{adapter} holds no tokenizer. Save the one used in training there, with save_pretrained().")
    source = find_base(base, revision)
    tensors = stored_tensors(source)
    stored_dtype = max(tensors, key=lambda tensor: tensor.numel).dtype
    if stored_dtype not in DTYPES:
        raise KitError(f"{base} stores its weights as {stored_dtype}. Name its 16-bit original as the base.")
    dtype = torch.float16 if stored_dtype == "F16" else torch.bfloat16
    names = {key.rsplit(".", 2)[0] for key in lora_tensors}
    ids, size = torch.tensor(probe), sum(2 * tensor.numel for tensor in tensors) + 10**8

    with exporting(out, size) as merged, TemporaryDirectory() as scratch, torch.no_grad():
        say(f"Merging, 1 of 3: checking the adapter on {base}.")
        model = stream(source, DTYPES[stored_dtype], names, Path(scratch, "base"))
        keys = checkpoint_keys(model, [tensor.key for tensor in tensors])
        untrained, _ = _predict(model, ids)
        layers = attach(model, config, lora_tensors)
        if fused := [name for name in names if f"{name}.weight" not in keys]:
            raise KitError(f"{base} does not store {min(fused)} as a tensor of its own. {NOT_PLAIN}")
        by_key = {keys[f"{name}.weight"]: layers[name] for name in names}
        expected, logprobs = _predict(model, ids)
        base_drift = _drift(logprobs, trained_logprobs)
        keep_rounding = trained_in_4bit and base_drift > MOST_DRIFT
        if keep_rounding:
            say(
                f"On the original 16-bit weights this adapter moves by {base_drift:.2f} nats a token, and would not "
                "be the model that was trained. Merging it into the base's weights as 4-bit training rounded them."
            )
            round_in_forward(by_key, tensors)
            expected, logprobs = _predict(model, ids)
        if not (drift := _drift(logprobs, trained_logprobs)) <= FAILING_DRIFT:
            raise KitError(
                f"On {base} as it is now, the adapter is {drift:.1f} nats a token from the model that was trained, so "
                "nothing was merged. Put back the base's files, and the adapter, as they were in training."
            )

        merged.mkdir()
        _write_weights(tensors, by_key, merged, dtype, stored_dtype, keep_rounding)
        _write_companions(source, adapter, merged, dtype)

        say("Merging, 3 of 3: checking the merged model.")
        actual, logprobs = _predict(stream(merged, dtype, names, Path(scratch, "reloaded")), ids)
        report = _compare(actual, expected, untrained, dtype)
        report |= {"logprob_drift": _drift(logprobs, trained_logprobs), "base_drift": base_drift}
        report["kept_rounding"] = keep_rounding
        files = sorted(path.name for path in merged.iterdir())
        (merged / RECORD).write_text(json.dumps({**report, "files": files}, indent=2))
        _refuse_to_replace(out)  # Minutes may have passed.
    return report


def _refuse_to_replace(out: Path) -> None:
    """Only the files that an earlier merge recorded as its own may be replaced."""
    if not out.exists():
        return
    if not out.is_dir():
        raise KitError(f"{out} is a file. Choose a new folder for the merged model.")
    try:
        ours = {RECORD, *json.loads((out / RECORD).read_bytes())["files"]}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if others := {path.name for path in out.iterdir()} - ours:
        raise KitError(f"{out} holds {min(others)}, which no merge wrote. Move it away, or choose another folder.")


def _write_weights(
    tensors: list[StoredTensor],
    layers: dict[str, Any],
    folder: Path,
    dtype: torch.dtype,
    stored_dtype: str,
    keep_rounding: bool,
) -> None:
    by_key, generator = {tensor.key: tensor for tensor in tensors}, torch.Generator().manual_seed(0)
    split = split_state_dict_into_shards_factory(
        by_key,
        get_storage_size=lambda tensor: 2 * tensor.numel,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=SHARD_BYTES,
    )

    def merged(tensor: StoredTensor) -> torch.Tensor:
        weight = tensor.read()
        # A 16-bit base may keep a few sensitive tensors in float32. They stay so.
        written = dtype if tensor.dtype == stored_dtype else weight.dtype
        if tensor.key in layers:
            weight = layers[tensor.key].get_delta_weight("default").add_(rounded(weight) if keep_rounding else weight)
            weight = stochastically_rounded(weight, written, generator)
        return weight.to(written).contiguous()

    for number, (name, keys) in enumerate(split.filename_to_tensors.items(), 1):
        say(f"Merging, 2 of 3: writing file {number} of {len(split.filename_to_tensors)}.")
        try:
            save_file({key: merged(by_key[key]) for key in keys}, folder / name, metadata={"format": "pt"})
        except SafetensorError as error:  # Its way to say that the disk is full.
            raise OSError(error) from error
    if split.is_sharded:
        (folder / INDEX).write_text(json.dumps({"metadata": split.metadata, "weight_map": split.tensor_to_filename}))


def _write_companions(source: Path, adapter: Path, folder: Path, dtype: torch.dtype) -> None:
    """The base's configs, the training tokenizer with its chat template, and every end token that either knows."""
    for path in (path for pattern in COMPANIONS for path in source.glob(pattern)):
        shutil.copyfile(path, folder / path.name)
    for path in adapter.iterdir():
        if path.name == "additional_chat_templates":
            shutil.copytree(path, folder / path.name)
        elif path.is_file() and not path.name.startswith((".", "adapter_", "README", "training_args", "config.json")):
            shutil.copyfile(path, folder / path.name)

    def read(path: Path) -> dict[str, Any]:
        return json.loads(path.read_bytes()) if path.exists() else {}

    config = read(source / "config.json")
    config["dtype"] = config["torch_dtype"] = str(dtype).removeprefix("torch.")  # Older readers know only the second.
    (folder / "config.json").write_text(json.dumps(config, indent=2))

    generation, trained = read(source / "generation_config.json"), read(adapter / "generation_config.json")
    ends = [AutoTokenizer.from_pretrained(adapter).eos_token_id]
    for settings in (trained, generation, config, config.get("text_config", {})):
        value = settings.get("eos_token_id")
        ends += value if isinstance(value, list) else [value]
    generation |= {**trained, "eos_token_id": [end for end in dict.fromkeys(ends) if end is not None] or None}
    generation.pop("_from_model_config", None)
    (folder / "generation_config.json").write_text(json.dumps(generation, indent=2))


def _predict(model: Any, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits at the last positions, less their mean, which a softmax ignores; and each token's log-probability."""
    logits = model(input_ids=ids[None], use_cache=False).logits[0]
    last = logits[-COMPARED_POSITIONS:]
    return last - last.mean(-1, keepdim=True), -torch.nn.functional.cross_entropy(
        logits[:-1], ids[1:], reduction="none"
    )


def _drift(logprobs: torch.Tensor, trained: list[float]) -> float:
    return (logprobs - torch.tensor(trained)).abs().mean().item()


def _compare(
    actual: torch.Tensor, expected: torch.Tensor, untrained: torch.Tensor, dtype: torch.dtype
) -> dict[str, Any]:
    # All three were computed in float32, so a right merge differs by the rounding of its weights alone.
    # Rounding may send a few tokens to another expert, while a wrong merge moves them all: hence the median.
    error, effect = (
        ((own - expected).norm(dim=1) / expected.norm(dim=1)).median().item() for own in (actual, untrained)
    )
    tolerance = TOLERANCE_IN_EPS * torch.finfo(dtype).eps
    name = str(dtype).removeprefix("torch.")
    if not error <= tolerance:
        raise KitError(
            f"The merged model's logits are {error:.1%} off the adapter's, and {name} explains {tolerance:.1%} "
            f"at most, so it was not kept. {NOT_PLAIN}"
        )
    if error > effect / 2 > 0:
        say(
            f"The adapter moves the logits by only {effect:.2%}, and rounding to {name} by {error:.2%}, "
            "so the merged model keeps little of the training. Train for longer, or use the adapter as it is."
        )
    return {"dtype": name, "logit_error": error, "tolerance": tolerance, "adapter_effect": effect}
