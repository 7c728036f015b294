"""Inside a notebook's kernel: any GPU is planned as a T4, and training keeps a T4's time, from counted work."""

import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from unittest import mock

import torch

import kit
from benchmarks.runners import GPU, T4, stand_in_for_a_t4
from kit.core.hardware import GIB, detect
from kit.engine.fast.work import Work
from kit.envs import rollouts

# These call the environments, the rewards and the tools.
OUTSIDE_THE_MODEL = ("_call", "_grade", "run_tools")


class StandIn:
    """`keywords` are laid over those of the notebook's first `kit.train`, whose figures become `result`."""

    def __init__(self, keywords: dict[str, Any], own_kernels: bool = False) -> None:
        self.keywords, self.outside_seconds = keywords, 0.0
        self.result: dict[str, Any] = {}
        self.work: Work | None = None
        self._train, kit.train = kit.train, self.train
        if GPU:
            stand_in_for_a_t4(own_kernels)
            # Only the kit is told. Triton must go on compiling for the card that is there.
            for name, module in list(sys.modules.items()):
                if name.split(".")[0] == "kit" and vars(module).get("detect") is detect:
                    vars(module)["detect"] = _detect_a_t4

    def t4_seconds(self) -> float:
        return self.work.t4_seconds(self.outside_seconds) if self.work else 0.0

    def train(self, task: kit.Task, model: Any = None, **keywords: Any) -> kit.Run:
        kit.train, start_counting, now, began = self._train, Work.__init__, time.perf_counter, time.perf_counter()

        def count(work: Work, *args: Any) -> None:
            start_counting(work, *args)
            self.work = work

        def clock() -> float:
            # So that `minutes` binds as it would on a T4.
            budgeting = GPU and sys._getframe(1).f_globals.get("__name__", "").startswith("kit.training.")
            return began + self.t4_seconds() if budgeting else now()

        timed: dict[str, Any] = {name: self._timed(getattr(rollouts, name)) for name in OUTSIDE_THE_MODEL}
        with (
            mock.patch.object(Work, "__init__", count),
            mock.patch.object(time, "perf_counter", clock),
            mock.patch.multiple(rollouts, **timed),
        ):
            run = kit.train(task, model, **keywords | self.keywords)
        info = run._folder.info()
        self.result = run.summary() | {name: info.get(name) for name in ("path", "dev")}
        self.result |= {name: info["plan"][name] for name in ("unsloth", "dtype", "load_in_4bit")}
        self.result |= {"gpu": GPU and torch.cuda.get_device_name(), "t4_minutes": self.t4_seconds() / 60}
        self.result |= {"peak_gib": GPU and torch.cuda.max_memory_allocated() / GIB}
        return run

    def _timed(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            try:
                return function(*args, **keywords)
            finally:
                self.outside_seconds += time.perf_counter() - started

        return call


def _detect_a_t4() -> kit.Hardware:
    found = detect()
    return replace(found, name=f"{found.name} as a T4", capability=T4.capability)
