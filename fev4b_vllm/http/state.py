"""What all requests of one app share."""

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from fastapi import Request

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.serving.decider import Decider, Status
from fev4b_vllm.serving.offload import ByteBudget, Offloader
from fev4b_vllm.settings import QueueSettings

T = TypeVar("T")

_UPLOAD_BYTES = 32 << 20
_BULK_BYTES = 32 << 20


class AppState:
    def __init__(self, limits: QueueSettings) -> None:
        self.limits = limits
        self.loaded: Decider | None = None  # the server listens before it has a model, as a download takes minutes
        self.uploads = ByteBudget(_UPLOAD_BYTES)
        self.bulk_bodies = ByteBudget(_BULK_BYTES, "Too many bulk requests are waiting.")
        self.parsers = Offloader()

    @staticmethod
    def of(http: Request) -> "AppState":
        state: AppState = http.app.state.fev
        return state

    @property
    def status(self) -> Status:
        return self.loaded.status if self.loaded else "starting"

    @property
    def decider(self) -> Decider:
        if self.loaded is None:
            raise Unavailable("The model is not ready: starting.")
        return self.loaded

    async def run(self, http: Request, work: Callable[[Decider], Coroutine[Any, Any, T]]) -> T:
        """Runs `work` on the decider's event loop. In our own server, that is the current one."""
        return await work(self.decider)
