"""Starts servers as processes on free loopback ports, and talks to them."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse
from pathlib import Path

import httpx
import psutil

from fev4b_vllm.engine.progress import FOLDER_VARIABLE, last_tick

ROOT = Path(__file__).parents[2]
REAL = [sys.executable, str(ROOT / "server.py")]
FAKE_CLI = [sys.executable, "-m", "tests.support.fake_cli"]
FAKE_MOUNTED = [sys.executable, "-m", "tests.support.fake_mounted"]
FAKE = [*FAKE_CLI, "serve"]
PATIENT = ("--queue-timeout", 3600)  # no 429, however slow the machine


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(0.02)
    return outcome


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def noul_request(state="my order is late"):
    return {"state": state, "questions": {"q": {"type": "noul", "instructions": "urgent?"}}}


def post_bytes(body, length=None, headers="", prefix=""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = (
        f"POST {prefix}/v1/systemone HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {length or len(body)}\r\n{headers}\r\n"
    )
    return head.encode() + body


def read_response(connection):
    raw = HTTPResponse(connection)
    raw.begin()
    return httpx.Response(raw.status, headers=raw.getheaders(), content=raw.read())


class Control:
    """Steers the fake engine."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        (folder / "started").touch()

    def hold(self):
        (self.folder / "hold").touch()

    def release(self):
        (self.folder / "hold").unlink(missing_ok=True)

    def set_speed(self, tokens_per_second):
        (self.folder / "next-speed").write_text(str(tokens_per_second))
        (self.folder / "next-speed").replace(self.folder / "speed")

    def fault(self, kind):
        (self.folder / "fault").write_text(kind)

    @property
    def started(self):
        return list(map(int, (self.folder / "started").read_text().split()))


class Client:
    """Calls a server through a subclass's `http` client, or with raw bytes on its `port`."""

    key = None
    prefix = ""

    @property
    def authorization(self):
        return {"authorization": f"Bearer {self.key.strip()}"} if self.key else {}

    def new_client(self):
        """The `http_client` that an SDK needs to reach `url`. None if its own will do."""

    def post(self, request, **options):
        return self.http.post("/v1/systemone", json=request, **options)

    def decide(self, request):
        response = self.post(request)
        assert response.status_code == 200, response.text
        return response.json()

    def decide_at_once(self, requests):
        with ThreadPoolExecutor(16) as clients:
            return list(clients.map(self.decide, requests))

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(data)
        return connection

    def begin(self, request):
        """Send a request without waiting for its response."""
        headers = f"Authorization: Bearer {self.key or 'none'}\r\n"
        return self.connect(post_bytes(request, headers=headers, prefix=self.prefix))

    def catch_up(self):
        """Returns once the server has read all that was sent to it, since one event loop serves every connection."""
        with self.connect(f"GET {self.prefix}/health HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()) as connection:
            read_response(connection)

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.http.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_accepted(self, count):
        wait_for(lambda: self.metric("fev_queue_requests") + self.metric("fev_running_requests") == count)


class Server(Client):
    def __init__(self, command, *flags, env=None, cwd=ROOT, wait="Ready at", start_seconds=900):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", **(env or {})}
        self.key = env.get("FEV_API_KEY")
        any_port = [] if "--port" in flags else ["--port", "0"]
        self.process = subprocess.Popen(
            [*command, *any_port, *map(str, flags)],
            env={name: value for name, value in os.environ.items() if not name.startswith("FEV_")} | env,
            cwd=cwd,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        try:
            wait_for(lambda: wait in self.log or self.process.poll() is not None, start_seconds)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.port = int(re.search(r" at http://\S+:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.http = httpx.Client(base_url=self.url, headers=self.authorization, timeout=300, trust_env=False)

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    @property
    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def has_marked_progress(self, replica):
        return last_tick(Path(self.children[0].environ()[FOLDER_VARIABLE]), replica) != 0

    def listening_addresses(self):
        processes = [psutil.Process(self.process.pid), *self.children]
        sockets = [each for process in processes for each in process.net_connections()]
        return {each.laddr.ip for each in sockets if each.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)}

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()
