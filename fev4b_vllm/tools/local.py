"""A model loaded in this process as a target."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import FevError, InputError, InvalidRequest, RequestFailed, TargetLost
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.serving.registry import ModelRegistry
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.tools.by_row import models_asked_for, target_for_rows
from fev4b_vllm.tools.target import Response, Target


@asynccontextmanager
async def local(
    model: ModelSettings, engine: EngineSettings, wanted: str | None, against: str | None, asked: Iterable[str | None]
) -> AsyncIterator[Sequence[Target]]:
    """A target for `wanted`, and with `against`, a second one on the same engine."""
    decider = Decider.load(model, engine)
    sides = [_choose(decider.registry, wanted, asked)]
    if against is not None:
        sides.append(_named(decider.registry, against, "--against-model"))
    elif wanted is None and model.overlay and set(sides[0].values()) == {decider.registry.default.name}:
        raise InputError(
            "No row's `model` names an --overlay, so none would answer. "
            "Choose one with --model-dir and --model NAME, or load it with --adaptation-dir."
        )
    await decider.start()
    try:
        yield [_target(decider, own_names) for own_names in sides]
    finally:
        await decider.close()


def _target(decider: Decider, own_names: dict[str | None, str]) -> Target:
    return target_for_rows(own_names, {name: LocalTarget(decider, name) for name in own_names.values()})


def _choose(registry: ModelRegistry, wanted: str | None, asked: Iterable[str | None]) -> dict[str | None, str]:
    if wanted is not None:
        return _named(registry, wanted, "With --overlay, --model")
    if len(registry.entries) == 1:
        return {None: registry.default.name}
    return models_asked_for(asked, {entry.name: entry.aliases for entry in registry.entries})


def _named(registry: ModelRegistry, name: str, flag: str) -> dict[str | None, str]:
    if name not in registry.names:
        raise InputError(f"{flag} chooses one of these: {', '.join(registry.names)}.")
    return {None: registry.find(name).name}


class LocalTarget:
    def __init__(self, decider: Decider, name: str) -> None:
        self._decider = decider
        self.identity = decider.registry.find(name).identity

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
