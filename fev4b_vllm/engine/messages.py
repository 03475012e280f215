"""Messages between the front end and its engine process, over a socket pair that only the two hold."""

import asyncio
import contextlib
import pickle
from dataclasses import dataclass
from typing import Any, Literal

from fev4b_vllm.model.spec import Model
from fev4b_vllm.settings import EngineSettings


@dataclass(frozen=True)
class Start:
    """Answered with an `EngineInfo`, or with the `StartupError` that stopped the engine."""

    model: Model
    settings: EngineSettings


@dataclass(frozen=True)
class TryingFastPath:
    """Sent before the answer to `Start`. If the start then hangs or crashes, the reference backend can take over."""


@dataclass(frozen=True)
class Call:
    """Of a method of the child's `Scorer`. It is answered with a `Reply`."""

    call: int
    method: Literal["score", "load_adapter", "peak_gpu_bytes"]
    arguments: tuple[object, ...]


@dataclass(frozen=True)
class Cancel:
    call: int


@dataclass(frozen=True)
class Reply:
    call: int
    result: Any = None
    failed: bool = False


class Channel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    def send(self, message: object) -> None:
        # No flow control: admission bounds what is in flight.
        if not self._writer.is_closing():
            payload = pickle.dumps(message)
            self._writer.write(len(payload).to_bytes(4) + payload)

    async def receive(self) -> Any:
        """The next message, or None when the other side has gone."""
        try:
            size = int.from_bytes(await self._reader.readexactly(4))
            return pickle.loads(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            return None

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # the peer may have gone; uvloop then raises RuntimeError
            self._writer.write_eof()  # close() alone sends no EOF while a forked process also holds the socket
        self._writer.close()
