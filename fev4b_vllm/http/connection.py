"""Extends uvicorn's HTTP protocol with deadlines, a header limit, ignored upgrade offers and JSON errors."""

import asyncio
import math
from http import HTTPStatus
from typing import Any

import httptools
from fastapi import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from fev4b_vllm.http.context import RequestContext
from fev4b_vllm.http.descriptors import Descriptors
from fev4b_vllm.http.responses import CALLER_LEFT, error_response
from fev4b_vllm.http.write_buffer import WriteBuffer

MAX_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    read_timeout: float
    descriptors: Descriptors

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._in_body = False
        self._between_requests = False
        self._header_bytes = 0  # all that isn't body, so trailers and chunk extensions count too
        self._answering: RequestResponseCycle | None = None  # with pipelining, `cycle` is already a later request
        self._write_buffer = WriteBuffer(transport)
        self._deadline: asyncio.TimerHandle | None = self.loop.call_later(self.read_timeout, self._too_slow)
        self._write_deadline: asyncio.TimerHandle | None = None
        transport.set_write_buffer_limits(0)  # so that `pause_writing` is called for any bytes that the socket refuses
        self.descriptors.opened(transport, len(self.connections))

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        if self._write_deadline:
            self._write_deadline.cancel()
        self.descriptors.not_idle(self.transport)
        if self._answering and not self._answering.response_complete:
            # Cancel the work, which uvicorn doesn't do. An SDK that has timed out is already sending its retry.
            self._answering.disconnected = True
            context = RequestContext.of(self._answering.scope)  # type: ignore[arg-type]
            context.cut_off_with = context.cut_off_with or CALLER_LEFT
            if context.task:
                context.task.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._between_requests = False
        while data and not self.transport.is_closing():
            room = MAX_HEADER_BYTES - self._header_bytes
            piece, data = data[:room], data[room:]
            if not piece:
                self._cut_off(431, f"The headers or trailers have more than {MAX_HEADER_BYTES} bytes.")
                return
            self._header_bytes += len(piece)
            self._parse(piece)
        if not self._between_requests and self._deadline is None:
            self._deadline = self.loop.call_later(self.read_timeout, self._too_slow)

    def eof_received(self) -> bool:  # type: ignore[override]
        """The client has stopped sending. Returns whether to stay open for a response."""
        if self._in_body:
            self._cut_off(400, "The body was shorter than its Content-Length or its chunks announced.")
        if self.transport.is_closing() or self.cycle is None or self.cycle.response_complete:
            return False
        self._clear_deadline()
        self.cycle.keep_alive = False
        self._write_buffer.abort_if_caller_left()
        return True

    def pause_writing(self) -> None:
        super().pause_writing()
        self._drop_unless_reading(math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_deadline:
            self._write_deadline.cancel()

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return  # `_parse` will read this request again, without its Upgrade header
        self.descriptors.not_idle(self.transport)
        super().on_headers_complete()
        self.headers = []  # otherwise uvicorn appends trailers to the headers that were already checked
        self._in_body = True
        self._header_bytes = 0

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._in_body = False
        self._between_requests = True
        self._header_bytes = 0
        self._clear_deadline()
        super().on_message_complete()
        if self.cycle.response_complete:
            # We answered before the body ended, and its later bytes stopped uvicorn's idle timer. Restart it.
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        self._write_buffer.flush()
        if not self.pipeline and not self.transport.is_closing():
            self.descriptors.idle(self.transport)
        super().on_response_complete()

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        cycle.transport = self._write_buffer
        super()._start_asgi_task(cycle, app)

    def _parse(self, data: bytes) -> None:
        while data:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if b"upgrade" not in dict(self.headers):  # httptools also raises this for the method CONNECT
                    break
                # httptools skips the body of a request with an Upgrade header. Parse it again without that header.
                data = self._head_without_offer() + data[upgrade.args[0] :]
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn sets it
            except httptools.HttpParserError:
                break
        self._cut_off(400, "Malformed HTTP.")

    def _head_without_offer(self) -> bytes:
        opening = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = [b"%s: %s" % header for header in self.headers if header[0] != b"upgrade"]
        return b"\r\n".join([opening, *headers, b"", b""])

    def _too_slow(self) -> None:
        if self._in_body or self._header_bytes:
            self._cut_off(408, f"The request took over {self.read_timeout:g} s to arrive (--read-timeout).")
        else:
            self.transport.abort()

    def _drop_unless_reading(self, unsent_before: float) -> None:
        if (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._write_deadline = self.loop.call_later(self.read_timeout, self._drop_unless_reading, unsent)
        else:
            self.transport.abort()

    def _cut_off(self, status: int, message: str) -> None:
        if self._in_body:  # the app already has this request, and will log it
            context = RequestContext.of(self.scope)  # type: ignore[arg-type]
            context.cut_off_with = status
            may_answer = self.cycle is self._answering and not self.cycle.response_started
        else:
            may_answer = self.cycle is None or self.cycle.response_complete
            context = RequestContext()
            context.log(status)
        if may_answer and not self.transport.is_closing():
            response = error_response(HTTPException(status, message, {"connection": "close"}), context.speaks_openai)
            headers = [*response.raw_headers, *context.response_headers()]
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), *map(b": ".join, headers)]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        for cycle in filter(None, [self.cycle, self._answering]):
            cycle.disconnected = True
        self.transport.close()

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
