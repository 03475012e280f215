"""Measures what INT8 does to the answers of the user's own weights."""

import statistics
from collections.abc import Awaitable, Callable, Sequence

from fev4b_vllm.api.answers import softmax
from fev4b_vllm.engine.child.parity import difference
from fev4b_vllm.engine.child.samples import with_whole_readout
from fev4b_vllm.engine.interface import Drift, Logits
from fev4b_vllm.errors import Setting, TooLossy
from fev4b_vllm.prompt import Prompt

# `benchmarks.int8` compares these limits with the drift of a good recipe and a bad one, on trained weights.
MAX_MEAN_DISTANCE = 0.1
MAX_LOGIT_DIFFERENCE = 0.25  # a model that is sure of every sample keeps its probabilities, however wrong its logits


async def measure_drift(
    score: Callable[[Prompt], Awaitable[Logits]], probes: Sequence[Prompt], unquantized: Logits, temperature: float
) -> Drift:
    """Raises `TooLossy`."""
    quantized = [logits for probe in probes for logits in await score(with_whole_readout(probe))]
    options = [len(rows) for probe in probes for rows in probe.rows]
    drift = drift_between(unquantized, quantized, options, temperature)
    if is_gross(drift):
        raise TooLossy(
            Setting("quantization", "int8"),
            f" {drift}. The limits are {MAX_MEAN_DISTANCE} on average and "
            f"{MAX_LOGIT_DIFFERENCE:.0%}, so its answers would be wrong. Leave it out, and please report this message.",
        )
    return drift


def drift_between(before: Logits, after: Logits, options: Sequence[int], temperature: float) -> Drift:
    """The logits are the whole readout's, and a question's options are its first rows."""
    distances = []
    for old, new, count in zip(before, after, options, strict=True):
        pairs = zip(softmax(old[:count], temperature), softmax(new[:count], temperature), strict=True)
        distances.append(sum(abs(p - q) for p, q in pairs) / 2)
    return Drift(len(distances), statistics.fmean(distances), max(distances), difference(before, after))


def is_gross(drift: Drift) -> bool:
    return not (drift.mean <= MAX_MEAN_DISTANCE and drift.logits <= MAX_LOGIT_DIFFERENCE)  # NaN is gross too
