"""Tells a caller that has only stopped sending from one that has left. Both look like the end of input."""

import asyncio
import socket

_CHECK_SECONDS = 0.05


class HalfClosed(asyncio.Transport):
    """Sends the `H` that any response begins with at once. A caller that has left answers it with a reset."""

    def __init__(self, transport: asyncio.Transport) -> None:
        super().__init__()
        self._transport = transport
        self._responding = False
        transport.write(b"H")
        self._abort_if_reset()

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if not self._transport.is_closing():
            self._transport.write(data if self._responding else data[1:])
        self._responding = True

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def close(self) -> None:
        self._transport.close()

    def _abort_if_reset(self) -> None:
        # By polling: after the end of input, the event loop no longer watches the socket.
        if self._responding or self._transport.is_closing():
            return
        if self._transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            self._transport.abort()
        else:
            asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._abort_if_reset)
