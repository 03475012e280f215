"""From parsed flags to a tool's run, its report and its exit status."""

import argparse
import asyncio
import importlib.util
import json
import sys
from contextlib import AbstractAsyncContextManager

from fev4b_vllm.cli.flags import given, read_flags
from fev4b_vllm.errors import InputError
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.tools import batch, compare, evaluate
from fev4b_vllm.tools.settings import BatchSettings, CompareSettings, EvalSettings, TargetSettings
from fev4b_vllm.tools.target import Target, local, remote


def run_compare(arguments: argparse.Namespace) -> int:
    settings = read_flags(CompareSettings, arguments)
    ours, concurrency = _target(arguments)
    # A key of its own: the first server's key must not go to a second operator.
    theirs = remote(settings.against, None, "FEV_AGAINST_API_KEY") if settings.against else None
    report = asyncio.run(compare.compare(arguments.file, ours, theirs, settings, concurrency))
    print(json.dumps(report, indent=2) if settings.as_json else compare.render(report))
    return 0 if report["passed"] else 1


def run_eval(arguments: argparse.Namespace) -> int:
    settings = read_flags(EvalSettings, arguments)
    if settings.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise InputError('--plot needs matplotlib. In the checkout, run `pip install ".[plot]"`.')
        if settings.plot.suffix.lower() != ".png" or not settings.plot.parent.is_dir():
            raise InputError("--plot must name a .png file in a folder that exists.")
    evaluation = asyncio.run(evaluate.evaluate(arguments.file, *_target(arguments)))
    report = evaluation.report(settings.target_accuracy)
    print(json.dumps(report, indent=2) if settings.as_json else evaluate.render(report))
    if settings.plot:
        from fev4b_vllm.tools.plot import save_plot

        save_plot(settings.plot, evaluation.outcomes, settings.target_accuracy)
    return 1 if evaluation.failures else 0


def run_batch(arguments: argparse.Namespace) -> int:
    settings = read_flags(BatchSettings, arguments)
    record = asyncio.run(
        batch.batch(arguments.file, settings.output, settings.questions, settings.state_column, *_target(arguments))
    )
    print(f"{settings.output} has {record.rows} rows, {record.errors} of them with an error.", file=sys.stderr)
    return 1 if record.errors else 0


def _target(arguments: argparse.Namespace) -> tuple[AbstractAsyncContextManager[Target], int]:
    settings = read_flags(TargetSettings, arguments)
    local_flags = given(ModelSettings, arguments) | given(EngineSettings, arguments)
    if settings.url is None:
        if not local_flags.keys() & {"model", "model_dir"}:
            raise InputError("Give --url for a server, or --model-dir or --model to load a model here.")
        return local(read_flags(ModelSettings, arguments), read_flags(EngineSettings, arguments)), settings.concurrency
    model = local_flags.pop("model", None)
    if local_flags:
        raise InputError(
            f"--{min(local_flags).replace('_', '-')} is for a model loaded here, and has no effect on --url."
        )
    return remote(settings.url, model, "FEV_API_KEY", "TYPESAFE_API_KEY"), settings.concurrency


COMMANDS = {"compare": run_compare, "eval": run_eval, "batch": run_batch}
