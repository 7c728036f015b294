"""A copy of a run folder that outlives the machine: in another folder (Drive), or in a private Hub repo."""

import json
import os
import shutil
import tempfile
import threading
from pathlib import Path

from kit.core.errors import KitError, say
from kit.store.folder import RUN, file_digest
from kit.store.stores import FolderStore, HubStore, Store

# The hash of each file that the mirror was sent: it tells what is unchanged, and what is ours to delete.
INDEX = ".mirror.json"


def open_mirror(target: str) -> "Mirror":
    """The mirror at a folder or at "hf://user/name". Nothing is touched until it is used."""
    if target.startswith("hf://"):
        return Mirror(HubStore(target.removeprefix("hf://").rstrip("/")))
    if not target.strip() or "://" in target:
        raise KitError(f'"{target}" cannot be a mirror. Give a folder, or "hf://user/name" for a private Hub repo.')
    return Mirror(FolderStore(Path(target).expanduser().resolve()))


class Mirror:
    """Use in the order check, restore, send (after each checkpoint), close."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._request: Path | None = None
        self._worker: threading.Thread | None = None
        self._failure: str | None = None
        self._hashes: dict[str, tuple[tuple[int, int, int], str]] = {}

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
                if (run_folder / RUN).exists():
                    self._refuse_another_run(run_id, run_folder)
                if run_id is None or any(not path.name.startswith(".") for path in run_folder.glob("*")):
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
        """Copy the run in the background. Requests made during a copy become one more copy."""
        with self._lock:
            self._request = run_folder
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="mirror", daemon=True)
                self._worker.start()

    def close(self) -> None:
        """Wait for the last copy."""
        self._closing.set()
        if worker := self._worker:
            worker.join()
        self._closing.clear()
        if self._failure:
            say(f"The mirror {self._store} is out of date. Keep a copy of the run folder.")

    def _work(self) -> None:
        while True:
            self._closing.wait(self._store.rest())
            with self._lock:
                run_folder, self._request = self._request, None
                if run_folder is None:
                    self._worker = None
                    return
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
            hashes = self._snapshot(run_folder, held, stage)
            if run_id and _progress(set(hashes)) < _progress(names):
                raise KitError(f"It has a later checkpoint than {run_folder}. To go on from that, use a new folder.")
            # Written in the reverse of the order read, so a copy cut short never has a checkpoint ahead of the logs.
            changed = [name for name in reversed(hashes) if hashes[name] != held.get(name)]
            stale = sorted(name for name in names - hashes.keys() if name in index or name.startswith("checkpoints/"))
            if not self._store.atomic and changed:
                (stage / INDEX).write_text(json.dumps(held | dict.fromkeys(changed, "unknown")))
                self._store.update(stage, [INDEX], [])
            if changed or stale:
                (stage / INDEX).write_text(json.dumps(hashes))
                self._store.update(stage, [*changed, INDEX], stale)

    def _snapshot(self, run_folder: Path, held: dict[str, str], stage: Path) -> dict[str, str]:
        """Hash the run's files and put the changed ones in `stage`, where they hold still while they are sent."""
        for _ in range(5):
            try:
                # Checkpoints are listed and read first, so whatever is read afterwards is at least as new.
                checkpoints = _files(run_folder, "checkpoints")
                hashes = {name: self._stage(run_folder, name, held, stage) for name in [*checkpoints, RUN]}
                for name in _files(run_folder, ""):
                    if name not in hashes and not name.startswith("checkpoints/"):
                        hashes[name] = self._stage(run_folder, name, held, stage)
                return hashes
            except FileNotFoundError:  # Pruned or replaced under our hands.
                continue
        raise KitError(f"{run_folder} changes faster than it can be read. Save checkpoints less often.")

    def _stage(self, run_folder: Path, name: str, held: dict[str, str], stage: Path) -> str:
        source, copy = run_folder / name, stage / name
        status = source.stat()
        stamp = (status.st_ino, status.st_size, status.st_mtime_ns)
        if self._hashes.get(name) == (stamp, held.get(name)):
            return held[name]
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, copy)
        if name.endswith(".jsonl") and not name.startswith("checkpoints/"):
            os.truncate(copy, copy.read_bytes().rfind(b"\n") + 1)  # Its last line may be half written.
        digest = file_digest(copy)
        self._hashes[name] = (stamp, digest)
        return digest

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
        if own_id is None:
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


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _is_mirrored(name: str) -> bool:
    """Exports are large, and can be made again from the adapter."""
    return not (_is_hidden(name) or name.startswith("merged/") or name.endswith(".gguf"))


def _files(run_folder: Path, under: str) -> list[str]:
    paths = (Path(parent, file) for parent, _, files in os.walk(run_folder / under) for file in files)
    return sorted(filter(_is_mirrored, (path.relative_to(run_folder).as_posix() for path in paths)))


def _progress(names: set[str]) -> str:
    """Orders copies of one run: by the newest checkpoint, or last of all if only the adapter was kept."""
    steps = [name.split("/")[1] for name in names if name.startswith("checkpoints/") and _is_mirrored(name)]
    return max(steps, default="~" if any(name.startswith("adapter/") for name in names) else "")


def _read(path: Path) -> dict[str, str]:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}
