"""The two places where a mirror can keep its files. Names are relative paths with "/"."""

import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from kit.core.errors import KitError
from kit.store import hub

COLAB_DRIVE = Path("/content/drive")
COMMITS_PER_SQUASH = 10


class FolderStore:
    atomic = False  # An update may be cut short between two files.
    least_rest = 0

    def __init__(self, root: Path) -> None:
        self.root = root

    def __str__(self) -> str:
        return str(self.root)

    def check(self) -> None:
        # The folder would be made on the disk that vanishes with the machine.
        if self.root.is_relative_to(COLAB_DRIVE) and not os.path.ismount(COLAB_DRIVE):
            raise KitError(f'Drive is not mounted. Run google.colab.drive.mount("{COLAB_DRIVE}") first.')
        with self._writing():
            self.root.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(prefix=".probe-", dir=self.root, buffering=0) as probe:
                probe.write(b"probe")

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
        with self._writing():
            _discard(incoming.rglob("*"))
            try:
                for name in names:
                    (incoming / name).parent.mkdir(parents=True, exist_ok=True)
                    with shutil.copyfile(folder / name, incoming / name).open("rb+") as copy:
                        os.fsync(copy.fileno())
                for name in names:
                    if self._replaces_a_checkpoint(incoming, parent := Path(name).parent):
                        # File by file it could be left half old, and the old one would go to Drive's Trash whole.
                        (self.root / parent).rename(incoming / parent.with_name(f".{parent.name}"))
                    # A new folder, such as a checkpoint, arrives by one rename with all that it holds.
                    unit = next((own for own in Path(name).parents[::-1] if not (self.root / own).exists()), Path(name))
                    if (incoming / unit).exists():
                        (incoming / unit).replace(self.root / unit)
                _discard(self.root / name for name in stale)
            finally:
                _discard(incoming.rglob("*"))
                shutil.rmtree(incoming, ignore_errors=True)

    def _replaces_a_checkpoint(self, incoming: Path, folder: Path) -> bool:
        if not folder.match("checkpoints/*"):
            return False
        old, new = ({path.name for path in (root / folder).glob("*")} for root in (self.root, incoming))
        return bool(old) and old <= new

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise KitError(f"The storage of {self} is full. Free some; on Drive, also empty the Trash.") from None
            raise KitError(f"The mirror {self} cannot be written: {error}. Choose another folder.") from error


def _discard(paths: Iterable[Path]) -> None:
    for path in [path for path in paths if path.is_file()]:
        # What is deleted on Drive goes to its Trash, where it still counts against the quota.
        os.truncate(path, 0)
        path.unlink()
        with suppress(OSError):  # Still in use.
            path.parent.rmdir()


class HubStore:
    atomic = True
    least_rest = 60  # Seconds between updates. The Hub limits the rate of commits.

    def __init__(self, repo: str) -> None:
        self._repo = repo
        self._commits = 0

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
        # History keeps every pruned checkpoint. The first commit counts too, since a run may be restarted often.
        if self._commits % COMMITS_PER_SQUASH == 1:
            self._call(partial(self._api.super_squash_history, self._repo))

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
