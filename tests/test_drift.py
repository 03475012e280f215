"""The histogram of the top probability."""

import math
from collections import defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fev4b_vllm.http.drift import TopProbabilities
from tests.support.overlays import overlay_flags

QUESTIONS = {
    "SECRET noul": {"type": "noul"},
    "SECRET choice": {"type": "choice", "criteria": dict.fromkeys(["SECRET a", "SECRET b", "SECRET c"])},
    "SECRET score": {"type": "score", "criteria": ["SECRET low", "SECRET high"]},
}


def test_it_counts_each_answer_by_model_and_type(start_app, overlays):
    server, tops = start_app(*overlay_flags(overlays)), defaultdict(list)
    for length in range(1, 13):
        for model in ("auto", next(iter(overlays))):
            response = server.decide({"model": model, "state": "SECRET " * length, "questions": QUESTIONS})
            for answer in response["answers"].values():
                options = [answer["noul"], 1 - answer["noul"]] if "noul" in answer else answer["probabilities"].values()
                tops[response["model"], answer["type"]].append(max(options))
    openai = {"input": "SECRET", "questions": [{"type": "predicate", "instructions": "SECRET"}]}
    probability = server.http.post("/v1/decisions", json=openai).json()["answers"][0]["probability"]
    tops["fev-4b", "noul"].append(max(probability, 1 - probability))
    assert server.post({"state": "~" * 20_000, "questions": QUESTIONS}).status_code == 422

    text = server.http.get("/metrics").text
    assert "SECRET" not in text
    (family,) = (each for each in text_string_to_metric_families(text) if each.name == "fev_top_probability")
    assert {(sample.labels["model"], sample.labels["type"]) for sample in family.samples} == set(tops)
    for sample in family.samples:
        values, bound = tops[sample.labels["model"], sample.labels["type"]], float(sample.labels.get("le", math.inf))
        expected = sum(values) if sample.name.endswith("_sum") else sum(value <= bound for value in values)
        assert sample.value == pytest.approx(expected), sample


def test_a_bucket_includes_its_bound_and_certainty_has_a_bucket():
    histogram = TopProbabilities()
    histogram.observe("fev-4b", [{"type": "noul", "noul": probability} for probability in (0.5, 0.0, 1.0)])
    (family,) = histogram.collect()
    buckets = {sample.labels.get("le"): sample.value for sample in family.samples}
    assert [buckets[bound] for bound in ("0.4", "0.5", "0.99", "+Inf")] == [0, 1, 1, 3]
