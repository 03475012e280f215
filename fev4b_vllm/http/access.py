"""Who may call. With keys set, callers need one. A keyless server on loopback checks the Host header."""

import ipaddress
import os
import re
from collections.abc import Collection
from dataclasses import dataclass

from fastapi import HTTPException
from fastapi.datastructures import Headers

from fev4b_vllm.errors import StartupError
from fev4b_vllm.http import playground
from fev4b_vllm.http.keys import Key, Keys
from fev4b_vllm.settings import HttpSettings

PROBES = ("/health", "/ready")


@dataclass
class Access:
    keys: Keys
    hosts: Collection[str] | None = None  # the names that `Host` may have beside loopback addresses; None for any
    pages: Collection[str] = ()  # the playground's paths, which need no key

    def check(self, method: str, path: str, headers: Headers) -> Key | None:
        """Returns the caller's key, or None if it needs no key."""
        if self.hosts is not None:
            # Stops DNS rebinding: a web page can point its domain at 127.0.0.1, but Host still shows that domain.
            for host in map(_host_name, headers.getlist("host")):
                if host not in self.hosts and not _is_loopback(host):
                    raise HTTPException(
                        403, "Foreign Host header. Start the server with --allowed-host NAME, or set FEV_API_KEY."
                    )
        if not self.keys.required or (method in ("GET", "HEAD") and (path in PROBES or path in self.pages)):
            return None
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and (key := self.keys.find(secret)):
            if key.models is not None and path == "/metrics":
                raise HTTPException(403, "This key is limited to some models, and the metrics name them all.")
            return key
        raise HTTPException(401, "Send the server's key as `Authorization: Bearer`.", {"www-authenticate": "Bearer"})


def access_for(settings: HttpSettings, address: str) -> Access:
    """For our own server, which listens on `address`."""
    keys = Keys(os.environ.get("FEV_API_KEY"), settings.api_key_file)
    loopback = _is_loopback(address)
    if not keys.required and not loopback and not settings.no_auth:
        raise StartupError(
            f"--host {settings.host} would let anyone on the network in. "
            "Set FEV_API_KEY or --api-key-file, or pass --no-auth if a proxy in front checks callers."
        )
    hosts = {"localhost", *map(_host_name, [settings.host, *settings.allowed_host])}
    pages = () if settings.no_playground else playground.FILES
    return Access(keys, hosts if loopback and not keys.required else None, pages)


def _host_name(header: str) -> str:
    return re.sub(r":\d*$", "", header.lower()).strip("[]")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
