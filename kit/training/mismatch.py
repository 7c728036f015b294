"""Correcting for a sampler whose arithmetic is not the learner's, by TRL's `vllm_importance_sampling_*` options."""

import math
from typing import Any

import torch

MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")


def importance_ratio(difference: torch.Tensor, args: Any) -> torch.Tensor:
    """`difference` is the learner's log-probability less the sampler's, and zero where there is no token."""
    level, _, treatment = args.vllm_importance_sampling_mode.partition("_")
    ratio = (difference.sum(-1, keepdim=True) if level == "sequence" else difference).exp()
    low, high = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    bounded = ratio.clamp(low or 0.0, math.inf if high is None else high)
    return bounded if treatment == "truncate" else ratio.where(ratio == bounded, 0.0)
