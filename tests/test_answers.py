import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax as scipy_softmax

from fev4b_vllm.api.answers import answer, softmax
from fev4b_vllm.api.schema import Choice, Noul, Score, validate_request

logits = st.lists(st.floats(-1e4, 1e4), min_size=2, max_size=255)


def choice(count):
    return Choice(type="choice", criteria={f"o{index}": None for index in range(count)})


def score(count):
    return Score(type="score", criteria=[f"level {index}" for index in range(count)])


def test_recorded_answers_follow_from_recorded_probabilities(oracle, shared):
    example = json.loads((shared / "fev-4b/oracles/fev-typed-example.json").read_bytes())
    rows = [*oracle("fev-russian-48.jsonl"), {"request": example["request"], "response": example}]
    checked = 0
    for row in rows:
        for name, question in validate_request(row["request"]).questions.items():
            recorded = row["response"]["answers"][name]
            if question.type != "noul":
                keys = question.criteria if question.type == "choice" else map(str, range(len(question.criteria)))
                ours = answer(question, [recorded["probabilities"][key] for key in keys])
                numbers = {
                    key: pytest.approx(recorded[key], abs=1e-9) for key in recorded.keys() & {"score", "confidence"}
                }
                assert ours == recorded | numbers
                checked += 1
    assert checked == 98


def test_worked_examples():
    assert answer(Noul(type="noul"), [0.25, 0.75]) == {"type": "noul", "noul": 0.75}
    assert answer(choice(4), [0.1, 0.7, 0.1, 0.1])["confidence"] == pytest.approx(0.6)
    four = answer(score(4), [0.1, 0.2, 0.6, 0.1])  # D = 0.5, U = 1
    assert (four["score"], four["confidence"]) == pytest.approx((1.7, 0.5))
    assert answer(score(3), [0.5, 0, 0.5])["confidence"] == 0


def test_a_tie_goes_to_the_first_option():
    assert answer(choice(3), [0.2, 0.4, 0.4])["choice"] == "o1"


def test_a_single_option_is_certain():
    assert answer(choice(1), softmax([-3.0], 1.5)) == {
        "type": "choice",
        "choice": "o0",
        "probabilities": {"o0": 1.0},
        "confidence": 1.0,
    }


@given(logits, st.floats(0.05, 20))
def test_softmax_equals_scipy(values, temperature):
    assert softmax(values, temperature) == pytest.approx(scipy_softmax([v / temperature for v in values]), abs=1e-9)


@given(logits)
def test_every_number_stays_in_range(values):
    probabilities = softmax(values, 1.55)
    assert math.fsum(probabilities) == pytest.approx(1, abs=1e-12)
    assert 0 <= answer(choice(len(values)), probabilities)["confidence"] <= 1
    scored = answer(score(len(values)), probabilities)
    assert 0 <= scored["confidence"] <= 1
    assert 0 <= scored["score"] <= len(values) - 1
