"""Runs the engine as a child process, in a process group of its own.

So the caller imports neither torch nor vLLM, vLLM's spawned workers never re-import the caller's `__main__`,
Ctrl-C doesn't reach the engine before the drain, and one signal ends all its processes.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fev4b_vllm.engine import progress
from fev4b_vllm.engine.environment import engine_environment, private_folder
from fev4b_vllm.engine.interface import EngineInfo, Logits
from fev4b_vllm.engine.messages import Call, Cancel, Channel, Reply, Start, TryingFastPath
from fev4b_vllm.errors import FastPathFailed, InferenceError, StartupError
from fev4b_vllm.logs import output_for_child
from fev4b_vllm.model.spec import Model
from fev4b_vllm.prompt import Prompt
from fev4b_vllm.settings import EngineSettings

logger = logging.getLogger(__name__)

_HOST = "fev4b_vllm.engine.child.host"
_EXIT_SECONDS = 4
_POLLS_PER_TIMEOUT = 30


class EngineProcess:
    def __init__(self, model: Model, settings: EngineSettings, module: str = _HOST) -> None:
        self._model = model
        self._settings = settings
        self._module = module
        self._folder: Path | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._listener: asyncio.Task[None] | None = None
        self._calls: dict[int, asyncio.Future[Reply]] = {}
        self._call_ids = itertools.count()
        self._dead = asyncio.Event()

    async def start(self) -> EngineInfo:
        self._folder = private_folder()
        try:
            return await self._start_child(self._settings, self._folder)
        except FastPathFailed as failure:
            logger.error("The fast path failed: %s Starting again with the slower reference backend.", failure)
            await self._end_child()  # after a kernel's fault, CUDA is of no more use to that process
            info = await self._start_child(self._settings.model_copy(update={"enforce_eager": True}), self._folder)
            return replace(info, fast_path_failure=str(failure))

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        logits: list[Logits] = await self._ask(Call(next(self._call_ids), "score", (prompts, replica)))
        return logits

    async def load_adapter(self, slot: int, weights: bytes) -> str | None:
        fault: str | None = await self._ask(Call(next(self._call_ids), "load_adapter", (slot, weights)))
        return fault

    async def peak_gpu_bytes(self) -> int | None:
        peak: int | None = await self._ask(Call(next(self._call_ids), "peak_gpu_bytes", ()))
        return peak

    def last_tick(self, replica: int) -> int:
        return progress.last_tick(self._folder, replica) if self._folder else 0

    async def wait_dead(self) -> None:
        await self._dead.wait()

    async def close(self) -> None:
        self._fail_calls()
        try:
            await self._end_child()
        finally:
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)

    async def _ask(self, message: Call) -> Any:
        if self._channel is None or self._dead.is_set():
            raise InferenceError("The engine has stopped.")
        self._calls[message.call] = asyncio.get_running_loop().create_future()
        self._channel.send(message)
        try:
            reply = await self._calls[message.call]
        except asyncio.CancelledError:
            self._channel.send(Cancel(message.call))
            raise
        finally:
            del self._calls[message.call]
        if reply.failed:
            raise InferenceError("The engine failed on this request.")
        return reply.result

    async def _start_child(self, settings: EngineSettings, folder: Path) -> EngineInfo:
        ours, theirs = socket.socketpair()
        with theirs, output_for_child() as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", self._module, str(theirs.fileno())],
                env=engine_environment(settings, folder),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # never written to: the child ends its group when this closes
                stdout=log,  # vLLM logs to standard output, which belongs to the caller's results
                stderr=log,
                start_new_session=True,
            )
        self._channel = Channel(*await asyncio.open_connection(sock=ours))
        self._channel.send(Start(self._model, settings))
        reply = await self._channel.receive()
        if isinstance(reply, TryingFastPath):
            reply = await self._receive_unless_hung(self._channel, settings)
            reply = reply or FastPathFailed("it crashed: the engine's process died.")
        if not isinstance(reply, EngineInfo):
            raise reply or StartupError("The engine process ended while it started. Is the machine out of memory?")
        self._listener = asyncio.create_task(self._listen(self._channel))
        return reply

    async def _receive_unless_hung(self, channel: Channel, settings: EngineSettings) -> Any:
        """A start may take any time, as long as some replica keeps loading tensors or finishing layers."""
        timeout = settings.fast_path_timeout
        message = asyncio.create_task(channel.receive())
        ticks, quiet_polls = None, 0  # count polls, not seconds: a pause of this process is not the engine's hang
        try:
            while quiet_polls < _POLLS_PER_TIMEOUT:
                await asyncio.wait([message], timeout=timeout / _POLLS_PER_TIMEOUT)
                if message.done():
                    return message.result()
                earlier, ticks = ticks, [self.last_tick(replica) for replica in range(settings.data_parallel_size)]
                quiet_polls = quiet_polls + 1 if ticks == earlier else 0
        finally:
            message.cancel()
        raise FastPathFailed(f"it made no progress for {timeout:g} s (--fast-path-timeout).")

    async def _end_child(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        if self._channel:
            self._channel.close()
        try:
            if self._listener:  # a child that has finished starting sees the channel close, and exits cleanly
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_EXIT_SECONDS):
                        while process.poll() is None:
                            await asyncio.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    async def _listen(self, channel: Channel) -> None:
        while reply := await channel.receive():
            if (waiting := self._calls.get(reply.call)) and not waiting.done():
                waiting.set_result(reply)
        self._fail_calls()

    def _fail_calls(self) -> None:
        self._dead.set()
        for call, waiting in self._calls.items():
            if not waiting.done():
                waiting.set_result(Reply(call, failed=True))
