"""A model loaded in this process as a target."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import FevError, InputError, InvalidRequest, RequestFailed, TargetLost
from fev4b_vllm.serving.catalogue import Catalogue
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.tools.by_row import models_asked_for, target_for_rows
from fev4b_vllm.tools.target import Response, Target


@asynccontextmanager
async def local(
    model: ModelSettings, engine: EngineSettings, wanted: str | None, asked: Iterable[str | None]
) -> AsyncIterator[Target]:
    decider = Decider.load(model, engine)
    own_names = _choose(decider.catalogue, wanted, asked)
    await decider.start()
    try:
        yield target_for_rows(own_names, {name: LocalTarget(decider, name) for name in own_names.values()})
    finally:
        await decider.close()


def _choose(catalogue: Catalogue, wanted: str | None, asked: Iterable[str | None]) -> dict[str | None, str]:
    if wanted is not None:
        if wanted not in catalogue.names:
            raise InputError(f"With --overlay, --model chooses one of these: {', '.join(catalogue.names)}.")
        return {None: catalogue.find(wanted).name}
    if len(catalogue.entries) == 1:
        return {None: catalogue.default.name}
    own_names = models_asked_for(asked, {entry.name: entry.aliases for entry in catalogue.entries})
    if set(own_names.values()) == {catalogue.default.name}:
        raise InputError(
            "No row's `model` names an --overlay, so none would answer. "
            "Choose one with --model-dir and --model NAME, or load it with --adaptation-dir."
        )
    return own_names


class LocalTarget:
    def __init__(self, decider: Decider, name: str) -> None:
        self._decider = decider
        self.identity = decider.catalogue.find(name).identity

    async def decide(self, request: DecisionRequest, failed_before: bool = False) -> Response:
        try:
            return await self._decider.decide(request.model_copy(update={"model": self.identity.name}))
        except FevError as error:
            if not isinstance(error, InvalidRequest):
                await asyncio.sleep(0.1)  # if the engine has died, its supervisor notices first
            if self._decider.status != "ready":
                raise TargetLost(f"The engine has {self._decider.status}.") from None
            raise RequestFailed(str(error)) from None

    async def confirm(self) -> None:
        """A loaded model can't change."""
