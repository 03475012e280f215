"""Who makes a request: all that decides its turn in each queue, and how long it may wait."""

import asyncio
import math
from collections.abc import Set
from typing import Literal, NamedTuple

from fev4b_vllm.errors import Overloaded
from fev4b_vllm.settings import QueueSettings

# A decision's class, or "tokenize" for a request that only counts tokens.
Kind = Literal["interactive", "bulk", "tokenize"]
Flow = tuple[Kind, str]


class Caller(NamedTuple):
    kind: Kind = "interactive"
    name: str = ""  # of its key. All callers without one share a flow.
    models: Set[str] | None = None  # the only ones that it may use
    limits: QueueSettings | None = None  # without them, it waits as long as it must
    arrived: float = 0.0  # on the event loop's clock. Every wait from then on counts toward the timeout.

    @property
    def flow(self) -> Flow:
        """A queue shares its resource evenly between flows."""
        return self.kind, self.name

    @property
    def is_bulk(self) -> bool:
        return self.kind == "bulk"

    @property
    def timeout(self) -> float:
        if self.limits is None:
            return math.inf
        return self.limits.bulk_queue_timeout if self.is_bulk else self.limits.queue_timeout

    @property
    def deadline(self) -> float:
        return self.arrived + self.timeout

    def seconds_left(self) -> float | None:
        return self.deadline - asyncio.get_running_loop().time() if self.limits else None

    def too_late(self, retry_after: float = 1.0) -> Overloaded:
        if self.is_bulk:
            message = f"The server is too busy to start bulk work within {self.timeout:g} s (--bulk-queue-timeout)."
        else:
            message = f"The server is too busy to answer within {self.timeout:g} s (--queue-timeout)."
        return Overloaded(message, retry_after)


# For a tool that has the engine to itself
SOLE_CALLER = Caller()
