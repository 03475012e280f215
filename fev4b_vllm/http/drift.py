"""A histogram of each answer's top probability. If it shifts, the inputs or the model have changed."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from fev4b_vllm.api.schema import Answer

_BOUNDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass
class _Series:
    counts: list[int] = field(default_factory=lambda: [0] * (len(_BOUNDS) + 1))
    total: float = 0.0


class TopProbabilities(Collector):
    """Not the library's `Histogram`, which takes three locks for each of a request's 64 answers."""

    def __init__(self) -> None:
        self._series: defaultdict[tuple[str, str], _Series] = defaultdict(_Series)

    def observe(self, model: str, answers: Iterable[Answer]) -> None:
        for answer in answers:
            if answer["type"] == "noul":
                top = max(answer["noul"], 1 - answer["noul"])
            else:
                top = max(answer["probabilities"].values())
            series = self._series[model, answer["type"]]
            series.counts[bisect_left(_BOUNDS, top)] += 1
            series.total += top

    def collect(self) -> Iterator[Metric]:
        description = "The probability of each answer's most probable option"
        family = HistogramMetricFamily("fev_top_probability", description, labels=["model", "type"])
        for labels, series in list(self._series.items()):
            buckets = zip([*map(str, _BOUNDS), "+Inf"], itertools.accumulate(series.counts), strict=True)
            family.add_metric(labels, list(buckets), series.total)
        yield family
