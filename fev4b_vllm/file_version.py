"""Detects that a file has changed, without reading it."""

from pathlib import Path
from typing import NamedTuple


class FileVersion(NamedTuple):
    inode: int
    size: int
    modified: int
    status_changed: int


def file_version(path: Path) -> FileVersion:
    """Follows symlinks, so that pointing a link at another file counts as a change."""
    status = path.stat()
    return FileVersion(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def version_or_none(path: Path) -> FileVersion | None:
    try:
        return file_version(path)
    except OSError:
        return None
