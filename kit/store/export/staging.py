"""A scratch folder beside a destination, so that an export appears whole or not at all."""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from kit.core.errors import KitError


@contextmanager
def staging(out: Path, *, needs_bytes: int) -> Iterator[Path]:
    """Yield an empty folder on the disk of `out`, once that disk is known to have room. It is removed afterwards."""
    prefix = f".{out.name}.partial-"
    folder = out.with_name(f"{prefix}{os.getpid()}")
    try:
        # A killed export leaves gigabytes behind.
        for old in out.parent.glob(f"{glob.escape(prefix)}*"):
            pid = old.name.removeprefix(prefix)
            if old == folder or (pid.isdecimal() and not psutil.pid_exists(int(pid))):
                shutil.rmtree(old, ignore_errors=True)
        folder.mkdir(parents=True)
        free = shutil.disk_usage(folder).free
        if free < needs_bytes:
            raise KitError(
                f"Writing {out} needs {needs_bytes / 1e9:.1f} GB, and its disk has {free / 1e9:.1f} GB free. "
                "Free some space, or choose a place on another disk."
            )
        yield folder
    except OSError as error:
        raise KitError(f"Could not write {out}: {error}. Check the path and the free space, and try again.") from error
    finally:
        shutil.rmtree(folder, ignore_errors=True)
