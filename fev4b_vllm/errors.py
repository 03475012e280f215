"""Every way in which this package refuses or fails."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from typing_extensions import TypedDict


@dataclass(frozen=True)
class Setting:
    """A setting that a message names. The command line knows it as a flag, and `Fev4B` as a keyword."""

    name: str
    value: str | Literal[False] | None = None

    def spell(self, as_keyword: bool) -> str:
        flag = self.name.replace("_", "-")
        if self.value is False:
            return f"{self.name}=False" if as_keyword else f"--no-{flag}"
        if self.value:
            return f'{self.name}="{self.value}"' if as_keyword else f"--{flag}={self.value}"
        return self.name if as_keyword else f"--{flag}"


Message = str | Setting | tuple["Message", ...]


def joined(separator: str, parts: Sequence[Message]) -> Message:
    return parts[0], *((separator, part) for part in parts[1:])


def _spell(message: Message, as_keywords: bool = False) -> str:
    if isinstance(message, tuple):
        return "".join(_spell(part, as_keywords) for part in message)
    return message.spell(as_keywords) if isinstance(message, Setting) else str(message)


class FevError(Exception):
    """Base class. Its arguments are the parts of one `Message`, which is written for the user."""

    def __str__(self) -> str:
        return _spell(self.args)

    def name_keywords(self) -> None:
        """For a caller in Python, who has no flags."""
        self.args = (_spell(self.args, as_keywords=True),)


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

    def __init__(self, problems: list[Problem], message: Message | None = None) -> None:
        super().__init__(problems)
        self.problems = problems
        self._message = message  # of the only problem

    @classmethod
    def at(cls, path: Sequence[str | int], kind: str, *message: Message) -> Self:
        return cls([{"loc": ["body", *path], "msg": _spell(message), "type": kind}], message)

    def name_keywords(self) -> None:
        if self._message:
            self.problems[0]["msg"] = _spell(self._message, as_keywords=True)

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
