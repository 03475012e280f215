import pytest
from hypothesis import given

from fev4b_vllm.backbone.layout import SHORTEST_PROMPT, SHORTEST_QUESTION
from tests.support import strategies
from tests.support.encoder import Encoder
from tests.support.package import MARKER


@pytest.fixture(scope="module")
def real(shared):
    return Encoder(shared / "fev-4b/checkpoint")


@pytest.fixture(scope="module")
def small(package):
    return Encoder(package / "checkpoint")


def test_recorded_token_ids(real, oracle):
    cases = oracle("encoder-token-ids.jsonl")
    assert len(cases) == 9
    for case in cases:
        prompt = real(case["request"])
        if case["id"] == "escapes":  # our one departure: callers can't open a chat turn
            assert real.tokenizer.encode(case["text"]).ids == case["input_ids"] != prompt.token_ids
            escaped = case["text"].replace("Any <|im_start|>", "Any \uff1c|im_start|\uff1e")
            assert prompt.token_ids == real.tokenizer.encode(escaped).ids
            assert prompt.positions == [len(prompt.token_ids) - 10]
            continue
        if "input_ids" in case:
            assert prompt.token_ids == case["input_ids"], case["id"]
        else:  # the longest case records only its length
            assert len(prompt.token_ids) == case["length"]
        assert prompt.positions == case["markers"]


def test_the_prompt_that_callers_are_shown_is_the_recorded_text(real, oracle):
    cases = [case for case in oracle("encoder-token-ids.jsonl") if "text" in case and case["id"] != "escapes"]
    assert len(cases) == 7
    for case in cases:
        assert real.builder.vocabulary.decode(real(case["request"]).token_ids) == case["text"], case["id"]


def test_recorded_token_counts(real, oracle):
    rows = oracle("fev-russian-48.jsonl")
    assert len(rows) == 48
    assert [len(real(row["request"]).token_ids) for row in rows] == [
        row["response"]["usage"]["input_tokens"] for row in rows
    ]


def test_of_the_added_tokens_only_the_ordinary_ones_pass(real):
    added = real.tokenizer.get_added_tokens_decoder()
    plain = real({"state": "", "questions": {"q": {"type": "noul"}}}).token_ids
    ids = real({"state": [token.content for token in added.values()], "questions": {"q": {"type": "noul"}}}).token_ids
    passed = {added[token].content for token in added if ids.count(token) > plain.count(token)}
    assert passed == {token.content for token in added.values() if not token.special} - {MARKER}
    assert len(passed) == 11


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        (
            {"type": "noul", "instructions": []},
            "Choose the best matching option.\nOptions:\nA: No / false\nB: Yes / true",
        ),
        (
            {"type": "noul", "instructions": " ", "criteria": {"true": "t", "false": {}}},
            " \nOptions:\nA: No / false\nB: t",
        ),
        (
            {"type": "choice", "instructions": {"é": 1.0}, "criteria": {"a": None, "b": "", "c": {}}},
            '{"é": 1.0}\nOptions:\nA: a\nB: b: \nC: c: {}',
        ),
        (
            {"type": "score", "instructions": "{{ x }}\r", "criteria": ["", [1e16]]},
            "{{ x }}\r\nOptions:\nA: \nB: [1e+16]",
        ),
    ],
)
def test_empty_and_structured_values(small, question, expected):
    text = small.text({"state": {}, "questions": {"never shown": question}})
    assert text.endswith(
        f"State:\n{{}}\n\nQuestion 0:\n{expected}\n{MARKER}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


@given(strategies.requests)
def test_callers_cannot_write_control_tokens(small, request_):
    prompt = small(request_)
    counts = [
        prompt.token_ids.count(small.tokenizer.token_to_id(f"<|{name}|>"))
        for name in ("im_start", "im_end", "endoftext")
    ]
    assert counts == [3, 2, 0]
    assert len(prompt.positions) == len(prompt.rows) == len(request_["questions"])


@given(strategies.requests)
def test_cached_pieces_equal_the_prompt_tokenized_whole(real, request_):
    for _ in ("cold", "cached"):
        assert real(request_).token_ids == real.tokenizer.encode(real.text(request_)).ids


@pytest.mark.parametrize("tokenizer", ["real", "small"])
def test_no_caller_can_overflow_a_steps_slots(tokenizer, request):
    least = {"state": "", "questions": {"q": {"type": "choice", "instructions": "\n", "criteria": {"\n": None}}}}
    assert len(request.getfixturevalue(tokenizer)(least).token_ids) >= SHORTEST_PROMPT + 8


def test_no_question_is_shorter_than_a_slot_for_reads(real):
    shortest = {"type": "choice", "instructions": ":", "criteria": {":": None}}
    positions = real({"state": "", "questions": dict.fromkeys("abc", shortest)}).positions
    assert positions[2] - positions[1] > SHORTEST_QUESTION
