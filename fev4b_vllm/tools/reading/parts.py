"""A folder of Parquet files that are one table, as Spark, Hive, DuckDB and pandas write it."""

import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from fev4b_vllm.errors import InputError

_NULL = "__HIVE_DEFAULT_PARTITION__"
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def parts_of(folder: Path) -> list[Path]:
    """The folder's data files, sorted by path."""
    if not (parts := sorted(_files(folder), key=os.fspath)):
        raise InputError(f"{folder} is a folder without Parquet files.")
    return parts


def partition_of(part: Path, folder: Path) -> dict[str, str | None]:
    """The columns in a path such as `year=2026/part-0.parquet`. They stay text, so that `007` keeps its zeros."""
    pairs = (name.split("=", 1) for name in part.relative_to(folder).parts[:-1] if "=" in name)
    return {unquote(name): None if value == _NULL else unquote(value) for name, value in pairs}


def _files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name in _LOGS:
            raise InputError(f"{folder} is a {_LOGS[path.name]} table, whose files hold deleted rows too. Export it.")
        if path.name.startswith(".") or (path.name.startswith("_") and "=" not in path.name):
            continue  # checksums, `_SUCCESS` and the like
        yield from _files(path) if path.is_dir() else [path]
