"""Prometheus metrics and the log line of each request. Neither holds anything that a caller wrote."""

import logging
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from fev4b_vllm.http.access import PROBES
from fev4b_vllm.serving.admission import Admission
from fev4b_vllm.serving.decider import Decider, Trace

logger = logging.getLogger("fev4b_vllm.requests")

_STAGES = ("tokenize", "queue", "inference")
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self, decider: Decider) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("fev_requests", "Requests answered", ["route", "status"], registry=registry)
        self._tokens = Counter("fev_input_tokens", "Tokens of successful decisions", registry=registry)
        self._total = Histogram("fev_request_seconds", "Successful decisions", buckets=_SECONDS, registry=registry)
        stages = Histogram("fev_stage_seconds", "Time in each stage", ["stage"], buckets=_SECONDS, registry=registry)
        self._stages = {stage: stages.labels(stage) for stage in _STAGES}

        def queue_gauge(name: str, description: str, read: Callable[[Admission], float]) -> None:
            gauge = Gauge(name, description, registry=registry)
            gauge.set_function(lambda: read(decider.admission) if decider.admission else 0)

        queue_gauge("fev_queue_requests", "Requests waiting for the engine", lambda queue: queue.waiting)
        queue_gauge("fev_running_requests", "Requests in the engine", lambda queue: queue.running)
        queue_gauge("fev_queue_tokens", "Tokens waiting or in the engine", lambda queue: queue.tokens)
        queue_gauge("fev_tokens_per_second", "The engine's recent speed", lambda queue: queue.speed.tokens_per_second)
        queue_gauge(
            "fev_queue_token_limit",
            "Tokens that the engine can finish in time",
            lambda queue: queue.speed.tokens_per_second * queue.timeout,
        )
        Gauge("fev_ready", "1 when ready", registry=registry).set_function(lambda: decider.status == "ready")
        Gauge("fev_fast_path_failed", "1 when the plain core serves in its place", registry=registry).set_function(
            lambda: bool(decider.info and decider.info.fast_path_failure)
        )

    def record(self, request_id: str, route: str, status: int, trace: Trace, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        timings = ""
        for stage, histogram in self._stages.items():
            if (spent := getattr(trace, stage)) is not None:
                histogram.observe(spent)
                timings += f" {stage}_ms={spent * 1000:.1f}"
        if status == 200 and trace.tokens:
            self._tokens.inc(trace.tokens)
            self._total.observe(seconds)
        if status != 200 or route not in (*PROBES, "/metrics"):
            line = "id=%s route=%s status=%d tokens=%d ms=%.1f%s"
            logger.info(line, request_id, route, status, trace.tokens, seconds * 1000, timings)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
