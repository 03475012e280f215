"""Aligned text for the terminal."""

from collections.abc import Iterable, Sequence


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    return printable("-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value))


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)  # users' text must not send control codes to the terminal
