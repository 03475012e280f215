"""Progress ticks: during a long step or load, a worker touches a file that the server watches."""

import contextlib
import os
from pathlib import Path

FOLDER_VARIABLE = "FEV4B_PROGRESS_FOLDER"


def tick(replica: int) -> None:
    if folder := os.environ.get(FOLDER_VARIABLE):
        with contextlib.suppress(OSError):  # a worker on another host has no such folder
            _file(Path(folder), replica).touch()


def last_tick(folder: Path, replica: int) -> int:
    """A number that changes with each tick."""
    try:
        return _file(folder, replica).stat().st_mtime_ns
    except OSError:
        return 0


def _file(folder: Path, replica: int) -> Path:
    return folder / f"progress-{replica}"
