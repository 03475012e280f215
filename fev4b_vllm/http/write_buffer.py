"""A buffer between uvicorn and the socket."""

import asyncio
import socket

_CHECK_SECONDS = 0.05
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"


class WriteBuffer(asyncio.Transport):
    """Sends a response's head and body together, which saves both sides a system call."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self._transport = transport
        self._held = b""
        self._sent_ahead = 0

    def write(self, data: bytes | bytearray | memoryview) -> None:
        self._held += data
        if data == _CONTINUE:
            self.flush()

    def flush(self) -> None:
        if self._held and not self._transport.is_closing():
            self._transport.write(self._held[self._sent_ahead :])
        self._held, self._sent_ahead = b"", 0

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def abort_if_caller_left(self) -> None:
        """Tells a closed connection from a half-closed one, whose caller still wants its response.

        Only a closed one answers a byte with a reset. So we send the `H` of "HTTP/1.1" early, and watch for that.
        """
        if not self._sent_ahead:
            self._transport.write(b"H")
            self._sent_ahead = 1
            self._watch_for_reset()

    def _watch_for_reset(self) -> None:
        # This polls, because the event loop stops watching a socket at the end of its input.
        if not self._sent_ahead or self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._watch_for_reset)
