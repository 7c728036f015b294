"""A plan's fields. `planning` chooses them, and `memory` says what they take."""

from dataclasses import dataclass
from typing import Any

from kit.core.hardware import Hardware
from kit.core.options import Dtype


@dataclass(frozen=True)
class Plan:
    """How a model will be trained on some hardware. `docs/hardware.md` explains each field."""

    model: str
    hardware: Hardware
    load_in_4bit: bool
    dtype: Dtype
    lora_rank: int
    group_size: int
    prompts_per_step: int
    batch_size: int
    pack_tokens: int
    cache_tokens: int
    keep_cache: bool
    gradient_checkpointing: bool
    fast_path: bool
    unsloth: bool
    max_tokens: int
    preset: str
    # Zero for a model that reads only text.
    image_side: int = 0
    estimated_gib: float = 0.0
    reasons: tuple[str, ...] = ()
    overrides: tuple[tuple[str, Any], ...] = ()

    @property
    def device(self) -> str:
        return "cuda" if self.hardware.is_gpu else "cpu"

    @property
    def accumulation(self) -> int:
        return self.group_size * self.prompts_per_step // self.batch_size

    @property
    def ample_tokens(self) -> int:
        """A context length to ask of another library, as `max_tokens` is an estimate."""
        return max(4096, 2 * self.max_tokens)

    def __str__(self) -> str:
        return "\n".join([f"{self.model}: about {self.estimated_gib:.1f} GiB", *(f"  {r}" for r in self.reasons)])
