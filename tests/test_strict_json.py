import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm.api.strict_json import loads
from fev4b_vllm.errors import InvalidRequest
from tests.support.strategies import json_values


@given(json_values, st.booleans(), st.sampled_from(["utf-8", "utf-8-sig"]))
def test_valid_json_round_trips(value, escaped, encoding):
    assert repr(loads(json.dumps(value, ensure_ascii=escaped).encode(encoding))) == repr(value)


@given(st.binary() | st.text('{}[]",:\\ud80e1.-NaIfinty ').map(str.encode))
def test_any_bytes_give_a_value_that_can_be_written_or_a_refusal(document):
    with contextlib.suppress(InvalidRequest):
        value = loads(document)
        assert json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode()) == value


@pytest.mark.parametrize(
    ("document", "kind", "path"),
    [
        (b'{"a": [{"b": 1, "c": 2, "b": 3}]}', "duplicate_key", ["a", 0, "b"]),
        (b'{"a": NaN}', "finite_number", ["a"]),
        (b"[-Infinity]", "finite_number", [0]),
        (b"[1e999]", "finite_number", [0]),
        (b"9" * 5000, "finite_number", []),
        (rb'{"a": "\ud800"}', "string_unicode", ["a"]),
        (rb'{"\udc00": 1, "\udc00": 2}', "string_unicode", []),
        (rb'{"\ud83d": 1, "\ude00": 2}', "string_unicode", []),
        (b'"\xed\xa0\x80"', "json_invalid", []),
        ("[]".encode("utf-16"), "json_invalid", []),
        (b"", "json_invalid", []),
        (b"[" * 100_000, "json_too_deep", []),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_refusals_name_the_cause_and_the_place(document, kind, path):
    with pytest.raises(InvalidRequest) as refusal:
        loads(document)
    assert [(problem["type"], problem["loc"]) for problem in refusal.value.problems] == [(kind, ["body", *path])]
