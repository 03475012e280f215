"""What uvicorn writes a connection's responses to."""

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
        """A caller that has left looks like one that has only stopped sending, until it answers a byte with a reset.

        So the `H` that any response begins with is sent ahead.
        """
        if not self._sent_ahead:
            self._transport.write(b"H")
            self._sent_ahead = 1
            self._watch_for_reset()

    def _watch_for_reset(self) -> None:
        # By polling: after the end of input, the event loop no longer watches the socket.
        if not self._sent_ahead or self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._watch_for_reset)
