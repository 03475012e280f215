"""pplx-decider v1.3's prompt and settings. Its probabilities are checked in tests/real and tests/card.

v13_token_ids.jsonl holds requests, and the token ids that the publisher's own encoder gave for them. They are 11 of the
cases in fixtures/encoder_v4.json of github.com/richginsberg/decisions-rust, at commit 522d45df.
"""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.engine.child.samples import Samples
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.checkpoint import describe_decider
from fev4b_vllm.model.locate import load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.serving.prompt_digest import prompt_digest
from fev4b_vllm.serving.prompt_encoder import PromptEncoder
from fev4b_vllm.settings import ModelSettings
from tests.support import strategies
from tests.support.encoder import Encoder
from tests.support.hub import Hub
from tests.support.package import MARKER, edit_json, write_release_manifest
from tests.support.v13 import SEPARATOR, as_v13, one_question_each

CASES = [json.loads(line) for line in Path(__file__).with_name("v13_token_ids.jsonl").read_bytes().splitlines()]


@pytest.fixture(scope="module")
def real(shared, tmp_path_factory):
    """v1.3 has the vocabulary and the codes of v1.2."""
    return Encoder(as_v13(shared / "fev-4b", tmp_path_factory.mktemp("real")))


@pytest.fixture(scope="module")
def encode(real):
    """As a server with default flags does it."""
    encoder = PromptEncoder(real.model, ModelSettings(model_dir=real.model.weights_dir))
    return lambda request: encoder.encode(validate_request(request), 0, 32768)


@pytest.fixture(scope="module")
def small(package, tmp_path_factory):
    return Encoder(as_v13(package, tmp_path_factory.mktemp("small")))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_the_publishers_token_ids(case, encode, real):
    prompts = encode(case["request"])
    if case["id"] == "escapes":  # our one departure: callers can't open a chat turn
        theirs = real.tokenizer.decode(case["input_ids"][0], skip_special_tokens=False)
        escaped = theirs.replace("Any <|im_start|>", "Any \uff1c|im_start|\uff1e")
        assert prompts[0].token_ids == real.tokenizer.encode(escaped).ids != case["input_ids"][0]
        return
    assert [prompt.token_ids for prompt in prompts] == case["input_ids"]
    assert [prompt.positions for prompt in prompts] == [[marker] for marker in case["markers"]]


def test_255_options_end_as_the_publishers_do(encode):
    criteria = {f"option_{n}": f"description {n}" for n in range(255)}
    (prompt,) = encode({"state": "Pick a letter.", "questions": {"q": {"type": "choice", "criteria": criteria}}})
    assert prompt.positions == [3410]
    assert prompt.token_ids[-14:] == [78382, 25, 2904, 62, 17, 20, 19, 25, 3874, 220, 17, 20, 19, 248062]


@given(strategies.requests)
def test_a_prompt_has_one_separator_and_ends_with_its_only_marker(small, request_):
    for each in one_question_each(request_ | {"state": [SEPARATOR, request_["state"]]}):
        prompt = small(each)
        counts = [prompt.token_ids.count(small.tokenizer.token_to_id(token)) for token in (SEPARATOR, MARKER)]
        assert counts == [1, 1] and prompt.positions == [len(prompt.token_ids) - 1]


def test_no_caller_can_overflow_a_steps_slots(real):
    texts = ["\n", " ", ":", "s", "\n\n"]
    lengths = [
        len(
            real(
                {"state": state, "questions": {"q": {"type": "choice", "instructions": a, "criteria": {b: None}}}}
            ).token_ids
        )
        for state in ["", *texts]
        for a in texts
        for b in texts
    ]
    assert min(lengths) > real.model.prompt_format.shortest_prompt


def test_the_attention_check_has_tokens_after_its_read(small):
    samples = Samples(small.builder)
    subject = samples.subject()
    changed = samples.with_other_ending(subject)
    read = subject.positions[0] + 1
    assert changed.token_ids[:read] == subject.token_ids[:read] and changed.token_ids != subject.token_ids


def test_int8_is_judged_on_prompts_that_callers_can_send(small):
    assert [len(probe.positions) for probe in Samples(small.builder).probes()] == [1] * 12


def test_its_prompt_digest_is_its_own(small, package):
    """If this fails, the prompt has changed, and users' unfinished `batch` runs won't resume."""
    fev = describe_decider(package / "checkpoint", "fev")
    assert prompt_digest(small.model, ()) == "1977815a1956e81b" != prompt_digest(fev, ())


def test_joint_mode_is_refused(small):
    assert load_model(ModelSettings(model_dir=small.model.weights_dir, question_mode="separate"))
    with pytest.raises(StartupError, match="--question-mode=joint would give wrong answers"):
        load_model(ModelSettings(model_dir=small.model.weights_dir, question_mode="joint"))


def test_another_separator_is_refused(package, tmp_path):
    folder = as_v13(package, tmp_path)
    shutil.copyfile(package / "checkpoint/tokenizer.json", folder / "tokenizer.json")
    with pytest.raises(StartupError, match=r"tokenizer\.json lacks the token <\|fim_middle"):
        builder_for(describe_decider(folder, "v1.3"))
    edit_json(folder / "joint_config.json", separator="<|fim_pad|>")
    with pytest.raises(StartupError, match=r"the separator <\|fim_pad"):
        describe_decider(folder, "v1.3")


def test_from_the_hub_without_the_locate_head(package, tmp_path):
    folder, hub_id = as_v13(package, tmp_path), "perplexity-ai/pplx-decider-flash-v1.3"
    (folder / "locate-span").mkdir()
    unneeded = {f"locate-span/{name}" for name in ("adapter.safetensors", "head.safetensors", "locate_config.json")}
    for name in unneeded:
        (folder / name).write_text("{}")
    write_release_manifest(folder)
    with Hub(folder, hub_id, tmp_path / "home") as hub:
        assert hub.load().startswith(f"{hub_id} ")
    assert hub.tree.keys() - hub.fetched == unneeded
