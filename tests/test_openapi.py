import subprocess
import sys
from pathlib import Path


def test_schemathesis_finds_no_server_error_and_no_untruth(fake, tmp_path):
    checks = [
        "not_a_server_error",
        "status_code_conformance",
        "content_type_conformance",
        "response_headers_conformance",
        "response_schema_conformance",
        "negative_data_rejection",
        "positive_data_acceptance",
    ]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{fake.url}/openapi.json"]
    command += [
        "--checks",
        ",".join(checks),
        "--seed",
        "1",
        "--max-examples",
        "60",
        "--phases",
        "examples,coverage,fuzzing",
    ]
    # JSON Schema can't say that the choices' values must differ.
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-path = "/v1/decisions"\n'
        'checks.positive_data_acceptance.expected-statuses = ["200", "400"]\n'
    )
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Tested: 8" in result.stdout


def test_it_lists_the_served_names_and_the_question_limit(start_app):
    description = start_app("--max-questions", 7, "--model-alias", "mine").http.get("/openapi.json").json()
    names = ["fev-4b", "murabcd/fev-4b", "mine", "auto", "jev-latest"]
    for request, limit in (("DecisionRequest", "maxProperties"), ("OpenAIRequest", "maxItems")):
        fields = description["components"]["schemas"][request]["properties"]
        assert (fields["questions"][limit], fields["model"]["enum"]) == (7, [*names, None])
    assert description["paths"]["/v1/models/{name}"]["get"]["parameters"][0]["schema"]["enum"] == names


def test_no_page_loads_scripts_from_other_hosts(app):
    assert [app.http.get(path).status_code for path in ("/docs", "/redoc")] == [404, 404]


def test_the_example_is_accepted(app):
    operation = app.http.get("/openapi.json").json()["paths"]["/v1/systemone"]["post"]
    response = app.decide(operation["requestBody"]["content"]["application/json"]["example"])
    example = operation["responses"]["200"]["content"]["application/json"]["example"]
    assert [answer.keys() for answer in response["answers"].values()] == [
        answer.keys() for answer in example["answers"].values()
    ]
