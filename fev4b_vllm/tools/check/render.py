"""The report as text, short enough to paste into a bug report."""

from collections.abc import Iterator, Mapping
from typing import Any

from fev4b_vllm.engine.interface import Drift
from fev4b_vllm.tools.table import printable, table

_GIB = 1 << 30
_VERDICTS = {
    "pass": "PASS: the answers agree with those that Fev's author recorded.",
    "unconfirmed": "UNCONFIRMED: the engine passed its own checks, but no recorded answers were compared.",
    "fail": "FAIL",
}

Line = tuple[str, str]  # a label, and what it labels


def render(report: Mapping[str, Any]) -> str:
    lines = [*_setting(report), *_engine(report["engine"]), *_answers(report["answers"]), _memory(report["peak_bytes"])]
    parts = ["\n".join(f"{label:<10}{printable(text)}" for label, text in lines)]
    if speed := [*_timings(report["speed"]["rows"]), *report["speed"]["notes"]]:
        parts.append("\n".join(speed))
    parts.append("\n".join([_VERDICTS[report["verdict"]], *report["problems"]]))
    return "\n\n".join(parts)


def _setting(report: Mapping[str, Any]) -> Iterator[Line]:
    hardware = report["hardware"]
    yield "model", report["model"] + (f", and {report['overlays']} overlays" if report["overlays"] else "")
    yield "GPU", "; ".join(hardware["gpus"]) or "nvidia-smi shows none"
    yield "CPU", f"{hardware['cpu']}, {hardware['cores']} cores"
    yield "versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield "flags", ", ".join(f"{name}={value}" for name, value in report["engine_flags"].items()) or "the defaults"


def _engine(engine: Mapping[str, Any] | None) -> Iterator[Line]:
    if engine is None:
        return
    yield "serves", f"{engine['serves']}, prompts of up to {engine['max_prompt_tokens']} tokens"
    yield "start", f"{engine['start_seconds']:.0f} s, and the self-check passed"
    if parity := engine["parity"]:
        margin = f"{parity['difference']:.1%} of the logits' spread, and the limit is {parity['limit']:.0%}"
        repeats = f"differ by {parity['noise']:.3%}, and should not" if parity["noise"] else "are equal"
        yield "parity", f"the fused backend differs from the reference backend by {margin}; identical runs {repeats}"
    if drift := engine["drift"]:
        yield "int8", f"it {Drift(**drift)}"


def _answers(answers: Mapping[str, Any]) -> Iterator[Line]:
    found = answers["comparison"]
    if found is None:
        yield "answers", "not compared with recorded ones"
    else:
        counts = [f"{len(found[key])} {key.replace('_', ' ')}" for key in ("failures", "token_mismatches")]
        counts.append(f"{len(found['changed_answers'])} changed top answers")
        yield "answers", f"{found['requests']} recorded requests: {', '.join(counts)}"
        if found["probabilities"]:
            mean, largest = found["difference"]["mean"], found["difference"]["max"]
            yield (
                "",
                f"{found['probabilities']} probabilities differ by {mean:.2g} on average, and {largest:.2g} at most",
            )
        for row in found["worst_rows"][:1]:
            yield "", f"the largest difference is in {row['id']}, question {row['question']}"
        for row in found["failures"][:1]:
            yield "", f"{row['id']} failed: {row['error']}"
    for note in answers["notes"]:
        yield "", note


def _memory(peak: Mapping[str, int]) -> Line:
    on_the_gpu = f"{peak['gpu'] / _GIB:.1f} GiB held by torch on a GPU, and " if peak["gpu"] is not None else ""
    return "memory", f"at the peak, {on_the_gpu}{peak['ram'] / _GIB:.1f} GiB of RAM"


def _timings(rows: list[dict[str, Any]]) -> Iterator[str]:
    def cell(value: object) -> object:
        return (f"{value:,.0f}" if value >= 100 else f"{value:.3g}") if isinstance(value, float) else value

    if rows:
        header = ["tokens", "clients", "requests", "p50 ms", "p99 ms", "requests/s", "tokens/s"]
        yield "Speed, without HTTP:"
        yield table(header, [list(map(cell, row.values())) for row in rows])
