"""Logging, as text or JSON lines, that can't hold a request's text."""

import atexit
import json
import logging
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime

_OURS = logging.getLogger("fev4b_vllm")
# How our own lines and vLLM's begin: perhaps the process (with its host, on Ray), perhaps the time, and the level.
_LINE_HEAD = re.compile(r"(?:\(\S+ pid=\d+(?:, ip=\S+)?\) )?(?:[\d-]+ [\d:,]+ )?(DEBUG|INFO|WARNING|ERROR|CRITICAL) ")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", None) or {"message": super().format(record)}
        return json.dumps({"time": time, "level": record.levelname, **fields})


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    _OURS.handlers = [handler]
    _OURS.setLevel(logging.INFO)
    _OURS.propagate = False


def log_as_json() -> None:
    """After `log_to_stderr`. It takes in Python's warnings and the libraries' logs too."""
    _OURS.handlers[0].setFormatter(_JsonLines())
    logging.root.handlers = _OURS.handlers
    logging.captureWarnings(True)


def logs_json() -> bool:
    return any(isinstance(handler.formatter, _JsonLines) for handler in _OURS.handlers)


def shows_progress_bars() -> bool:
    """In a terminal or a notebook, but not in a log."""
    return (sys.stderr.isatty() or "ipykernel" in sys.modules) and not logs_json()


def log_event(logger: logging.Logger, event: str, fields: Mapping[str, object]) -> None:
    """As text, the fields are NAME=VALUE pairs, so no value may hold a space. Those that are None are left out."""
    known = {name: value for name, value in fields.items() if value is not None}
    line = " ".join(f"{name}={value}" for name, value in known.items())
    logger.info("%s", line, extra={"fields": {"message": event, **known}})


def log_failure(logger: logging.Logger, error: BaseException) -> None:
    """The type and the stack, without the message: any exception may quote the request."""
    stack = "".join(traceback.format_tb(error.__traceback__))
    logger.error("%s (message withheld)\n%s", type(error).__name__, stack.rstrip())


@contextmanager
def output_for_child() -> Iterator[int]:
    """A descriptor for all that a child process prints: standard error, or a pipe whose lines are logged as JSON."""
    if not logs_json():
        yield 2
        return
    ours, theirs = os.pipe()
    relay = threading.Thread(target=_log_lines, args=[ours], daemon=True)
    relay.start()
    atexit.register(relay.join, 1)  # a child's last words say why it died
    try:
        yield theirs
    finally:
        os.close(theirs)


def _log_lines(pipe: int) -> None:
    with open(pipe, encoding="utf-8", errors="replace") as lines:
        for line in filter(None, map(str.rstrip, lines)):
            if head := _LINE_HEAD.match(line):
                _OURS.log(logging.getLevelNamesMapping()[head[1]], "%s", line[head.end() :])
            else:
                _OURS.warning("%s", line)
