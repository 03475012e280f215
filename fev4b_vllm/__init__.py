"""The decision model murabcd/fev-4b on vLLM."""

from importlib import import_module
from typing import TYPE_CHECKING

from fev4b_vllm.errors import FevError, InferenceError, InvalidRequest, StartupError, Unavailable

if TYPE_CHECKING:
    from fev4b_vllm.http.mounted import create_app
    from fev4b_vllm.in_process import Fev4B

__all__ = ["Fev4B", "FevError", "InferenceError", "InvalidRequest", "StartupError", "Unavailable", "create_app"]

# Imported on first use, because vLLM imports this package in each of its processes, whatever model it serves.
_LAZY = {"Fev4B": "fev4b_vllm.in_process", "create_app": "fev4b_vllm.http.mounted"}


def __getattr__(name: str) -> object:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
