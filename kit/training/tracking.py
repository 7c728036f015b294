"""Sending a run's figures to the trackers that `report_to` names.

Transformers' own integrations see TRL's figures alone, and start W&B with its defaults, which upload the command line,
the console and the git state. These send what is written here, and nothing else.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from kit.core.episodes import Record, as_messages
from kit.core.errors import KitError, say
from kit.core.images import map_images
from kit.core.redaction import redact

EPISODES_EVERY = 10
# The defaults of `tracking`.
VARIABLES = {"project": "WANDB_PROJECT", "entity": "WANDB_ENTITY", "group": "WANDB_RUN_GROUP"}
COLUMNS = ["step", "which", "reward", "success", "episode"]


@dataclass(frozen=True)
class Tracked:
    """What a tracker is told of a run as it starts or resumes."""

    id: str
    name: str
    project: str
    entity: str | None
    group: str | None
    folder: Path
    step: int
    settings: dict[str, Any]
    trackio_space_id: str | None = None


class Tracker(Protocol):
    def figures(self, step: int, figures: dict[str, float]) -> None: ...

    def episodes(self, step: int, episodes: dict[str, Record]) -> None: ...

    def close(self) -> None: ...


class Tracking:
    """All of a run's trackers. One that fails during training is dropped: the run folder still has everything."""

    def __init__(self, names: Iterable[str], run: Tracked) -> None:
        self._trackers: dict[str, Tracker] = {}
        for name in names:
            try:
                self._trackers[name] = TRACKERS[name](run)
            except Exception as error:  # Each library has errors of its own.
                self.close()
                raise KitError(f"{name} could not start ({error}). Mend that, or take it out of report_to.") from error

    def step(self, row: dict[str, Any], best: Record, worst: Record) -> None:
        step = row["step"]
        figures = {name if "/" in name else f"train/{name}": value for name, value in row.items() if name != "step"}
        self.figures(step, figures)
        if step == 1 or step % EPISODES_EVERY == 0:
            shown = {"best": _shown(best), "worst": _shown(worst)}
            self._each(lambda tracker: tracker.episodes(step, shown))

    def result(self, step: int, held_out: dict[str, Any]) -> None:
        low, high = held_out["gain_ci"] or (None, None)
        figures = held_out | {"gain_low": low, "gain_high": high, "reward": held_out["reward"]["trained"]}
        self.figures(step, {f"held_out/{name}": value for name, value in figures.items()})

    def figures(self, step: int, figures: Mapping[str, Any]) -> None:
        numbers = {name: float(value) for name, value in figures.items() if isinstance(value, int | float)}
        self._each(lambda tracker: tracker.figures(step, numbers))

    def close(self) -> None:
        self._each(lambda tracker: tracker.close())
        self._trackers = {}

    def _each(self, call: Callable[[Tracker], None]) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                call(tracker)
            except Exception as error:
                del self._trackers[name]
                # Left open, it would hold the run's id, and a resume in this process could not start it again.
                with suppress(Exception):
                    tracker.close()
                say(f"Warning: {name} failed ({error}), and is told no more. Training goes on.")


class WeightsAndBiases:
    def __init__(self, run: Tracked) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        # Hidden, so that a mirror passes over it.
        folder = run.folder / ".wandb"
        folder.mkdir(exist_ok=True)
        quiet = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            x_save_requirements=False,
        )
        self._table = wandb.Table
        self._run = wandb.init(
            id=run.id,
            resume="allow",
            reinit="create_new",
            name=run.name,
            project=run.project,
            entity=run.entity,
            group=run.group,
            dir=folder,
            config=redact(run.settings),
            allow_val_change=True,
            settings=quiet,
        )
        # W&B's own step cannot go back, as a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def figures(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step, **figures})

    def episodes(self, step: int, episodes: dict[str, Record]) -> None:
        self._run.log({"step": step, "episodes": self._table(columns=[*COLUMNS], data=_rows(step, episodes))})

    def close(self) -> None:
        self._run.finish()


class TensorBoard:
    def __init__(self, run: Tracked) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # What was logged after the checkpoint is hidden, as those steps are taken again.
        self._writer = SummaryWriter(run.folder / "tensorboard", purge_step=run.step + 1 if run.step else 0)
        self._writer.add_text("settings", _verbatim(json.dumps(redact(run.settings), indent=2)), run.step)

    def figures(self, step: int, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def episodes(self, step: int, episodes: dict[str, Record]) -> None:
        for which, record in episodes.items():
            self._writer.add_text(f"episodes/{which}", _verbatim(_transcript(record)), step)

    def close(self) -> None:
        self._writer.close()


class Trackio:
    def __init__(self, run: Tracked) -> None:
        import trackio

        self._trackio = trackio
        trackio.init(
            run.project,
            f"{run.name}-{run.id[:6]}",
            group=run.group,
            space_id=run.trackio_space_id,
            private=True,
            config=redact(run.settings),
            resume="allow",
            embed=False,
        )

    def figures(self, step: int, figures: dict[str, float]) -> None:
        self._trackio.log(figures, step=step)

    def episodes(self, step: int, episodes: dict[str, Record]) -> None:
        self._trackio.log({"episodes": self._trackio.Table(columns=COLUMNS, data=_rows(step, episodes))}, step=step)

    def close(self) -> None:
        self._trackio.finish()


class Weave:
    """An episode is a trace, with a call for each turn."""

    def __init__(self, run: Tracked) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import weave

        unasked = ("capture_code", "capture_system_info", "implicitly_patch_integrations", "print_call_link")
        self._run = run.id
        self._client = weave.init(
            "/".join(filter(None, (run.entity, run.project))), settings=dict.fromkeys(unasked, False)
        )

    def figures(self, step: int, figures: dict[str, float]) -> None:
        """Weave keeps traces alone."""

    def episodes(self, step: int, episodes: dict[str, Record]) -> None:
        for which, record in episodes.items():
            outcome = {name: record[name] for name in ("reward", "parts", "success", "lost")}
            with self._call("episode", {"run": self._run, "step": step, "which": which}, outcome) as episode:
                for turn in record["turns"]:
                    answer = {"reply": turn["reply"], "reward": turn["reward"]}
                    with self._call("turn", {"observation": turn["observation"]}, answer, episode):
                        pass

    def close(self) -> None:
        self._client.flush()

    @contextmanager
    def _call(self, name: str, inputs: dict[str, Any], output: dict[str, Any], parent: Any = None) -> Iterator[Any]:
        call = self._client.create_call(name, inputs, parent, use_stack=False)
        yield call
        self._client.finish_call(call, output)


TRACKERS: dict[str, Callable[[Tracked], Tracker]] = {
    "wandb": WeightsAndBiases,
    "tensorboard": TensorBoard,
    "trackio": Trackio,
    "weave": Weave,
}


def _shown(record: Record) -> Record:
    return redact(map_images(record, lambda image: "(picture)"))


def _rows(step: int, episodes: dict[str, Record]) -> list[list[Any]]:
    return [[step, which, own["reward"], own["success"], _transcript(own)] for which, own in episodes.items()]


def _transcript(record: Record) -> str:
    lines = []
    for turn in record["turns"]:
        messages = as_messages(turn["observation"])
        lines += [f"{message.get('role')}: {message.get('content')}" for message in messages]
        lines.append(f"model (reward {turn['reward']:g}): {turn['reply']}")
    return "\n\n".join(lines)


def _verbatim(text: str) -> str:
    # TensorBoard reads text as Markdown.
    return "\n".join(f"    {line}" for line in text.splitlines())
