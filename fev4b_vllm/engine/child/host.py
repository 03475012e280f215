"""The engine process: `python -m fev4b_vllm.engine.child.host SOCKET_FD`, started by `client.py`."""

import asyncio
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable

import uvloop

from fev4b_vllm.engine.interface import Scorer
from fev4b_vllm.engine.messages import Cancel, Channel, Score, Scored
from fev4b_vllm.errors import StartupError
from fev4b_vllm.logs import log_failure, log_to_stderr
from fev4b_vllm.model.description import Model
from fev4b_vllm.orphans import end_group_after
from fev4b_vllm.settings import EngineSettings

logger = logging.getLogger("fev4b_vllm.engine")  # not __name__, which is __main__ here

EngineFactory = Callable[[Model, EngineSettings], Scorer]


def main(make_engine: EngineFactory) -> None:
    end_group_after(lambda: os.read(0, 1))
    end_group_after(_until_adopted)  # a fork of the front end keeps that pipe open
    log_to_stderr()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    uvloop.run(_host(make_engine, connection))


def _until_adopted() -> None:
    parent = os.getppid()
    while os.getppid() == parent:
        time.sleep(0.5)


async def _host(make_engine: EngineFactory, connection: socket.socket) -> None:
    channel = Channel(*await asyncio.open_connection(sock=connection))
    try:
        start = await channel.receive()
        engine = make_engine(start.model, start.settings)
        channel.send(await engine.start())
    except Exception as error:
        if not isinstance(error, StartupError):
            traceback.print_exc()  # no caller's text has arrived yet
        channel.send(error if isinstance(error, StartupError) else StartupError(f"vLLM failed to start: {error}"))
        await channel.receive()  # the front end ends this process group
        return
    endings = [asyncio.create_task(_answer_calls(engine, channel)), asyncio.create_task(engine.wait_dead())]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    channel.close()
    await asyncio.sleep(0)  # let the socket close before the blocking shutdown
    await engine.close()
    os._exit(0)  # unloading torch takes seconds, and nothing is left to save


async def _answer_calls(engine: Scorer, channel: Channel) -> None:
    running: dict[int, asyncio.Task[None]] = {}

    async def score(message: Score) -> None:
        try:
            channel.send(Scored(message.call, await engine.score(message.prompts, message.replica)))
        except Exception as error:
            log_failure(logger, error)
            channel.send(Scored(message.call, None))
        finally:
            running.pop(message.call, None)

    while message := await channel.receive():
        match message:
            case Score(call):
                running[call] = asyncio.create_task(score(message))
            case Cancel(call) if call in running:
                running.pop(call).cancel()


def vllm_engine(model: Model, settings: EngineSettings) -> Scorer:
    logger.info("Importing vLLM and looking at this machine")
    from fev4b_vllm.engine.child.vllm_engine import VllmEngine  # spawned workers import this module again

    return VllmEngine(model, settings)


if __name__ == "__main__":
    main(vllm_engine)
