"""An ordinary chat model, against transformers. Downloads SmolLM2-135M-Instruct (270 MB)."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import given
from transformers import AutoModelForCausalLM, AutoTokenizer

from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.locate import HUB_FILES, load_model
from fev4b_vllm.prompt import prompter_for
from fev4b_vllm.schema import validate_request
from fev4b_vllm.settings import ModelSettings
from tests.support import strategies
from tests.support.package import edit_json
from tests.support.parity import probabilities, random_requests
from tests.support.server import PATIENT, REAL, Server

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(HUB_ID, allow_patterns=HUB_FILES))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def prompter(folder):
    return prompter_for(load_model(ModelSettings(model_dir=folder)))


def next_token_probabilities(model, tokenizer, request):
    """A forward pass for each question, over the conversation so far, read at its last token."""

    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    capitals = [chr(code) for code in range(65, 91)]
    pairs = [a + b for a in capitals for b in capitals] + [a + b.lower() for a in capitals for b in capitals]
    codes = [code for code in capitals + pairs if len(encode(f" {code}")) == 1]
    state = request["state"] if isinstance(request["state"], str) else json.dumps(request["state"])
    chat, ids, seen, result = [], [], "", []
    for question in request["questions"].values():
        turn = "" if chat else f'Text:\n"{state}"\n\n'
        turn += f"Question: {question.get('instructions', 'Choose the best matching option.')}\n"
        criteria = question["criteria"]
        if question["type"] == "noul":
            turn += f"Options:\n- yes{': ' + criteria['true'] if criteria else ''}\n- no"
            cue, blank, answers = 'The best option is "', '..."', ["no", "yes"]
        else:
            if question["type"] == "choice":
                criteria = [f"{name}: {text}" if text else name for name, text in criteria.items()]
            turn += "".join(f"{code}. {text}\n" for code, text in zip(codes, criteria, strict=False))
            turn += "Answer with the letter of the best option."
            cue, blank, answers = "Answer:", " ...", [f" {code}" for code in codes[: len(criteria)]]
        chat.append({"role": "user", "content": turn})
        text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) + cue
        ids, seen = ids + encode(text.removeprefix(seen)), text
        with torch.inference_mode():
            logprobs = model(torch.tensor([ids]), logits_to_keep=1).logits[0, -1].log_softmax(-1)
        options = logprobs[[encode(answer)[0] for answer in answers]].exp()
        result.append((options / options.sum()).tolist())
        chat.append({"role": "assistant", "content": cue + blank})
    return result


def test_probabilities_equal_transformers_in_fp32(folder, tokenizer):
    wide = {"state": "", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))}}}
    requests = [*random_requests(8), wide]
    with Server(REAL, "--model", HUB_ID, "--dtype", "float32", *PATIENT) as server:
        responses = server.decide_at_once(requests)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    worst = max(
        abs(p - q)
        for request, response in zip(requests, responses, strict=True)
        for ours, theirs in zip(
            probabilities(response), next_token_probabilities(model, tokenizer, request), strict=True
        )
        for p, q in zip(ours, theirs, strict=True)
    )
    print(f"largest difference: {worst:.2g}")
    assert worst < 1e-3
    assert responses[0]["model"] == HUB_ID


@given(strategies.requests)
def test_callers_cannot_open_or_close_a_turn(prompter, tokenizer, request_):
    request = validate_request(request_)
    prompt = prompter.compile(request.state, list(request.questions.values()))
    turns = 2 * len(request.questions)
    counts = [prompt.token_ids.count(tokenizer.convert_tokens_to_ids(f"<|{name}|>")) for name in ("im_start", "im_end")]
    assert counts == [turns + 1, turns]
    assert len(prompt.positions) == len(request.questions)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokenizer_config.json", {"chat_template": None}, "has no chat template"),
        ("tokenizer_config.json", {"chat_template": "{{ raise_exception('no') }}"}, "fails: no"),
        ("tokenizer_config.json", {"chat_template": "{{ messages[-1].content }}"}, "drops earlier replies"),
        ("config.json", {"architectures": ["BertModel"]}, "describes a BertModel"),
    ],
)
def test_unusable_chat_models(folder, tmp_path, name, change, message):
    for path in folder.iterdir():
        shutil.copyfile(path, tmp_path / path.name) if path.name == name else (tmp_path / path.name).symlink_to(path)
    edit_json(tmp_path / name, **change)
    with pytest.raises(StartupError, match=message):
        prompter_for(load_model(ModelSettings(model_dir=tmp_path)))
