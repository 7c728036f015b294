"""Where the workers come from: a launcher such as accelerate or torchrun, or this process itself."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from kit.core.errors import KitError

if TYPE_CHECKING:
    from kit.engine.parallel.team import Team

WORKER = [sys.executable, "-m", "kit.engine.parallel.worker"]
_LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


@functools.cache
def launched() -> "Team | None":
    """The processes of a launcher, if one started this. In all but the main one, this call never returns."""
    rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if size == 1 or "RANK" not in os.environ:
        return None
    for sharding in ("FSDP", "DEEPSPEED"):
        if os.environ.get(f"ACCELERATE_USE_{sharding}", "").lower() == "true":
            raise KitError(f"The kit trains an adapter on a whole model. Launch with --multi_gpu, without {sharding}.")
    if rank:
        # A new program, since this one may have touched CUDA already, and then cannot choose its GPU.
        os.execve(sys.executable, [*WORKER, "env://"], _environment())
    from kit.engine.parallel.link import Link, meet
    from kit.engine.parallel.team import Team

    team = Team(Link(meet("env://", 0, size), 0, size))
    forget_launcher()
    # They stay until the script ends, which may train again.
    atexit.register(team.dismiss)
    return team


def forget_launcher() -> None:
    for name in list(os.environ):
        if name in _LAUNCHER_VARIABLES or name.startswith(("ACCELERATE_", "TORCHELASTIC_")):
            del os.environ[name]


def count_processes(gpus: int | None, device: str) -> int:
    if team := launched():
        if gpus not in (None, team.size):
            raise KitError(f"gpus is {gpus}, and the launcher started {team.size} processes. Leave gpus out.")
        return team.size
    if gpus and gpus > 1 and device == "cuda":
        import torch

        if gpus > torch.cuda.device_count():
            raise KitError(
                f"gpus is {gpus}, and this machine shows {torch.cuda.device_count()}. "
                'On Kaggle choose Settings > Accelerator > "GPU T4 x2"; elsewhere see CUDA_VISIBLE_DEVICES.'
            )
    return gpus or 1


@contextmanager
def workers(size: int) -> Iterator["Team | None"]:
    """A team of this many processes, the main one included; or None, where it is alone."""
    if size == 1 or launched():
        yield launched()
        return
    from accelerate.utils import patch_environment

    from kit.engine.parallel.link import Link, meet
    from kit.engine.parallel.team import Team

    # Processes of one machine need open no port to the network.
    loopback = {"GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", "lo")} if sys.platform == "linux" else {}
    with ExitStack() as stack, patch_environment(**loopback):
        folder = Path(tempfile.mkdtemp(prefix="grpo-kit-"))
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        address = f"file://{folder}/store"
        children = [_spawn(address, rank, size, folder / f"{rank}.log", stack) for rank in range(1, size)]

        def last_words(rank: int) -> str:
            return (folder / f"{rank}.log").read_text(errors="replace").strip()[-1000:]

        store = meet(address, 0, size)
        for rank, child in enumerate(children, 1):
            # Connecting would wait for a dead one, and could not be interrupted.
            while not store.check([f"ready {rank}"]):
                if child.poll() is not None:
                    raise KitError(f"Worker {rank} could not start. Mend this, or leave gpus out: {last_words(rank)}")
                time.sleep(0.05)
        link = Link(store, 0, size)
        stack.callback(link.close)
        yield Team(link, last_words)


def _spawn(address: str, rank: int, size: int, log: Path, stack: ExitStack) -> subprocess.Popen:
    place = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size)}
    with log.open("wb") as output:
        # In its own session the stop button does not reach it. It ends when its input does, however this one ends.
        child = subprocess.Popen(
            [*WORKER, address],
            env=_environment() | place,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    stack.enter_context(child)
    stack.callback(child.kill)
    return child


def _environment() -> dict[str, str]:
    # A notebook may have found the kit through a change to its path.
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
