"""The checks of a start, on trained weights. Downloads SmolLM2-135M-Instruct (270 MB)."""

import pytest

from benchmarks.int8 import TrainedModel, drifts
from benchmarks.rounding import FAULTS, TwoRoundings, uncentred_difference
from fev4b_vllm.engine.child.drift import MAX_LOGIT_DIFFERENCE
from fev4b_vllm.engine.child.samples import Samples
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


def test_our_int8_moves_the_answers_little_and_plain_int8_far_more():
    model = TrainedModel("HuggingFaceTB/SmolLM2-135M-Instruct")
    found = drifts(model, [Samples(model.builder).neighbour()])
    ours, plain = (found[recipe, "the start's samples"] for recipe in ("ours", "plain"))
    print(found)
    assert ours.mean < 0.025 and ours.logits < min(MAX_LOGIT_DIFFERENCE / 5, plain.logits / 3)
