"""Flags from environment variables: FEV_PORT for `serve --port`, and FEV_BATCH_URL for `batch --url`."""

import argparse
import difflib
import logging
import os
from collections.abc import Collection
from typing import get_origin

logger = logging.getLogger(__name__)

# Each pair has flags that make the same choice, and the variables that are ignored if one of those flags is given.
_RIVALS = (
    ({"model", "model_dir"}, {"model", "model_dir", "revision"}),
    ({"execution", "enforce_eager"}, {"execution", "enforce_eager"}),
)
_NOT_FLAGS = ("FEV_API_KEY", "FEV_AGAINST_API_KEY")


def variable_for(command: str, name: str) -> str:
    """Each tool has its own prefix. Otherwise a container's FEV_MODEL would make `eval` load a model unasked."""
    return (f"FEV_{name}" if command == "serve" else f"FEV_{command}_{name}").upper()


def add_variables(arguments: argparse.Namespace) -> None:
    """Fills in unset flags from the environment, and records the variable behind each in `arguments.variables`."""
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
    """Logs the variables in use, and warns of likely misspellings. Unlike an unknown flag, those aren't an error."""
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
    # Compose passes an unset variable as an empty one. An empty FEV_API_KEY_FILE still counts, or auth would be off.
    return not value.strip() and name != "api_key_file"
