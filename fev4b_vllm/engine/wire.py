"""Messages between the front end and its engine process, over a socket pair that only the two hold."""

import asyncio
import logging
import pickle
from collections.abc import Sequence
from typing import Any

from fev4b_vllm.engine.protocol import Engine, Prompt
from fev4b_vllm.logs import log_failure

logger = logging.getLogger(__name__)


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
        self._writer.close()


async def answer_calls(engine: Engine, channel: Channel) -> None:
    """(id, prompts, replica) is answered with (id, logits or None). (id, None, None) cancels."""
    running: dict[int, asyncio.Task[None]] = {}

    async def score(call: int, prompts: Sequence[Prompt], replica: int | None) -> None:
        try:
            channel.send((call, await engine.score(prompts, replica)))
        except Exception as error:
            log_failure(logger, error)
            channel.send((call, None))
        finally:
            running.pop(call, None)

    while message := await channel.receive():
        call, prompts, replica = message
        if prompts is not None:
            running[call] = asyncio.create_task(score(call, prompts, replica))
        elif task := running.pop(call, None):
            task.cancel()
