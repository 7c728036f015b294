"""The wire between the processes.

Its groups are not torch's default one, so TRL, Unsloth and vLLM each see a lone process and never wait for another.
Messages go by gloo, which reports a dead peer at once where NCCL would hang.
"""

import os
import pickle
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._utils import _unflatten_dense_tensors

# How long the main process waits for an answer. A worker may have nothing to do for as long as a run lasts.
MAIN_PATIENCE, WORKER_PATIENCE = timedelta(minutes=30), timedelta(days=20)


def meet(address: str, rank: int, size: int) -> Any:
    """The store through which the processes find each other."""
    store, _, _ = next(dist.rendezvous(address, rank, size, timeout=WORKER_PATIENCE if rank else MAIN_PATIENCE))
    # A launcher's store outlives a restart of its processes.
    return dist.PrefixStore(f"kit {os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Link:
    def __init__(self, store: Any, rank: int, size: int) -> None:
        self._store, self.rank, self.size = store, rank, size
        patience = WORKER_PATIENCE if rank else MAIN_PATIENCE
        self._gloo: Any = dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, patience)
        self._nccl: Any = None

    def use_nccl(self) -> None:
        """For weights and gradients, once every process is known to have a GPU of its own."""
        group: Any = dist.ProcessGroupNCCL
        self._nccl = self._nccl or group(dist.PrefixStore("nccl", self._store), self.rank, self.size)

    def close(self) -> None:
        if self._nccl is not None:
            self._nccl.abort()
        self._gloo = self._nccl = None

    def send(self, rank: int, message: Any) -> None:
        data = torch.frombuffer(bytearray(pickle.dumps(message)), dtype=torch.uint8)
        for part in (torch.tensor([len(data)]), data):
            self._gloo.send([part], rank, 0).wait()

    def receive(self, rank: int) -> Any:
        length = torch.zeros(1, dtype=torch.long)
        self._gloo.recv([length], rank, 0).wait()
        data = torch.empty(int(length), dtype=torch.uint8)
        self._gloo.recv([data], rank, 0).wait()
        return pickle.loads(data.numpy().tobytes())

    @torch.no_grad()
    def copy_from_main(self, weights: list[torch.Tensor]) -> None:
        flat = self._flat(weights)
        (self._nccl or self._gloo).broadcast(flat, 0).wait()
        if self.rank:
            torch._foreach_copy_(weights, _unflatten_dense_tensors(flat.to(weights[0].device), weights))

    @torch.no_grad()
    def add_gradients_to_main(self, weights: list[torch.Tensor]) -> None:
        """The workers are left with none."""
        flat = self._flat(torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights)
        (self._nccl or self._gloo).reduce(flat, 0, dist.ReduceOp.SUM).wait()
        for weight, total in zip(weights, _unflatten_dense_tensors(flat.to(weights[0].device), weights), strict=True):
            weight.grad = None if self.rank else total

    def _flat(self, tensors: Iterable[torch.Tensor]) -> torch.Tensor:
        flat = torch.cat([tensor.flatten() for tensor in tensors])
        return flat if self._nccl else flat.cpu()
