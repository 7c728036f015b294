"""A run, and what can be done with it: look, evaluate, merge, push."""

import copy
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.app import comparing, predicting
from kit.app.calls import Call
from kit.app.sources import rebuild
from kit.core.episodes import Record, Row
from kit.core.errors import KitError, say
from kit.core.failures import frees_the_gpu
from kit.core.hardware import detect
from kit.core.options import check_names, check_options, without_none
from kit.data import read_table
from kit.engine.planning import plan, task_for
from kit.engine.shapes import read_shape
from kit.envs.identity import UNKNOWN, files_digest
from kit.envs.task import Task
from kit.report.advice import next_step
from kit.report.comparisons import Comparison, before_and_after, within_groups
from kit.report.text import headline, replies_side_by_side
from kit.store.folder import EPISODES, METRICS, RunFolder
from kit.store.sheets import writer_for
from kit.store.stored_task import (
    base_is_current,
    changed_task,
    holds_out_the_same,
    level_trained,
    restore_task,
    with_own_splits,
)
from kit.training import evaluation, figures
from kit.training.config import OPTIONS
from kit.training.resuming import request_behind
from kit.training.symptoms import symptoms

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from kit.engine.policy import Policy


class Run:
    """Everything here is read from the run folder, so a run opened later is as good as one just trained."""

    def __init__(self, folder: RunFolder, task: Task | None = None) -> None:
        self._folder = folder
        self.path, self.adapter = folder.path, folder.adapter
        # The call that made it, where that was in this process.
        self._call: Call | None = None
        if task is not None:
            self.task = task

    @classmethod
    def open(cls, folder: str | Path, task: Task | None = None) -> "Run":
        """Pass `task` where its code cannot be imported here, as when it was defined in a notebook."""
        opened = RunFolder(folder)
        info = opened.info()
        return cls(opened, task and level_trained(with_own_splits(task, info), info))

    def __repr__(self) -> str:
        info = self._folder.info()
        return headline(info, self.path, next_step(info, self.metrics))

    @cached_property
    def task(self) -> Task:
        return restore_task(self._folder, rebuild)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One dict a step."""
        return self._folder.read(METRICS)

    def episodes(self, name: str = "train") -> list[dict[str, Any]]:
        """Those logged in training, or the held-out ones of "base", "warm" or "trained". A picture is its path."""
        check_names([name], ("train", "base", "warm", "trained"), "episodes")
        return self._folder.with_whole_paths(self._folder.read(EPISODES if name == "train" else f"evals/{name}.jsonl"))

    def export_episodes(self, file: str | Path) -> Path:
        """Write the logged training episodes as a corpus for `kit.train_from_logs`."""
        from kit.store.logs import export_episodes

        return export_episodes(self.path, file)

    def summary(self) -> dict[str, Any]:
        """The run's stored result, as `python -m kit train --json` prints it."""
        info = self._folder.info()
        stored = ("status", "model", "steps", "adapter_step", "sft", "guided", "held_out")
        places = {"run": str(self.path), "adapter": str(self.adapter)}
        return places | {key: info.get(key) for key in stored} | {"next": next_step(info, self.metrics)}

    @frees_the_gpu
    def extend(self, *, steps: int | None = None, minutes: float | None = None) -> "Run":
        """Train on for so many more steps or minutes, with the same optimiser, on the rows that come next.

        The run is then scored again. The call that made it still returns it, and resumes it if it was stopped.
        """
        if not check_options(without_none({"steps": steps, "minutes": minutes}), OPTIONS, "run.extend"):
            raise KitError("Say how much more to train, as in run.extend(steps=100) or run.extend(minutes=30).")
        info = self._trained()
        call = self._call or Call(request_behind(info, self.task), self._folder)
        _check_base(info)
        replace(call, request=replace(call.request, task=self.task)).extend(steps, minutes)
        return self

    def compare(self, other: "Run") -> dict[str, Any]:
        """This run's trained model against another's, paired on the test problems that both held out."""
        this, that = (comparing.Tested.of(run._folder) for run in _runs(self, other))
        if this is None or that is None:
            raise KitError(f"{(other if this else self).path} has no held-out result. Train into it again to finish.")
        return comparing.compare(this, that)

    def plot(self, file: str | Path | None = None, *, beside: Sequence["Run"] = ()) -> "Figure":
        """The training curves and the held-out result. With other runs `beside` it, a comparison."""
        from kit.report.plots import plot_run, plot_runs

        runs = _runs(self, *beside) if isinstance(beside, list | tuple) else _runs(self, beside)
        if beside:
            compared = comparing.beside_the_first([comparing.Tested.of(run._folder) for run in runs])
            figure = plot_runs([(run.path.name, run.metrics, run._folder.info()) for run in runs], compared)
        else:
            figure = plot_run(self.metrics, self._folder.info())
        if file is not None:
            path = Path(file).expanduser()
            path.parent.mkdir(parents=True, exist_ok=True)
            figure.savefig(path, dpi=110)
        return figure

    def browse(self) -> None:
        """In a notebook, leaf through the episodes by step, kind or reward, before beside after."""
        from kit.app.notebook.browser import Browser

        Browser(*self._comparisons()).show()

    def chat(self) -> None:
        """In a notebook, a box in which to try the model, before and after training."""
        from kit.app.notebook.chat import ChatBox

        ChatBox(self.task, self._policy).show()

    def report(self, file: str | Path | None = None) -> Path:
        """Write the curves, the result and some episodes as one HTML file, by default the folder's report.html."""
        from kit.report.page import report_page

        metrics = self.metrics
        page = report_page(self._folder.info(), metrics, symptoms(metrics).values(), *self._comparisons())
        path = Path(file).expanduser() if file else self.path / "report.html"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(page, encoding="utf-8", errors="replace")
        except OSError as error:
            raise KitError(f"Cannot write {path} ({error.strerror}). Name another file for the report.") from None
        return path

    @frees_the_gpu
    def evaluate(
        self, *, task: Task | None = None, samples: int = 0, by: str | None = None, grammar: bool = True
    ) -> dict[str, Any]:
        """Load the saved adapter and score it again on the test rows, beside the untrained model.

        task: another task, whose test rows take the place of the run's own.
        samples: also sample this many episodes a row, and report pass@k before and after.
        by: a column to break the result down by.
        grammar: False lifts the task's grammar, as plain `generate` would.
        """
        info, own = self._trained(), task is None
        if task is None:
            if change := changed_task(info):
                raise KitError(f"{change}. To score the run on it as it is now, use run.evaluate(task=run.task).")
            task = self._task_as_trained()
        task = task_for(task, read_shape(info["model"]))
        if not task.test:
            raise KitError("The task has no test rows. Hold some out with kit.Task(..., test=200).")
        if by is not None and by not in task.test[0]:
            raise KitError(f'The rows have no column "{by}". They have {", ".join(task.test[0])}.')
        if not isinstance(samples, int) or samples < 0:
            raise KitError(f"samples must be a whole number, zero or more, not {samples!r}.")
        base, warm = self.episodes("base"), self.episodes("warm")
        if own and not holds_out_the_same(task, self._folder):
            raise KitError(
                "This task's test rows are not the ones that the run held out, so it may have trained on them. "
                "Give the task, and its data, as they were."
            )
        lifted = task.grammar is not None and not grammar
        replayed = not own or lifted or not base_is_current(self.task, self._folder)
        if lifted:
            task = copy.copy(task)
            task.grammar = None
        policy = self._untrained(task)

        def score(label: str, samples: int = 0) -> list[Record]:
            return evaluation.score(policy, task, task.test, label, samples=samples)

        if (start := info["settings"].get("adapter")) and (replayed or samples):
            policy.load_adapter(start)
        if replayed:
            base, warm = score("Untrained"), []
        base_samples = score("Untrained, sampled", samples) if samples else []
        policy.load_adapter(self.adapter)
        trained = score("Trained")
        held_out = evaluation.held_out(policy, task, base, warm, trained)
        advice = next_step(info | {"held_out": held_out}, self.metrics)
        result = self.summary() | {"held_out": held_out, "next": advice}
        known = held_out["trained"] is not None
        if by is not None:
            result["slices"] = figures.by_slice(base, trained, by, "success" if known else "reward")
        if samples:
            both = {"base": base_samples, "trained": score("Trained, sampled", samples)}
            result["pass_at"] = {name: figures.pass_at(own, samples) if known else {} for name, own in both.items()}
        return result

    @frees_the_gpu
    def predict(self, rows_or_file: Any, out: str | Path | None = None, *, prompt: str | None = None) -> list[Row]:
        """Each new row with the trained model's "completion", written as it was on the test rows.

        rows_or_file: any source of `kit.load_rows`. It needs no answers, and gets the training rows' template,
            system prompt and examples.
        out: also write them to a .csv, .tsv, .xlsx, .jsonl or .json file.
        prompt: the column of prompts, where the kit cannot tell.
        """
        task = self._task_as_trained()
        task.scorer = task.outcome = None
        save = writer_for(out, rows_or_file, self.path) if out is not None else None
        source = list(rows_or_file) if isinstance(rows_or_file, Iterator) else rows_or_file
        if task.toolbox and isinstance(source, list | tuple):
            source = list(map(task.toolbox.keyed, source))
        given = read_table(source)
        rows = predicting.with_training_prompts(source, task.train, prompt) if "prompt" in task.train[0] else given
        records = evaluation.play(
            self._policy(), task, rows, "Predicting", sampled=evaluation.has_one_prompt(task.test)
        )
        predictions = predicting.with_completions(given, records)
        if save:
            save(predictions)
        return predictions

    def side_by_side(self, count: int = 3) -> str:
        """Held-out replies before and after training, those whose outcome changed first."""
        played = [c for c in self._comparisons()[0] if sum(bool(side["turns"]) for side in c.sides.values()) == 2]
        return "\n\n".join(map(replies_side_by_side, played[:count]))

    def merge(self, folder: str | Path | None = None) -> Path:
        """Merge the adapter into the 16-bit base, check the result, and return the merged model's folder."""
        info = self._trained()
        out = Path(folder).expanduser().resolve() if folder else self.path / "merged"
        # Saving an adapter removes this folder, so one that is there is current.
        if not folder and out.exists():
            return out
        if "unsloth" in sys.modules:
            # The check needs plain transformers, and Unsloth has rewritten it in this process.
            command = [sys.executable, "-m", "kit", "export", str(self.path), "--merged", str(out)]
            _run_aloud(command)
            return out
        from kit.store.export.merge import merge

        _check_base(info)
        if not (probes := self._folder.read("evals/probe.jsonl")):
            raise KitError(
                f"{self.path}/evals/probe.jsonl is damaged, so no merge can be checked. Restore it from a copy."
            )
        figures = merge(
            self.adapter,
            out,
            base=info["model"],
            revision=info["revision"],
            probe=probes[0]["ids"],
            trained_logprobs=probes[0]["logprobs"],
            trained_in_4bit=info["plan"]["load_in_4bit"],
        )
        say(
            f"Merged in {figures['dtype']}: logits within {figures['logit_error']:.2%} of the adapter's, and "
            f"{figures['logprob_drift']:.3f} nats a token from the model as it was trained."
        )
        return out

    def gguf(self, file: str | Path | None = None, *, quantization: str = "q8_0") -> Path:
        """The merged model as GGUF, with an Ollama Modelfile beside it."""
        from kit.store.export.gguf import to_gguf

        out = Path(file) if file else self.path / f"model-{quantization}.gguf"
        return to_gguf(self.merge(), out, quantization=quantization)

    def push(self, repo: str, *, what: str = "merged", private: bool = True, force: bool = False) -> str:
        """Upload the "merged" model, the "adapter" or "both", with a model card. Returns the repo's address.

        force: replace the repo's model even if this one is measurably worse.
        """
        from kit.app.publishing import push

        self._trained()
        url = push(self._folder, self.merge, repo, what, private, force)
        say(f"Pushed to {url}")
        return url

    def _comparisons(self) -> tuple[list[Comparison], list[Comparison]]:
        return before_and_after(self.episodes("base"), self.episodes("trained")), within_groups(self.episodes())

    def _policy(self) -> "Policy":
        """The trained model, for the chat box. `Policy` is internal, so no public name may return one."""
        policy = self._untrained(self.task)
        policy.load_adapter(self.adapter)
        return policy

    def _untrained(self, task: Task) -> "Policy":
        from kit.engine.policy import Policy

        info = self._trained()
        _check_base(info)
        kept = {name: info["plan"][name] for name in ("lora_rank", "unsloth")}
        kept["image_side"] = info["plan"].get("image_side") or None
        here, dtype = detect(), info["plan"]["dtype"]
        # Only a GPU's half precision gives way, on a machine that lacks it.
        has_it = {"float32": True, "float16": here.is_gpu, "bfloat16": here.has_bfloat16}[dtype]
        if has_it or info["plan"]["hardware"]["capability"] is None:
            kept["dtype"] = dtype
        if here.is_gpu:
            kept["load_in_4bit"] = info["plan"]["load_in_4bit"]
        else:
            del kept["unsloth"]
        # The adapter's template has the run's thinking mode built in.
        options = {"chat_template": str(self.adapter), "date": info.get("date")}
        options |= info["settings"]["config"].get("chat_template_kwargs") or {}
        return Policy(plan(info["model"], task=task, **kept), info["revision"], template_options=options)

    def _task_as_trained(self) -> Task:
        """A copy, with the lengths that the run's config gave it."""
        info, task = self._trained(), copy.copy(self.task)
        task.max_new_tokens = info["task"]["max_new_tokens"]
        if task.toolbox:
            task.completion_tokens = info["settings"]["config"].get("max_completion_length")
        return task

    def _trained(self) -> dict[str, Any]:
        info = self._folder.info()
        if info["status"] == "running" or not self.adapter.exists():
            raise KitError(f"{self.path} has not saved its adapter yet. Train into that folder again to finish it.")
        return info


def _check_base(info: dict[str, Any]) -> None:
    trained_on, now = info["identity"]["the model's files"], files_digest(info["model"])
    if now and trained_on not in (None, UNKNOWN, now):
        raise KitError(f"The model's files in {info['model']} are not those that this run trained on. Put them back.")


def _run_aloud(command: list[str]) -> None:
    """Repeat what a merge in another process says, as it says it."""
    quiet, said = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1"}, ""
    with subprocess.Popen(command, env=quiet, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as child:
        for said in child.stderr or ():
            say(said.rstrip())
    if child.returncode:
        raise KitError(f"The merge failed with status {child.returncode}. Its last words: {said.strip()}")


def _runs(*runs: Any) -> tuple[Run, ...]:
    if strangers := [run for run in runs if not isinstance(run, Run)]:
        raise KitError(f"Only runs can be compared, not {strangers[0]!r:.60}. Open a folder with kit.Run.open.")
    return runs
