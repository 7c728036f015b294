"""The live view of a run."""

import math
import time
from collections.abc import Iterator
from statistics import fmean
from typing import Any

import psutil
from markupsafe import Markup

from kit.app.notebook.widgets import Screen, bundle, show
from kit.core.episodes import Record
from kit.core.hardware import GIB, platform
from kit.report.charts import chart_grid
from kit.report.curves import Metrics, panels
from kit.report.markup import div, styled, tag
from kit.report.text import title
from kit.report.transcript import side_by_side

# Drawing waits until it costs no more than this share of the time since it last drew.
TIME_SHARE = 0.01
STILL_SECONDS = 120
RECENT_STEPS = 30


class Dashboard:
    """A widget while the run trains. When it ends, a still takes its place, which needs no kernel."""

    def __init__(self, info: dict[str, Any], total_steps: int, step: int, history: Metrics) -> None:
        self._title, self._total, self._step, self._history = title(info), total_steps, step, history
        self._dev = {int(at): success for at, success in info.get("dev", {}).items() if int(at) <= step}
        self._warnings: list[str] = []
        self._tries: dict[str, Record] = {}
        self._closed = False
        self.screen = Screen()
        self.screen.draw(self._content())
        self._output = show(self._still(), self._status(), self.screen.html)
        self._next_drawing, self._next_still = -math.inf, time.perf_counter() + STILL_SECONDS

    def step(self, row: dict[str, Any], best: Record, worst: Record) -> None:
        self._step = row["step"]
        self._history.append(row)
        self._tries = {"Latest group, best try": best, "Worst try": worst}
        if time.perf_counter() >= self._next_drawing:
            self._draw()

    def dev(self, step: int, success: float) -> None:
        self._dev[step] = success
        self._draw()

    def warn(self, text: str) -> None:
        self._warnings.append(text)
        self._draw()

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._draw()

    def _draw(self) -> None:
        began, working = time.perf_counter(), time.thread_time()
        self.screen.draw(self._content())
        if self._closed:
            self._output.update(bundle(self._still(), self._status()), raw=True)
        elif began >= self._next_still and platform() != "colab":
            # For a notebook that is saved while it runs. Colab saves the widget itself.
            self._output.update(bundle(self._still(), self._status(), self.screen.html), raw=True)
            self._next_still = began + STILL_SECONDS
        self._next_drawing = began + (time.thread_time() - working) / TIME_SHARE

    def _still(self) -> Markup:
        return styled(self._content(still=True))

    def _content(self, still: bool = False) -> Iterator[Markup]:
        yield div("kit-row kit-apart", div("kit-big", self._status()), div("kit-dim", self._title))
        yield div("kit-track", tag("div", class_="kit-main", style=f"width:{self._step / self._total:.1%}"))
        yield div("kit-dim", " · ".join(self._facts()))
        yield from (div("kit-warning", warning) for warning in self._warnings)
        if self._history:
            yield chart_grid(panels(self._history, self._dev).values(), self._step, as_images=still)
        if self._tries:
            try:
                tries = side_by_side(self._tries)
            except Exception as error:  # Whatever an environment puts in its messages, showing it must not end the run.
                tries = div("kit-dim", f"The latest tries cannot be shown: {error!r}")
            yield div("kit-window", tries)

    def _status(self) -> str:
        if self._closed or self._step == self._total:
            return (
                f"{'Trained for' if self._step == self._total else 'Stopped after'} {self._step} of {self._total} steps"
            )
        left = f", about {_duration(self._pace() * (self._total - self._step))} left" if self._history else ""
        return f"Step {self._step} of {self._total}{left}"

    def _facts(self) -> Iterator[str]:
        if not self._history:
            yield "The first step is the slowest. The curves appear when it ends."
            return
        latest = self._history[-1]
        yield f"{self._pace():.1f} s a step"
        if "peak_gib" in latest:
            yield f"GPU memory {latest['memory_gib']:.1f} GiB, {latest['peak_gib']:.1f} at its peak"
        else:
            yield f"memory {psutil.Process().memory_info().rss / GIB:.1f} GiB"
        if self._dev:
            best = max(self._dev, key=lambda step: (self._dev[step], step))
            yield f"best on the dev split: {self._dev[best]:.0%} at step {best}"
        if latest.get("cut_off"):
            yield f"{latest['cut_off']:.0%} of replies cut off"
        if latest.get("lost"):
            yield f"{latest['lost']} episodes could not be scored"

    def _pace(self) -> float:
        # The first step also compiles and records graphs.
        return fmean(row["seconds"] for row in self._history[1:][-RECENT_STEPS:] or self._history)


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{math.ceil(seconds)} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
