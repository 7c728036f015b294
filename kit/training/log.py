"""Everyone who hears of a run's steps: its folder, its mirror, the trackers and the screen."""

from collections.abc import Callable
from typing import Any

from kit.core.episodes import Episode
from kit.core.errors import say
from kit.report.progress import Watcher
from kit.store.folder import EPISODES, METRICS, RunFolder
from kit.store.mirrors import Mirror
from kit.training.advantages import groups_of
from kit.training.config import Config
from kit.training.progress import Progress
from kit.training.symptoms import symptoms
from kit.training.tracking import Tracking

# Takes run.json, the number of steps, the step to start at, and the metrics so far.
Watch = Callable[[dict[str, Any], int, int, list[dict[str, Any]]], Watcher]


class Log:
    def __init__(self, config: Config, folder: RunFolder, mirror: Mirror | None, tracking: Tracking) -> None:
        self.config, self.folder, self.mirror, self.tracking = config, folder, mirror, tracking

    def open(self, watch: Watch, step: int, total_steps: int) -> Watcher:
        self.folder.rewind(step)
        self.history = self.folder.read(METRICS)
        self._warned = set(symptoms(self.history))
        self.watcher = watch(self.folder.info(), total_steps, step, list(self.history))
        return self.watcher

    def step(self, row: dict[str, Any], episodes: list[Episode]) -> None:
        """`episodes` are those that were trained on, guided ones included."""
        step, size = row["step"], self.config.group_size
        scored = (own for group in groups_of(episodes, size) if (own := [e for e in group if not (e.lost or e.guided)]))
        ranked = sorted(next(scored), key=lambda episode: episode.reward)
        guided = [episode for episode in episodes if episode.guided][:1]
        records = [{"step": step} | episode.record() for episode in (ranked[-1], ranked[0], *guided)]
        best, worst = records[:2]
        if self.config.log_episodes == "all":
            records = [{"step": step, "group": n // size} | e.record(ids=True) for n, e in enumerate(episodes)]
        self.folder.append(METRICS, [row])
        self.folder.append(EPISODES, records)
        self.history.append(row)
        self.watcher.step(row, best, worst)
        self.tracking.step(row, best, worst)
        if row["skipped"]:
            say(f"Step {step} was skipped: its gradient was not finite.")
        for name, warning in symptoms(self.history).items():
            if name not in self._warned:
                self._warned.add(name)
                self.watcher.warn(f"Warning at step {step}: {warning}")

    def dev(self, progress: Progress) -> None:
        self.folder.update(dev=progress.dev, dev_measure=progress.dev_measure)
        self.watcher.dev(progress.step, progress.dev[progress.step])
        self.tracking.figures(progress.step, {f"dev/{progress.dev_measure}": progress.dev[progress.step]})

    def send(self) -> None:
        if self.mirror:
            self.mirror.send(self.folder.path)
