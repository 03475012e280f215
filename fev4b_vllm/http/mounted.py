"""`create_app`: the API of a `Fev4B`, for a server that isn't ours."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from starlette.requests import ClientDisconnect

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.http.access import Access
from fev4b_vllm.http.app import build_app
from fev4b_vllm.http.keys import Keys
from fev4b_vllm.http.state import AppState
from fev4b_vllm.in_process import Fev4B
from fev4b_vllm.serving.decider import Decider, Status
from fev4b_vllm.settings import QueueSettings

T = TypeVar("T")


def create_app(
    fev: Fev4B, *, queue_timeout: float = QueueSettings().queue_timeout, max_queued_requests: int | None = None
) -> FastAPI:
    """The System One API as a FastAPI app, to run under any ASGI server or to mount in another app.

    The keywords say when HTTP callers get a 429. Calls to `fev` from Python share the engine, and are never refused.
    The app asks for a key only if FEV_API_KEY is set. It doesn't close `fev`.
    """
    limits = QueueSettings(queue_timeout=queue_timeout, max_queued_requests=max_queued_requests)
    return build_app(_Fev4BState(fev, limits), Access(Keys(os.environ.get("FEV_API_KEY"), None)))


class _Fev4BState(AppState):
    def __init__(self, fev: Fev4B, limits: QueueSettings) -> None:
        super().__init__(limits)
        self._fev = fev
        self.loaded = fev._decider

    @property
    def status(self) -> Status:
        return super().status if os.getpid() == self._fev._owner else "stopped"

    @property
    def decider(self) -> Decider:
        self._fev._require_owner()  # in a forked worker, nothing runs the decider's loop
        return super().decider

    async def run(self, http: Request, work: Callable[[Decider], Coroutine[Any, Any, T]]) -> T:
        """Runs `work` in the `Fev4B`'s thread, and cancels it if the caller disconnects."""
        result = asyncio.wrap_future(self._fev._schedule(work))
        message = asyncio.ensure_future(http.receive())  # the body has been read, so only a disconnect should follow
        try:
            await asyncio.wait((result, message), return_when=asyncio.FIRST_COMPLETED)
            if not result.done():
                if message.result()["type"] == "http.disconnect":
                    raise ClientDisconnect
                await asyncio.wait([result])  # some middleware replays the body at every call
            if result.cancelled():
                raise Unavailable("This Fev4B is closed.")
            return result.result()
        finally:
            result.cancel()
            message.cancel()
