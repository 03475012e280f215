"""Prometheus metrics. They hold nothing that a caller wrote."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from fev4b_vllm.http.context import STAGES, RequestContext
from fev4b_vllm.http.drift import TopProbabilities
from fev4b_vllm.http.keys import Keys
from fev4b_vllm.http.state import AppState
from fev4b_vllm.serving.admission import Admission

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


@dataclass(eq=False)
class _OverlayFaults(Collector):
    state: AppState

    def collect(self) -> Iterator[Metric]:
        folder = self.state.loaded and self.state.loaded.overlay_dir
        failures, broken = (folder.failures, len(folder.broken)) if folder else (0, 0)
        yield CounterMetricFamily("fev_overlay_failures", "Times that an overlay was refused", failures)
        yield GaugeMetricFamily("fev_overlays_broken", "Overlays whose present version isn't served", broken)


class Metrics:
    def __init__(self, state: AppState, keys: Keys) -> None:
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Counter("fev_requests", "Requests answered", ["route", "status"], registry=registry)
        self._tokens = Counter("fev_input_tokens", "Tokens of successful decisions", registry=registry)
        self._total = Histogram("fev_request_seconds", "Successful decisions", buckets=_SECONDS, registry=registry)
        self._interactive = Histogram(
            "fev_interactive_request_seconds", "The same without bulk ones", buckets=_SECONDS, registry=registry
        )
        self._bulk_requests = Counter("fev_bulk_requests", "Bulk requests answered", ["status"], registry=registry)
        stages = Histogram("fev_stage_seconds", "Time in each stage", ["stage"], buckets=_SECONDS, registry=registry)
        self._stages = {stage: stages.labels(stage) for stage in STAGES}
        self._key_requests = Counter(
            "fev_key_requests", "Requests with each key", ["key_name", "route", "status"], registry=registry
        )
        self._key_tokens = Counter("fev_key_input_tokens", "Tokens answered for each", ["key_name"], registry=registry)
        self._model_requests = Counter(
            "fev_model_requests", "Decisions asked of each model", ["model", "status"], registry=registry
        )
        self._model_tokens = Counter("fev_model_input_tokens", "Tokens answered by each", ["model"], registry=registry)
        self._top_probabilities = TopProbabilities()
        registry.register(self._top_probabilities)

        def gauge(name: str, description: str, read: Callable[[], float]) -> None:
            Gauge(name, description, registry=registry).set_function(read)

        def queue_gauge(name: str, description: str, read: Callable[[Admission], float]) -> None:
            def present_value() -> float:
                queue = state.loaded and state.loaded.admission
                return read(queue) if queue else 0

            gauge(name, description, present_value)

        queue_gauge("fev_queue_requests", "Requests waiting for the engine", lambda queue: queue.waiting)
        queue_gauge("fev_queue_bulk_requests", "The bulk ones among them", lambda queue: queue.bulk_waiting)
        queue_gauge("fev_running_requests", "Requests in the engine", lambda queue: queue.running)
        queue_gauge("fev_queue_tokens", "Tokens waiting or in the engine", lambda queue: queue.tokens)
        queue_gauge("fev_tokens_per_second", "The engine's recent speed", lambda queue: queue.speed.tokens_per_second)
        queue_gauge(
            "fev_queue_token_limit",
            "Tokens that the engine can finish in time",
            lambda queue: queue.speed.tokens_per_second * state.limits.queue_timeout,
        )
        gauge("fev_ready", "1 when ready", lambda: state.status == "ready")
        gauge(
            "fev_fast_path_failed",
            "1 when the reference backend serves in its place",
            lambda: bool(state.loaded and state.loaded.info and state.loaded.info.fast_path_failure),
        )
        gauge("fev_key_file_broken", "1 while --api-key-file has a fault", lambda: keys.file_is_broken)
        registry.register(_OverlayFaults(state))

    def record(self, context: RequestContext, status: int) -> None:
        self._requests.labels(context.route, status).inc()
        for stage, spent in context.stage_seconds.items():
            self._stages[stage].observe(spent)
        answered_tokens = context.trace.tokens if status == 200 else 0
        if answered_tokens:
            self._tokens.inc(answered_tokens)
            seconds = context.seconds
            self._total.observe(seconds)
            if not context.is_bulk:
                self._interactive.observe(seconds)
        if context.is_bulk:
            self._bulk_requests.labels(status).inc()
        if context.key:
            self._key_requests.labels(context.key.name, context.route, status).inc()
            self._key_tokens.labels(context.key.name).inc(answered_tokens)
        if chosen := context.trace.chosen:
            self._model_requests.labels(chosen.name, status).inc()
            self._model_tokens.labels(chosen.name).inc(answered_tokens)
            self._top_probabilities.observe(chosen.name, context.answers)

    def exposition(self) -> bytes:
        return generate_latest(self._registry)
