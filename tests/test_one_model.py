"""GET /v1/models/NAME, through the real `openai` client."""

import openai
import pytest

from tests.support.app import App
from tests.support.overlays import overlay_flags
from tests.test_openai import client_of
from tests.test_overlays import NAMES, cards


@pytest.fixture(scope="module")
def server(package, overlays):
    with App("--model-dir", package, *overlay_flags(overlays)) as server:
        yield server


@pytest.mark.parametrize("name", [*NAMES, "murabcd/fev-4b", "auto", "jev-latest"])
def test_each_name_gives_the_model_that_would_answer(server, name):
    own_name = name if name in NAMES else "fev-4b"
    with client_of(server) as client:
        listed = {model.id: model.to_dict() for model in client.models.list()}
        assert client.models.retrieve(name).to_dict() == listed[own_name] | cards(server)[own_name]
    assert server.http.get(f"/v1/models/{name}").json()["id"] == own_name  # with its slash not escaped


@pytest.mark.parametrize("name", ["SECRET", "SECRET/models", "fev-4b/", "SECRET\né"])
def test_an_unknown_name_is_refused_and_reaches_neither_metrics_nor_log(server, name):
    counter = 'fev_requests_total{route="/v1/models",status="404"}'
    before = server.metric(counter)
    with client_of(server) as client, pytest.raises(openai.NotFoundError, match="Use one of: fev-4b") as refusal:
        client.models.retrieve(name)
    assert refusal.value.code == "model_not_found"
    assert server.metric(counter) == before + 1
    assert "SECRET" not in server.http.get("/metrics").text + server.log


def test_it_needs_the_key_and_the_right_base_url(start_app):
    server = start_app(env={"FEV_API_KEY": "right"})
    with client_of(server, "wrong") as client:
        for name in ("fev-4b", "unknown", "health"):
            with pytest.raises(openai.AuthenticationError) as refusal:
                client.models.retrieve(name)
            assert refusal.value.code == "authentication_error"
    with client_of(server, "right") as client:
        assert client.models.retrieve("fev-4b").id == "fev-4b"
        with pytest.raises(openai.NotFoundError, match="base URL is off"):
            client.with_options(base_url=server.url).models.retrieve("fev-4b")
    assert server.http.delete("/v1/models/fev-4b").status_code == 405
