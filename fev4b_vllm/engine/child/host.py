"""The engine process: `python -m fev4b_vllm.engine.child.host SOCKET_FD`, started by `client.py`."""

import asyncio
import gc
import logging
import os
import socket
import sys
import time
import traceback
from collections.abc import Callable

import uvloop

from fev4b_vllm.engine.interface import HostedEngine, Scorer
from fev4b_vllm.engine.messages import Call, Cancel, Channel, Reply, TryingFastPath
from fev4b_vllm.engine.orphans import end_group_after
from fev4b_vllm.errors import StartupError
from fev4b_vllm.logs import log_failure, log_to_stderr
from fev4b_vllm.model.spec import Model
from fev4b_vllm.settings import EngineSettings

logger = logging.getLogger("fev4b_vllm.engine")  # not __name__, which is __main__ here

EngineFactory = Callable[[Model, EngineSettings], HostedEngine]


def main(make_engine: EngineFactory) -> None:
    end_group_after(lambda: os.read(0, 1))
    end_group_after(_until_adopted)  # stdin alone is not enough: a fork of the front end keeps it open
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
        if engine.tries_fast_path:
            channel.send(TryingFastPath())
            await asyncio.sleep(0)  # let the message leave before vLLM's start blocks this loop
        channel.send(await engine.start())
    except Exception as error:
        if not isinstance(error, StartupError):
            traceback.print_exc()  # safe to print: no caller's text has arrived yet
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

    async def answer(call: int, method: str, arguments: tuple[object, ...]) -> None:
        try:
            channel.send(Reply(call, await getattr(engine, method)(*arguments)))
        except Exception as error:
            log_failure(logger, error)
            channel.send(Reply(call, failed=True))
        finally:
            running.pop(call, None)

    while message := await channel.receive():
        match message:
            case Call(call, method, arguments):
                running[call] = asyncio.create_task(answer(call, method, arguments))
            case Cancel(call) if call in running:
                running.pop(call).cancel()


def vllm_engine(model: Model, settings: EngineSettings) -> HostedEngine:
    logger.info("Importing vLLM and looking at this machine")
    gc.disable()  # these imports make many lasting objects, which each full collection would walk again
    from fev4b_vllm.engine.child.vllm_engine import VllmEngine  # spawned workers import this module again

    gc.freeze()
    gc.enable()
    return VllmEngine(model, settings)


if __name__ == "__main__":
    main(vllm_engine)
