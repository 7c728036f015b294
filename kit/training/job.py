"""What surrounds the loop: the score before, the supervised stage, the time budget, the adapter, the score after."""

import os
import shutil
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import torch
from transformers import set_seed
from trl.trainer.utils import disable_dropout_in_model

from kit.core.episodes import Episode, Record, Turn
from kit.core.errors import KitError, say
from kit.core.images import images_in
from kit.engine.policy import Policy
from kit.envs.task import Task
from kit.report.plots import plot_run
from kit.report.text import shown
from kit.store import checkpoints
from kit.store.folder import EPISODES, METRICS, RunFolder, replacing
from kit.store.mirrors import Mirror
from kit.training import config_file, evaluation
from kit.training.config import Config
from kit.training.hooks import Hooks
from kit.training.log import Log, Watch
from kit.training.loop import Loop, Progress
from kit.training.preflight.trial import time_a_step
from kit.training.tracking import TRACKERS, VARIABLES, Tracked, Tracking
from kit.training.trl_options import trackers_of
from kit.training.warm_start import warm_start

PROBE_TOKENS = 128


@dataclass
class Job:
    config: Config
    policy: Policy
    folder: RunFolder
    mirror: Mirror | None
    hooks: Hooks
    watch: Watch
    # When the call began, by `time.perf_counter`.
    began: float

    @property
    def task(self) -> Task:
        return self.config.task

    def run(self) -> None:
        saved = checkpoints.latest(self.folder.path)
        # Before the first evaluation, so that a tracker that cannot start costs little.
        with closing(self._tracking(saved["progress"]["step"] if saved else 0)) as tracking:
            try:
                progress = Progress(**saved["progress"]) if saved else self._begin()
            except BaseException:
                with suppress(KitError, OSError):
                    self.folder.update(status="stopped")
                raise
            self.folder.update(status="running", total_steps=progress.total_steps, path=self.policy.path)
            with replacing(self.folder.path / "config.yaml") as scratch:
                scratch.write_text(config_file.text_of(config_file.of_run(self.folder.info())), encoding="utf-8")
            log = Log(self.config, self.folder, self.mirror, tracking)
            with closing(log.open(self.watch, progress.step, progress.total_steps)):
                self._train(Loop(self.config, self.policy, progress, log, self.hooks), saved)

    def _train(self, loop: Loop, saved: dict[str, Any] | None) -> None:
        if saved:
            say(f"Resuming at step {loop.progress.step} of {loop.progress.total_steps}.")
            loop.load(saved)
        else:
            loop.save()
            before = {name: evaluation.mean_of(self.folder.read(f"evals/{name}.jsonl")) for name in ("base", "warm")}
            loop.log.tracking.figures(0, {f"held_out/{name}": rate for name, rate in before.items()})
        # For environments and rewards that draw from the global generators.
        set_seed(self.config.seed)
        disable_dropout_in_model(self.policy.model)
        self.policy.model.train()
        with loop.signals:
            try:
                loop.run()
                self._finish(loop)
            except BaseException:
                if not loop.mid_step:
                    with loop.signals.held():
                        self._stop(loop)
                raise

    def _tracking(self, step: int) -> Tracking:
        info, config = self.folder.info(), self.config
        named = {name: os.environ.get(variable) for name, variable in VARIABLES.items()}
        named |= {"project": config.config["project"]} if "project" in config.config else {}
        named |= config.tracking or {}
        run = Tracked(
            id=info["id"],
            name=self.config.trl.run_name or self.folder.path.name,
            project=named["project"] or "grpo-kit",
            entity=named["entity"],
            group=named["group"],
            folder=self.folder.path,
            step=step,
            settings=config_file.of_run(info),
            trackio_space_id=self.config.trl.trackio_space_id,
        )
        return Tracking([name for name in trackers_of(config.config) if name in TRACKERS], run)

    def _begin(self) -> Progress:
        config = self.config
        started = time.perf_counter()
        self._evaluate("base", "Before training")
        evaluation_seconds = time.perf_counter() - started
        if config.warm_start:
            warm_start(self.policy, self.task, config.warm_start, config.seed)
            self._evaluate("warm", "After the warm start")
        steps, allowed = config.most_steps, None
        if config.minutes:
            # Three dev evaluations, the last one on the test rows and one without the grammar; replies may lengthen.
            later_rows = 3 * len(self.task.dev) + len(self.task.test) * (1 + bool(self.task.grammar))
            reserve = 2 * evaluation_seconds * later_rows / max(1, len(self.task.test)) + 0.03 * 60 * config.minutes
            deadline = self.began + 60 * config.minutes - reserve
            seconds_a_step = time_a_step(config, self.policy, deadline)
            allowed = deadline - time.perf_counter()
            fitting = int(allowed / seconds_a_step)
            if fitting < 1:
                needed = config.minutes + (10 * seconds_a_step - allowed) / 60
                raise KitError(f"{config.minutes} minutes leave no time to train. Ten steps need about {needed:.1f}.")
            steps = min(steps or fitting, fitting)
            say(f"{steps} steps fit the time budget, at {seconds_a_step:.1f} s each.")
        assert steps is not None
        return Progress(steps, self.policy.weights() if self.config.trl.beta else None, allowed)

    def _finish(self, loop: Loop) -> None:
        progress, task = loop.progress, self.task
        loop.validate()
        if not any(row.get("grad_norm") and not row["skipped"] for row in self.folder.read(METRICS)):
            say("Warning: no step had a gradient, so the model has not changed. Run kit.check(task) for the cause.")
        with self.policy.use_weights(progress.best or self.policy.weights()):
            self._save_adapter(progress.best_step if progress.best else progress.step)
            trained = self._evaluate("trained", "After training")
            base, warm = (self.folder.read(f"evals/{name}.jsonl") for name in ("base", "warm"))
            result = evaluation.held_out(self.policy, task, base, warm, trained)
        info = self.folder.info() | {"status": "finished", "steps": progress.step, "held_out": result}
        plot_run(self.folder.read(METRICS), info).savefig(self.folder.path / "rewards.png", dpi=110)
        self.folder.update(**info)
        loop.log.tracking.result(progress.step, result)

    def _stop(self, loop: Loop) -> None:
        """Whatever ended the run, leave it resumable and its adapter usable."""
        step = loop.progress.step
        try:
            self.policy.model.zero_grad()
            self.policy.free_memory()
            loop.save()
            self._save_adapter(step)
            self.folder.update(status="stopped", steps=step)
            say(
                f"Stopped after step {step}, and saved in {self.folder.path}. Train again to resume; after mending "
                "a reward or an environment, give that folder as output_dir, with accept_changes=True."
            )
        except (KitError, OSError, RuntimeError) as error:
            say(f"Could not save on stopping ({error}). Train again to resume from the last checkpoint.")

    def _evaluate(self, name: str, label: str) -> list[Record]:
        records = evaluation.score(self.policy, self.task, self.task.test, label)
        self.folder.write(f"evals/{name}.jsonl", records)
        if records:
            say(f"{label}: {evaluation.describe(records)}")
        return records

    def _save_adapter(self, step: int) -> None:
        # A merge of earlier weights must never be published as these.
        shutil.rmtree(self.folder.path / "merged", ignore_errors=True)
        with replacing(self.folder.adapter) as scratch:
            self.policy.save_adapter(scratch)
        self.folder.write("evals/probe.jsonl", [self._probe()])
        self.folder.update(adapter_step=step)

    @torch.no_grad()
    def _probe(self) -> dict[str, Any]:
        """Some of the task's own text as the trained model scores it, for the merge to be checked against."""
        logged = self.folder.read(EPISODES)
        turn = next((turn for record in reversed(logged) for turn in record["turns"]), None)
        seen, reply = (turn["observation"], turn["reply"]) if turn else ("Hello.", "Hello!")
        seen = shown(seen) if images_in(seen) else seen
        ids = (self.policy.chat.context(seen) + self.policy.chat.encode(reply))[-PROBE_TOKENS:]
        episode = Episode({}, [Turn("", "", ids[:1], ids[1:], masks=[None] * (len(ids) - 1))])
        logprobs = self.policy.learner.score([episode], [[True] * (len(ids) - 1)], entropy=False).logprobs
        return {"ids": ids, "logprobs": logprobs[0].tolist()}
