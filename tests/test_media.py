"""Pictures, sound, video and files are refused in every SDK's spelling. Records about them are answered."""

import base64
import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm import Fev4B
from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import InvalidRequest
from tests.support.server import noul_request

URL = "https://shop.example/SECRET.png"
DATA = "SECRET=="  # with no file's signature, so that only the spelling can give it away
TEXT = {"type": "text", "text": "Is it broken?"}
PREDICATE = {"type": "predicate", "instructions": "urgent?"}


def encoded(signature, encode=base64.b64encode):
    return encode(signature + random.Random(0).randbytes(90)).decode()


PARTS = {
    "OpenAI": [
        {"type": "image_url", "image_url": {"url": URL}},
        {"type": "input_image", "image_url": URL, "detail": "auto"},
        {"type": "input_image", "file_id": "SECRET"},
        {"type": "input_audio", "input_audio": {"data": DATA, "format": "wav"}},
        {"type": "input_audio", "audio_url": URL},
        {"type": "input_file", "filename": "a.pdf", "file_data": DATA},
        {"type": "input_file", "file_url": URL},
        {"type": "input_video_reference", "video_id": "SECRET"},
        {"type": "file", "file": {"filename": "a.pdf", "file_data": DATA}},
        {"type": "file", "file": {"file_id": "SECRET"}},
        {"type": "image_file", "image_file": {"file_id": "SECRET"}},
        {"type": "computer_screenshot", "image_url": URL},
        {"type": "image_generation_call", "id": "1", "result": encoded(b"\x89PNG\r\n\x1a\n")},
    ],
    "vLLM": [
        {"type": "video_url", "video_url": {"url": URL}},
        {"type": "audio_url", "audio_url": {"url": URL}},
        {"type": "image_embeds", "image_embeds": DATA},
        {"type": "video", "video": URL},
        {"type": "video", "video": URL, "fps": 1},
        {"type": "image", "image": "file:///my pictures/SECRET.png", "max_pixels": 100},
        {"image_url": {"url": URL}},
        {"input_audio": {"data": DATA, "format": "wav"}, "uuid": "1"},
    ],
    "Anthropic": [
        {"type": "image", "source": {"type": "base64", "data": DATA}},
        {"type": "image", "source": {"type": "url", "url": URL}},
        {"type": "document", "title": "Invoice", "source": {"type": "file", "file_id": "SECRET"}},
        {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": DATA}},
        {"type": "container_upload", "file_id": "SECRET"},
    ],
    "Vercel": [
        {"type": "image", "image": URL},
        {"type": "image", "image": {"type": "Buffer", "data": [137, 80]}, "mediaType": "image/png"},
        {"type": "file", "data": DATA, "mediaType": "text/csv", "filename": "a.csv"},
        {"type": "file", "data": {"0": 37, "1": 80}, "mediaType": "application/pdf"},
        {"type": "file", "url": URL, "mediaType": "image/png", "filename": "a.png"},
        {"type": "media", "data": DATA, "mediaType": "image/png"},
        {"type": "image-data", "data": DATA, "mediaType": "image/png"},
        {"type": "file-url", "url": URL},
        {"type": "image-file-id", "fileId": {"openai": "SECRET"}},
    ],
    "MCP": [
        {"type": "image", "data": DATA, "mimeType": "image/png", "annotations": None},
        {"type": "audio", "data": DATA, "mime_type": "audio/wav"},
        {"type": "resource", "resource": {"uri": "file:///a.bin", "blob": DATA}},
    ],
    "Gemini": [
        {"text": None, "file_data": None, "inline_data": {"data": DATA, "mime_type": "text/plain"}},
        {"inlineData": {"data": DATA, "mimeType": "video/mp4"}},
        {"file_data": {"file_uri": URL}},
        {"fileData": {"fileUri": URL, "mimeType": "audio/mp3"}},
        {"type": "video", "uri": URL, "mime_type": "video/mp4"},
    ],
    "Ollama": [{"role": "user", "content": "Is it broken?", "images": [DATA]}, {"role": "user", "images": [DATA]}],
    "Bedrock": [
        {"image": {"format": "png", "source": {"bytes": DATA}}},
        {"document": {"name": "a", "source": {"bytes": DATA}}},
        {"video": {"format": "mp4", "source": {"s3Location": {"uri": "s3://SECRET"}}}},
    ],
    "LangChain": [
        {"type": "image", "id": "lc_1", "url": URL},
        {"type": "audio", "base64": DATA, "mime_type": "audio/wav"},
        {"type": "file", "file_id": "SECRET"},
        {"type": "text-plain", "base64": DATA, "mime_type": "text/plain", "title": "Notes"},
        {"type": "image", "source_type": "url", "url": URL},
        {"type": "file", "source_type": "id", "id": "SECRET"},
        {"type": "file", "source_type": "base64", "data": DATA, "mime_type": "application/pdf", "filename": "a.pdf"},
    ],
    "Pydantic AI": [
        {"kind": "binary", "data": DATA, "media_type": "text/csv", "identifier": "a9993e"},
        *({"kind": f"{medium}-url", "url": URL} for medium in ("image", "audio", "video", "document")),
        {"kind": "uploaded-file", "file_id": "SECRET", "provider_name": "openai"},
    ],
    "no SDK": [
        f"data:image/png;base64,{DATA}",
        f" data:image/png;base64,{DATA} ",
        f"data:text/csv;base64,{encoded(b'')}",
        "\n" + json.dumps([{"type": "image_url", "image_url": URL}]),
        {"type": "image", "source": {"url": URL}},
        f"data:audio/ogg; codecs=opus;base64,{DATA}",
        {"type": "input_image", "image_url": "data:image/svg+xml,<svg id='SECRET'/>"},
        {"type": "image", "image": "/pictures/SECRET at noon.png"},
        {"type": "audio", "data": f"{encoded(b'')} {DATA}", "mimeType": "audio/wav"},
        {"type": "file", "filename": "a.bin", "data": DATA},
        {"ticket": 7, "scan": f"data:application/pdf;name=a.pdf;base64,{DATA}"},
        encoded(b"\xff\xd8\xff\xe0", base64.urlsafe_b64encode),
        {"attachments": [{"Name": "a.pdf", "Content": encoded(b"%PDF-1.7", base64.encodebytes)}]},
        *map(encoded, (b"GIF89a", b"RIFF\x24\0\0\0WAVE", b"ID3\x04\0", b"OggS\0", b"fLaC\0", b"PK\3\4\x14\0")),
        *map(encoded, (b"\0\0\0\x20ftypisom", b"\x1a\x45\xdf\xa3\x01", b"II*\0\x08", b"MM\0*\0")),
    ],
}

RECORDS = [
    [TEXT, {"type": "product", "name": "Mug", "image_url": URL, "images": [URL]}],
    {"image_url": URL},
    {"type": "document", "id": "d1", "data": "The contract ends in May."},
    {"type": "document", "data": "Hello, plain text", "mime_type": "text/plain"},
    {"type": "audio", "audio": "no sound on calls", "id": 7},
    {"kind": "video_url", "data": "this field is invalid"},
    {"type": "image", "title": "The logo is blurry", "source": {"url": URL}},
    {"changes": {"image_url": {"old": None, "new": URL}}},
    " " * 30,
    {"type": "image", "source": URL},
    {"type": "image", "source": {"name": "Reuters", "url": URL}, "caption": "A flood"},
    {"type": "image_url", "label": "Avatar"},
    {"type": "input_file", "name": "resume", "required": True},
    {"type": "image", "url": URL, "alt": "A mug", "width": 640},
    {"type": "image", "image": "nginx:1.27", "replicas": 3},
    {"type": "image", "mimeType": "image/png", "data": {"width": 640}},
    {"post": "Look!", "media": [{"type": "image", "url": URL}, {"type": "video", "url": URL}]},
    {"type": "video", "title": "Unboxing", "url": URL, "duration": 61},
    {"type": "audio", "codec": "aac", "channels": 2},
    [{"type": "file", "name": "a.py", "size": 12, "url": URL}, {"type": "dir", "name": "src"}],
    [{"type": "file", "path": "/etc/hosts"}, {"type": "file", "file": "a.txt"}, {"type": "file", "id": "17"}],
    [{"type": "file", "filename": "a.pdf", "url": URL, "mime_type": "application/pdf"}],
    {"type": "file", "file": {"name": "a.pdf", "size": 12}},
    {"event": "download", "target": {"type": "file", "file_id": "17"}},
    {"kind": "drive#file", "name": "a.png", "mimeType": "image/png", "webViewLink": URL},
    {"type": "document", "id": "17", "data": {"title": "Lease"}},
    {"type": "document", "source_type": "url", "url": URL, "text": "The lease ends in May."},
    {"type": "document", "source": {"type": "file", "path": "a.md"}, "text": "The lease ends in May."},
    {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "The lease ends in May."}},
    {"type": "resource", "resource": {"uri": "file:///a.txt", "mimeType": "text/plain", "text": "Hello"}},
    {"type": "resource_link", "uri": "file:///a.png", "name": "a.png", "mimeType": "image/png"},
    {"type": "order.created", "mime_type": "application/json", "data": '{"order": 17, "status": "created"}'},
    {"role": "user", "content": "Hello", "images": []},
    {"role": "user", "content": "Hello", "images": None},
    {"role": "user", "name": "Ann", "images": [URL]},
    {"role": "seller", "content": "A mug", "images": [URL]},
    {"text": "Hello", "inline_data": None, "file_data": None},
    {"format": "csv", "source": {"bytes": 2048}},
    {"name": "flow", "source": {"ip": "192.0.2.1", "bytes": "2048"}},
    {"type": ["image"], "kind": {}, "data": 1, "source": [], "mimeType": 2},
    {"sha512": encoded(b""), "blocked": "data:text/html;base64,PGI+"},
    'The logo is broken: <img src="data:image/png;base64,AAAA">',
    "data:image/png;base64,AAAA is all that I see",
    'Why is {"type": "image_url", "image_url": {"url": "a.png"}} refused?',
    "[URGENT] my order is late, and {nobody} answers",
    "[" * 100_000,
    "[" * 100 + "]" * 100,
]


def places(part):
    parts = [TEXT, part]
    return [
        part,
        [part],
        {"message": parts},
        {"messages": [{"role": "user", "content": [part]}]},
        {"contents": [{"role": "user", "parts": parts}]},
        [{"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": parts}]}],
        [{"role": "tool", "content": json.dumps({"content": parts})}],
        json.dumps(parts, indent=2),
    ]


@pytest.mark.parametrize("sdk", PARTS)
def test_each_spelling_is_refused_wherever_it_is(sdk):
    for part in PARTS[sdk]:
        for state in places(part):
            with pytest.raises(InvalidRequest, match="no images, sound, video or files") as refusal:
                pytest.fail(f"answered: {validate_request(noul_request(state)).state}")
            assert "SECRET" not in str(refusal.value)


def test_records_are_answered_wherever_they_are():
    for record in RECORDS:
        for state in places(record):
            assert validate_request(noul_request(state)).state == state


def test_the_error_says_where(app):
    sound = PARTS["MCP"][1]
    questions = {
        "a": {"type": "noul", "instructions": sound},
        "b": {"type": "choice", "criteria": {"x": [sound]}},
    }
    response = app.post({"state": {"messages": [{"content": [TEXT, sound]}]}, "questions": questions})
    assert response.status_code == 422
    assert [(each["type"], each["loc"][1:], each["msg"].split("Remove ")[1]) for each in response.json()["detail"]] == [
        ("image_unsupported", ["state"], "the one at messages.0.content.1"),
        ("image_unsupported", ["questions", "a", "instructions"], "this one"),
        ("image_unsupported", ["questions", "b", "criteria", "x"], "the one at 0"),
    ]


def test_every_way_in_on_the_openai_route(app):
    for part in (parts[0] for parts in PARTS.values()):
        text = json.dumps([part])
        for body in (
            {"input": [{"role": "user", "content": [part]}]},
            {"input": [{"role": "user", "content": [{"type": "input_json", "data": [part]}]}]},
            {"input": text},
            {"input": [{"type": "function_call_output", "call_id": "1", "output": text}]},
            {"input": [{"type": "function_call", "call_id": "1", "name": "look", "arguments": text}]},
            {"questions": [PREDICATE | {"instructions": text}]},
            {"questions": [PREDICATE | {"type": "choice", "choices": [{"value": "a", "description": text}]}]},
            {"questions": [PREDICATE | {"type": "score", "levels": [{"label": text}, {"label": "b"}]}]},
        ):
            response = app.http.post("/v1/decisions", json={"input": "late", "questions": [PREDICATE]} | body)
            assert response.status_code == 400 and "no images" in response.text, body
            assert "SECRET" not in response.text


def test_texts_that_spell_a_part_only_once_joined_cause_no_server_error(app):
    halves = [{"type": "input_text", "text": half} for half in json.dumps(PARTS["MCP"][0]).split(" ", 1)]
    response = app.http.post("/v1/decisions", json={"input": "", "questions": [PREDICATE | {"instructions": halves}]})
    assert response.status_code == 200


def test_a_key_that_is_no_text_causes_no_server_error(app):
    assert app.post(noul_request(json.dumps({"\ud800": PARTS["MCP"][0]}))).status_code == 422


def test_in_python(package, fake_engine):
    with Fev4B(package) as fev:
        assert fev.decide(noul_request(RECORDS[0]))["answers"]
        with pytest.raises(InvalidRequest, match="no images"):
            fev.decide(noul_request([PARTS["Gemini"][0]]))


_OBJECTS = [part for parts in (*PARTS.values(), RECORDS) for part in parts if isinstance(part, dict)]
_KEYS = st.sampled_from(sorted({key for part in _OBJECTS for key in part}))
_VALUES = st.sampled_from([value for part in _OBJECTS for value in part.values()])


@given(st.sampled_from(_OBJECTS), st.dictionaries(_KEYS, _VALUES, max_size=4))
def test_no_mix_of_spellings_causes_a_server_error(app, part, changes):
    assert app.post(noul_request(part | changes)).status_code in (200, 422)
