"""Several overlays of one package, and the oracle's answers for traffic that mixes them."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.package import TEMPERATURE, build_overlay, edit_tensors, list_overlay_files
from tests.support.parity import assert_parity
from tests.support.reference import Reference
from tests.support.server import wait_for

WEIGHTS, IDENTITY = "adapter_model.safetensors", "x-fev-identity"

# The two that `assert_parity` swaps share a temperature, so that only their adapters tell them apart.
TEMPERATURES = {"support": 0.9, "legal": 0.9, "acme/sales": 2.2}


def build_overlays(package, folder):
    """Their folders, by name."""
    return {
        name: build_overlay(package, folder / f"run-{seed}", temperature, seed)
        for seed, (name, temperature) in enumerate(TEMPERATURES.items(), 1)
    }


def overlay_flags(overlays):
    return [f"--overlay={name}={folder}" for name, folder in overlays.items()]


def publish(overlay, subfolder):
    """Copies it over what is there, file by file, as `cp` would."""
    for stale in {each.name for each in subfolder.glob("*")} - {each.name for each in overlay.iterdir()}:
        (subfolder / stale).unlink()
    shutil.copytree(overlay, subfolder, dirs_exist_ok=True)


def assert_parity_while_overlays_change(start_server, package, tmp_path, requests, limit):
    """`start_server` takes flags. With two overlays and three slots, every swap overwrites a slot that was in use.

    Returns the server's log.
    """
    versions, folder = build_overlays(package, tmp_path), tmp_path / "served"
    expected = {
        name: [reference.probabilities(each, temperature=TEMPERATURES.get(name, TEMPERATURE)) for each in requests]
        for name, adapter in {"fev-4b": package / "adapter", **versions}.items()
        for reference in [Reference(package, adapter)]
    }
    overflowing = shutil.copytree(versions["legal"], tmp_path / "overflowing")
    edit_tensors(overflowing / WEIGHTS, lambda tensors: {name: each * 1e25 for name, each in tensors.items()})
    list_overlay_files(overflowing)
    publish(versions["acme/sales"], folder / "steady")
    answers, version_of, done = [], {}, threading.Event()

    def ask(name):
        for index in itertools.takewhile(lambda _: not done.is_set(), itertools.cycle(range(len(requests)))):
            answers.append((index, server.post(requests[index] | {"model": name})))

    def identity(name):
        return server.http.get(f"/v1/models/{name}").json().get("identity")

    def wait_for_answers(identity):
        start = len(answers)
        wait_for(lambda: [each.headers.get(IDENTITY) for _, each in answers[start:]].count(identity) >= 3, 300)

    def swap_to(version):
        before = identity("live")
        publish(versions[version], folder / "live")
        wait_for(lambda: identity("live") != before, 300)
        assert version_of.setdefault(identity("live"), version) == version

    with start_server("--overlay-dir", folder, "--max-overlays", 2) as server, ThreadPoolExecutor(4) as callers:
        version_of |= {identity("fev-4b"): "fev-4b", identity("steady"): "acme/sales"}
        swap_to("acme/sales")
        asking = [callers.submit(ask, name) for name in ("fev-4b", "steady", "live", "live")]
        try:
            for version in ("support", "legal", "support"):
                swap_to(version)
                wait_for_answers(identity("live"))
            publish(overflowing, folder / "live")
            wait_for(lambda: "It failed its check: the model returns NaN" in server.log, 300)
            wait_for_answers(identity("live"))
            swap_to("legal")
            wait_for_answers(identity("live"))
        finally:
            done.set()
        for each in asking:
            each.result()
        log = server.log

    assert {each.status_code for _, each in answers} == {200}
    responses = [each.json() for _, each in answers]
    named = [(version_of[each.headers[IDENTITY]], index) for index, each in answers]
    print(f"{len(answers)} requests")
    assert_parity(responses, [expected[version][index] for version, index in named], limit)
    with pytest.raises(AssertionError, match="parity fails"):  # as if a swap had left the weights as they were
        assert_parity(responses, [expected[each.replace("legal", "support")][index] for each, index in named], limit)
    return log


class MixedTraffic:
    """The requests take turns among the released adapter and the overlays."""

    def __init__(self, package, overlays, requests):
        self.flags = overlay_flags(overlays)
        folders = {"fev-4b": package / "adapter", **overlays}
        self._references = {name: Reference(package, folder) for name, folder in folders.items()}
        self.requests = [each | {"model": name} for each, name in zip(requests, itertools.cycle(folders), strict=False)]
        self.expected = list(map(self.probabilities, self.requests))
        other = {"support": "legal", "legal": "support"}
        swapped = [each | {"model": other.get(each["model"], each["model"])} for each in self.requests[:12]]
        self._swapped = list(map(self.probabilities, swapped))
        self._causal = [self.probabilities(each, causal=True) for each in self.requests[:4]]

    def probabilities(self, request, **fault):
        temperature = TEMPERATURES.get(request["model"], TEMPERATURE)
        return self._references[request["model"]].probabilities(request, temperature=temperature, **fault)

    def assert_parity(self, responses, limit):
        """And that the check would fail if two overlays were swapped, or attention were causal."""
        assert [response["model"] for response in responses] == [request["model"] for request in self.requests]
        assert_parity(responses, self.expected, limit)

        for wrong in (self._swapped, self._causal):
            with pytest.raises(AssertionError, match="parity fails"):
                assert_parity(responses[: len(wrong)], wrong, limit)
