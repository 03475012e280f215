"""Who may call: a bearer key if one is set, and otherwise only callers that name this machine."""

import hashlib
import hmac
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.types import Scope

from fev4b_vllm.errors import StartupError
from fev4b_vllm.http.responses import HttpError
from fev4b_vllm.settings import HttpSettings

PROBES = ("/health", "/ready")


class Access:
    def __init__(self, key: str | None, address: str, settings: HttpSettings) -> None:
        if key is not None and not re.fullmatch(r"\s*[!-~]+\s*", key):
            raise StartupError("FEV_API_KEY must be printable ASCII without spaces, and not empty. Or unset it.")
        loopback = _is_loopback(address)
        if key is None and not loopback and not settings.no_auth:
            raise StartupError(
                f"--host {settings.host} would let anyone on the network in. "
                "Set FEV_API_KEY, or pass --no-auth if a proxy in front checks callers."
            )
        self._key_digest = None if key is None else _digest(key)
        self._check_host = key is None and loopback
        self._hosts = {"localhost", *map(_host_name, [settings.host, *settings.allowed_host])}

    def check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._key_digest and not (scope["path"] in PROBES and scope["method"] in ("GET", "HEAD")):
            scheme, _, key = headers.get("authorization", "").partition(" ")
            # Digests have one length, so the comparison's time gives away nothing about the key.
            if not (hmac.compare_digest(_digest(key), self._key_digest) and scheme.lower() == "bearer"):
                raise HttpError(
                    401, "Send the server's key as `Authorization: Bearer`.", {"www-authenticate": "Bearer"}
                )
        if self._check_host:
            # A web page can point its own domain at 127.0.0.1 (DNS rebinding), but can't hide it from this header.
            for host in map(_host_name, headers.getlist("host")):
                if host not in self._hosts and not _is_loopback(host):
                    raise HttpError(
                        403, "Foreign Host header. Start the server with --allowed-host NAME, or set FEV_API_KEY."
                    )


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.strip().encode()).digest()


def _host_name(header: str) -> str:
    return re.sub(r":\d*$", "", header.lower()).strip("[]")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
