"""Telling whether a copy of the adapter elsewhere is out of date."""

from collections.abc import Iterable

import torch


def fingerprint(weights: Iterable[torch.Tensor]) -> list[int]:
    """A sum of each float32 tensor's bits, so that even a change in the last place shows."""
    return torch.stack([weight.detach().view(torch.int32).sum() for weight in weights]).tolist()
