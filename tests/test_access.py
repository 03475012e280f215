"""Keys, Host headers, and what logs and metrics hold."""

import re
import subprocess

import pytest
from fastapi.datastructures import Headers

from fev4b_vllm.errors import StartupError
from fev4b_vllm.http.access import access_for
from fev4b_vllm.http.keys import Keys
from fev4b_vllm.settings import HttpSettings
from tests.support.server import FAKE, ROOT, Server, noul_request, post_bytes, read_response

KEY = "sk-CANARY-key"


@pytest.fixture(scope="module")
def keyed(package):
    with Server(FAKE, "--model-dir", package, env={"FEV_API_KEY": f"{KEY}\r"}) as server:  # as from a CRLF file
        yield server


def raw(server, line, headers="Host: localhost\r\n"):
    return read_response(server.connect(f"{line} HTTP/1.1\r\n{headers}\r\n".encode()))


@pytest.mark.parametrize("method", ["GET", "POST", "OPTIONS", "DELETE"])
def test_every_other_route_needs_the_key(keyed, method):
    paths = [
        "/v1/systemone",
        "/v1/decisions",
        "/v1/models",
        "/metrics",
        "/openapi.json",
        "/v1/tokenize",
        "/playground/",
        "/playground/__init__.py",
        "/playground/../metrics",
        "/nothing",
        "//metrics",
        "/health/",
    ]
    paths += ["/health/../metrics", "/%6detrics", "/metrics?/health", "http://localhost/metrics"]
    for path in paths + ([] if method == "GET" else ["/health", "/ready", "/", "/playground/main.js"]):
        for host in ("localhost", "localhost/health?", "localhost/ready#"):
            response = raw(keyed, f"{method} {path}", f"Host: {host}\r\n")
            assert response.status_code == 401, (path, host)
            assert response.json()["detail"]["error_type"] == "authentication_error"


def test_the_probes_need_no_key(keyed):
    assert [raw(keyed, f"GET {path}").status_code for path in ("/health", "/ready")] == [200, 200]


def test_the_playground_needs_no_key_and_holds_no_data(keyed, app):
    for path in ("/", "/playground/main.js", "/playground/style.css"):
        page = raw(keyed, f"GET {path}")
        assert (page.status_code, page.content) == (200, app.http.get(path).content)
        assert "fev-4b" not in page.text
        policy = page.headers["content-security-policy"]
        assert policy.startswith("default-src 'none';") and not re.search(r"unsafe|\*|:", policy)


def test_no_playground(start_app):
    server = start_app("--no-playground", env={"FEV_API_KEY": KEY})
    for path in ("/", "/playground/main.js"):
        assert (raw(server, f"GET {path}").status_code, server.http.get(path).status_code) == (401, 404)


def test_only_the_exact_key_opens(keyed):
    def status(value):
        return raw(keyed, "GET /v1/models", f"Host: fev.example\r\nAuthorization: {value}\r\n").status_code

    assert [status(f"Bearer {KEY}"), status(f"bearer {KEY}")] == [200, 200]
    wrong = ["", "Bearer", KEY, f"Basic {KEY}", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Bearer ключ"]
    assert [status(value) for value in wrong] == [401] * len(wrong)


def test_the_key_is_checked_before_the_body_is_read(keyed):
    assert read_response(keyed.connect(post_bytes(b"", length=1000))).status_code == 401


def test_the_engine_does_not_get_the_key(keyed):
    assert "FEV_API_KEY" not in keyed.children[0].environ()


def test_a_foreign_host_header(start_app):
    server = start_app("--allowed-host", "Fev.example")
    for host in ("localhost:80", "127.0.0.1:8000", "[::1]:8000", "[::1]", "fev.example:443"):
        assert raw(server, "GET /v1/models", f"Host: {host}\r\n").status_code == 200, host
    for host in ("other.example", "localhost.other.example", "127.0.0.1.other.example"):
        response = raw(server, "GET /v1/models", f"Host: {host}\r\n")
        assert response.status_code == 403 and "--allowed-host" in response.text


def preflight(server, origin):
    asked = "Access-Control-Request-Method: POST\r\nAccess-Control-Request-Headers: authorization,content-type\r\n"
    return raw(server, "OPTIONS /v1/systemone", f"Host: localhost\r\nOrigin: {origin}\r\n{asked}")


def test_no_site_may_call_by_default(app):
    origin = "http://localhost:3000"
    for response in (preflight(app, origin), app.post(noul_request(), headers={"origin": origin})):
        assert "access-control-allow-origin" not in response.headers


def test_allowed_origins(start_app):
    flags = ("--allowed-origin", "https://App.example:443/", "--allowed-origin", "http://localhost:3000")
    server = start_app(*flags, env={"FEV_API_KEY": KEY})
    for origin in ("https://app.example", "http://localhost:3000"):
        asked = preflight(server, origin)
        assert asked.headers["access-control-allow-headers"] == "authorization,content-type"
        answered = server.post(noul_request(), headers={"origin": origin})
        keyless = server.post(noul_request(), headers={"origin": origin, "authorization": ""})
        assert [each.status_code for each in (asked, answered, keyless)] == [200, 200, 401]
        for response in (asked, answered, keyless):
            assert response.headers["access-control-allow-origin"] == origin
            assert response.headers["x-typesafe-request-id"]
        exposed = answered.headers["access-control-expose-headers"].split(", ")
        assert {"retry-after-ms", "x-request-id", "server-timing"} <= {*exposed}

    for origin in ("https://app.example.other.example", "http://app.example", "http://localhost:3001", "null"):
        refused = preflight(server, origin)
        assert refused.status_code == 403 and "--allowed-origin" in refused.json()["detail"]["message"]
        for response in (refused, server.post(noul_request(), headers={"origin": origin})):
            assert "access-control-allow-origin" not in response.headers


def test_any_origin(start_app):
    server = start_app("--allowed-origin", "*")
    assert preflight(server, "https://any.example").headers["access-control-allow-origin"] == "*"


def test_beyond_loopback_needs_a_key_or_no_auth():
    command = [*FAKE, "--model-dir", "/no/such/model", "--host", "0.0.0.0", "--port", "0"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 2 and "Set FEV_API_KEY or --api-key-file, or pass --no-auth" in result.stderr

    access = access_for(HttpSettings(host="0.0.0.0", no_auth=True), "0.0.0.0")
    assert access.check("GET", "/v1/models", Headers({"host": "fev.example"})) is None


@pytest.mark.parametrize("key", ["", " ", "two words"])
def test_an_unusable_key_stops_start_up(key):
    with pytest.raises(StartupError, match="FEV_API_KEY"):
        Keys(key, None)


def test_no_text_and_no_key_in_logs_or_metrics(start_fake, engine):
    server = start_fake("--max-queued-requests", 1, env={"FEV_API_KEY": KEY})
    request = {"state": "CANARY", "questions": {"CANARY": {"type": "choice", "criteria": {"CANARY": "CANARY"}}}}
    json_type = {"content-type": "application/json"}
    responses = [
        server.post(request, params={"CANARY": 1}, headers={"x-typesafe-request-id": "CANARY", "user-agent": "CANARY"}),
        server.post(request, headers={"content-encoding": "zstd"}),
        raw(server, "CANARY /CANARY"),
        server.post(request, headers={"authorization": "Bearer CANARY"}),
        server.http.get("/CANARY"),
        server.http.put("/v1/systemone", json=request),
        raw(server, "POST /v1/systemone", f"Authorization: Bearer {KEY}\r\nHost: CANARY\r\n"),
        server.post(noul_request("CANARY" * 200_000)),
        server.post(request, headers={"content-type": "text/CANARY"}),
        server.http.post("/v1/systemone", content=b"CANARY", headers=json_type),
        server.post(request | {"CANARY": 1}),
        server.post(request | {"model": "CANARY"}),
        server.post(noul_request("CANARY" * 5000)),
        server.http.post("/v1/decisions", json={"input": "CANARY", "questions": [{"type": "CANARY"}]}),
    ]
    engine.hold()
    held = server.begin(request)
    server.wait_accepted(1)
    responses.append(server.post(request))
    held.close()
    server.wait_accepted(0)
    engine.release()
    for fault in ("nan", "raise"):
        engine.fault(fault)
        responses.append(server.post(request))
    metrics = server.http.get("/metrics").text
    engine.fault("crash")
    responses.append(server.post(request))
    server.process.wait(10)

    statuses = [response.status_code for response in responses]
    assert statuses == [200, 400, 400, 401, 404, 405, 411, 413, 415, 422, 422, 422, 422, 400, 429, 500, 500, 500]
    assert "RuntimeError" in server.log
    assert "CANARY" not in server.log + metrics
    for response in responses:
        line = rf"id={response.headers['x-typesafe-request-id']} route=\S+ status={response.status_code}"
        assert len(re.findall(line, server.log)) == 1


def test_metrics_and_the_log_line(start_app):
    server = start_app()
    tokens = server.decide(noul_request())["usage"]["input_tokens"]
    server.post({})
    assert server.metric("fev_input_tokens_total") == tokens
    for status in (200, 422):
        assert server.metric(f'fev_requests_total{{route="/v1/systemone",status="{status}"}}') == 1
    for stage in ("tokenize", "queue", "inference"):
        assert server.metric(f'fev_stage_seconds_count{{stage="{stage}"}}') == 1
    line = rf"status=200 tokens={tokens} ms=\S+ tokenize_ms=\S+ queue_ms=\S+ inference_ms=\S+\n"
    assert re.search(line, server.log)
