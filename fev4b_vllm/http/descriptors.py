"""Keeps file descriptors free. Without any, the event loop silently resets new connections."""

import asyncio
import contextlib
import logging
import math
import resource
import sys
import time
from collections import OrderedDict

logger = logging.getLogger(__name__)

_RESERVE = 64  # for the process's own files, and for connections that are about to close
_WARNING_SECONDS = 60


def raise_soft_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):  # a sandbox may forbid it
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def _limit() -> int:
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft == resource.RLIM_INFINITY else soft


class Descriptors:
    """Near the limit, logs an error and closes the longest-idle connection for each new one."""

    def __init__(self) -> None:
        self._idle: OrderedDict[asyncio.Transport, None] = OrderedDict()
        self._warned_at = -math.inf

    def opened(self, transport: asyncio.Transport, connections: int) -> None:
        limit = _limit()  # read each time, because prlimit can change it
        if connections > max(limit - _RESERVE, limit // 2):
            self._warn(limit)
            if self._idle:
                self._idle.popitem(last=False)[0].close()
        self.idle(transport)

    def idle(self, transport: asyncio.Transport) -> None:
        self._idle[transport] = None

    def not_idle(self, transport: asyncio.Transport) -> None:
        self._idle.pop(transport, None)

    def _warn(self, limit: int) -> None:
        if time.monotonic() - self._warned_at > _WARNING_SECONDS:
            self._warned_at = time.monotonic()
            logger.error(
                "Running out of file descriptors: the limit is %d. Idle connections are being closed, and new ones "
                "may be reset. Raise the hard limit (ulimit -Hn, or systemd's LimitNOFILE).",
                limit,
            )
