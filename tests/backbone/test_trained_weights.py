"""The start-up comparison on trained weights. Downloads SmolLM2-135M-Instruct (270 MB)."""

import pytest

from benchmarks.rounding import FAULTS, TwoRoundings, uncentred_difference
from fev4b_vllm.errors import FastPathFailed

pytestmark = pytest.mark.slow


def test_two_valid_roundings_pass_with_room_to_spare_and_no_fault_does():
    roundings = TwoRoundings("HuggingFaceTB/SmolLM2-135M-Instruct")
    parity = roundings.compare(largest_bucket=192)
    assert 0 < parity.difference < parity.limit / 2
    assert max(uncentred_difference(*pair) for pair in roundings.pairs) > 1.5 * parity.difference
    for fault in FAULTS:
        with pytest.raises(FastPathFailed):
            roundings.compare(192, fault)
