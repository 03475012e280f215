"""An HTTP client for a System One server. It sends the API key, marks its work as bulk, and retries."""

import asyncio
import ipaddress
import os
import random
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http.cookiejar import CookieJar
from typing import Any

import httpx

from fev4b_vllm.api import strict_json
from fev4b_vllm.api.request_class import CLASS_HEADER
from fev4b_vllm.errors import InputError, InvalidRequest
from fev4b_vllm.tools.table import printable
from fev4b_vllm.tools.window import Window

WAITS = (0.5, 1.0, 2.0, 4.0)  # seconds before each further attempt
_LONGEST_WAIT = 60.0
_TIMEOUT = httpx.Timeout(300, connect=10)  # long, because nobody waits on one row, and a timeout repeats the work
_SHOWN_CHARACTERS = 300

_HOSTED_JEV = ("https", "api.typesafe.ai", 443)
_HOSTED_KEY = "TYPESAFE_API_KEY"


@dataclass(frozen=True)
class Reply:
    status: int | None  # None if no response arrived
    headers: Mapping[str, str]
    document: Any  # None if it isn't JSON
    text: str
    is_unreachable: bool = False

    @property
    def is_success(self) -> bool:
        return self.status == 200 and isinstance(self.document, dict)

    @property
    def may_pass(self) -> bool:
        return self.status in (None, 408, 409, 425, 429) or (self.status or 0) >= 500

    @property
    def is_queue_full(self) -> bool:
        """Our server says so only while it works, and it starves no bulk job. Another's 429 may be a spent quota."""
        return self.status == 429 and self.headers.get(CLASS_HEADER) == "bulk"

    @property
    def detail(self) -> Any:
        return self.document.get("detail") if isinstance(self.document, dict) else None

    def __str__(self) -> str:
        if self.status is None:
            return self.text
        try:
            message = self.detail["message"] if isinstance(self.detail, dict) else str(InvalidRequest(self.detail))
        except (LookupError, TypeError):
            message = self.headers.get("location") or self.text[:_SHOWN_CHARACTERS]
        return f"HTTP {self.status}: {printable(str(message))}"


def key_variable(url: httpx.URL, own: str) -> str:
    """The variable that holds the key for `url`. Hosted Jev's key is sent only to hosted Jev."""
    is_hosted = (url.scheme, url.host, url.port or 443) == _HOSTED_JEV
    return _HOSTED_KEY if is_hosted and (os.environ.get(_HOSTED_KEY) or not os.environ.get(own)) else own


class Client:
    """Never follows a redirect, because that could send the rows to another host."""

    def __init__(self, url: str, own_key_variable: str) -> None:
        address = _parsed(url)
        self.key_variable = key_variable(address, own_key_variable)
        key = os.environ.get(self.key_variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{self.key_variable} holds a character that no key has.")
        self._address = address
        self._headers = {CLASS_HEADER: "bulk"} | ({"authorization": f"Bearer {key}"} if key else {})
        self._tls, self._cookies = httpx.create_ssl_context(), CookieJar()
        # Each call in flight has its own client, because httpx's pool costs each call the square of its connections.
        self._idle = [self._new_client()]
        self._answers = 0
        self._window = Window()
        self._in_flight: set[object] = set()

    async def send(self, path: str, body: Mapping[str, Any] | None = None) -> Reply:
        """Retries transient errors. Returns the first other reply, or the last error once the retries are used up."""
        if body is None:  # a listing doesn't wait in the queue
            return await self._send_patiently(path, body, None)
        with self._window.call() as number:
            return await self._send_patiently(path, body, number)

    async def _send_patiently(self, path: str, body: Mapping[str, Any] | None, number: int | None) -> Reply:
        waits = list(WAITS)
        while True:
            if number is not None:
                await self._window.reach(number)
            answers_before = self._answers
            reply = await self._send_once(path, body)
            if not (reply.is_queue_full or (reply.may_pass and waits)):
                self._answers += reply.is_success and body is not None
                return reply
            others = set(self._in_flight)
            if reply.is_queue_full:
                self._window.shrink(len(others))
            await asyncio.sleep(_asked_wait(reply) or (waits or WAITS)[0] * random.uniform(0.75, 1))
            works_for_us = self._answers > answers_before or not others.isdisjoint(self._in_flight)
            is_full_of_our_own = reply.status == 429 and works_for_us
            waits = list(WAITS) if reply.is_queue_full or is_full_of_our_own else waits[1:]

    async def aclose(self) -> None:
        for client in self._idle:  # all of them, since every call has ended or been cancelled by now
            await client.aclose()

    def _new_client(self) -> httpx.AsyncClient:
        return httpx.AsyncClient(
            base_url=self._address,
            headers=self._headers,
            cookies=self._cookies,
            timeout=_TIMEOUT,
            verify=self._tls,
            # Given a transport, httpx ignores HTTP_PROXY and its like. A proxy would get the key, and miss this host.
            transport=httpx.AsyncHTTPTransport(verify=self._tls) if is_loopback(self._address.host) else None,
        )

    async def _send_once(self, path: str, body: Mapping[str, Any] | None) -> Reply:
        client = self._idle.pop() if self._idle else self._new_client()
        self._in_flight.add(call := object())
        try:
            response = await client.request("GET" if body is None else "POST", path, json=body)
        except httpx.RequestError as error:
            cause = f"{type(error).__name__}: {error}".removesuffix(": ")
            return Reply(None, {}, None, cause, isinstance(error, httpx.ConnectError | httpx.ConnectTimeout))
        finally:
            self._in_flight.remove(call)
            self._idle.append(client)
        try:
            document = strict_json.loads(response.content)
        except InvalidRequest:
            document = None
        return Reply(response.status_code, response.headers, document, response.text)


def is_loopback(host: str) -> bool:
    """Also true for 0.0.0.0, which a server prints as its address, and which reaches this host too."""
    with suppress(OSError):
        host = socket.inet_ntoa(socket.inet_aton(host))  # such as 127.1
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


def _parsed(url: str) -> httpx.URL:
    try:
        address = httpx.URL(url)
    except httpx.InvalidURL:
        address = httpx.URL()
    if address.scheme not in ("http", "https") or not address.host or (address.port or 0) > 65535:
        raise InputError(f"{url!r} is not a URL. Write it like http://127.0.0.1:8000.")
    return address


def _asked_wait(reply: Reply) -> float | None:
    for header, seconds in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if reply.headers.get(header, "").isdecimal():
            return min(int(reply.headers[header]) * seconds, _LONGEST_WAIT)
    return None
