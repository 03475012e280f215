"""Runs the server: binds, loads the model and serves. It acts on signals, and exits if the engine dies."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import Callable, Iterator

import uvicorn
import uvloop
from starlette.types import ASGIApp

from fev4b_vllm.errors import CallersDropped, InferenceError, StartupError
from fev4b_vllm.http.access import access_for
from fev4b_vllm.http.app import build_app
from fev4b_vllm.http.connection import Connection
from fev4b_vllm.http.descriptors import Descriptors, raise_soft_limit
from fev4b_vllm.http.keys import Keys
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.settings import HttpSettings, QueueSettings

logger = logging.getLogger(__name__)

_KEEP_ALIVE_SECONDS = 75  # above the Python SDK's 30 and common proxies' 60, so that they close first


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        # We handle signals. uvicorn would stop listening before the drain, and then raise the signal again.
        return contextlib.nullcontext()


def serve(settings: HttpSettings, limits: QueueSettings, load: Callable[[], Decider]) -> None:
    raise_soft_limit()
    with _bind(settings) as listener:
        uvloop.run(_run(settings, AppState(limits), listener, load))


def _bind(settings: HttpSettings) -> socket.socket:
    with _explained(settings):
        listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((settings.host, settings.port))
        return listener


@contextlib.contextmanager
def _explained(settings: HttpSettings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartupError(
            f"Can't listen on {settings.host} port {settings.port}: {error.strerror}. Choose another --host or --port."
        ) from None


async def _run(settings: HttpSettings, state: AppState, listener: socket.socket, load: Callable[[], Decider]) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    access = access_for(settings, host)
    server = _http_server(build_app(state, access, settings.allowed_origin), settings)
    with _explained(settings):
        listener.listen()  # with SO_REUSEADDR, a taken port may show only now
    _on_signals(lambda: os._exit(0))  # there is nothing to drain yet, and a download can't be cancelled
    asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, _reload, access.keys, state)
    listening = asyncio.create_task(server.serve([listener]))
    following = asyncio.create_task(access.keys.follow_file())
    logger.info("Listening at %s%s", url, " (open it in a browser for the playground)" if access.pages else "")
    try:
        state.loaded = await asyncio.to_thread(load)
        await _serve_model(state.loaded, url, settings.drain_timeout)
    finally:
        following.cancel()
        server.should_exit = True
        await listening


def _http_server(app: ASGIApp, settings: HttpSettings) -> _Server:
    shared = {"read_timeout": settings.read_timeout, "descriptors": Descriptors()}
    config = uvicorn.Config(
        app,
        http=type("Connection", (Connection,), shared),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
    )
    return _Server(config)


def _reload(keys: Keys, state: AppState) -> None:
    logger.info("Got SIGHUP: reading any --api-key-file and --overlay-dir again")
    keys.reload()
    if state.loaded and state.loaded.overlay_dir:
        state.loaded.overlay_dir.reload()


def _on_signals(act: Callable[[], object]) -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, act)


async def _serve_model(decider: Decider, url: str, drain_timeout: float) -> None:
    working = asyncio.create_task(_work(decider, url))
    _on_signals(working.cancel)
    dropped = 0
    try:
        await working
    except asyncio.CancelledError:
        await _drain(decider, drain_timeout)
        dropped = decider.unanswered
    finally:
        await decider.close()
    if decider.failed.is_set():
        raise InferenceError("The engine died or stalled. Its own messages, if any, are above.")
    if dropped:
        raise CallersDropped(f"Requests left unanswered by --drain-timeout or a second Ctrl-C got a 503: {dropped}.")


async def _drain(decider: Decider, timeout: float) -> None:
    draining = asyncio.create_task(decider.drain())
    # Only SIGINT cuts the drain short. SIGTERM can arrive twice: sent to the process group, and forwarded by uv.
    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, draining.cancel)
    logger.info("Draining for up to %g s. Ctrl-C stops at once", timeout)
    await asyncio.wait([draining], timeout=timeout)
    draining.cancel()


async def _work(decider: Decider, url: str) -> None:
    logger.info("Loading %s", decider.model.name)
    info = await decider.start()
    gc.freeze()  # otherwise each full collection pauses a request to walk every loaded module
    default, *overlays = (entry.identity for entry in decider.registry.entries[: len(decider.model.variants)])
    for overlay in overlays:
        logger.info("Also serving %s", overlay.model)
    summary = (
        f"{default.model} on {info.device}, "
        f"prompts of up to {info.max_prompt_tokens} tokens, about {info.tokens_per_second:.0f} tokens/s"
    )
    if info.fast_path_failure:
        summary += f". The fast path failed: {info.fast_path_failure}"
    logger.info("Ready at %s: %s", url, summary)
    await decider.failed.wait()
