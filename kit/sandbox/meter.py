"""Watching a box from the trainer."""

import contextlib
import os
import time
from pathlib import Path

import psutil

WATCH_SECONDS = 0.05
# What even an empty file counts for, so that their number is bounded too.
BLOCK_BYTES = 4096


class Meter:
    """What one call has used: seconds computing or asleep, and memory and disk where the kernel does not limit them."""

    def __init__(self, pid: int, folder: str | None) -> None:
        self.seconds = self.wall = self._asleep = 0.0
        self.resident = self.disk = 0
        self._pid, self._folder = pid, folder
        self._start = time.monotonic()
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            self._process, self._before = process, sum(process.cpu_times()[:2])

    def read(self) -> None:
        passed = time.monotonic() - self._start - self.wall
        if passed < WATCH_SECONDS:
            return
        self.wall += passed
        self.seconds, self.disk = self.wall, self.disk_now()
        with contextlib.suppress(psutil.Error):
            if self._process is not None:
                self._asleep += passed * (self._process.status() != psutil.STATUS_RUNNING)
                self.seconds = min(self.wall, self._asleep + sum(self._process.cpu_times()[:2]) - self._before)
                self.resident = self._process.memory_info().rss

    def disk_now(self) -> int:
        if self._folder is None:
            return 0
        used, folders = 0, [self._folder]
        while folders:
            # The code may remove an entry at any moment.
            with contextlib.suppress(OSError), os.scandir(folders.pop()) as entries:
                for entry in entries:
                    used += max(BLOCK_BYTES, entry.stat(follow_symlinks=False).st_size)
                    folders += [entry.path] * entry.is_dir(follow_symlinks=False)
        # A temporary file has no name, and takes room for as long as it is open.
        with contextlib.suppress(OSError):
            opened = map(Path.stat, Path(f"/proc/{self._pid}/fd").iterdir())
            used += sum(file.st_size for file in opened if not file.st_nlink)
        return used
