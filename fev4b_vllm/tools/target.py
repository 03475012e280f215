"""Where requests go: to a model loaded here (`local`), or to a System One server (`remote`)."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from fev4b_vllm.api.identity import Identity
from fev4b_vllm.api.schema import DecisionRequest

NEEDS_A_MODEL = "Give --url for a server, or --model-dir or --model to load a model here."

Response = Mapping[str, Any]


class Target(Protocol):
    identity: Identity

    async def decide(self, request: DecisionRequest, failed_before: bool = False) -> Response:
        """Raises RequestFailed if only this request is at fault, and TargetLost if every request would fail.

        If a request that `failed_before` fails again, that doesn't count against the target.
        """

    async def confirm(self) -> None:
        """Raises TargetLost unless all answers so far are known to come from the model in `identity`."""


# Opens one target for each model to ask. It takes every row's `model`, and reads those only if they choose a model.
OpenTargets = Callable[[Iterable[str | None]], AbstractAsyncContextManager[Sequence[Target]]]
