"""Every way in which this package refuses or fails."""

from collections.abc import Sequence
from typing import Self

from typing_extensions import TypedDict


class FevError(Exception):
    """Base class. The message is written for the user."""


class StartupError(FevError):
    """The model can't be served as asked."""


class FastPathFailed(StartupError):
    """The GPU's fused kernels crashed or gave wrong answers. The reference backend may still work."""


class TooLossy(StartupError):
    """Quantization changes this model's answers too much."""


class Problem(TypedDict):
    loc: list[str | int]
    msg: str
    type: str


class InvalidRequest(FevError, ValueError):
    """The request is at fault. `problems` is the `detail` of the HTTP 422."""

    def __init__(self, problems: list[Problem]) -> None:
        super().__init__(problems)
        self.problems = problems

    @classmethod
    def at(cls, path: Sequence[str | int], kind: str, message: str) -> Self:
        return cls([{"loc": ["body", *path], "msg": message, "type": kind}])

    def __str__(self) -> str:
        return "; ".join(
            f"{'.'.join(map(str, problem['loc'][1:])) or 'request'}: {problem['msg']}" for problem in self.problems
        )


class TryLater(FevError):
    """The same request may succeed after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Overloaded(TryLater):
    """Too much work is waiting."""


class Unavailable(TryLater):
    """The engine is starting, stalled or shutting down."""


class InferenceError(FevError):
    """The engine died, or returned something that isn't an answer."""


class CallersDropped(FevError):
    """The server stopped before it had answered all that it had accepted."""


class InputError(FevError):
    """A tool's file or flag can't be used."""


class TargetLost(FevError):
    """A tool's server or engine can't answer any request."""


class RequestFailed(FevError):
    """One of a tool's rows got no answer. Others may still get theirs."""
