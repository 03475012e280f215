"""Starts the engine as a server would, and fills in the report."""

import logging
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from fev4b_vllm.api.schema import DecisionRequest
from fev4b_vllm.errors import FevError
from fev4b_vllm.serving.decider import Decider
from fev4b_vllm.settings import EngineSettings, ModelSettings
from fev4b_vllm.tools.check import machine
from fev4b_vllm.tools.check.recorded import recorded_answers
from fev4b_vllm.tools.check.speed import Stopwatch
from fev4b_vllm.tools.compare import Replay, replay_all
from fev4b_vllm.tools.local import LocalTarget
from fev4b_vllm.tools.settings import CheckSettings, CompareSettings
from fev4b_vllm.tools.timing import Peak

logger = logging.getLogger(__name__)

_REPLAYS_AT_ONCE = 16  # so that they share steps, as a server's requests do


async def check(
    model: ModelSettings, engine: EngineSettings, settings: CheckSettings, requests: Sequence[DecisionRequest]
) -> dict[str, Any]:
    """`requests` are the user's own, to time. A report is returned even if the engine fails."""
    decider = Decider.load(model, engine)
    recorded = recorded_answers(decider.model, model)
    report: dict[str, Any] = {
        "verdict": None,
        "problems": [],
        "model": decider.registry.default.identity.model,
        "overlays": len(decider.model.variants) - 1,
        "engine_flags": engine.model_dump(exclude_defaults=True),
        "hardware": machine.hardware(),
        "versions": machine.versions(),
        "engine": None,
        "answers": {"comparison": None, "notes": recorded.notes},
        "speed": {"rows": [], "notes": []},
        "peak_bytes": {"gpu": None, "ram": None},
    }
    with Peak(machine.private_bytes, interval=0.5) as ram:
        try:
            await _start(decider, report)
            if recorded.replays:
                await _compare(decider, recorded.replays, report)
            await _time(decider, settings, requests, report)
            report["peak_bytes"]["gpu"] = await decider.peak_gpu_bytes()
        except FevError as error:
            report["problems"].append(f"The engine {'failed' if report['engine'] else 'did not start'}: {error}")
        finally:
            await decider.close()
    report["peak_bytes"]["ram"] = ram.value
    report["verdict"] = "fail" if report["problems"] else "pass" if recorded.replays else "unconfirmed"
    return report


async def _start(decider: Decider, report: dict[str, Any]) -> None:
    started = time.perf_counter()
    info = await decider.start()
    report["engine"] = {
        "serves": info.device,
        "max_prompt_tokens": info.max_prompt_tokens,
        "start_seconds": time.perf_counter() - started,
        "parity": info.parity and asdict(info.parity),
        "drift": info.drift and asdict(info.drift),
        "fast_path_failure": info.fast_path_failure,
    }
    if info.fast_path_failure:
        report["problems"].append(f"The fast path failed, so the reference backend serves: {info.fast_path_failure}")


async def _compare(decider: Decider, replays: Sequence[Replay], report: dict[str, Any]) -> None:
    logger.info("Comparing %d requests' answers with those that Fev's author recorded", len(replays))
    tolerances, target = CompareSettings.of(), LocalTarget(decider, decider.registry.default.name)
    comparison = await replay_all(replays, [target], tolerances.threshold, _REPLAYS_AT_ONCE)
    # The example was recorded without its token count.
    comparison.token_mismatches = [row for row in comparison.token_mismatches if row["theirs"] is not None]
    found = report["answers"]["comparison"] = comparison.report(tolerances)
    if not found["passed"]:
        report["problems"].append(f"The answers aren't the recorded ones: {'; '.join(found['violations'])}.")


async def _time(
    decider: Decider, settings: CheckSettings, requests: Sequence[DecisionRequest], report: dict[str, Any]
) -> None:
    stopwatch = Stopwatch(decider, settings)
    report["speed"] = {"rows": stopwatch.rows, "notes": stopwatch.notes}
    await (stopwatch.time_requests(requests) if requests else stopwatch.time_lengths())
