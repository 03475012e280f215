"""A Ray cluster on this machine, in namespaces that have no network but loopback."""

import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.server import ROOT

HEAD, OTHER = "127.0.0.2", "127.0.0.3"  # Ray takes 127.0.0.1 as a request to find the public address

_INSIDE = "IN_LOOPBACK_NAMESPACE"
# With its own process ids, Ray finds no other cluster, and everything ends with the test.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
_SET_UP = (
    "ip link set lo up && mount -t tmpfs none /dev/shm"
    # torch looks up the names of its peers.
    " && echo 'hosts: files' > /dev/shm/no-dns && mount --bind /dev/shm/no-dns /etc/nsswitch.conf"
)
_NO_PROBES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_PATIENT = {"RAY_worker_register_timeout_seconds": "600", "RAY_health_check_failure_threshold": "100"}


def isolated(test):
    """Runs the test in a second pytest, inside the namespaces. The first one sets up none of its fixtures."""
    if _INSIDE in os.environ:
        assert [name for _, name in socket.if_nameindex()] == ["lo"]
        return test

    def outside(request):
        tried = subprocess.run(["sh", "-c", '"$@"', "sh", *_UNSHARE, "sh", "-c", _SET_UP], capture_output=True)
        if tried.returncode:
            pytest.skip(f"can't make a network namespace for Ray: {tried.stderr.decode().strip()}")
        with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # short, for Ray's sockets
            again = [
                sys.executable,
                "-m",
                "pytest",
                "-qs",
                "--tb=short",
                "-n0",
                "-m",
                "",
                f"{request.path}::{test.__name__}",
            ]
            environment = os.environ | _NO_PROBES | {_INSIDE: "1", "TMPDIR": folder}
            environment["RAY_AUTH_TOKEN"] = secrets.token_hex()
            command = [*_UNSHARE, "sh", "-c", f'{_SET_UP} && "$@"; exit', "sh", *again]
            assert subprocess.run(command, env=environment, cwd=ROOT, timeout=1200).returncode == 0

    return outside


class Cluster:
    """Its processes end with the namespace."""

    def __init__(self, folder, worker_variables, preload="tests.support.ray_worker"):
        assert _INSIDE in os.environ
        self.server_tmp = Path(tempfile.mkdtemp())  # the server would pass over a long path
        self._reports, self._folder = folder / "reports", folder
        self._reports.mkdir()
        ours = {"PYTHONPATH": str(ROOT), "REPORTS": str(self._reports)}
        if preload:
            ours["RAY_preload_python_modules"] = preload
        self._environment = os.environ | _PATIENT | worker_variables | ours
        del self._environment["VLLM_HOST_IP"]

    def start_head(self, gpus, cpus=0):
        self._start([], HEAD, gpus, "--head", "--port", 6379, "--include-dashboard", "false", cpus=cpus)

    def start_other(self, gpus):
        """Like another host, it sees neither the server's temporary files nor its shared memory."""
        hide = f'mount -t tmpfs none /dev/shm && mount -t tmpfs none "{self.server_tmp}" && exec "$@"'
        self._start(["unshare", "--mount", "sh", "-c", hide, "sh"], OTHER, gpus, "--address", f"{HEAD}:6379")

    def workers(self):
        reports = [json.loads(path.read_text()) for path in self._reports.iterdir()]
        return sorted(reports, key=lambda report: report["rank"])

    def _start(self, prefix, address, gpus, *flags, cpus=0):
        flags = ["--node-ip-address", address, "--num-gpus", gpus, "--num-cpus", cpus, *flags]
        flags += ["--object-store-memory", 80 << 20, "--disable-usage-stats"]
        command = [*prefix, sys.executable, "-m", "tests.support.ray_node", "start", *map(str, flags)]
        subprocess.run(command, env=self._environment, cwd=self._folder, check=True, timeout=300)
