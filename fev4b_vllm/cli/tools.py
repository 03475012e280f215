"""Runs a tool from its parsed flags, prints its report and returns its exit status."""

import argparse
import asyncio
import importlib.util
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

from fev4b_vllm.cli.flags import given, read_flags
from fev4b_vllm.errors import InputError, Setting
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.tools import compare
from fev4b_vllm.tools.batch.run import batch
from fev4b_vllm.tools.evaluation.mistakes import save_mistakes
from fev4b_vllm.tools.evaluation.render import render
from fev4b_vllm.tools.evaluation.report import curves, misses_a_target, report
from fev4b_vllm.tools.evaluation.run import ask_targets, read_recording
from fev4b_vllm.tools.remote import remote
from fev4b_vllm.tools.settings import (
    BatchSettings,
    CheckSettings,
    CompareSettings,
    EvalSettings,
    InputSettings,
    TargetSettings,
)
from fev4b_vllm.tools.source import Source, model_of
from fev4b_vllm.tools.target import NEEDS_A_MODEL, OpenTargets

_KEY = "FEV_API_KEY"
_AGAINST_KEY = "FEV_AGAINST_API_KEY"  # the first server's key must not go to a second operator
_TIMED_ROWS = 1000  # `check` times at most this many rows of its input


def run_check(arguments: argparse.Namespace) -> int:
    from fev4b_vllm.tools.check import render, run  # here, so that a run against a server starts sooner

    settings, requests = read_flags(CheckSettings, arguments), []
    model, engine = read_flags(ModelSettings, arguments), read_flags(EngineSettings, arguments)
    if arguments.file:
        with _source(arguments, most_questions_files=1) as source:
            rows = islice(source.rows(), _TIMED_ROWS)
            # Every model of a server is equally fast, so the default model answers all rows.
            requests = [source.checked_request(row).model_copy(update={"model": None}) for row in rows]
    elif flags := given(InputSettings, arguments):
        raise InputError(Setting(min(flags)), " describes a file of requests. Name one after `check`.")
    found = asyncio.run(run.check(model, engine, settings, requests))
    print(json.dumps(found, indent=2) if settings.as_json else render.render(found))
    return 1 if found["verdict"] == "fail" else 0


def run_compare(arguments: argparse.Namespace) -> int:
    settings, server = read_flags(CompareSettings, arguments), read_flags(TargetSettings, arguments)
    ours, theirs = _targets(arguments), None
    if settings.against is not None:
        theirs = partial(remote, settings.against, [settings.against_model], _AGAINST_KEY)
    elif settings.against_model is not None:
        if server.url is None:
            raise InputError("--against-model names a model on a server. Give --against or --url.")
        theirs = partial(remote, server.url, [settings.against_model], _KEY)
    with _source(arguments, most_questions_files=1) as source:
        found = asyncio.run(compare.compare(source, ours, theirs, settings, server.concurrency))
    print(json.dumps(found, indent=2) if settings.as_json else compare.render(found))
    return 0 if found["passed"] else 1


def run_eval(arguments: argparse.Namespace) -> int:
    settings, server = read_flags(EvalSettings, arguments), read_flags(TargetSettings, arguments)
    _check_eval_files(settings)
    targets = _targets(arguments, settings.against_model) if server.url is not None or _model_flags(arguments) else None
    with _source(arguments, most_questions_files=2) as source:
        if targets:
            loaded = [] if server.url else _answering_overlays(arguments, source, settings.against_model)
            overlays = [*settings.overlay_folder, *loaded]
            evaluation = asyncio.run(ask_targets(source, settings, targets, overlays, server.concurrency))
        else:
            evaluation = read_recording(source, settings)

    found = report(evaluation, settings)
    print(json.dumps(found, indent=2) if settings.as_json else render(found))
    if settings.mistakes:
        save_mistakes(settings.mistakes, evaluation, source.has_structured_states)
    if settings.plot:
        from fev4b_vllm.tools.evaluation.plot import save_plot

        save_plot(settings.plot, curves(evaluation, found))
    return 1 if misses_a_target(found) or any(run.has_failures for run in evaluation.runs) else 0


def run_batch(arguments: argparse.Namespace) -> int:
    settings, server = read_flags(BatchSettings, arguments), read_flags(TargetSettings, arguments)
    _require_suffix("--output", settings.output, ".jsonl", ".csv", ".parquet")
    targets = _targets(arguments)
    with _source(arguments, most_questions_files=1, limit=settings.limit) as source:
        record = asyncio.run(batch(source, settings, targets, server.concurrency))
    again = " The same command tries those again." if record.errors else ""
    print(f"{settings.output} has {record.rows} rows, {record.errors} of them with an error.{again}", file=sys.stderr)
    return 1 if record.errors else 0


@contextmanager
def _source(arguments: argparse.Namespace, most_questions_files: int, limit: int | None = None) -> Iterator[Source]:
    settings = read_flags(InputSettings, arguments)
    if len(settings.questions) > most_questions_files:
        raise InputError(f"--questions is given {len(settings.questions)} times. Only eval takes two files.")
    source = Source(arguments.file, settings, limit)
    try:
        yield source
    finally:
        for note in dict.fromkeys(source.notes):  # beside the summary, where the model's log doesn't bury them
            print(note, file=sys.stderr)


def _check_eval_files(settings: EvalSettings) -> None:
    """Checks the output files before the run starts, because the run may be long."""
    if settings.plot:
        if not importlib.util.find_spec("matplotlib"):
            raise InputError('--plot needs matplotlib. In the checkout, run `pip install ".[plot]"`.')
        _require_suffix("--plot", settings.plot, ".png")
    if settings.mistakes:
        _require_suffix("--mistakes", settings.mistakes, ".jsonl", ".csv")
        if settings.mistakes.exists():
            raise InputError(f"{settings.mistakes} exists, and is never overwritten. Choose another --mistakes.")
    for path in filter(None, (settings.plot, settings.mistakes)):
        path.parent.mkdir(parents=True, exist_ok=True)


def _require_suffix(flag: str, path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} must end in {' or '.join(suffixes)}.")


def _model_flags(arguments: argparse.Namespace) -> dict[str, str]:
    return given(ModelSettings, arguments) | given(EngineSettings, arguments)


def _targets(arguments: argparse.Namespace, against: str | None = None) -> OpenTargets:
    """The model that the flags choose, and with `against`, a second model of the same server or engine."""
    url, flags = read_flags(TargetSettings, arguments).url, _model_flags(arguments)
    if url is not None:
        name = flags.pop("model", None)
        if flags:
            raise InputError(Setting(min(flags)), " is for a model loaded here, and has no effect on --url.")
        return partial(remote, url, [name] if against is None else [name, against], _KEY)
    if not flags.keys() & {"model", "model_dir"}:
        raise InputError(NEEDS_A_MODEL)
    from fev4b_vllm.tools.local import local  # here, so that a run against a server starts sooner

    model, wanted = _local_model(arguments)
    return partial(local, model, read_flags(EngineSettings, arguments), wanted, against)


def _local_model(arguments: argparse.Namespace) -> tuple[ModelSettings, str | None]:
    """Returns the settings to load, and the name of the model to ask."""
    flags = given(ModelSettings, arguments)
    # Beside a folder, --model can't be a Hub id. It chooses a model, as it does on a server.
    wanted = flags.pop("model", None) if {"model_dir", "overlay"} <= flags.keys() else None
    return ModelSettings.of(arguments.variables, **flags), wanted


def _answering_overlays(arguments: argparse.Namespace, source: Source, against: str | None) -> list[Path]:
    """The folders of the locally loaded overlays that will answer at least one row."""
    model, wanted = _local_model(arguments)
    rows_choose = bool(model.overlay) and not wanted
    names = list(dict.fromkeys(map(model_of, source.rows()))) if rows_choose else [wanted]
    if against is not None:
        names.append(against)
    folders: dict[str | None, Path] = dict(model.overlay)
    return list(filter(None, (folders.get(name, model.adaptation_dir) for name in names)))


COMMANDS = {"check": run_check, "compare": run_compare, "eval": run_eval, "batch": run_batch}
