import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fev4b_vllm.errors import InputError
from fev4b_vllm.tools.reader import read_questions, read_rows
from tests.support.tools import EXAMPLES, QUESTIONS

cells = st.text('ab ,;\t"\né\u2028', max_size=8)


def rows_of(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(path))


@given(
    st.lists(st.tuples(cells, cells).filter(lambda row: "".join(row).strip()), max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]),
    st.sampled_from([[], ["", ""]]),
)
def test_csv_as_people_save_it(tmp_path_factory, rows, delimiter, newline, encoding, quoting, blank):
    path = tmp_path_factory.getbasetemp() / "saved.csv"
    with path.open("w", encoding=encoding, newline=newline) as stream:
        writer = csv.writer(stream, delimiter=delimiter, lineterminator="\n", quoting=quoting)
        for row in [("id", "text "), *rows]:
            writer.writerows([blank, row])
    assert [(row.fields, row.error) for row in read_rows(path)] == [({"id": a, "text": b}, None) for a, b in rows]


def test_one_column_keeps_its_commas(tmp_path):
    rows = rows_of(tmp_path / "a.csv", 'text\nlate, again; why\n"two\nlines"\n')
    assert [row.fields["text"] for row in rows] == ["late, again; why", "two\nlines"]


def test_a_space_after_each_separator(tmp_path):
    rows = rows_of(tmp_path / "a.csv", 'id, text\n1, late\n2, "late, again"\n')
    assert [row.fields["text"] for row in rows] == ["late", "late, again"]


def test_rows_know_their_first_line(tmp_path):
    rows = rows_of(tmp_path / "a.csv", 'id,text,,\n1,"a\nb",,\n\n2,c,d\n3\n')
    assert [(row.line, row.fields) for row in rows] == [
        (2, {"id": "1", "text": "a\nb"}),
        (5, {"id": "2", "text": "c"}),
        (6, {"id": "3", "text": ""}),
    ]
    assert [bool(row.error) for row in rows] == [False, True, False]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('id,text\n1,fine\n2,"never closed\n3,swallowed\n', "line 3: broken quoting"),
        ("text,text\na,b\n", "line 1: 2 columns are called 'text'"),
        ("id,text\n1,a\n2,café\n".encode("cp1252"), "line 3: not UTF-8"),
        ("id,text\n".encode("utf-16"), "line 1: not UTF-8"),
    ],
)
def test_faults_that_blur_rows_stop_the_read(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        rows_of(tmp_path / "a.csv", content)


def test_jsonl(tmp_path):
    rows = rows_of(tmp_path / "a.jsonl", '\ufeff{"a": "x\u2028y"}\r\n\r\n{"a": 1, "a": 2}\r\n[1]\n{"a": \n{"b": 2}')
    assert [(row.line, row.fields) for row in rows if not row.error] == [(1, {"a": "x\u2028y"}), (6, {"b": 2})]
    assert [row.line for row in rows if row.error] == [3, 4, 5]


def test_questions_files(tmp_path):
    path = tmp_path / "questions.json"
    for document, expected in [(QUESTIONS, QUESTIONS), ({"questions": QUESTIONS["refund"]},) * 2]:
        path.write_text(json.dumps(document), encoding="utf-8-sig")
        assert read_questions(path) == expected
    assert list(read_questions(EXAMPLES / "typed-request.json")) == ["refund", "team", "urgency"]
    path.write_text('{"q": {"type": "choice"}}')
    with pytest.raises(InputError, match=r"questions\.q\.criteria"):
        read_questions(path)
