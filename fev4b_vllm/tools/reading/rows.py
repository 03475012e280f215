"""What every format's reader gives."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

BYTES_PREFIX = "data:application/octet-stream;base64,"  # starts the text that stands for a binary value
CONTROL_BYTE = re.compile(rb"[\x00-\x08\x0e-\x1a]")  # bytes that never occur in text


class ClassNumber(int):
    """A class label stored as a number, with the class names from the file's metadata."""

    names: tuple[str, ...]

    @classmethod
    def of(cls, value: int, names: tuple[str, ...]) -> Self:
        number = cls(value)
        number.names = names
        return number


@dataclass(frozen=True)
class Row:
    line: int  # where it starts; in a format without lines, its number
    fields: dict[str, Any]
    error: str | None = None  # why the row can't be used


class Reader(Protocol):
    unit: str  # what `Row.line` counts
    is_table: bool  # its cells hold no questions

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about how the file was read."""

    def rows(self) -> Iterator[Row]:
        """A fault within one row becomes that row's error. One that makes row boundaries unclear is raised."""


def find_key(keys: Iterable[str], wanted: str) -> str | None:
    """`wanted` itself, or else the only key that differs from it in case or in surrounding spaces."""
    alike = [key for key in keys if key.strip().casefold() == wanted.strip().casefold()]
    return wanted if wanted in alike else alike[0] if len(alike) == 1 else None
