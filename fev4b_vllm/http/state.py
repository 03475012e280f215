"""The server listens before it has a model: downloading and checking one takes minutes."""

import asyncio
from collections.abc import Callable

from fev4b_vllm.errors import Unavailable
from fev4b_vllm.serving.decider import Decider, Status
from fev4b_vllm.settings import QueueSettings


class AppState:
    def __init__(self, limits: QueueSettings) -> None:
        self.limits = limits
        self.loaded: Decider | None = None

    @property
    def status(self) -> Status:
        return self.loaded.status if self.loaded else "starting"

    @property
    def decider(self) -> Decider:
        if self.loaded is None:
            raise Unavailable("The model is not ready: starting.")
        return self.loaded

    async def load(self, load: Callable[[], Decider]) -> Decider:
        self.loaded = await asyncio.to_thread(load)
        return self.loaded
