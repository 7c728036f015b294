"""The base model's files: where they are, and their tensors, one at a time."""

import json
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import httpx
import torch
from huggingface_hub import snapshot_download, try_to_load_from_cache
from safetensors import SafetensorError, safe_open

from kit.core.errors import KitError, say
from kit.core.secrets import find_token
from kit.store import hub

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
# What a merged model takes from its base. llama.cpp reads tokenizer.model, which transformers no longer saves.
COMPANIONS = ("config.json", "generation_config.json", "*processor_config.json", "tokenizer.model", "LICENSE*")


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    dtype: str  # as safetensors names it: "BF16"
    shape: tuple[int, ...]

    @property
    def numel(self) -> int:
        return prod(self.shape)

    def read(self) -> torch.Tensor:
        # The pages of a memory-mapped shard would stay resident.
        with safe_open(self.file, "pt", backend="pread") as file:
            return file.get_tensor(self.key)


def find_base(base: str, revision: str | None) -> Path:
    """The folder that holds `base`. The Hub is called only for what the cache lacks."""
    folder = Path(base).expanduser()
    if not folder.is_dir():
        try:
            folder = _cached(base, revision) or _download(base, revision)
        except KitError:
            raise
        except (OSError, ValueError, httpx.HTTPError) as error:
            raise KitError(
                f"The base model {base} is not a folder, is not in the cache, and could not be downloaded "
                f"({type(error).__name__}). Check its name and the connection; a gated or private model needs HF_TOKEN."
            ) from None
    if not _is_whole(folder):
        raise KitError(
            f"The base model {base} lacks config.json or some of its {SINGLE} files. "
            "Download it again, or load it and save it with save_pretrained()."
        )
    _refuse_quantised(base, folder)
    return folder


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Every tensor of the checkpoint, from the files' headers alone."""
    tensors = []
    for name in _shard_names(folder):
        try:
            with safe_open(folder / name, "pt", backend="pread") as file:
                for key in file.offset_keys():
                    view = file.get_slice(key)
                    tensors.append(StoredTensor(folder / name, key, view.get_dtype(), tuple(view.get_shape())))
        except SafetensorError as error:
            raise KitError(f"{folder / name} is damaged ({error}). Delete it and download the model again.") from None
    return tensors


def _cached(repo: str, revision: str | None) -> Path | None:
    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    return Path(config).parent if isinstance(config, str) and _is_whole(Path(config).parent) else None


def _download(repo: str, revision: str | None) -> Path:
    options: dict[str, Any] = {"revision": revision, "token": find_token() or False, "endpoint": hub.endpoint()}
    # The index names the shards: some repos hold their weights a second time in another format.
    folder = Path(snapshot_download(repo, allow_patterns=[*COMPANIONS, INDEX], **options))
    _refuse_quantised(repo, folder)
    say(f"Downloading the 16-bit weights of {repo}, to merge into.")
    return Path(snapshot_download(repo, allow_patterns=_shard_names(folder), **options))


def _shard_names(folder: Path) -> list[str]:
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [SINGLE]
    return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))


def _is_whole(folder: Path) -> bool:
    return all((folder / name).exists() for name in ["config.json", *_shard_names(folder)])


def _refuse_quantised(base: str, folder: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    if config.get("quantization_config") or config.get("text_config", {}).get("quantization_config"):
        raise KitError(
            f"{base} is quantised, and an adapter merged into quantised weights is rounded away. "
            "Name the 16-bit model that it was made from as the base."
        )
