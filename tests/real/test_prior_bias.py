"""Which of a chat model's answers lose their lean: SmolLM2's prompts, on the fake engine."""

import math
import statistics

import pytest
from huggingface_hub import snapshot_download

from fev4b_vllm import Fev4B
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.model.locate import HUB_FILES
from fev4b_vllm.serving.prior_bias import BLANK_STATES
from fev4b_vllm.tools.batch.journal import Journal, read_record
from tests.support.parity import probabilities
from tests.support.tools import tool, write_jsonl

pytestmark = pytest.mark.usefixtures("fake_engine")

CHOICE = {"type": "choice", "criteria": {"billing": "charges", "shipping": "parcels", "other": None}}
QUESTIONS = {"score": {"type": "score", "criteria": ["low", "high"]}, "choice": CHOICE, "noul": {"type": "noul"}}


@pytest.fixture(scope="module")
def folder():
    return snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=HUB_FILES)


def corrected(leaning, questions, blank_states=BLANK_STATES):
    """For the state "late", from the answers of a model that keeps its lean."""
    result = []
    for own, *blanks in zip(
        *(probabilities(leaning.decide(state, questions)) for state in ("late", *blank_states)), strict=True
    ):
        weights = [p / statistics.geometric_mean(leans) for p, *leans in zip(own, *blanks, strict=True)]
        result.append(pytest.approx([weight / math.fsum(weights) for weight in weights]))
    return result


@pytest.mark.parametrize("mode", ["joint", "separate"])
def test_each_flag_corrects_its_own_types(folder, mode):
    with Fev4B(folder, question_mode=mode, keep_lean=True) as leaning:
        kept, removed = leaning.decide("late", QUESTIONS), corrected(leaning, QUESTIONS)
    score, choice, _ = probabilities(kept)
    assert choice != removed[1]
    for keep_choice_lean, expected in ((False, [score, *removed[1:]]), (True, [score, choice, removed[2]])):
        with Fev4B(folder, question_mode=mode, keep_choice_lean=keep_choice_lean) as fev:
            first, again = fev.decide("late", QUESTIONS), fev.decide("late", QUESTIONS)
        assert probabilities(first) == expected
        assert first == again and first["usage"] == kept["usage"]


def test_the_order_of_options_has_its_own_lean(folder):
    orders = [{"q": CHOICE}, {"q": CHOICE | {"criteria": dict(reversed(CHOICE["criteria"].items()))}}]
    with Fev4B(folder, keep_lean=True) as leaning, Fev4B(folder) as fev:
        for questions in orders:
            assert probabilities(fev.decide("late", questions)) == corrected(leaning, questions)


def test_a_score_and_a_choice_of_one_option_need_no_blank_states(folder, engine):
    with Fev4B(folder) as fev:
        response = fev.decide("late", {"one": CHOICE | {"criteria": {"only": None}}, "score": QUESTIONS["score"]})
    assert probabilities(response)[0] == [1]
    assert engine.started == [response["usage"]["input_tokens"]]


@pytest.mark.parametrize("mode", ["joint", "separate"])
def test_a_blank_state_that_does_not_fit_is_left_out(folder, mode):
    long = {"long": CHOICE | {"instructions": "Which team? " * 200}}
    beside = {"choice": CHOICE} if mode == "separate" else {}
    with Fev4B(folder, keep_lean=True) as leaning:
        limit = leaning.decide("late", long)["usage"]["input_tokens"]
        expected = corrected(leaning, long, BLANK_STATES[:2]) + (corrected(leaning, beside) if beside else [])
    with Fev4B(folder, question_mode=mode, max_model_len=limit) as fev:
        with pytest.raises(InvalidRequest, match="max_tokens_exceeded"):
            fev.decide(BLANK_STATES[2], long | beside)
        assert probabilities(fev.decide("late", long | beside)) == expected


def test_the_limit_on_a_requests_total_leaves_its_lean_alone(folder):
    with Fev4B(folder, question_mode="separate") as fev:
        expected = fev.decide("late", QUESTIONS)
    with Fev4B(folder, question_mode="separate", max_request_tokens=expected["usage"]["input_tokens"]) as fev:
        assert fev.decide("late", QUESTIONS) == expected


@pytest.mark.parametrize(("flag", "words"), [("--keep-choice-lean", "; lean: removed"), ("--keep-lean", "")])
def test_a_run_of_an_earlier_release_resumes_with_the_flag_that_the_refusal_names(
    folder, tmp_path, capsys, flag, words
):
    rows = write_jsonl(tmp_path / "in.jsonl", [{"state": f"order {n}", "questions": QUESTIONS} for n in range(3)])
    whole, output = tmp_path / "whole.jsonl", tmp_path / "out.jsonl"
    command = ("batch", rows, "--model-dir", folder, "--temperature", 2, "--output")
    assert tool(*command, whole, flag) == 0

    job = read_record(whole).job
    del job["prompt"]
    start, _, fingerprint = job["model"].partition("fingerprint: ")
    earlier = Journal(output)
    earlier.require(job | {"model": f"{start}fingerprint: {fingerprint[:16]}{words}; temperature: 2.0)"})
    earlier.begin("")
    earlier.add(whole.read_text().splitlines(keepends=True)[0], failed=False)
    earlier.finish()

    assert tool(*command, output) != 0
    assert f"To resume, add {flag};" in capsys.readouterr().err
    assert tool(*command, output, flag) == 0
    assert output.read_bytes() == whole.read_bytes()
