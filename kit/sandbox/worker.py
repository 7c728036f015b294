"""The warm worker. It forks a box for each request, and ends it when its leash is let go or the trainer is gone."""

import contextlib
import gc
import importlib
import json
import os
import resource
import selectors
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

from . import interpreter
from .guards import confine, usable

WARM = "cmath dataclasses datetime decimal fractions heapq itertools math random statistics string textwrap unittest"
# Numerical libraries would start threads, which a box may not.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Arrow, which pandas imports, would print that it could not start a thread.
ONE_THREAD["JE_ARROW_MALLOC_CONF"] = "background_thread:false"


def main() -> None:
    settings = json.loads(sys.argv[2])
    control = socket.socket(fileno=settings["control"])
    sys.argv[:] = [""]
    sys.path += settings["packages"]
    os.environ.clear()
    os.environ.update(ONE_THREAD)
    with contextlib.suppress(ValueError, OSError):  # Each open box takes a descriptor here.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        for module in (*WARM.split(), *settings["preload"]):
            importlib.import_module(module)
    except ImportError as error:
        return interpreter.tell(control.fileno(), {"missing": str(error)})
    guards: list[str] = []
    for guard in settings["guards"]:
        if _reap(*_fork(settings["temporary"], partial(usable, [*guards, guard])), kill=False) == 0:
            guards.append(guard)
    gc.freeze()  # Or a collection in a box would copy every page.
    interpreter.tell(control.fileno(), {"guards": guards})
    _serve(control, settings["temporary"], guards)


def _serve(control: socket.socket, temporary: str, guards: list[str]) -> None:
    boxes: dict[int, tuple[int, str]] = {}
    selector = selectors.PollSelector()
    selector.register(control, selectors.EVENT_READ)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        while True:
            for key, _ in selector.select():
                if key.fileobj is not control:
                    selector.unregister(key.fd)
                    interpreter.tell(key.fd, {"status": _reap(*boxes.pop(key.fd), kill=True)})
                    os.close(key.fd)
                    continue
                request, descriptors, _, _ = socket.recv_fds(control, 1, 3)
                if not request:
                    return
                channel, output, leash = descriptors
                try:
                    boxes[leash] = _fork(temporary, partial(_box, channel, output, guards))
                except OSError as error:
                    interpreter.tell(leash, {"error": str(error)})
                    os.close(leash)
                else:
                    selector.register(leash, selectors.EVENT_READ)
                    interpreter.tell(leash, {"pid": boxes[leash][0]})
                os.close(channel)
                os.close(output)
    finally:
        for box in boxes.values():
            _reap(*box, kill=True)


def _fork(temporary: str, job: Callable[[], Any]) -> tuple[int, str]:
    folder = tempfile.mkdtemp(prefix="kit-box-", dir=temporary)
    try:
        pid = os.fork()
    except OSError:
        os.rmdir(folder)
        raise
    if pid:
        return pid, folder
    try:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.setsid()
        os.chdir(folder)
        job()
        os._exit(0)
    finally:
        os._exit(1)


def _reap(pid: int, folder: str, kill: bool) -> int:
    # Until it is waited for, the id cannot pass to another process.
    for send in (os.kill, os.killpg) if kill else ():
        with contextlib.suppress(OSError):
            send(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(RecursionError):  # Folders nested too deep to remove must not end the other boxes.
        shutil.rmtree(folder, ignore_errors=True)
    return status


def _box(channel: int, output: int, guards: list[str]) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.dup2(channel, 3)
    os.closerange(4, max(map(int, os.listdir("/dev/fd"))) + 1)  # Among them are the other boxes' leashes.
    with open(3, "rb") as requests:
        try:
            settings = json.loads(requests.readline())
            confine(guards, settings["memory"])
            interpreter.furnish(settings["files"])
        except Exception as error:
            return interpreter.tell(3, {"error": repr(error)})
        interpreter.tell(3, {"folder": os.getcwd()})
        interpreter.serve(requests, settings["chars"], settings["memory"])
