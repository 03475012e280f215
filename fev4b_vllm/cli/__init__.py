"""The `fev4b-vllm` command."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from fev4b_vllm.cli.flags import add_flags
from fev4b_vllm.cli.variables import add_variables, log_variables, variable_for
from fev4b_vllm.errors import CallersDropped, FevError, InferenceError, TargetLost
from fev4b_vllm.logs import log_as_json, log_to_stderr, logs_json
from fev4b_vllm.settings import EngineSettings, HttpSettings, ModelSettings, QueueSettings, Settings
from fev4b_vllm.tools.settings import (
    BatchSettings,
    CheckSettings,
    CompareSettings,
    EvalSettings,
    InputSettings,
    TargetSettings,
)

logger = logging.getLogger(__name__)

_FORMATS = "CSV, TSV, JSONL, a JSON array, Parquet or .xlsx; also as .gz"
_EXIT_STATUS: dict[type[Exception], int] = {InferenceError: 3, TargetLost: 3, CallersDropped: 4}


def main(argv: Sequence[str] | None = None, script_folder: Path | None = None) -> int:
    """If no flag names a model, `serve` uses the model in `script_folder`, if there is one."""
    arguments = _parser().parse_args(argv, argparse.Namespace(script_folder=script_folder))
    add_variables(arguments)
    log_to_stderr()
    if getattr(arguments, "log_format", None) == "json":
        log_as_json()
    log_variables(arguments.command, arguments.fields, arguments.variables.values())
    # Prompts are tokenized one at a time. The tokenizer's thread pool would add a hand-over and a shared queue.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    try:
        return _run(arguments)
    except (FevError, OSError) as error:
        if logs_json():
            logger.error("%s", error)
        else:
            print(f"error: {error}", file=sys.stderr)
        return _EXIT_STATUS.get(type(error), 2)
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fev4b-vllm", description="The decision model murabcd/fev-4b on vLLM.")
    parser.add_argument("--version", action="version", version=version("fev4b-vllm"))
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="serve the System One API", allow_abbrev=False)
    add_flags(serve, ModelSettings, HttpSettings, QueueSettings, EngineSettings, is_server=True)

    summary = "start the engine, compare its answers with those that Fev's author recorded, and time it"
    check = commands.add_parser("check", help=summary, description=summary, allow_abbrev=False)
    check.add_argument("file", metavar="INPUT", type=Path, nargs="?", help=f"your own requests to time: {_FORMATS}")
    add_flags(check, CheckSettings, InputSettings, ModelSettings, EngineSettings)

    tools: list[tuple[str, type[Settings], str]] = [
        ("compare", CompareSettings, "check answers against another server's, or recorded ones"),
        ("eval", EvalSettings, "measure accuracy and calibration, and find a threshold and a temperature"),
        ("batch", BatchSettings, "answer every row of a file"),
    ]
    for name, settings, summary in tools:
        tool = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        tool.add_argument("file", metavar="INPUT", type=Path, help=_FORMATS)
        add_flags(tool, settings, InputSettings, TargetSettings, ModelSettings, EngineSettings)
    for name, command in commands.choices.items():
        command.epilog = (
            f"Each flag can come from a variable, such as {variable_for(name, 'model_dir')} for --model-dir."
        )
    return parser


def _run(arguments: argparse.Namespace) -> int:
    if arguments.command == "serve":
        from fev4b_vllm.cli.serve import run_serve  # here, so that --help is quick

        return run_serve(arguments)
    from fev4b_vllm.cli.tools import COMMANDS

    return COMMANDS[arguments.command](arguments)
