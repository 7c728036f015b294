"""The run folder, as `docs/run-folder.md` describes it. No file in it is ever seen half written."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kit.core.errors import KitError
from kit.core.images import as_json, image_key, is_image, map_images, open_image
from kit.core.redaction import redact
from kit.store import migration

FORMAT = 2
RUN, METRICS, EPISODES = "run.json", "metrics.jsonl", "episodes.jsonl"
IMAGES = "images"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        self.adapter = self.path / "adapter"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system frees the lock when its process dies, so a killed run never blocks the next."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout:
            raise KitError(f"Another process is training in {self.path}. Stop it, or choose another folder.") from None
        except OSError as error:
            raise KitError(f"Cannot write to {self.path} ({error.strerror}). Choose another output_dir.") from None
        with lock:
            yield

    def holds_a_run(self) -> bool:
        return (self.path / RUN).exists()

    def info(self) -> dict[str, Any]:
        try:
            info = json.loads((self.path / RUN).read_text(encoding="utf-8"))
            newer = info["format"] > FORMAT
        except (FileNotFoundError, NotADirectoryError):
            raise KitError(f"{self.path} is no run folder: it has no {RUN}. Give the output_dir of a run.") from None
        except (ValueError, KeyError, TypeError):
            raise KitError(f"{self.path / RUN} is damaged, or not the kit's. Restore it from a copy.") from None
        if newer:
            raise KitError(f"{self.path} is in format {info['format']}, and this kit reads {FORMAT}. Upgrade grpo-kit.")
        return migration.run_info(info) if info["format"] == 1 else info

    def update(self, **entries: Any) -> None:
        info = (self.info() if self.holds_a_run() else {"format": FORMAT}) | entries
        self._replace(RUN, json.dumps(redact(json.loads(json.dumps(info, default=str))), indent=2) + "\n")

    def read(self, name: str) -> list[dict[str, Any]]:
        """The records that are whole. A kill can cut the last line short, and a bad copy can spoil any."""
        path, records = self.path / name, []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with suppress(ValueError):
                records.append(json.loads(line))
        return [record for record in records if isinstance(record, dict)]

    def is_whole(self, name: str) -> bool:
        path = self.path / name
        return path.exists() and len(self.read(name)) == len(path.read_bytes().splitlines())

    def write(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        self._replace(name, self._lines(records, verbatim=name.startswith("rows/")))

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a", encoding="utf-8") as file:
            file.write(self._lines(records))

    def rewind(self, step: int) -> None:
        """Drop what was logged after a checkpoint, since those steps will be taken again."""
        for name in (METRICS, EPISODES):
            self.write(name, [record for record in self.read(name) if record.get("step", step + 1) <= step])

    def as_stored(self, records: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """The records as they would be read back."""
        return [json.loads(line) for line in self._lines(records, verbatim=True).splitlines()]

    def with_whole_paths(self, records: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return map_images(records, lambda image: str(self.path / image) if _is_stored(image) else image)

    def _lines(self, records: Iterable[dict[str, Any]], verbatim: bool = False) -> str:
        # Through JSON first, so that an exception among them is text by the time that keys are looked for.
        plain = json.loads(json.dumps([map_images(record, self._store) for record in records], default=as_json))
        return "".join(json.dumps(record) + "\n" for record in redact(plain, verbatim=verbatim))

    def _store(self, image: Any) -> Any:
        """A picture is kept once, however many records show it, and they hold its path in the folder."""
        if _is_stored(image) or not is_image(image):
            return image
        picture = open_image(image)
        name = f"{IMAGES}/{image_key(picture)}.png"
        if not (self.path / name).exists():
            with replacing(self.path / name) as scratch:
                picture.save(scratch, "PNG", compress_level=1)
        return name

    def _replace(self, name: str, text: str) -> None:
        with replacing(self.path / name) as scratch:
            scratch.write_text(text, encoding="utf-8")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or a folder at. Once that is safely on the disk, it takes the target's place."""
    scratch, old = target.with_name(f".{target.name}.partial"), target.with_name(f".{target.name}.old")
    target.parent.mkdir(parents=True, exist_ok=True)
    for leftover in (scratch, old):
        _remove(leftover)
    try:
        yield scratch
        for path in filter(Path.is_file, [scratch, *scratch.glob("*")]):
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        if target.is_dir():
            target.rename(old)
        scratch.replace(target)
        _remove(old)
    finally:
        _remove(scratch)


@contextmanager
def exporting(target: Path, needs_bytes: int = 0) -> Iterator[Path]:
    """`replacing`, for a place that the user chose, and that may lack the room."""
    try:
        with replacing(target) as scratch:
            if (free := shutil.disk_usage(target.parent).free) < needs_bytes:
                raise KitError(
                    f"Writing {target} needs {needs_bytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free. "
                    "Free some space, or choose a place on another disk."
                )
            yield scratch
    except OSError as error:
        raise KitError(f"Cannot write {target} ({error}). Check the path and the free space.") from error


def files_in(folder: Path) -> list[str]:
    """Their paths from the folder, with "/". Hidden files are locks and work in progress, and are left out."""
    paths = (Path(parent, file).relative_to(folder) for parent, _, files in os.walk(folder) for file in files)
    return sorted(path.as_posix() for path in paths if not any(part.startswith(".") for part in path.parts))


def starts_with(path: Path, signature: bytes) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(signature)) == signature


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_stored(image: Any) -> bool:
    return isinstance(image, str) and re.fullmatch(IMAGES + r"/[0-9a-f]{20}\.png", image) is not None


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
