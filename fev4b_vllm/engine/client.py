"""Runs the engine as a child process, in a process group of its own.

So the caller imports neither torch nor vLLM, vLLM's spawned workers never re-import the caller's `__main__`,
Ctrl-C doesn't reach the engine before the drain, and one signal ends all its processes.
"""

import asyncio
import contextlib
import importlib.util
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.metadata import entry_points
from pathlib import Path

from fev4b_vllm.engine.protocol import EngineInfo, Logits, Prompt
from fev4b_vllm.engine.wire import Channel
from fev4b_vllm.errors import InferenceError, StartupError
from fev4b_vllm.model.description import Model
from fev4b_vllm.settings import EngineSettings

_PLUGIN = "fev4b_vllm"
_EXIT_SECONDS = 4


def require_vllm() -> None:
    if not importlib.util.find_spec("vllm") or not entry_points(group="vllm.general_plugins", name=_PLUGIN):
        raise StartupError(
            'vLLM or our plugin for it is not installed. In the checkout, run `pip install ".[cuda]"` for an '
            "NVIDIA GPU, or `uv sync --extra cpu` without one."
        )


def engine_environment() -> dict[str, str]:
    defaults = {
        "VLLM_HOST_IP": "127.0.0.1",  # or vLLM probes a public address to find its own
        "VLLM_LOGGING_LEVEL": "ERROR",
        "PYTHONWARNINGS": "ignore::FutureWarning",
        # A single worker then runs inside the engine core on CPU too, as on CUDA, and may use every core.
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }
    environment = defaults | os.environ
    if environment["VLLM_HOST_IP"] == "127.0.0.1":
        environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment
    environment |= {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_V2_MODEL_RUNNER": "0",  # V2, CUDA's default, drops the recurrent state of a noncausal model
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "PYTHONSAFEPATH": "1",  # the working directory may be a model folder, full of code
        "FEV4B_ENGINE_PROCESS": "1",
    }
    environment.pop("FEV_API_KEY", None)
    if "VLLM_PLUGINS" in environment:
        environment["VLLM_PLUGINS"] += f",{_PLUGIN}"
    checkout = Path(__file__).parents[2]
    if (checkout / "server.py").exists() and (checkout / "templates").exists():
        # The engine must run this code, not an older installed copy.
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(checkout), environment.get("PYTHONPATH")]))
    return environment


class EngineProcess:
    def __init__(self, model: Model, settings: EngineSettings, module: str = "fev4b_vllm.engine.host") -> None:
        self._job = (model, settings)
        self._module = module
        self._sockets = tempfile.TemporaryDirectory(prefix="fev4b-")  # private, and removed however vLLM ends
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._listener: asyncio.Task[None] | None = None
        self._calls: dict[int, asyncio.Future[list[Logits] | None]] = {}
        self._call_ids = itertools.count()
        self._dead = asyncio.Event()

    async def start(self) -> EngineInfo:
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", self._module, str(theirs.fileno())],
                env={"VLLM_RPC_BASE_PATH": self._sockets.name} | engine_environment(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.PIPE,  # never written to: the child ends its group when this closes
                stdout=2,  # vLLM logs to standard output, which belongs to the caller's results
                start_new_session=True,
            )
        self._channel = Channel(*await asyncio.open_connection(sock=ours))
        self._channel.send(self._job)
        reply = await self._channel.receive()
        if not isinstance(reply, EngineInfo):
            raise StartupError(reply or "The engine process ended while it started. Is the machine out of memory?")
        self._listener = asyncio.create_task(self._listen(self._channel))
        return reply

    async def score(self, prompts: Sequence[Prompt], replica: int | None = None) -> list[Logits]:
        if self._channel is None or self._dead.is_set():
            raise InferenceError("The engine has stopped.")
        call = next(self._call_ids)
        reply: asyncio.Future[list[Logits] | None] = asyncio.get_running_loop().create_future()
        self._calls[call] = reply
        self._channel.send((call, prompts, replica))
        try:
            logits = await reply
        except asyncio.CancelledError:
            self._channel.send((call, None, None))
            raise
        finally:
            del self._calls[call]
        if logits is None:
            raise InferenceError("The engine failed on this request.")
        return logits

    async def wait_dead(self) -> None:
        await self._dead.wait()

    async def close(self) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        if self._channel:
            self._channel.close()
        self._fail_calls()
        try:
            if self._listener:  # it has started, so it is listening and can tidy up
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_EXIT_SECONDS):
                        while process.poll() is None:
                            await asyncio.sleep(0.05)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()
            self._sockets.cleanup()

    async def _listen(self, channel: Channel) -> None:
        while message := await channel.receive():
            call, logits = message
            if (reply := self._calls.get(call)) and not reply.done():
                reply.set_result(logits)
        self._fail_calls()

    def _fail_calls(self) -> None:
        self._dead.set()
        for reply in self._calls.values():
            if not reply.done():
                reply.set_result(None)
