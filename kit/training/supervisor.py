"""What happens around each optimiser step: logs, warnings, the dev split, checkpoints and the clock."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainerCallback

from kit.core.errors import KitError, say
from kit.core.hardware import GIB
from kit.engine.policy import Policy
from kit.report.progress import watch
from kit.store import checkpoints
from kit.store.folder import EPISODES, METRICS, RunFolder
from kit.store.mirrors import Mirror
from kit.training import evaluation
from kit.training.advantages import groups_of
from kit.training.collecting import Collector, describe
from kit.training.settings import Settings
from kit.training.stopping import StopSignals
from kit.training.symptoms import symptoms
from kit.training.tracking import Tracking

SAVE_STEPS, SAVE_SECONDS, SAVE_SHARE = 10, 60, 0.03
# Float16's gradient scaler starts high, and may halve itself this often before a step goes through.
MOST_SKIPPED_IN_A_ROW = 12


@dataclass
class Progress:
    """What a checkpoint holds besides the adapter and the optimiser."""

    total_steps: int
    # The KL term's reference, kept only where there is such a term.
    start: dict[str, torch.Tensor] | None = None
    # Of the time budget, how much the steps may take; and how much they have taken.
    seconds_allowed: float | None = None
    seconds: float = 0.0
    step: int = 0
    skipped_in_a_row: int = 0
    dev: dict[int, float] = field(default_factory=dict)
    best: dict[str, torch.Tensor] | None = None
    best_step: int = 0


class Supervisor(TrainerCallback):
    def __init__(
        self,
        policy: Policy,
        collector: Collector,
        folder: RunFolder,
        progress: Progress,
        args: Any,
        settings: Settings,
        mirror: Mirror | None,
        tracking: Tracking,
    ) -> None:
        self.policy, self.collector, self.folder, self.progress = policy, collector, folder, progress
        self.mirror, self.args, self.settings, config = mirror, args, settings, settings.config
        self.signals, self.tracking = StopSignals(), tracking
        self.trainer: Any = None
        # While this is set, the weights are ahead of the logs.
        self.mid_step = False
        self.optimiser_state: dict[str, Any] = {}
        self._dev_every = _interval(config.get("eval_steps"), progress.total_steps) or max(
            10, -(-progress.total_steps // 3)
        )
        self._save_every = _interval(config.get("save_steps"), progress.total_steps)
        self._saves = config.get("save_strategy") != "no"
        self._history = folder.read(METRICS)
        self._warned = set(symptoms(self._history))
        self._saved_step, self._saved_at, self._save_seconds = progress.step, time.perf_counter(), 0.0
        self._watcher = watch(folder, progress.total_steps, progress.step, list(self._history))

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.global_step = self.progress.step
        self.collector.task.trainer_state = state
        for name, part in self._optimiser_parts().items():
            if name in self.optimiser_state:
                part.load_state_dict(self.optimiser_state.pop(name))

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.progress.step and self.progress.step % self._dev_every == 0:
            self.try_on_dev()
        self._began, self.collector.seconds = time.perf_counter(), 0.0

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.signals.hold()
        self.mid_step = True
        gradients = [weight.grad for weight in self.policy.trainable.values() if weight.grad is not None]
        self._skipped = not torch.nn.utils.get_total_norm(gradients).isfinite().item()
        if self._skipped and self.trainer.accelerator.scaler is None:
            # An optimiser passes over weights that have no gradient. A scaler skips the step by itself.
            self.policy.model.zero_grad()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_log = True

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        if state.global_step == self.progress.step:
            return
        progress, seconds = self.progress, time.perf_counter() - self._began
        progress.step, progress.seconds = state.global_step, progress.seconds + seconds
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if self._skipped else 0
        self._log(logs, seconds)
        self.mid_step = False
        if self._checkpoint_is_due():
            self.checkpoint()
        self.signals.release()
        self.collector.hooks("on_step_complete", progress.step, self.collector.latest, dict(self._history[-1]))
        if self._skipped:
            say(f"Step {progress.step} was skipped: its gradient was not finite.")
        if progress.skipped_in_a_row >= MOST_SKIPPED_IN_A_ROW:
            raise KitError(
                f"The gradient was not finite in {progress.skipped_in_a_row} steps in a row, so nothing is being "
                'learned. Start a new run with a lower learning rate, or with dtype="float32".'
            )
        if self.out_of_time() and progress.step < progress.total_steps:
            say(f"The time budget is spent after {progress.step} of {progress.total_steps} steps.")
            control.should_training_stop = True

    def close(self) -> None:
        self._watcher.close()

    def out_of_time(self) -> bool:
        return self.progress.seconds_allowed is not None and self.progress.seconds >= self.progress.seconds_allowed

    def try_on_dev(self) -> None:
        """Keep the weights if they do as well on the dev split as any before."""
        task, progress = self.collector.task, self.progress
        if not task.dev or progress.step in progress.dev:
            return
        success = evaluation.mean_of(evaluation.score(self.policy, task, task.dev, "Dev")) or 0.0
        if success >= max(progress.dev.values(), default=0.0):
            progress.best, progress.best_step = self.policy.weights(), progress.step
        progress.dev[progress.step] = success
        self.folder.update(dev=progress.dev)
        self._watcher.dev(progress.step, success)
        self.tracking.figures(progress.step, {"dev/success": success})
        say(f"Step {progress.step}: {success:.0%} of {len(task.dev)} dev episodes succeed.")

    def checkpoint(self) -> None:
        started = time.perf_counter()
        optimiser = {name: part.state_dict() for name, part in self._optimiser_parts().items()} | self.optimiser_state
        state = {"progress": vars(self.progress), "weights": self.policy.weights(), "optimiser": optimiser}
        checkpoints.save(self.folder.path, self.progress.step, state, self.args.save_total_limit or checkpoints.KEPT)
        self._saved_step, self._saved_at = self.progress.step, time.perf_counter()
        self._save_seconds = self._saved_at - started
        if self.mirror:
            self.mirror.send(self.folder.path)

    def _checkpoint_is_due(self) -> bool:
        args, step = self.args, self.progress.step
        # Episodes that are still to be trained on are not saved, so only a batch's end resumes exactly.
        if not self._saves or step * args.gradient_accumulation_steps % (
            args.steps_per_generation * args.num_iterations
        ):
            return False
        if self._save_every:
            return step - self._saved_step >= self._save_every
        waited = time.perf_counter() - self._saved_at
        due = step - self._saved_step >= SAVE_STEPS or waited >= SAVE_SECONDS
        return due and self._save_seconds <= SAVE_SHARE * waited

    def _optimiser_parts(self) -> dict[str, Any]:
        if self.trainer is None:
            return {}
        trainer = self.trainer
        parts = {"optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler, "scaler": trainer.accelerator.scaler}
        return {name: part for name, part in parts.items() if part is not None} | {"trainer": trainer}

    def _log(self, logs: dict[str, Any], seconds: float) -> None:
        step, episodes, group = self.progress.step, self.collector.latest, self.collector.group_size
        # JSON has no NaN, and TRL's epoch counts its own loader's ticks.
        row: dict[str, Any] = {"step": step}
        row |= {name: v if v is not None and math.isfinite(v) else None for name, v in logs.items() if name != "epoch"}
        row |= describe(episodes, group) | {
            "skipped": self._skipped,
            "temperature": self.collector.decoding.temperature,
        }
        row |= {"seconds": seconds, "sampling_seconds": self.collector.seconds}
        if self.policy.plan.device == "cuda":
            row |= {
                "memory_gib": torch.cuda.memory_allocated() / GIB,
                "peak_gib": torch.cuda.max_memory_allocated() / GIB,
            }
        self.folder.append(METRICS, [row])
        scored = (own for some in groups_of(episodes, group) if (own := [e for e in some if not e.lost]))
        ranked = sorted(next(scored), key=lambda episode: episode.reward)
        records = best, worst = [{"step": step} | episode.record() for episode in (ranked[-1], ranked[0])]
        if self.settings.log_episodes == "all":
            records = [{"step": step, "group": n // group} | e.record(ids=True) for n, e in enumerate(episodes)]
        self.folder.append(EPISODES, records)
        self._history.append(row)
        self._watcher.step(row, best, worst)
        self.tracking.step(row, best, worst)
        for name, warning in symptoms(self._history).items():
            if name not in self._warned:
                self._warned.add(name)
                self._watcher.warn(f"Warning at step {step}: {warning}")


def _interval(setting: float | None, total_steps: int) -> int | None:
    # As in Transformers, a value under 1 is a share of the run.
    return None if not setting else max(1, round(setting * total_steps if setting < 1 else setting))
