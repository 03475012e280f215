"""The server's app in the test's own process, with the fake engine. It starts much faster than a `Server`."""

import asyncio
import contextlib
import functools
import io
import logging
import os
import socket
import threading
from unittest import mock

from anyio.from_thread import start_blocking_portal
from fastapi.testclient import TestClient

from fev4b_vllm import cli
from fev4b_vllm.cli.flags import read_flags
from fev4b_vllm.http.access import access_for
from fev4b_vllm.http.app import build_app
from fev4b_vllm.http.server import _http_server
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving import decider
from fev4b_vllm.settings import EngineSettings, HttpSettings, ModelSettings, QueueSettings
from tests.support.fake_engine import LocalFakeEngine
from tests.support.server import Client


class App(Client):
    """It takes `Server`'s flags. `http` calls the app through ASGI, and only `connect` and `begin` use a socket."""

    url = "http://127.0.0.1"  # only for clients from `new_client`

    def __init__(self, *flags, env=None):
        arguments = cli._parser().parse_args(["serve", *map(str, flags)])
        arguments.variables = {}
        model, engine, limits, self._settings = (
            read_flags(kind, arguments) for kind in (ModelSettings, EngineSettings, QueueSettings, HttpSettings)
        )
        state = AppState(limits)
        with (
            mock.patch.dict(os.environ, env or {}),
            mock.patch.multiple(decider, EngineProcess=LocalFakeEngine, check_requirements=lambda settings: None),
        ):
            self.key = os.environ.get("FEV_API_KEY")
            self._app = build_app(state, access_for(self._settings, "127.0.0.1"), self._settings.allowed_origin)
            state.loaded = self.decider = decider.Decider.load(model, engine, limits)

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._portal = stack.enter_context(start_blocking_portal(backend_options={"use_uvloop": True}))
            self._log = stack.enter_context(_log_of_thread(self._portal.call(threading.get_ident)))
            self._portal.call(self.decider.start)
            stack.callback(self._portal.call, self.decider.close)
            self._stack = stack.pop_all()
        self.http = self.new_client()
        self.http.headers.update(self.authorization)
        return self

    def __exit__(self, *exception):
        self._stack.close()

    @property
    def log(self):
        return self._log.getvalue()

    def new_client(self):
        client = TestClient(self._app, base_url=self.url)
        client.portal = self._portal  # so that its requests run on the decider's loop
        return client

    @functools.cached_property
    def uvicorn(self):
        return _http_server(self._app, self._settings)

    @functools.cached_property
    def port(self):
        listener = self._stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1024))
        self._stack.callback(self._portal.start_task_soon(self.uvicorn.serve, [listener]).result)
        self._stack.callback(self._portal.call, self._stop_listening)
        return listener.getsockname()[1]

    async def _stop_listening(self):
        self.uvicorn.should_exit = True
        for connection in list(self.uvicorn.server_state.connections):
            connection.transport.abort()
        await asyncio.gather(*self.uvicorn.server_state.tasks, return_exceptions=True)


@contextlib.contextmanager
def _log_of_thread(thread):
    """Several apps may be running, each in its own thread."""
    handler = logging.StreamHandler(io.StringIO())
    handler.addFilter(lambda record: record.thread == thread)
    ours, uvicorns = logging.getLogger("fev4b_vllm"), logging.getLogger("uvicorn.error")
    with contextlib.ExitStack() as stack:
        stack.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.INFO)
        for logger in (ours, uvicorns):
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield handler.stream
