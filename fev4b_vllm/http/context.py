"""One request's ids, timings and outcome, for the response headers, the metrics and the log."""

import asyncio
import logging
import re
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from starlette.types import Scope

from fev4b_vllm.api.request_class import CLASS_HEADER
from fev4b_vllm.api.schema import Answer
from fev4b_vllm.http.keys import Key
from fev4b_vllm.http.responses import error_type
from fev4b_vllm.logs import log_event
from fev4b_vllm.serving.decider import Trace

logger = logging.getLogger("fev4b_vllm.requests")

REQUEST_ID_HEADER = "x-typesafe-request-id"
CALLERS_ID_HEADER = "x-request-id"
TIMING_HEADER = "server-timing"
STAGES = ("tokenize", "queue", "inference")

_ONE_MODEL = re.compile(r"((?:/v1)*/models)/.*", re.DOTALL)
_CALLERS_ID = re.compile(rb"[A-Za-z0-9_.:@|=+/-]{1,200}")
# W3C Trace Context. No id is all zeros, and only a version after 00 may have more fields.
_TRACEPARENT = re.compile(rb"(?!ff)([0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")


@dataclass
class RequestContext:
    path: str = ""  # without the mount's prefix or a model's name; never logged, since the caller wrote it
    route: str = "other"  # the path, if it is one of ours
    speaks_openai: bool = False  # whether errors need `error.message`, the only text that OpenAI's client shows
    task: asyncio.Task[None] | None = None  # for the connection to cancel when the caller leaves
    cut_off_with: int | None = None  # the status, if the connection ended the request
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    callers_id: str | None = None
    traceparent: str | None = None
    key: Key | None = None
    is_bulk: bool = False
    answers: Iterable[Answer] = ()
    problem_type: str | None = None  # why the request was invalid, such as max_tokens_exceeded
    trace: Trace = field(default_factory=Trace)
    started: float = field(default_factory=time.perf_counter)

    @classmethod
    def of(cls, scope: Scope) -> "RequestContext":
        """Created on first use, because the connection may refuse a body before the app has seen the request."""
        context: RequestContext | None = scope.get("fev4b.context")
        if context is None:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if named := _ONE_MODEL.fullmatch(path):
                path = named[1]
            context = scope["fev4b.context"] = cls(path, speaks_openai=path.endswith(("/decisions", "/models")))
            context._take_ids(scope["headers"])
        return context

    def _take_ids(self, headers: Iterable[tuple[bytes, bytes]]) -> None:
        """Ignores a malformed id, which often comes from a proxy and can't change an answer."""
        for name, padded in headers:
            value = padded.strip()
            if name == b"x-request-id" and _CALLERS_ID.fullmatch(value):
                self.callers_id = value.decode()
            elif name == b"traceparent" and (parent := _TRACEPARENT.fullmatch(value)):
                has_stray_fields = value.startswith(b"00") and parent[2]
                self.traceparent = None if has_stray_fields else parent[1].decode()

    @property
    def models(self) -> frozenset[str] | None:
        """The models that the caller may see and use, or None for all."""
        return self.key.models if self.key else None

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def stage_seconds(self) -> dict[str, float]:
        """The duration of each stage that the request finished."""
        return {stage: spent for stage in STAGES if (spent := getattr(self.trace, stage)) is not None}

    def response_headers(self) -> list[tuple[bytes, bytes]]:
        headers = {REQUEST_ID_HEADER: self.id, CALLERS_ID_HEADER: self.callers_id or self.id}
        if self.is_bulk:
            headers[CLASS_HEADER] = "bulk"
        if timings := self.stage_seconds:
            timings["total"] = self.seconds
            headers[TIMING_HEADER] = ", ".join(f"{name};dur={spent * 1000:.1f}" for name, spent in timings.items())
        return [(name.encode(), value.encode()) for name, value in headers.items()]

    def log(self, status: int) -> None:
        chosen = self.trace.chosen
        fields = {
            "id": self.id,
            "route": self.route,
            "status": status,
            "tokens": self.trace.tokens,
            "ms": round(self.seconds * 1000, 1),
            **{f"{stage}_ms": round(spent * 1000, 1) for stage, spent in self.stage_seconds.items()},
            "error": self.problem_type or error_type(status),
            "key_name": self.key and self.key.name,
            "class": "bulk" if self.is_bulk else None,
            "request_id": self.callers_id,
            "traceparent": self.traceparent,
            "overlay": chosen.name if chosen and chosen.adapter else None,
        }
        log_event(logger, "request", fields)
