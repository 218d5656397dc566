"""Which runs are at work in a folder.

Cluster file systems may have no locks, or locks that hold within one node, and their clocks differ. So a run shows
that it lives by touching a marker, and the others watch that marker change.
"""

import contextlib
import os
import threading
import time
import uuid
from pathlib import Path

HEARTBEAT = 0.25  # seconds
PATIENCE = 8.0  # seconds without a beat, after which a run counts as killed; some file systems keep whole seconds


def _last_beat(marker: Path) -> int | None:
    try:
        with marker.open("rb") as file:  # opening makes NFS ask the server
            return os.fstat(file.fileno()).st_mtime_ns
    except FileNotFoundError:
        return None


class Presence:
    """One run's, among all that write the file `record`."""

    def __init__(self, record: Path) -> None:
        self._pattern = f".{record.name}.*.running"
        self._marker = record.with_name(self._pattern.replace("*", uuid.uuid4().hex))

    def arrive(self) -> None:
        self._marker.touch()
        self._leaving = threading.Event()
        self._heart = threading.Thread(target=self._beat, daemon=True)
        self._heart.start()

    def _beat(self) -> None:
        while not self._leaving.wait(HEARTBEAT):
            with contextlib.suppress(OSError):  # the run's own writes name a failing disk
                self._marker.touch()

    def leave(self) -> None:
        self._leaving.set()
        self._heart.join()
        self._marker.unlink(missing_ok=True)

    def others_are_running(self) -> bool:
        """Takes a heartbeat if they are, and `PATIENCE` to clear away the markers of killed runs."""
        watched = {path: _last_beat(path) for path in self._marker.parent.glob(self._pattern) if path != self._marker}
        deadline = time.monotonic() + PATIENCE
        while watched and time.monotonic() < deadline:
            time.sleep(HEARTBEAT / 4)
            beats = {path: beat for path in watched if (beat := _last_beat(path)) is not None}
            if any(beat != watched[path] for path, beat in beats.items()):
                return True
            watched = {path: watched[path] for path in beats}
        for path in watched:
            path.unlink(missing_ok=True)
        return False
