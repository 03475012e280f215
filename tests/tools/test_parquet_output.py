import datetime
import json
import random

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fev4b_vllm.tools.batch import parquet
from tests.support.server import noul_request
from tests.support.tools import ASK, EXAMPLES, QUESTIONS, tool, write_csv, write_jsonl
from tests.tools.test_parquet import leaves, nested


@pytest.fixture
def written(other, tmp_path):
    def written(path, *flags, status=0, name="out.parquet"):
        assert tool("batch", path, *flags, "--url", other.url, "--output", tmp_path / name) == status
        return pq.ParquetFile(tmp_path / name).read()

    return written


def types_of(table):
    return {field.name: str(field.type) for field in table.schema}


def test_answers_are_typed_and_a_failed_row_has_nulls(fake, tmp_path):
    path, output = (
        write_csv(tmp_path / "in.csv", [["id", "message"], ["007", "=late"], ["8", ""]]),
        tmp_path / "a.parquet",
    )
    assert tool("batch", path, *ASK, "--probabilities", "--url", fake.url, "--output", output) == 1
    table = pq.read_table(output)
    answered, failed = table.to_pylist()
    topic, refund, urgency = fake.decide({"state": "=late", "questions": QUESTIONS})["answers"].values()
    levels = urgency["probabilities"]
    assert answered == {
        "id": "007",
        "message": "=late",
        "topic.answer": topic["choice"],
        "topic.probability": max(topic["probabilities"].values()),
        "topic.confidence": topic["confidence"],
        **{f"topic.probabilities.{option}": p for option, p in topic["probabilities"].items()},
        "refund.answer": refund["noul"] > 0.5,
        "refund.probability": max(refund["noul"], 1 - refund["noul"]),
        "refund.noul": refund["noul"],
        "urgency.answer": int(max(levels, key=levels.get)),
        "urgency.probability": max(levels.values()),
        "urgency.score": urgency["score"],
        "urgency.confidence": urgency["confidence"],
        **{f"urgency.probabilities.{level}": p for level, p in levels.items()},
        "error": None,
    }
    assert failed == dict.fromkeys(answered) | {
        "id": "8",
        "message": "",
        "error": "line 3: The column 'message' is empty",
    }
    texts = dict.fromkeys(["id", "message", "topic.answer", "error"], "string")
    assert types_of(table) == dict.fromkeys(answered, "double") | texts | {
        "refund.answer": "bool",
        "urgency.answer": "int64",
    }


@pytest.mark.parametrize("depth", range(3))
def test_every_parquet_type_is_kept(written, tmp_path, depth):
    chance, columns = random.Random(depth), {"message": pa.array(["a", "b"])}
    for number, (array, stored, back) in enumerate(leaves(chance)):
        for _ in range(0 if array.type in (pa.string_view(), pa.binary_view()) else depth):
            array, stored, back = nested(chance, array, stored, back)
        columns[f"kept {number}"] = array[:2]
    pq.write_table(pa.table(columns), path := tmp_path / "in.parquet")
    given, found = pq.ParquetFile(path).read(), written(path, *ASK)
    assert [name for name in columns if not found[name].equals(given[name])] == []


def test_rows_stay_beside_their_answers_across_batches_and_row_groups(written, tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "_ROW_GROUP_BYTES", 20_000)
    messages = random.Random(0).choices(["a", "b", "c", "d", "e"], k=1000)
    index = pandas.RangeIndex(5, 1005, name="ticket")
    pandas.DataFrame({"message": messages}, index).to_parquet(path := tmp_path / "in.parquet", row_group_size=300)
    for flags, count in [(("--limit", 400), 400), ((), 1000)]:
        frame = written(path, *ASK, *flags).to_pandas()
        assert (list(frame["ticket"]), list(frame["message"])) == (list(index[:count]), messages[:count])
        assert len(frame[["message", "refund.noul"]].drop_duplicates()) == 5
    assert pq.ParquetFile(tmp_path / "out.parquet").num_row_groups > 1


def test_pandas_gets_its_index_and_types_back_and_spark_sees_our_columns(written, tmp_path):
    columns = {"message": ["a", "b"], "n": pandas.array([1, None], "Int8"), "kind": pandas.Categorical(["x", "y"])}
    frame, spark = (
        pandas.DataFrame(columns, pandas.Index(["p", "q"], name="key")),
        b"org.apache.spark.sql.parquet.row.metadata",
    )
    table = pa.Table.from_pandas(frame)
    pq.write_table(table.replace_schema_metadata({**table.schema.metadata, spark: b"{}"}), tmp_path / "in.parquet")
    found = written(tmp_path / "in.parquet", *ASK)
    pandas.testing.assert_frame_equal(found.to_pandas()[list(columns)], frame)
    assert spark not in found.schema.metadata


@pytest.mark.parametrize("names", [[0], pandas.MultiIndex.from_tuples([("message", "first")])])
def test_pandas_reads_the_output_although_its_column_names_were_not_text(written, tmp_path, names):
    pq.write_table(pa.Table.from_pandas(pandas.DataFrame([["a"]], columns=names)), tmp_path / "in.parquet")
    frame = written(tmp_path / "in.parquet", *ASK[:2], "--state-column", str(names[0])).to_pandas()
    assert list(frame.columns[:2]) == [str(names[0]), "topic.answer"]


def test_pandas_reads_a_column_from_a_folders_name_as_text(written, tmp_path):
    frame = pandas.DataFrame({"message": ["a"], "year": [2026], "n": [1]}).convert_dtypes()
    frame.to_parquet(tmp_path / "in", partition_cols=["year"])
    found = written(tmp_path / "in", *ASK).to_pandas()
    assert (list(found["year"]), found["n"].dtype) == (["2026"], "Int64")


@pytest.mark.parametrize("moment", [pa.array([1], pa.timestamp("ns")), pa.array([datetime.datetime(9999, 12, 31)])])
def test_sparks_timestamps_keep_their_nanoseconds_or_their_range(written, tmp_path, moment):
    table = pa.table({"message": ["a"], "at": moment, "within": pa.ListArray.from_arrays([0, 1], moment)})
    pq.write_table(table, tmp_path / "in.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert written(tmp_path / "in.parquet", *ASK).select(table.schema.names).to_pylist() == table.to_pylist()


def test_the_parts_of_a_folder_may_differ(written, other, tmp_path, capsys):
    def part(shop, **columns):
        (tmp_path / f"in/shop={shop}").mkdir(parents=True)
        pq.write_table(pa.table(columns), tmp_path / f"in/shop={shop}/0.parquet")

    part("007", message=["a"], n=pa.array([1], "int8"))
    part("b", late=[True], n=[2**40], message=["b"])
    found = written(tmp_path / "in", *ASK)
    assert found.select(["message", "n", "shop", "late"]).to_pydict() == {
        "message": ["a", "b"],
        "n": [1, 2**40],
        "shop": ["007", "b"],
        "late": [None, True],
    }
    part("c", message=["c"], n=["text"])
    assert tool("batch", tmp_path / "in", *ASK, "--url", other.url, "--output", tmp_path / "next.parquet") == 2
    assert "don't fit one Parquet file" in capsys.readouterr().err and len(other.requests) == 2


def test_a_json_column_gets_a_type_only_if_it_holds_every_value(written, tmp_path):
    (path := tmp_path / "in.jsonl").write_text(
        '{"message": 1.50, "n": 9007199254740993, "x": 1, "ok": true, "mixed": 1, "sum": 98765432109876543.21}\n'
        '{"message": 2, "n": null, "x": 0.10, "mixed": true, "tags": ["a"], "huge": 9223372036854775808}\n'
    )
    found = written(path, *ASK)
    assert json.dumps(found.select(range(8)).to_pydict()) == json.dumps(
        {
            "message": ["1.50", "2"],
            "n": [9007199254740993, None],
            "x": [1.0, 0.1],
            "ok": [True, None],
            "mixed": ["1", "true"],
            "sum": ["98765432109876543.21", None],
            "tags": [None, '["a"]'],
            "huge": [None, "9223372036854775808"],
        }
    )


def test_the_output_gives_the_same_requests_and_its_answers_to_the_other_tools(written, other, tmp_path):
    choice = {"state": {"a": [1]}, "questions": {"q": {"type": "choice", "criteria": {"x": None, "y": None}}}}
    rows = [noul_request("'=a") | {"images": []}, noul_request('{"a": 1}'), choice]
    flags = ("--probabilities", "--concurrency", 1)
    first = written(write_jsonl(tmp_path / "in.jsonl", rows), *flags)
    second = written(tmp_path / "out.parquet", *flags, name="again.parquet")
    assert other.requests[:3] == other.requests[3:]
    assert second["fev_q.answer"].equals(first["q.answer"]) and types_of(first)["q.answer"] == "string"
    assert tool("compare", tmp_path / "again.parquet", "--url", other.url, "--ignore-tokens", "--max-mean", 1e-12) == 0


def test_eval_reports_the_same_from_parquet_as_from_csv(other, tmp_path, capsys):
    reports, labels = [], ("--label-column", "refund=refund")
    for output in (tmp_path / "out.csv", tmp_path / "out.parquet"):
        assert tool("batch", EXAMPLES / "tickets.csv", *ASK, "--url", other.url, "--output", output) == 0
        assert tool("eval", output, *ASK, *labels, "--json") == 0
        reports.append(capsys.readouterr().out.replace(output.name, ""))
    assert reports[0] == reports[1] and "accuracy" in reports[0]
