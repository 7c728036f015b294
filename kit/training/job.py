"""What surrounds the loop: the score before, the supervised stage, the time budget, the adapter, the score after."""

import math
import os
import shutil
import time
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import set_seed

from kit.core.episodes import Episode, Record, Turn
from kit.core.errors import KitError, say
from kit.core.images import images_in
from kit.engine.policy import Policy
from kit.envs.openings import HeldOutOpenings
from kit.envs.task import Task
from kit.report.plots import plot_run
from kit.report.text import shown
from kit.store import checkpoints
from kit.store.folder import EPISODES, RunFolder, replacing
from kit.store.mirrors import Mirror
from kit.training import config_file, evaluation
from kit.training.budget import Budget
from kit.training.config import Config
from kit.training.hooks import Hooks
from kit.training.log import Log, Watch
from kit.training.loop import Loop
from kit.training.progress import Progress
from kit.training.resolve import run_behind
from kit.training.sft import Supervised, lessons_for
from kit.training.stopping import StopSignals
from kit.training.tracking import TRACKERS, VARIABLES, Tracked, Tracking
from kit.training.trl_options import trackers_of

# The supervised stage's own checkpoints.
SFT = "sft"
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
    # The steps that a run which has begun is to have in all. Infinite where the time budget decides.
    extend_to: float | None = None

    @property
    def task(self) -> Task:
        return self.config.task

    @cached_property
    def _held_out(self) -> HeldOutOpenings:
        """Known once the untrained model has played the test."""
        return HeldOutOpenings(self.task, self.folder.read("evals/base.jsonl"))

    def run(self) -> None:
        saved = checkpoints.latest(self.folder.path)
        if self.extend_to and not saved:
            raise KitError(
                f"{self.folder.path} has no checkpoint left, so its optimiser is gone. "
                "Train on in a new run, with that folder as adapter=."
            )
        self.budget = Budget(self.config, self.policy, self.began)
        # For environments and rewards that draw from the global generators.
        set_seed(self.config.seed)
        # Before the first evaluation, so that a tracker that cannot start costs little.
        with closing(self._tracking(saved["progress"]["step"] if saved else 0)) as tracking:
            try:
                with StopSignals(), self.budget.enforced():
                    progress = self._resume(saved) if saved else self._begin()
            except BaseException:
                with suppress(KitError, OSError):
                    if self.folder.info()["status"] == "running":
                        self.folder.update(status="stopped")
                raise
            self.folder.update(status="running", total_steps=progress.total_steps, path=self.policy.path)
            with replacing(self.folder.path / "config.yaml") as scratch:
                scratch.write_text(config_file.text_of(config_file.of_run(self.folder.info())), encoding="utf-8")
            log = Log(self.config, self.folder, self.mirror, tracking)
            with closing(log.open(self.watch, progress.step, progress.total_steps)):
                self._train(Loop(self.config, self.policy, progress, log, self.hooks, self._held_out), saved)

    def _begin(self) -> Progress:
        config, policy = self.config, self.policy
        self.budget.check()
        if self._lacks("base"):
            self._evaluate("base", "Before training")
        if lessons := lessons_for(config, policy, self._held_out):
            say(f"Supervised stage, on {lessons.count} right episodes.")
            steps = Supervised(config, policy, lessons, self.folder.path / SFT, self.budget.for_sft()).run(self._send)
            self.folder.update(sft={"steps": steps, "demonstrations": min(lessons.count, lessons.taken)})
            self._evaluate("warm", "After the supervised stage")
        steps, seconds = self.budget.for_grpo(config.most_steps)
        return Progress(steps, policy.weights() if config.trl.beta else None, seconds, place=self._first_place())

    def _resume(self, saved: dict[str, Any]) -> Progress:
        """Scores that were damaged, or came from code that has since been mended, are made again."""
        progress = Progress(**saved["progress"])
        if self._lacks("base"):
            if self.config.adapter:
                self.policy.load_adapter(self.config.adapter)
            self._evaluate("base", "Before training")
            progress.validate_the_best_again(self.policy, self.task)
        if self._lacks("warm") and (supervised := checkpoints.latest(self.folder.path / SFT)):
            self.policy.set_weights(supervised["weights"])
            self._evaluate("warm", "After the supervised stage")
        self.policy.set_weights(saved.pop("weights"))
        if self.extend_to:
            self._extend(progress, self.extend_to)
        say(f"Resuming at step {progress.step} of {progress.total_steps}.")
        return progress

    def _extend(self, progress: Progress, to: float) -> None:
        """The learning rate takes up the schedule of the longer run."""
        self.budget.check()
        steps, seconds = self.budget.for_grpo(None if math.isinf(to) else int(to) - progress.step)
        progress.total_steps, progress.taught = progress.step + steps, []
        progress.seconds_allowed = seconds and progress.seconds + seconds
        settings = self.folder.info()["settings"] | {"steps": progress.total_steps if math.isinf(to) else int(to)}
        if "max_steps" in settings["config"]:
            settings["config"]["max_steps"] = settings["steps"]
        self.folder.update(status="running", settings=settings, held_out=None)
        (self.folder.path / "evals/trained.jsonl").unlink(missing_ok=True)

    def _train(self, loop: Loop, saved: dict[str, Any] | None) -> None:
        if saved:
            loop.load(saved.pop("optimiser"))
        if self.extend_to or not saved:
            loop.save()
        if not saved:
            before = {name: evaluation.mean_of(self.folder.read(f"evals/{name}.jsonl")) for name in ("base", "warm")}
            loop.log.tracking.figures(0, {f"held_out/{name}": rate for name, rate in before.items()})
        with loop.signals:
            try:
                with self.budget.enforced():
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

    def _lacks(self, scores: str) -> bool:
        return not (self.folder.path / f"evals/{scores}.jsonl").exists()

    def _first_place(self) -> dict[str, Any]:
        """A run that goes on from another's adapter goes on with the rows that that one had not reached."""
        run = self.config.adapter and run_behind(self.config.adapter)
        # Rows that are given in order, as a curriculum's are, begin at their beginning.
        return {"taken": run.info().get("rows_taken", 0)} if run and self.config.shuffle else {}

    def _finish(self, loop: Loop) -> None:
        progress, metrics = loop.progress, loop.log.history
        if not any(row.get("grad_norm") and not row["skipped"] for row in metrics):
            say("Warning: no step of GRPO had a gradient. Run kit.check(task) for the cause.")
        with self.policy.use_weights(self.policy.weights()):
            self._save_adapter(loop, progress.keep_the_best(self.policy, self.task))
            trained = self._evaluate("trained", "After training")
            base, warm = (self.folder.read(f"evals/{name}.jsonl") for name in ("base", "warm"))
            result = evaluation.held_out(self.policy, self.task, base, warm, trained)
        info = self.folder.info() | {"status": "finished", "held_out": result}
        plot_run(metrics, info).savefig(self.folder.path / "rewards.png", dpi=110)
        self.folder.update(**info)
        loop.log.tracking.result(progress.step, result)

    def _stop(self, loop: Loop) -> None:
        """Whatever ended the run, leave it resumable and its adapter usable."""
        step = loop.progress.step
        try:
            self.policy.model.zero_grad()
            self.policy.free_memory()
            loop.save()
            self._save_adapter(loop, step)
            self.folder.update(status="stopped")
            say(
                f"Stopped after step {step}, and saved in {self.folder.path}. Train again to resume; after mending "
                "a reward or an environment, give that folder as output_dir, with accept_changes=True."
            )
        except (KitError, OSError, RuntimeError) as error:
            say(f"Could not save on stopping ({error}). Train again to resume from the last checkpoint.")

    def _evaluate(self, name: str, label: str) -> list[Record]:
        started = time.perf_counter()
        records = evaluation.score(self.policy, self.task, self.task.test, label)
        self.folder.write(f"evals/{name}.jsonl", records)
        if records:
            self.budget.episode_seconds = (time.perf_counter() - started) / len(records)
            say(f"{label}, held out: {evaluation.describe(records)}")
        return records

    def _send(self) -> None:
        if self.mirror:
            self.mirror.send(self.folder.path)

    def _save_adapter(self, loop: Loop, step: int) -> None:
        # A merge of earlier weights must never be published as these.
        shutil.rmtree(self.folder.path / "merged", ignore_errors=True)
        with replacing(self.folder.adapter) as scratch:
            self.policy.save_adapter(scratch)
        self.folder.write("evals/probe.jsonl", [self._probe()])
        progress, batches = loop.progress, math.ceil(loop.progress.step / self.config.steps_a_batch)
        guided, repeats = (
            round(sum(row.get(name, 0) for row in loop.log.history) / max(1.0, self.config.steps_a_batch))
            for name in ("guided", "test_repeats")
        )
        self.folder.update(
            steps=progress.step,
            adapter_step=step,
            rows_taken=progress.place.get("taken", 0),
            guided={"episodes": guided, "of": batches * self.config.trl.generation_batch_size},
            test_repeats=repeats,
        )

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
