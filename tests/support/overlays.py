"""Several overlays of one package, and the oracle's answers for traffic that mixes them."""

import itertools

import pytest

from tests.support.package import TEMPERATURE, build_overlay
from tests.support.parity import assert_parity
from tests.support.reference import Reference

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
