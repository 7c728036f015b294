"""What a training step and the preflight's trial of one have in common."""

from collections.abc import Callable
from typing import TypeVar

import torch

from kit.core.episodes import Episode, Turn
from kit.engine.policy import Policy

T = TypeVar("T")


def per_token(episodes: list[Episode], values: Callable[[Turn], list], dtype: torch.dtype) -> torch.Tensor:
    """One row an episode, one column a written token, and zeros after its end."""
    rows = [[value for turn in episode.turns for value in values(turn)] for episode in episodes]
    width = max(1, *map(len, rows))
    return torch.tensor([row + [0] * (width - len(row)) for row in rows], dtype=dtype)


def free_in(turn: Turn) -> list[bool]:
    """Which tokens the model chose, as opposed to those that a grammar forced."""
    return [not mask or mask.count > 1 for mask in turn.masks]


def within_memory(policy: Policy, attempt: Callable[[], T], again: Callable[[], T] | None = None) -> T:
    """Differentiate, in smaller packs each time that memory runs out.

    Half a backward pass spoils the gradients, so they are dropped: `again` must make up any that were there before.
    """
    while True:
        try:
            return attempt()
        except torch.OutOfMemoryError:
            # Only outside this block are the failed pass's tensors let go.
            attempt = again or attempt
        policy.model.zero_grad()
        policy.shrink_update()
