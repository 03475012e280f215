import contextlib
import functools
import json
import logging
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

from fev4b_vllm.serving import decider
from tests.support.app import App
from tests.support.server import FAKE, Control, Server

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
for variable in [name for name in os.environ if name.startswith("FEV_") and name != "FEV_REFERENCE_DIR"]:
    del os.environ[variable]  # a developer's own would set the flags of every server and tool here
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # each of the two lanes has one core

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share an engine or a module's fixtures stay in one lane. The others go to whichever lane is free.

    Those that start vLLM come first, so that the short ones even out the lanes at the end.
    """

    def shares_an_engine(item):
        return bool({"real", "keyed_overlay"} & {*item.fixturenames})

    def may_start_vllm(item):
        return item.path.parent.name in ("real", "card") and item.path.name != "test_kernels.py"

    for item in items:
        if shares_an_engine(item):
            item.add_marker(pytest.mark.xdist_group("shared"))
        elif item.path.parent.name not in ("real", "card", "backbone"):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    items.sort(key=lambda item: (not shares_an_engine(item), not may_start_vllm(item)))


@pytest.fixture(autouse=True)
def restore_logging():
    """`cli.main` points our logger at the test's captured stderr, which is closed afterwards."""
    ours = logging.getLogger("fev4b_vllm")
    handlers, propagate = list(ours.handlers), ours.propagate
    yield
    ours.handlers, ours.propagate = handlers, propagate


@pytest.fixture(scope="session")
def shared():
    """Recordings of the real tokenizer and model, which aren't ours to publish."""
    if not os.environ.get("FEV_REFERENCE_DIR"):
        pytest.skip("FEV_REFERENCE_DIR is not set")
    return Path(os.environ["FEV_REFERENCE_DIR"]).resolve()


@pytest.fixture(scope="session")
def oracle(shared):
    return lambda name: [json.loads(line) for line in (shared / "fev-4b/oracles" / name).read_bytes().splitlines()]


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    from tests.support.package import build_package

    return build_package(tmp_path_factory.mktemp("model") / "package")


@pytest.fixture
def package_copy(package, tmp_path):
    return shutil.copytree(package, tmp_path / "copy")


@pytest.fixture(scope="session")
def fake(package):
    """One server process with the fake engine, for tests that leave it as it is."""
    with Server(FAKE, "--model-dir", package) as server:
        yield server


@pytest.fixture(scope="module")
def app(package):
    """The same in this process."""
    with App("--model-dir", package) as app:
        yield app


@pytest.fixture(scope="session")
def overlays(package, tmp_path_factory):
    from tests.support.overlays import build_overlays

    return build_overlays(package, tmp_path_factory.mktemp("overlays"))


@pytest.fixture(scope="session")
def fake_with_overlays(package, overlays):
    from tests.support.overlays import overlay_flags

    with Server(FAKE, "--model-dir", package, *overlay_flags(overlays)) as server:
        yield server


@pytest.fixture
def fake_engine(monkeypatch, engine):
    """For a model that is loaded in this process."""
    monkeypatch.setenv("FAKE_CONTROL", str(engine.folder))
    faked = functools.partial(decider.EngineProcess, module="tests.support.fake_engine")
    monkeypatch.setattr(decider, "EngineProcess", faked)
    monkeypatch.setattr(decider, "check_requirements", lambda settings: None)  # it runs on any device


@pytest.fixture
def engine(tmp_path):
    return Control(tmp_path / "control")


@pytest.fixture
def start_fake(package, engine):
    yield from _starter(functools.partial(Server, FAKE), package, engine)


@pytest.fixture
def start_app(package, engine):
    """For tests that need no process: it is much quicker than `start_fake`."""
    yield from _starter(App, package, engine)


def _starter(kind, package, engine):
    with contextlib.ExitStack() as servers:

        def start(*flags, env=None, **options):
            env = {"FAKE_CONTROL": str(engine.folder), **(env or {})}
            return servers.enter_context(kind("--model-dir", package, *flags, env=env, **options))

        yield start
        engine.release()
