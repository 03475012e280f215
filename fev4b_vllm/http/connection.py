"""What uvicorn leaves open on a connection: a deadline for each request, a cap on headers, and JSON for its errors."""

import asyncio
import logging
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from fev4b_vllm.http.responses import REQUEST_ID_HEADER, HttpError, error_response, new_request_id

logger = logging.getLogger("fev4b_vllm.requests")

MAX_HEADER_BYTES = 64 << 10


class Connection(HttpToolsProtocol):
    read_timeout: float

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._in_body = False
        self._between_requests = False
        self._header_bytes = 0
        self._deadline: asyncio.TimerHandle | None = self.loop.call_later(self.read_timeout, self._too_slow)

    def connection_lost(self, exc: Exception | None) -> None:
        self._clear_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._between_requests = False
        while data and not self.transport.is_closing():
            room = len(data) if self._in_body else MAX_HEADER_BYTES - self._header_bytes
            piece, data = data[:room], data[room:]
            if not piece:
                self._cut_off(431, f"The headers have more than {MAX_HEADER_BYTES} bytes.")
                return
            if not self._in_body:
                self._header_bytes += len(piece)
            super().data_received(piece)
        if not self._between_requests and self._deadline is None:
            self._deadline = self.loop.call_later(self.read_timeout, self._too_slow)

    def on_message_begin(self) -> None:
        self._between_requests = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        self._in_body = True
        self._header_bytes = 0

    def on_message_complete(self) -> None:
        self._in_body = False
        self._between_requests = True
        self._clear_deadline()
        super().on_message_complete()
        if self.cycle.response_complete:  # answered early, and the rest of the body has stopped uvicorn's idle timer
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def eof_received(self) -> None:
        if self._in_body:
            self._too_slow()

    def send_400_response(self, msg: str) -> None:
        self._cut_off(400, "Malformed HTTP.")

    def _too_slow(self) -> None:
        if self._in_body:
            self._cut_off(400, f"The body was shorter than its Content-Length, or took over {self.read_timeout:g} s.")
        elif self._header_bytes:
            self._cut_off(408, f"The headers took over {self.read_timeout:g} s.")
        else:
            self.transport.abort()

    def _cut_off(self, status: int, message: str) -> None:
        if self._in_body:  # the app has this request, and logs it
            scope: Any = self.scope
            scope["cut_off_with"] = status
            request_id, may_answer = scope.get("request_id", new_request_id()), not self.cycle.response_started
        else:
            request_id, may_answer = new_request_id(), self.cycle is None or self.cycle.response_complete
            logger.info("id=%s route=other status=%d", request_id, status)
        if may_answer and not self.transport.is_closing():
            response = error_response(HttpError(status, message, {"connection": "close"}))
            headers = [*response.raw_headers, (REQUEST_ID_HEADER, request_id.encode())]
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode(), *map(b": ".join, headers)]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        if self.cycle:
            self.cycle.disconnected = True
        self.transport.close()

    def _clear_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
