"""Top-level fields that can't change an answer, on both routes."""

import pytest

from tests.support.server import noul_request

BODIES = {
    "/v1/systemone": noul_request(),
    "/v1/decisions": {"input": "late", "questions": [{"type": "predicate", "instructions": "urgent?"}]},
}
ANY_VALUE = ("user", "session_id", "trace", "provider", "metadata", "request_id", "keep_alive", "cache_salt")
# For each field, the values that are ignored and then those that are refused.
SOME_VALUES = {
    **dict.fromkeys(("images", "assets", "audio", "videos"), ((None, [], {}), (["SECRET"], "SECRET", 0))),
    "priority": ((None, 0, -5), ()),
    "temperature": ((None, 1, 1.0), (0, 0.7, True, "1")),
    "instructions": ((None, "", [], {}), ("SECRET", " ", ["SECRET"])),
    "chat_template_kwargs": (
        (None, {}, {"enable_thinking": False}),
        ({"enable_thinking": True}, {"enable_thinking": False, "tools": "SECRET"}),
    ),
    "read_kwargs": ((None, {}), ({"attention_layout": "SECRET"},)),
    "joint": ((None, False), (True, 0)),
}


@pytest.mark.parametrize("path", BODIES)
def test_neutral_values_change_nothing(app, path):
    expected = app.http.post(path, json=BODIES[path]).json()
    assert expected["answers"]
    extras = [{name: {"any": 1}} for name in ANY_VALUE]
    extras += [{name: value} for name, (ignored, _) in SOME_VALUES.items() for value in ignored]
    for extra in extras:
        assert app.http.post(path, json=BODIES[path] | extra).json() == expected, extra


@pytest.mark.parametrize(("path", "status"), [("/v1/systemone", 422), ("/v1/decisions", 400)])
def test_other_values_are_refused_by_name(app, path, status):
    for name, (_, refused) in SOME_VALUES.items():
        for value in refused:
            response = app.http.post(path, json=BODIES[path] | {name: value})
            assert response.status_code == status, (name, value)
            assert f'"{name}"' in response.text and "SECRET" not in response.text
