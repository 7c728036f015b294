"""Carrying out a call to train: make sure that nothing will be lost or overwritten, load the model, and run the job."""

import math
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kit.app.doctor import versions
from kit.app.progress import watch
from kit.core.errors import KitError, say
from kit.core.hardware import GIB, release_memory, reusing_freed_memory
from kit.engine.parallel.starting import count_processes, workers
from kit.engine.shapes import read_shape
from kit.store.folder import RunFolder
from kit.store.stored_task import store_task
from kit.training.config import Config
from kit.training.hooks import Hooks
from kit.training.resolve import Request, resolve
from kit.training.resuming import as_stored, check_extensible, earlier_run, identity_of, raised_steps, restored

if TYPE_CHECKING:
    from kit.store.mirrors import Mirror


@dataclass(frozen=True)
class Call:
    request: Request
    folder: RunFolder
    hooks: Hooks = field(default_factory=lambda: Hooks(None))
    mirror: str | Path | None = None
    check: bool = True
    accept_changes: bool = False

    def train(self, merging: bool) -> None:
        """Begin the folder's run or go on with it, unless it has all the steps that were asked for."""
        request, folder, began = self.request, self.folder, time.perf_counter()
        with folder.locked():
            earlier = earlier_run(folder, request, self.accept_changes)
            with self._mirrored(restored(self.mirror, folder, request, self.accept_changes)) as copy:
                earlier = earlier or earlier_run(folder, request, self.accept_changes)
                extend_to = raised_steps(request, earlier) if earlier else None
                if earlier and earlier["status"] == "finished" and not extend_to:
                    say(f"{folder.path} is finished, and is not trained again.")
                else:
                    self._run(resolve(as_stored(request, earlier), earlier), earlier, copy, began, extend_to, merging)

    def extend(self, steps: int | None, minutes: float | None) -> None:
        from kit.store.mirrors import open_mirror

        began = time.perf_counter()
        with self.folder.locked():
            earlier = self.folder.info()
            check_extensible(self.folder, self.request.task)
            if copy := open_mirror(str(self.mirror)) if self.mirror else None:
                copy.check()
                copy.restore(self.folder.path)
            with self._mirrored(copy):
                config = resolve(self.request, earlier).model_copy(update={"minutes": minutes})
                self._run(config, earlier, copy, began, earlier["steps"] + (steps or math.inf))

    @contextmanager
    def _mirrored(self, copy: "Mirror | None") -> Iterator["Mirror | None"]:
        try:
            yield copy
        finally:
            release_memory()
            if copy and self.folder.holds_a_run():
                copy.send(self.folder.path)
                copy.close()

    def _run(
        self,
        config: Config,
        earlier: dict[str, Any] | None,
        mirror: "Mirror | None",
        began: float,
        extend_to: float | None,
        merging: bool = False,
    ) -> None:
        from kit.engine.models import revision_of
        from kit.engine.parallel.shared import share
        from kit.training.budget import Budget
        from kit.training.job import Job
        from kit.training.preflight.checks import check_task, check_with_model, with_fitted_length

        say(str(config.plan))
        _check_disk(config, self.folder, merging)
        # Before the preflight calls the rewards, which may change what they hold.
        identity = None if earlier else identity_of(self.request)
        begun = bool(earlier and "total_steps" in earlier)
        # The cheap half of the preflight comes before the download.
        report = check_task(config.task).enforced() if self.check and not begun else None
        config.task.check_columns()
        recipe = config.recipe(earlier["revision"] if earlier else revision_of(config.plan.model))
        with workers(count_processes(config.gpus, config.plan.device)) as team:
            policy = recipe.load()
            if team:
                share(policy, recipe, team)
                say(f"{team.size} processes share each step of {config.trl.generation_batch_size} episodes.")
            if config.adapter and not begun:
                policy.load_adapter(config.adapter)
            self.hooks("on_model_loaded", policy.model, policy.processor)
            if report is not None:
                with Budget(config, policy, began).enforced(preflight=True):
                    config = with_fitted_length(config, policy)
                    say(str(check_with_model(report, config, policy).enforced()))
            if not earlier:
                self.folder.update(
                    id=uuid.uuid4().hex,
                    status="running",
                    model=config.plan.model,
                    revision=recipe.revision,
                    task=store_task(config.task, self.folder),
                    identity=identity,
                    settings=config.record(),
                    plan=asdict(policy.plan),
                    date=config.date,
                    versions=versions(),
                )
            with nullcontext() if config.plan.hardware.is_gpu else reusing_freed_memory():
                Job(config, policy, self.folder, mirror, self.hooks, watch, began, extend_to).run()


def _check_disk(config: Config, folder: RunFolder, merging: bool) -> None:
    shape = read_shape(config.plan.model)
    # Three checkpoints at once, each with the weights, the best weights and Adam's moments; and the adapter.
    needed = 13 * 4 * shape.adapter_parameters(config.plan.lora_rank) + merging * shape.weight_bytes(2, False)
    free = shutil.disk_usage(folder.path).free
    if needed > free:
        raise KitError(
            f"This run needs about {needed / GIB:.1f} GiB in {folder.path}, whose disk has {free / GIB:.1f} free. "
            "Free some space, or choose an output_dir on another disk."
        )
