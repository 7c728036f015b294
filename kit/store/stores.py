"""The two places where a mirror can keep its files. Names are relative paths with "/"."""

import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from kit.core.errors import KitError
from kit.store import hub
from kit.store.folder import replacing

COLAB_DRIVE = Path("/content/drive")
COMMITS_PER_SQUASH = 10
SECONDS_PER_COMMIT = 60


class FolderStore:
    atomic = False  # An update may be cut short between two files.

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def check(self) -> None:
        # The folder would be made on the disk that vanishes with the machine.
        if self.root.is_relative_to(COLAB_DRIVE) and not os.path.ismount(COLAB_DRIVE):
            raise KitError(f'Drive is not mounted. Run google.colab.drive.mount("{COLAB_DRIVE}") first.')
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(prefix=".probe-", dir=self.root, buffering=0) as probe:
                probe.write(b"probe")
        except OSError as error:
            raise KitError(f"The mirror {self} cannot be written: {error}. Choose another folder.") from error

    def names(self) -> set[str]:
        return {path.relative_to(self.root).as_posix() for path in self.root.rglob("*") if path.is_file()}

    def fetch(self, names: list[str], folder: Path) -> None:
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self.root / name, folder / name)

    def update(self, folder: Path, names: list[str], stale: list[str]) -> None:
        """Take `names` from `folder`, in order, each whole. Then delete `stale`."""
        self.check()
        incoming = self.root / ".incoming"
        shutil.rmtree(incoming, ignore_errors=True)
        try:
            for name in names:
                with replacing(incoming / name) as copy:
                    shutil.copyfile(folder / name, copy)
            for name in names:
                # A new folder, such as a checkpoint, arrives by one rename with all that it holds.
                unit = next((part for part in Path(name).parents[::-1] if not (self.root / part).exists()), Path(name))
                if (incoming / unit).exists():
                    (incoming / unit).replace(self.root / unit)
            for path in (self.root / name for name in stale):
                path.unlink(missing_ok=True)
                with suppress(OSError):  # Still in use.
                    os.removedirs(path.parent)
        finally:
            shutil.rmtree(incoming, ignore_errors=True)

    def rest(self) -> float:
        return 0.0


class HubStore:
    atomic = True

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._commits = 0
        self._last_commit = 0.0

    def __str__(self) -> str:
        return f"hf://{self._repo}"

    @cached_property
    def _api(self) -> HfApi:
        self._repo = hub.check_access(self._repo, private=True)
        return hub.connect()

    def check(self) -> None:
        _ = self._api

    def names(self) -> set[str]:
        return set(self._call(partial(self._api.list_repo_files, self._repo)))

    def fetch(self, names: list[str], folder: Path) -> None:
        download = partial(self._api.hf_hub_download, self._repo, local_dir=folder)
        for name in names:
            self._call(partial(download, name))

    def update(self, folder: Path, names: list[str], stale: list[str]) -> None:
        with _without_progress_bars():
            hub.commit(self._api, self._repo, {name: folder / name for name in names}, stale, "Mirror the run")
        self._commits += 1
        self._last_commit = time.monotonic()
        # History keeps every pruned checkpoint. The first commit counts too, since a run may be restarted often.
        if self._commits % COMMITS_PER_SQUASH == 1:
            self._call(partial(self._api.super_squash_history, self._repo))

    def rest(self) -> float:
        """The Hub limits the rate of commits, though not a short burst."""
        if self._commits < COMMITS_PER_SQUASH:
            return 0.0
        return max(0.0, self._last_commit + SECONDS_PER_COMMIT - time.monotonic())

    def _call(self, action: Callable[[], hub.T]) -> hub.T:
        with _without_progress_bars():
            return hub.retrying(self._api, self._repo, action)


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    """The client would draw one for each file, through training's own."""
    shown = not are_progress_bars_disabled()
    disable_progress_bars()
    try:
        yield
    finally:
        if shown:
            enable_progress_bars()
