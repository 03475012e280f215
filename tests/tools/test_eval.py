import json

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn import metrics as sklearn
from sklearn.calibration import calibration_curve

from fev4b_vllm.api.schema import validate_request
from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.labels import labels_of
from fev4b_vllm.tools.metrics import Outcome, automation, summarise
from fev4b_vllm.tools.reader import Row
from tests.support.parity import probabilities
from tests.support.tools import EXAMPLES, QUESTIONS, read_jsonl, tool, write_jsonl


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("kind", "options"), [("noul", 2), ("choice", 2), ("choice", 6), ("score", 4)])
def test_metrics_equal_scikit_learns(kind, options, seed):
    rng = np.random.default_rng(seed)
    given = rng.dirichlet([0.6] * options, 200)
    labels = np.array([rng.choice(options, p=0.7 * row + 0.3 / options) for row in given])
    names = list(map(str, range(options)))
    outcomes = [
        Outcome(kind, str(y), dict(zip(names, p.tolist(), strict=True)), False)
        for y, p in zip(labels, given, strict=True)
    ]
    ours = summarise(outcomes, None)

    answers, sureness = given.argmax(1), given.max(1)
    accuracy, mean_sureness = calibration_curve(answers == labels, sureness, n_bins=10)
    counts = np.histogram(sureness, np.linspace(0, 1, 11))[0]
    assert ours["accuracy"] == sklearn.accuracy_score(labels, answers)
    assert ours["nll"] == pytest.approx(sklearn.log_loss(labels, given))
    assert ours["brier"] == pytest.approx(sklearn.brier_score_loss(labels, given, scale_by_half=kind == "noul"))
    assert ours["ece"] == pytest.approx(np.average(abs(accuracy - mean_sureness), weights=counts[counts > 0]))
    interval = binomtest(int((answers == labels).sum()), 200).proportion_ci(method="wilson")
    assert ours["accuracy_interval"] == pytest.approx(list(interval))
    confusions = np.diag(np.diag(matrix := sklearn.confusion_matrix(labels, answers)))
    for each in ours["confusions"]:
        confusions[int(each["label"]), int(each["answer"])] = each["count"]
    assert (confusions == matrix).all()
    mae = sklearn.mean_absolute_error(labels, given @ np.arange(options))
    assert ours["mae"] == (pytest.approx(mae) if kind == "score" else None)


def outcomes(held_out, *rows):
    return [Outcome("noul", "ab"[not right], p and {"a": p, "b": 1 - p}, held_out) for p, right in rows]


def test_the_threshold_is_chosen_on_one_part_and_reported_on_the_other():
    choosing = outcomes(False, (0.99, 1), (0.95, 0), (0.9, 1), (0.8, 1), (0.7, 1), (0.7, 0), (0.6, 0))
    reporting = outcomes(True, (0.9, 0), (0.8, 1), (0.79, 1), (None, 1))
    found = automation(choosing + reporting, 0.75)
    assert (found["threshold"], found["automated"], found["accuracy"]) == (0.8, 0.5, 0.5)

    unreachable = automation(outcomes(False, (0.9, 0)) + reporting, 0.75)
    assert (unreachable["threshold"], unreachable["automated"], unreachable["accuracy"]) == (None, 0, None)


def label(question, value):
    request = validate_request({"state": "", "questions": {"q": question}})
    return labels_of("file", Row(7, {"labels": {"q": value}}), request).get("q")


STARS = {"type": "score", "criteria": ["1", "2", "3"]}


@pytest.mark.parametrize(
    ("question", "spellings", "meant"),
    [
        (QUESTIONS["refund"], [True, "True", "true", " TRUE", 1, "1", 1.0, "yes"], "true"),
        (QUESTIONS["refund"], [False, "False", 0, "0", "no"], "false"),
        (QUESTIONS["refund"], [None, ""], None),
        (QUESTIONS["topic"], ["billing", "Billing "], "billing"),
        (QUESTIONS["urgency"], [0, "0", 0.0, "can wait", "Can Wait"], "0"),
        ({"type": "choice", "criteria": {"true": None, "7": None}}, [True, "True"], "true"),
        (STARS, ["2"], "1"),
    ],
)
def test_label_spellings(question, spellings, meant):
    assert [label(question, value) for value in spellings] == [meant] * len(spellings)


@pytest.mark.parametrize(
    ("question", "value"),
    [
        (QUESTIONS["refund"], 2),
        (QUESTIONS["topic"], "sales"),
        (QUESTIONS["urgency"], 3),
        (QUESTIONS["urgency"], 0.5),
        (STARS, 2),
    ],
)
def test_unclear_labels_name_their_line(question, value):
    with pytest.raises(InputError, match=f"line 7: the label {value!r}"):
        label(question, value)


def report(capsys, *arguments, status=0):
    assert tool("eval", *arguments, "--json") == status
    return json.loads(capsys.readouterr().out)


def test_the_example_flat_and_nested(fake, tmp_path, capsys):
    rows = read_jsonl(EXAMPLES / "labelled.jsonl")
    flat = report(capsys, EXAMPLES / "labelled.jsonl", "--url", fake.url, "--target-accuracy", 0.5)
    nested = [{"request": {key: row[key] for key in ("state", "questions")}, "labels": row["labels"]} for row in rows]
    assert (
        report(capsys, write_jsonl(tmp_path / "a.jsonl", nested), "--url", fake.url, "--target-accuracy", 0.5) == flat
    )
    refunds = [probabilities(fake.decide(row["request"]))[1][1] for row in nested]
    expected = sklearn.brier_score_loss([row["labels"]["refund"] for row in rows], refunds)
    assert flat["questions"]["refund"]["brier"] == pytest.approx(expected)


def test_failed_requests_count_as_wrong(fake, tmp_path, capsys):
    row = {
        "state": "a",
        "questions": {"$q^$": {"type": "choice", "criteria": {"only": None}}},
        "labels": {"$q^$": "only"},
    }
    path = write_jsonl(tmp_path / "a.jsonl", [row, row | {"state": "~" * 20_000}])
    result = report(capsys, path, "--url", fake.url, status=1)
    assert (result["questions"]["$q^$"]["accuracy"], result["failures"][0]["line"]) == (0.5, 2)

    assert tool("eval", path, "--url", fake.url, "--target-accuracy", 0.9, "--plot", tmp_path / "a.png") == 1
    assert "max_tokens_exceeded" in capsys.readouterr().out
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_bad_row_stops_it_before_any_request(start_fake, engine, tmp_path, capsys):
    rows = read_jsonl(EXAMPLES / "labelled.jsonl")
    rows[-1]["labels"]["topics"] = "billing"
    assert tool("eval", write_jsonl(tmp_path / "a.jsonl", rows), "--url", start_fake().url) == 2
    assert "line 8: the label 'topics' belongs to no question" in capsys.readouterr().err
    assert not engine.started
