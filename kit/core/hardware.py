"""Which machine this is."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kit.core.errors import KitError

GIB = 2**30
# The options of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4


@dataclass(frozen=True)
class Hardware:
    """A GPU, with its free memory and compute capability; or, with no capability, a CPU."""

    name: str
    vram_gib: float = 0.0
    capability: tuple[int, int] | None = None
    ram_gib: float | None = None

    def __post_init__(self) -> None:
        is_pair = isinstance(self.capability, tuple | list) and len(self.capability) == 2
        if (self.vram_gib or self.capability is not None) and not is_pair:
            raise KitError(f"A GPU needs its compute capability as a pair, such as (7, 5), not {self.capability!r}.")

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_bfloat16(self) -> bool:
        # torch.cuda.is_bf16_supported() says yes on a T4, which only emulates it.
        return self.capability is not None and self.capability[0] >= 8

    def __str__(self) -> str:
        if self.capability is None:
            return f"{self.name}, no GPU" + (f", {self.ram_gib:.1f} GiB of memory free" if self.ram_gib else "")
        return f"{self.name}, {self.vram_gib:.1f} GiB free, compute capability {'.'.join(map(str, self.capability))}"


def detect() -> Hardware:
    """The current GPU, or the CPU where there is none."""
    import psutil
    import torch

    ram = psutil.virtual_memory().available / GIB
    if not torch.cuda.is_available():
        return Hardware(f"CPU ({torch.get_num_threads()} threads)", ram_gib=ram)
    free, total = torch.cuda.mem_get_info()
    # What torch holds but does not use is free too, and a cap on this process binds like a smaller card.
    room = min(free + torch.cuda.memory_reserved(), total * torch.cuda.get_per_process_memory_fraction())
    usable = (room - torch.cuda.memory_allocated()) / GIB
    return Hardware(torch.cuda.get_device_name(), usable, torch.cuda.get_device_capability(), ram)


def release_memory() -> None:
    """Hand back what nothing refers to any more. It never imports torch."""
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Have glibc keep what is freed, as torch's GPU allocator does. Else each large tensor is faulted in anew."""
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    if libc is None or not hasattr(libc, "malloc_trim"):
        yield
        return
    libc.mallopt(_MMAP_MAX, 0)
    libc.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        # They cannot be read back. These are the values that glibc arrives at by itself, given large tensors.
        for option, value in ((_MMAP_MAX, 2**16), (_MMAP_THRESHOLD, 2**25), (_TRIM_THRESHOLD, 2**26)):
            libc.mallopt(option, value)
        libc.malloc_trim(0)


def platform() -> str:
    """One of "kaggle", "colab" and "local". Kaggle sets Colab's variable too, so it is asked first."""
    if "KAGGLE_KERNEL_RUN_TYPE" in os.environ:
        return "kaggle"
    return "colab" if "COLAB_RELEASE_TAG" in os.environ else "local"
