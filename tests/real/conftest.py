"""Tests in this folder run real vLLM, on CUDA where there is one. An engine takes long to start, so they share."""

import shutil
from pathlib import Path

import pytest

from tests.support.package import build_overlay
from tests.support.parity import REQUESTS
from tests.support.reference import Reference
from tests.support.server import PATIENT, REAL, Server


@pytest.fixture(scope="session")
def reference(package):
    return Reference(package, package / "adapter")


@pytest.fixture(scope="session")
def expected(reference):
    return [reference.probabilities(request) for request in REQUESTS]


@pytest.fixture(scope="session")
def real(package, tmp_path_factory):
    """Started with `--model-dir .` in a read-only package whose code must never be imported.

    Its TMPDIR is too long for the path of a socket.
    """
    env = {"TMPDIR": str(tmp_path_factory.mktemp("long" * 7) / ("long" * 20))}
    Path(env["TMPDIR"]).mkdir()
    folder = shutil.copytree(package, tmp_path_factory.mktemp("real") / "fev")
    for module in ("torch", "vllm", "fev4b_vllm", "sitecustomize", "multiprocessing"):
        (folder / f"{module}.py").write_text("import os; os._exit(99)")
    paths = [folder, *folder.rglob("*")]
    for path in paths:
        path.chmod(0o555)
    with Server(REAL, "--model-dir", ".", *PATIENT, cwd=folder, env=env) as server:
        yield server
    assert sorted(paths) == sorted([folder, *folder.rglob("*")])  # root could have written all the same


@pytest.fixture(scope="session")
def overlay(package, tmp_path_factory):
    return build_overlay(package, tmp_path_factory.mktemp("overlay") / "tuned")


@pytest.fixture(scope="session")
def keyed_overlay(package, overlay):
    """In BF16, also on a CPU whose default is FP32."""
    flags = ("--adaptation-dir", overlay, "--dtype", "bfloat16", *PATIENT)
    with Server(REAL, "--model-dir", package, *flags, env={"FEV_API_KEY": "secret"}) as server:
        yield server


@pytest.fixture(scope="session")
def two_devices():
    import torch

    if torch.cuda.device_count() == 1:
        pytest.skip("needs two GPUs")
