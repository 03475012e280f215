"""An ordinary chat model, against transformers. Downloads SmolLM2-135M-Instruct (270 MB)."""

import json
import shutil
import statistics
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from hypothesis import given
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Mamba2Config

from fev4b_vllm import Fev4B
from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import StartupError
from fev4b_vllm.model.chat import vllm_architectures
from fev4b_vllm.model.locate import HUB_FILES, load_model
from fev4b_vllm.prompt.builders import builder_for
from fev4b_vllm.prompt.sandbox import chat_template
from fev4b_vllm.settings import ModelSettings
from tests.support import strategies
from tests.support.hub import Hub
from tests.support.package import edit_json, edit_tensors, write_json
from tests.support.parity import FP32_LIMIT, assert_parity, random_requests
from tests.support.server import FAKE, PATIENT, REAL, Server, noul_request

HUB_ID = "HuggingFaceTB/SmolLM2-135M-Instruct"
WIDE = {"state": "7", "questions": {"q": {"type": "choice", "criteria": dict.fromkeys(map(str, range(255)))}}}


@pytest.fixture(scope="module")
def folder():
    return Path(snapshot_download(HUB_ID, allow_patterns=HUB_FILES))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def builder(folder):
    return builder_for(load_model(ModelSettings(model_dir=folder)))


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


def without_bias(model, tokenizer, request):
    """Each probability but a score's, over its geometric mean for three states that say nothing."""
    states = [request["state"], "", "...", "Can you help me with something?"]
    by_state = [next_token_probabilities(model, tokenizer, request | {"state": state}) for state in states]
    result = []
    for question, own, *blanks in zip(request["questions"].values(), *by_state, strict=True):
        if question["type"] != "score":
            own = [p / statistics.geometric_mean(leans) for p, *leans in zip(own, *blanks, strict=True)]
        result.append([weight / sum(own) for weight in own])
    return result


def test_the_prompt_that_callers_are_shown(folder, tokenizer):
    with Server(FAKE, "--model-dir", folder) as server:
        counted = server.http.post("/v1/tokenize", json=noul_request("café")).json()
    turn = {"role": "user", "content": 'Text:\n"café"\n\nQuestion: urgent?\nOptions:\n- yes\n- no'}
    text = tokenizer.apply_chat_template([turn], tokenize=False, add_generation_prompt=True) + 'The best option is "'
    assert counted["prompts"] == [text] and counted["input_tokens"] == len(tokenizer.encode(text))


def test_the_lean_is_computed_once_and_not_counted_as_usage(folder, engine):
    with Server(FAKE, "--model-dir", folder, env={"FAKE_CONTROL": str(engine.folder), "FAKE_SPEED": "2000"}) as server:
        engine.fault("nan")
        assert server.post(noul_request()).status_code == 500
        engine.fault("none")
        first, *others = server.decide_at_once([noul_request()] * 6)
        assert "lean: removed from nouls and choices" in server.log
    tokens = first["usage"]["input_tokens"]
    assert others == [first] * 5
    assert engine.started[1] > 3 * tokens and engine.started[2:] == [tokens] * 5


@pytest.mark.parametrize(
    "requests",
    [random_requests(4), pytest.param([WIDE, *random_requests(1)], marks=pytest.mark.slow)],
    ids=["usual", "wide"],
)
def test_probabilities_equal_transformers_in_fp32(folder, tokenizer, requests):
    with Server(REAL, "--model", HUB_ID, "--dtype", "float32", *PATIENT) as server:
        responses = server.decide_at_once(requests)
        assert server.has_marked_progress(0)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_parity(responses, [without_bias(model, tokenizer, each) for each in requests], FP32_LIMIT)
    assert responses[0]["model"] == HUB_ID


@pytest.fixture
def tiny(folder, tmp_path):
    """A random Llama in one file, with SmolLM2's tokenizer."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=49152, initializer_range=0.1, attention_bias=True, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path / "tiny")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(folder / name, tmp_path / "tiny" / name)
    return tmp_path / "tiny"


@pytest.mark.slow
def test_compiled_and_without_max_position_embeddings(tiny, tokenizer, tmp_path):
    config = json.loads((tiny / "config.json").read_text())
    del config["max_position_embeddings"]
    write_json(tiny / "config.json", config)
    requests = random_requests(4)
    caches = dict.fromkeys(["VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path))  # so that it really compiles
    flags = ("--dtype", "float32", "--no-enforce-eager", "--keep-lean")
    with Server(REAL, "--model-dir", tiny, *flags, *PATIENT, env=caches) as server:
        assert f"compiled, prompts of up to {LlamaConfig().max_position_embeddings} tokens" in server.log
        responses = server.decide_at_once(requests)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    assert_parity(responses, [next_token_probabilities(model, tokenizer, each) for each in requests], FP32_LIMIT)


@pytest.mark.slow
def test_a_model_with_a_recurrent_state_and_no_attention(tiny, tokenizer):
    sizes = {"hidden_size": 128, "num_heads": 4, "n_groups": 1, "state_size": 64, "chunk_size": 64}
    config = Mamba2Config(vocab_size=49152, initializer_range=0.1, num_hidden_layers=2, **sizes)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tiny)
    requests = random_requests(4)
    with Server(REAL, "--model-dir", tiny, "--dtype", "float32", "--keep-lean", *PATIENT) as server:
        responses = server.decide_at_once(requests)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32)
    assert_parity(responses, [next_token_probabilities(model, tokenizer, each) for each in requests], FP32_LIMIT)


@pytest.mark.slow
def test_a_single_file_that_lacks_part_of_a_fused_layer(tiny):
    missing = "model.layers.1.self_attn.k_proj.weight"
    edit_tensors(tiny / "model.safetensors", lambda tensors: {key: tensors[key] for key in tensors if key != missing})
    with pytest.raises(StartupError, match=r"lacks a tensor for model\.layers\.1\.self_attn\.qkv_proj\.weight"):
        Fev4B(tiny)


def test_a_template_renders_as_in_transformers(tokenizer):
    source = (
        "{{ strftime_now('%Y') }} {{ bos_token }}\n{% for message in messages %}\n"
        "  {% if message.role == 'assistant' %}{% generation %}{{ message.content }}{% endgeneration %}\n"
        "  {% else %}{{ message | tojson }}{% continue %}{% endif %}\n{% endfor %}"
    )
    messages = [{"role": "user", "content": "<b>caf\u00e9</b> & co"}, {"role": "assistant", "content": "yes"}]
    expected = tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False)
    assert chat_template(source, tokenizer.bos_token, tokenizer.eos_token).render(messages=messages) == expected


def test_the_architectures_are_those_of_vllms_registry():
    from vllm.model_executor.models.registry import _TEXT_GENERATION_MODELS

    assert vllm_architectures() == _TEXT_GENERATION_MODELS.keys()


@given(strategies.requests)
def test_callers_cannot_open_or_close_a_turn(builder, tokenizer, request_):
    request = validate_request(request_)
    prompt = builder.build(request.state, list(request.questions.values()))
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
        ("config.json", {"architectures": ["HomeMadeForCausalLM"]}, "no layers of its own for HomeMadeForCausalLM"),
    ],
)
def test_unusable_chat_models_are_refused_before_their_weights_are_downloaded(tiny, tmp_path, name, change, message):
    edit_json(tiny / name, **change)
    with pytest.raises(StartupError, match=message):
        builder_for(load_model(ModelSettings(model_dir=tiny)))
    with Hub(tiny, "org/chat", tmp_path) as hub:
        assert message in hub.load()
    assert "model.safetensors" in hub.tree.keys() - hub.fetched
