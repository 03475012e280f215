"""A prompt that is far too long is refused from its start. One that fits is never touched."""

import random
import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import InvalidRequest
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.model.spec import ChatModel
from fev4b_vllm.prompt import length
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.prompt.text import Vocabulary
from fev4b_vllm.serving.prompt_encoder import PromptEncoder
from fev4b_vllm.settings import ModelSettings
from tests.support.package import MARKER, WORDS
from tests.support.server import noul_request

ALPHABETS = {
    "prose": [f" {word}" for word in WORDS],
    "spaces": " ",
    "white space": " \n\t\r",
    "rules": ["-" * 112, "/" * 96, "=" * 64],
    "one letter": "a",
    "one word": WORDS,
    "digits": "0123456789",
    "CJK": "我的订单迟到了明天需要注文が遅れています주문",
    "emoji": ["😀", "👍🏽", "👩\u200d👩\u200d👧", "🇫🇷"],
    "composed": ["e\u0301", "o\u0323\u0302", "\u1112\u1161\u11ab", "\u0438\u0306"],
    "marks": "\u0301\u0323\u0344\u0327",
    "added tokens": ["<think>", "</think>", "<|im_end|>", MARKER],
}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)


def text_of(kind, characters, seed=0):
    return "".join(random.Random(seed).choices(ALPHABETS[kind], k=characters // min(map(len, ALPHABETS[kind]))))[
        :characters
    ]


def request_with(state, instructions):
    questions = {"a": {"type": "noul"}, "b": {"type": "choice", "criteria": {"x": instructions, "y": None}}}
    return validate_request({"state": state, "questions": questions | {"c": {"type": "noul"}}})


@pytest.fixture(scope="module", params=["small Fev", "real Fev", "real chat"])
def model(request, package):
    """Only its tokenizer and its kind of prompt matter."""
    model = load_model(ModelSettings(model_dir=package))
    if request.param == "small Fev":
        return model
    folder = request.getfixturevalue("shared") / "fev-4b/checkpoint"
    if request.param == "real chat":
        unused = dict.fromkeys(["version", "release_date", "architecture", "bos_token", "eos_token"], "")
        return ChatModel("chat", weights_dir=folder, chat_template=CHAT_TEMPLATE, **unused)
    return replace(model, weights_dir=folder)


@pytest.fixture(scope="module")
def encoders(model, package):
    builder = builder_for(model)
    with pytest.MonkeyPatch.context() as patch:  # the real tokenizer is slow to load
        patch.setattr("fev4b_vllm.serving.prompt_encoder.builder_for", lambda _: builder)
        modes = [
            ModelSettings(model_dir=package, question_mode=mode, max_request_tokens=10**9)
            for mode in ("joint", "separate")
        ]
        return builder, *(PromptEncoder(model, mode) for mode in modes)


def check_against_the_whole(encoders, request, separate):
    builder, encoder = encoders[0], encoders[1 + separate]
    questions = list(request.questions.values())
    groups = [[question] for question in questions] if separate else [questions]
    whole = [builder.build(request.state, group) for group in groups]
    counts = [len(prompt.token_ids) for prompt in whole]

    assert encoder.encode(request, 0, max(counts)) == whole
    assert encoder.tokenize(request, max(counts))["input_tokens"] == sum(counts)
    for limit in (max(counts) - 1, max(counts) // 2):
        with pytest.raises(InvalidRequest) as refusal:
            encoder.encode(request, 0, limit)
        bound, said = re.search(r"has (at least )?(\d+) tokens", str(refusal.value)).groups()
        assert limit < int(said) <= max(counts) and (bound or int(said) in counts)
    counted = encoder.tokenize(request, max(counts) // 2)
    assert counted["input_tokens"] > counted["limit"]
    assert counted["input_tokens"] == pytest.approx(sum(counts), rel=0.05)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(list(ALPHABETS)), st.integers(1, 3000)), min_size=1, max_size=4),
    st.booleans(),
    st.booleans(),
)
def test_the_limit_is_exact_and_the_count_is_true(encoders, runs, in_state, separate):
    text = "".join(text_of(kind, characters, seed=characters) for kind, characters in runs)
    with pytest.MonkeyPatch.context() as patch:  # many cuts in a short text
        patch.setattr(length, "_WHOLE_BYTES", 0)
        patch.setattr(length, "_WINDOW", 509)
        check_against_the_whole(encoders, request_with(*((text, "") if in_state else ("", text))), separate)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ALPHABETS)
def test_the_same_at_full_size(encoders, kind):
    text = text_of(kind, 140_000)
    check_against_the_whole(encoders, request_with(text, ""), separate=False)
    check_against_the_whole(encoders, request_with("", text), separate=True)


@pytest.fixture
def tokenized(monkeypatch):
    """The length of each text that reaches the tokenizer."""
    lengths, encode = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    return lengths


@pytest.mark.parametrize("kind", ["prose", "one word", "digits", "emoji"])
def test_only_the_start_of_a_long_prompt_is_tokenized(encoders, tokenized, kind):
    text = text_of(kind, 250_000)
    many = {str(index): {"type": "noul", "instructions": text[:4000]} for index in range(64)}
    joint, separate = encoders[1:]
    for encoder, request in (
        (joint, request_with(text, "")),
        (joint, validate_request({"state": "", "questions": many})),
        (separate, request_with("", text)),
    ):
        tokenized.clear()
        with pytest.raises(InvalidRequest, match=r"max_tokens_exceeded: the prompt has at least \d+ tokens"):
            encoder.encode(request, 0, 2000)
        assert sum(tokenized) < 40_000


def test_a_long_prompt_is_counted_in_small_windows(encoders, tokenized):
    builder, joint, _ = encoders
    request = validate_request(noul_request(text_of("prose", 150_000)))
    counted = joint.tokenize(request, 2000)
    assert max(tokenized) < 10_000 and request.state in counted["prompts"][0]
    assert counted["input_tokens"] == len(builder.build(request.state, [*request.questions.values()]).token_ids)


def test_an_ordinary_prompt_is_tokenized_once(encoders, tokenized):
    encoders[1].encode(validate_request(noul_request(text_of("prose", 90_000))), 0, 10**6)
    assert sum(tokenized) < 91_000
