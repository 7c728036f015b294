"""A copy of a run folder that outlives the machine: in another folder (Drive), or in a private Hub repo."""

import json
import os
import re
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from kit.core.errors import KitError, say
from kit.store.folder import RUN, file_digest, files_in
from kit.store.stores import FolderStore, HubStore

# The hash of each file that the mirror was sent: it tells what is unchanged, and what is ours to delete.
INDEX = ".mirror.json"
# The Hub takes up to 36 hours to free what was deleted. At this pace that is less than a free account's 100 GB.
BYTES_AN_HOUR = 2.4e9
LONGEST_REST = 30 * 60
# The folder of a checkpoint of GRPO, or of the supervised stage before it.
_CHECKPOINT = re.compile(r"(sft/)?checkpoints/step-\d+/")


def open_mirror(target: str) -> "Mirror":
    """The mirror at a folder or at "hf://user/name". Nothing is touched until it is used."""
    if target.startswith("hf://"):
        return Mirror(HubStore(target.removeprefix("hf://").rstrip("/")))
    if not target.strip() or "://" in target:
        raise KitError(f'"{target}" cannot be a mirror. Give a folder, or "hf://user/name" for a private Hub repo.')
    return Mirror(FolderStore(Path(target).expanduser().resolve()))


class Mirror:
    """Use in the order check, restore, send (after each checkpoint), close."""

    def __init__(self, store: FolderStore | HubStore) -> None:
        self._store = store
        self._worker = ThreadPoolExecutor(1, "mirror")
        self._requested, self._closing = threading.Event(), threading.Event()
        self._failure: str | None = None
        self._next_copy = 0.0

    def check(self) -> None:
        """Raise KitError unless the mirror can be written, and is empty or holds a run."""
        self._store.check()
        self._survey()

    def restore(self, run_folder: Path) -> bool:
        """Fill an absent or empty run folder from the mirror, and say whether that happened.

        A folder that holds a run is left alone, and refused if the mirror holds another.
        """
        self._refuse_nesting(run_folder)
        partial, whole = run_folder / ".restoring", run_folder / ".restored"
        try:
            if not whole.exists():
                names, _, run_id = self._survey()
                if run_id is None:
                    return False
                if any(run_folder.glob("[!.]*")):
                    self._refuse_another_run(run_id, run_folder)
                    return False
                shutil.rmtree(partial, ignore_errors=True)
                self._store.fetch(sorted(filter(_is_mirrored, names)), partial)
                partial.rename(whole)  # From here, a restore that is killed is finished by the next.
            for path in list(whole.glob("[!.]*")):
                path.rename(run_folder / path.name)
            shutil.rmtree(whole)
        except OSError as error:
            raise KitError(
                f"Could not restore {run_folder} from {self._store}: {error}. Check both disks, and try again."
            ) from error
        return True

    def send(self, run_folder: Path) -> None:
        """Copy the run in the background. Requests made during a copy, or the rest after it, become one more copy."""
        if not self._requested.is_set():
            self._requested.set()
            self._worker.submit(self._work, run_folder)

    def close(self) -> None:
        """Wait for the last copy."""
        self._closing.set()
        self._worker.submit(self._closing.clear).result()
        if self._failure:
            say(f"The mirror {self._store} is out of date. Keep a copy of the run folder.")

    def _work(self, run_folder: Path) -> None:
        self._closing.wait(self._next_copy - time.monotonic())
        self._requested.clear()
        try:
            self._copy(run_folder)
            self._failure = None
        except Exception as error:  # Whatever it is, training goes on, and the next request tries again.
            if str(error) != self._failure:
                say(f"Could not update the mirror {self._store}: {error}")
            self._failure = str(error)

    def _copy(self, run_folder: Path) -> None:
        self._refuse_nesting(run_folder)
        names, index, run_id = self._survey()
        self._refuse_another_run(run_id, run_folder)
        held = {name: digest for name, digest in index.items() if name in names}
        with tempfile.TemporaryDirectory(prefix="grpo-kit-mirror-") as scratch:
            stage = Path(scratch)
            hashes = _snapshot(run_folder, stage)
            if run_id and _progress(set(hashes)) < _progress(names):
                raise KitError(f"It has a later checkpoint than {run_folder}. To go on from that, use a new folder.")
            if not any(_progress(set(hashes))):
                return  # Nothing is trained yet, so the mirror stays free for a try with other settings.
            # Written in the reverse of the order read, so a copy cut short never has a checkpoint ahead of the logs.
            changed = [name for name in reversed(hashes) if hashes[name] != held.get(name)]
            # The checkpoint before stays too: Drive may carry out a deletion long before an upload.
            kept = tuple(folder for _, folder in _checkpoints(names | hashes.keys())[-2:])
            ours = (name for name in names - hashes.keys() if name in index or _CHECKPOINT.match(name))
            stale = sorted(name for name in ours if not name.startswith(kept))
            rest = 3600 * sum((stage / name).stat().st_size for name in changed) / BYTES_AN_HOUR
            self._next_copy = time.monotonic() + min(max(rest, self._store.least_rest), LONGEST_REST)
            if not self._store.atomic and changed:
                (stage / INDEX).write_text(json.dumps(held | dict.fromkeys(changed, "unknown")))
                self._store.update(stage, [INDEX], [])
            if changed or stale:
                (stage / INDEX).write_text(json.dumps(hashes))
                self._store.update(stage, [*changed, INDEX], stale)

    def _survey(self) -> tuple[set[str], dict[str, str], str | None]:
        """The mirror's files, its index, and the id of its run: None until a first copy has come far enough."""
        with tempfile.TemporaryDirectory(prefix="grpo-kit-mirror-") as scratch:
            try:
                names = self._store.names()
                self._store.fetch(sorted(names & {INDEX, RUN}), Path(scratch))
            except OSError as error:
                raise KitError(
                    f"Could not read the mirror {self._store}: {error}. Check that it is mounted."
                ) from error
            index, run_id = _read(Path(scratch, INDEX)), _read(Path(scratch, RUN)).get("id")
        if run_id is None and (others := {name for name in names - index.keys() if not _is_hidden(name)}):
            raise KitError(f"{self._store} holds {min(others)}, which is no part of a run. Choose an empty mirror.")
        return names, index, run_id

    def _refuse_another_run(self, run_id: str | None, run_folder: Path) -> None:
        own_id = _read(run_folder / RUN).get("id")
        if own_id is None and (run_folder / RUN).exists():
            raise KitError(f"{run_folder} has no readable {RUN}. Use a new folder, which the mirror will fill.")
        if run_id not in (None, own_id):
            raise KitError(
                f"{self._store} holds a different run from {run_folder}. "
                "Choose another mirror, or a new folder to go on with the mirrored run."
            )

    def _refuse_nesting(self, run_folder: Path) -> None:
        if isinstance(self._store, FolderStore):
            mirror, run = self._store.root, run_folder.resolve()
            if mirror.is_relative_to(run) or run.is_relative_to(mirror):
                raise KitError(f"The mirror {mirror} and the run folder {run} overlap. Put the mirror on another disk.")


# A checkpoint may be pruned or written again, or the adapter replaced, while it is read.
@retry(retry=retry_if_exception_type(FileNotFoundError), stop=stop_after_attempt(5), reraise=True)
def _snapshot(run_folder: Path, stage: Path) -> dict[str, str]:
    """Copy the run's files to `stage`, where they hold still while they are sent, and return their hashes."""
    hashes = {}
    # Of each stage's checkpoints only the newest, and those first, so whatever is read afterwards is at least as new.
    for place in ("checkpoints", "sft/checkpoints"):
        for folder in sorted(run_folder.glob(f"{place}/step-*"))[-1:]:
            before = folder.stat()
            for name in (f"{place}/{folder.name}/{file}" for file in os.listdir(folder)):
                hashes[name] = _stage(run_folder / name, stage / name)
            if (folder.stat().st_ino, folder.stat().st_mtime_ns) != (before.st_ino, before.st_mtime_ns):
                raise FileNotFoundError(f"{folder} was replaced while it was read")
    others = [name for name in files_in(run_folder) if name != RUN and not _CHECKPOINT.match(name)]
    return hashes | {name: _stage(run_folder / name, stage / name) for name in [RUN, *filter(_is_mirrored, others)]}


def _stage(source: Path, copy: Path) -> str:
    copy.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, copy)
    if copy.suffix == ".jsonl":
        os.truncate(copy, copy.read_bytes().rfind(b"\n") + 1)  # Its last line may be half written.
    return file_digest(copy)


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _is_mirrored(name: str) -> bool:
    """Exports are large, and can be made again from the adapter."""
    return not (_is_hidden(name) or name.startswith("merged/") or name.endswith(".gguf"))


def _checkpoints(names: set[str]) -> list[tuple[bool, str]]:
    """Oldest first: whether each is of GRPO, and its folder."""
    return sorted({(not found[1], found[0]) for found in map(_CHECKPOINT.match, filter(_is_mirrored, names)) if found})


def _progress(names: set[str]) -> tuple[bool, str]:
    """Orders copies of one run: by the newest checkpoint, or last of all if of GRPO only the adapter was kept."""
    of_grpo, folder = max(_checkpoints(names), default=(False, ""))
    return (True, "~") if not of_grpo and any(name.startswith("adapter/") for name in names) else (of_grpo, folder)


def _read(path: Path) -> dict[str, str]:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
