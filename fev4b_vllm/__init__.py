"""The decision model murabcd/fev-4b on vLLM."""

from typing import TYPE_CHECKING

from fev4b_vllm.errors import FevError, InferenceError, InvalidRequest, StartupError, Unavailable

if TYPE_CHECKING:
    from fev4b_vllm.in_process import Fev4B

__all__ = ["Fev4B", "FevError", "InferenceError", "InvalidRequest", "StartupError", "Unavailable"]


def __getattr__(name: str) -> object:
    # vLLM imports this package in each of its processes, whatever model it serves.
    if name != "Fev4B":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fev4b_vllm.in_process import Fev4B

    return Fev4B
