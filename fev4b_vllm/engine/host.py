"""The engine process: `python -m fev4b_vllm.engine.host SOCKET_FD`, started by `client.py`."""

import asyncio
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable

import uvloop

from fev4b_vllm.engine.protocol import Engine
from fev4b_vllm.engine.wire import Channel, answer_calls
from fev4b_vllm.errors import StartupError
from fev4b_vllm.logs import log_to_stderr
from fev4b_vllm.model.description import Model
from fev4b_vllm.settings import EngineSettings

EngineFactory = Callable[[Model, EngineSettings], Engine]

_TIDY_SECONDS = 3


def end_group_after(parent_gone: Callable[[], object]) -> None:
    """Leave nothing behind to hold the GPU, even while the main thread is busy loading or stuck."""

    def watch() -> None:
        parent_gone()
        time.sleep(_TIDY_SECONDS)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def main(make_engine: EngineFactory) -> None:
    end_group_after(lambda: os.read(0, 1))
    log_to_stderr()
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)
    uvloop.run(_host(make_engine, connection))


async def _host(make_engine: EngineFactory, connection: socket.socket) -> None:
    channel = Channel(*await asyncio.open_connection(sock=connection))
    try:
        engine = make_engine(*await channel.receive())
        channel.send(await engine.start())
    except Exception as error:
        if not isinstance(error, StartupError):
            traceback.print_exc()  # no caller's text has arrived yet
        channel.send(str(error) if isinstance(error, StartupError) else f"vLLM failed to start: {error}")
        await channel.receive()  # the front end ends this process group
        return
    endings = [asyncio.create_task(answer_calls(engine, channel)), asyncio.create_task(engine.wait_dead())]
    await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    channel.close()
    await asyncio.sleep(0)  # let the socket close before the blocking shutdown
    await engine.close()
    os._exit(0)  # unloading torch takes seconds, and nothing is left to save


def vllm_engine(model: Model, settings: EngineSettings) -> Engine:
    from fev4b_vllm.engine.vllm_engine import VllmEngine  # spawned workers import this module again

    return VllmEngine(model, settings)


if __name__ == "__main__":
    main(vllm_engine)
