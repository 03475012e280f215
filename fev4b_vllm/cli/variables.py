"""Flags from environment variables: FEV_PORT for `serve --port`, and FEV_BATCH_URL for `batch --url`."""

import argparse
import difflib
import logging
import os
from collections.abc import Collection
from typing import get_origin

logger = logging.getLogger(__name__)

# Flags that make the same choice, and the variables that any of them sets aside.
_RIVALS = (
    ({"model", "model_dir"}, {"model", "model_dir", "revision"}),
    ({"execution", "enforce_eager"}, {"execution", "enforce_eager"}),
)
_NOT_FLAGS = ("FEV_API_KEY", "FEV_AGAINST_API_KEY")


def variable_for(command: str, name: str) -> str:
    """A tool's are its own, or a container's FEV_MODEL would make `eval` load a model that nobody asked it for."""
    return (f"FEV_{name}" if command == "serve" else f"FEV_{command}_{name}").upper()


def add_variables(arguments: argparse.Namespace) -> None:
    """Fills in what the environment sets and no flag does. `arguments.variables` then names each one's source."""
    values = vars(arguments)
    decided = set(values).union(*(set_aside for flags, set_aside in _RIVALS if not flags.isdisjoint(values)))
    for name, field in arguments.fields.items():
        variable = variable_for(arguments.command, name)
        value = os.environ.get(variable)
        if name in decided or value is None or _means_unset(name, value):
            continue
        if get_origin(field.annotation) is list:
            values[name] = [item.strip() for item in value.split(",") if item.strip()]
        else:
            values[name] = value.strip()
        arguments.variables[name] = variable


def log_variables(command: str, names: Collection[str], used: Collection[str]) -> None:
    """Those in use, and those that look like a misspelling. Unlike a flag, that isn't an error."""
    if used:
        logger.info("From the environment: %s", ", ".join(used))
    known = [*_NOT_FLAGS, *(variable_for(command, name) for name in names)]
    for variable in os.environ:
        is_stray = variable.startswith(variable_for(command, "")) and variable not in known
        if is_stray and (meant := difflib.get_close_matches(variable, known, 1, cutoff=0.9)):
            logger.warning("%s sets nothing. Did you mean %s?", variable, meant[0])


def _means_unset(name: str, value: str) -> bool:
    if name == "port" and "://" in value:  # Kubernetes sets FEV_PORT=tcp://... if there is a Service called fev
        return True
    # Compose passes on a variable that isn't set as an empty one. That must not switch the keys off.
    return not value.strip() and name != "api_key_file"
