"""The live view of a run."""

import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import psutil
from IPython.display import DisplayHandle
from markupsafe import Markup
from tqdm import tqdm

from kit.app.notebook.widgets import bundle
from kit.core.episodes import Record
from kit.core.hardware import GIB
from kit.report.markup import div, image, styled, tag
from kit.report.plots import Metrics, knows_success, plot_run
from kit.report.transcript import side_by_side

# The curves are drawn again once that costs no more than this share of the time since they last were.
TIME_SHARE = 0.01
SECONDS_BETWEEN_UPDATES = 1
# Early in a run they are also drawn when the steps have doubled, and this long has passed.
EARLY_SECONDS = 10
RECENT_STEPS = 30


class Dashboard:
    """Plain HTML that replaces itself. A widget would ask a busy kernel for its state after a reload, and hang."""

    def __init__(self, info: dict[str, Any], total_steps: int, step: int, history: Metrics) -> None:
        self._total, self._step, self._history = total_steps, step, list(history)
        self._dev = {int(at): score for at, score in info.get("dev", {}).items() if int(at) <= step}
        self._info = info | {"dev": self._dev, "held_out": None}
        self._notes = [f"Resuming at step {step} of {total_steps}."] if step else []
        self._rollouts: dict[str, Record] = {}
        self._curves: Markup | None = None
        self._closed = False
        self._next_update = self._drawn_at = -math.inf
        self._drawn_steps, self._drawing_seconds = 0, 0.0
        self._output = DisplayHandle()
        self._output.display(self._forms(), raw=True)

    def step(self, row: dict[str, Any], best: Record, worst: Record) -> None:
        self._step = row["step"]
        self._history.append(row)
        self._rollouts = {"Latest group, best rollout": best, "Worst rollout": worst}
        if time.perf_counter() >= self._next_update:
            self._update()

    def dev(self, step: int, score: float) -> None:
        self._dev[step] = score
        self._update()

    def warn(self, text: str) -> None:
        self._notes.append(text)
        self._update()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._update()

    def _update(self) -> None:
        self._output.update(self._forms(), raw=True)
        self._next_update = time.perf_counter() + SECONDS_BETWEEN_UPDATES

    def _forms(self) -> dict[str, Any]:
        waited, doubled = time.perf_counter() - self._drawn_at, len(self._history) >= 2 * self._drawn_steps
        due = self._closed or waited * TIME_SHARE >= self._drawing_seconds or (doubled and waited >= EARLY_SECONDS)
        if self._history and due:
            began = time.thread_time()
            self._curves = image(plot_run(self._history, self._info).png(), "png", "The training curves")
            self._drawn_at, self._drawn_steps = time.perf_counter(), len(self._history)
            self._drawing_seconds = time.thread_time() - began
        return bundle(styled(self._content()), self._status())

    def _content(self) -> Iterator[Markup | None]:
        yield div("kit-big", self._status())
        yield div("kit-track", tag("div", style=f"width:{self._step / self._total:.1%}"))
        yield div("kit-dim", " · ".join(self._facts()))
        yield from (div("kit-warning", note) for note in self._notes)
        yield self._curves
        try:
            yield div("kit-window", side_by_side(self._rollouts))
        except Exception as error:  # Whatever an environment puts in its messages, showing it must not end the run.
            yield div("kit-dim", f"The latest rollouts cannot be shown: {error!r}")

    def _status(self) -> str:
        place = f"{self._step} of {self._total}"
        if self._step == self._total:
            return f"Trained for {place} steps"
        if self._closed:
            return f"Stopped after {place} steps"
        if not self._history:
            return f"Step {place}"
        return f"Step {place}, about {tqdm.format_interval(self._pace() * (self._total - self._step))} left"

    def _facts(self) -> Iterator[str]:
        if not self._history:
            yield "The first step is the slowest. The curves appear when it ends."
            return
        latest = self._history[-1]
        yield f"reward {latest['reward']:.2f}"
        yield f"{self._pace():.1f} s a step"
        if "peak_gib" in latest:
            yield f"GPU memory {latest['memory_gib']:.1f} GiB, {latest['peak_gib']:.1f} at its peak"
        else:
            yield f"memory {psutil.Process().memory_info().rss / GIB:.1f} GiB"
        if self._dev:
            best = max(self._dev, key=lambda step: (self._dev[step], step))
            score = format(self._dev[best], ".0%" if knows_success(self._history, self._info) else ".3f")
            yield f"best on the dev split: {score} at step {best}"
        if latest.get("cut_off"):
            yield f"{latest['cut_off']:.0%} of completions cut off"
        if latest.get("lost"):
            yield f"{latest['lost']} episodes could not be scored"
        if not self._closed:
            yield "after a reload of the page this view stands still, and training goes on"

    def _pace(self) -> float:
        # The first step also compiles and records graphs.
        return fmean(row["seconds"] for row in self._history[1:][-RECENT_STEPS:] or self._history)
