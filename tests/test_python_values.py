"""What `Fev4B` makes of Python's, NumPy's and pandas' values. The model reads their text, so the text is compared."""

import datetime
import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from fev4b_vllm.api.python_values import as_document
from fev4b_vllm.errors import InvalidRequest
from tests.support.strategies import json_values


def text(value):
    return json.dumps(as_document(value))


@given(json_values)
def test_json_is_unchanged(value):
    assert text(value) == json.dumps(value)


def test_a_row_reads_the_same_however_it_is_taken_from_its_frame():
    frame = pd.DataFrame(
        {
            "text": ["late"],
            "count": np.array([3], "int16"),
            "price": [19.9],
            "paid": [True],
            "at": pd.to_datetime(["2026-03-04 05:06"]).as_unit("ns"),
            "waited": pd.to_timedelta(["90min"]).as_unit("ns"),
            "tier": pd.Categorical(["gold"]),
        }
    )
    expected = '{"text": "late", "count": 3, "price": 19.9, "paid": true, "at": "2026-03-04T05:06:00", '
    expected += '"waited": "PT1H30M", "tier": "gold"}'
    rows = [
        frame.iloc[0],
        frame.to_dict("records")[0],
        next(frame.itertuples(index=False))._asdict(),
        {name: frame[name].to_numpy()[0] for name in frame},
    ]
    assert [text(row) for row in rows] == [expected] * 4


class Order(BaseModel):
    extra: dict


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (np.float32(0.1), "0.1"),
        (np.uint64(2**63), "9223372036854775808"),
        (np.array([[1, 2]]), "[[1, 2]]"),
        (np.array(1.5), "1.5"),
        (np.array(["2026-03-04T05:06:07.5"], "datetime64[ns]"), '["2026-03-04T05:06:07.500000"]'),
        (np.datetime64("2026-03-04"), '"2026-03-04"'),
        (pd.Timestamp("2026-03-04", tz="UTC"), '"2026-03-04T00:00:00+00:00"'),
        (Decimal("19.90"), '"19.90"'),
        ({np.int64(1): (np.str_("a"),), datetime.date(2026, 3, 4): None}, '{"1": ["a"], "2026-03-04": null}'),
        (Order(extra={"count": np.int64(1)}), '{"extra": {"count": 1}}'),
    ],
    ids=repr,
)
def test_values(value, expected):
    assert text(value) == expected


@given(st.floats(allow_nan=False, allow_infinity=False, width=32))
def test_a_float32_keeps_its_value(number):
    assert np.float32(as_document(np.float32(number))) == number


@given(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2200, 1, 1)))
def test_a_moment_reads_the_same_in_each_library(moment):
    alike = [moment, pd.Timestamp(moment), np.datetime64(moment), np.datetime64(moment, "ns")]
    assert as_document(alike) == [moment.isoformat()] * 4


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        *((missing, "missing") for missing in (np.nan, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT", "ns"))),
        (np.ma.masked, "missing"),
        *((number, "finite") for number in (np.float32("inf"), Decimal("NaN"), Decimal("-Infinity"))),
        (b"bytes", "A bytes"),
        (np.complex64(1), "A complex64"),
        (pd.DataFrame({"a": [1]}), "A DataFrame"),
        ("\ud800", "surrogate"),
        (Order(extra={"tags": object()}), "A object"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_refusal_names_the_field(value, cause):
    with pytest.raises(InvalidRequest, match=rf"^state\.rows\.1: .*{cause}"):
        as_document({"state": {"rows": [0, value]}})


def test_keys_that_collide_and_cycles():
    for state in ({1: "a", "1": "b"}, pd.Series(["a", "b"], index=["1", "1"])):
        with pytest.raises(InvalidRequest, match=r"state\.1: Duplicate key"):
            as_document({"state": state})
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InvalidRequest, match="nested"):
        as_document(cycle)
