"""Arrow's dates and times as text. pyarrow formats ordinary ones, but overflows or fails on distant ones."""

import re
from typing import Any

import numpy
import pyarrow
from pyarrow import types

_DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
_DAY = 86400
_ORDINARY = range(-106_000 * _DAY, 106_000 * _DAY)  # seconds, from 1679 to 2260: no zone makes nanoseconds overflow
_WEEKDAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_PERIOD_DIGITS = {"s": 0, "S": 0, "ms": 3, "L": 3, "us": 6, "U": 6, "ns": 9, "N": 9}  # with pandas' older names
_PERIOD_SECONDS = {"h": 3600, "H": 3600, "min": 60, "T": 60}


def texts(array: Any) -> list[str | None]:
    kind, counts = array.type, _counts(array)
    if types.is_duration(kind):
        return [None if count is None else _duration(count, _DIGITS[kind.unit]) for count in counts]
    try:
        written = array.cast("string").to_pylist()
    except pyarrow.ArrowInvalid:  # a time zone that this system doesn't know
        written = [None] * len(counts)
    digits, is_zoned = _DIGITS[getattr(kind, "unit", "s")], bool(getattr(kind, "tz", None))
    per_second = 10**digits

    def date(days: int, text: str) -> str:
        return text if days * _DAY in _ORDINARY else _infinity(days, 32) or _date(days)

    def time(count: int, text: str) -> str:
        return text if 0 <= count < _DAY * per_second else "-" * (count < 0) + _clock(abs(count), digits)

    def timestamp(count: int, text: str | None) -> str:
        seconds = count // per_second
        # Zones once differed from UTC by odd seconds, which pyarrow cuts from the offset.
        if text and seconds in _ORDINARY and (not is_zoned or int(text[17:19]) == seconds % 60):
            return text
        return (digits < 9 and _infinity(count, 64)) or _timestamp(count, digits) + "Z" * is_zoned

    convert = date if types.is_date(kind) else time if types.is_time(kind) else timestamp
    return [None if count is None else convert(count, text) for count, text in zip(counts, written, strict=True)]


def int96(in_milliseconds: Any, in_nanoseconds: Any) -> list[str | None]:
    """Spark's and Hive's timestamps. Milliseconds give the range, and nanoseconds, which overflow, the last digits."""
    found = texts(in_nanoseconds)
    for index, (coarse, fine) in enumerate(zip(_counts(in_milliseconds), _counts(in_nanoseconds), strict=True)):
        if coarse is not None and fine // 10**6 != coarse:
            found[index] = _timestamp(coarse * 10**6 + (fine - coarse * 10**6) % 2**64, 9)
    return found


def interval(months: int, days: int, milliseconds: int) -> str:
    return f"P{months}M{days}DT{_seconds(milliseconds, 3)}S"


def period(ordinal: int, frequency: str) -> str:
    """Formats a period as pandas does. pandas may not be installed, since reading Parquet doesn't need it."""
    unit, _, anchor = re.sub(r"^\d+", "", frequency).partition("-")
    if unit in ("Y", "A"):
        return str(1970 + ordinal)
    if unit == "Q":
        return f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}"
    if unit == "M":
        return f"{1970 + ordinal // 12}-{ordinal % 12 + 1:02}"
    if unit == "W":
        last = 7 * ordinal - 4 + _WEEKDAYS.index(anchor or "SUN")
        return f"{_date(last - 6)}/{_date(last)}"
    if unit in ("D", "B"):
        return _date(ordinal if unit == "D" else ordinal + 2 * ((ordinal + 3) // 5))  # B leaves out weekends
    if unit in _PERIOD_SECONDS:
        return _timestamp(ordinal * _PERIOD_SECONDS[unit], 0).removesuffix(":00")
    if unit in _PERIOD_DIGITS:
        return _timestamp(ordinal, _PERIOD_DIGITS[unit])
    return f"period {ordinal} of frequency {frequency}"


def _counts(array: Any) -> list[Any]:
    return list(array.view(f"int{array.type.bit_width}").to_pylist())


def _infinity(count: int, bits: int) -> str | None:
    """DuckDB stores plus and minus infinity as the largest integer and its negative."""
    return "-" * (count < 0) + "infinity" if abs(count) == 2 ** (bits - 1) - 1 else None


def _date(days: int) -> str:
    cycles, day = divmod(days, 146_097)  # the calendar repeats every 400 years
    text = str(numpy.datetime64(day, "D"))
    year = int(text[:4]) + 400 * cycles
    return f"{'-' * (year < 0)}{abs(year):04}{text[4:]}"


def _timestamp(count: int, digits: int) -> str:
    days, rest = divmod(count, _DAY * 10**digits)
    return f"{_date(days)} {_clock(rest, digits)}"


def _clock(count: int, digits: int) -> str:
    seconds, fraction = divmod(count, 10**digits)
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}" + f".{fraction:0{digits}}" * bool(digits)


def _duration(count: int, digits: int) -> str:
    """In ISO 8601, without months and years, whose lengths vary."""
    minutes, rest = divmod(abs(count), 60 * 10**digits)
    days, minutes = divmod(minutes, 24 * 60)
    parts = ((minutes // 60, "H"), (minutes % 60, "M"), (rest and _seconds(rest, digits), "S"))
    clock = "".join(f"{amount}{unit}" for amount, unit in parts if amount) or "0S" * (not days)
    return f"{'-' * (count < 0)}P{f'{days}D' * bool(days)}{clock and 'T'}{clock}"


def _seconds(count: int, digits: int) -> str:
    whole, fraction = divmod(count, 10**digits)
    return f"{whole}.{fraction:0{digits}}".rstrip("0").removesuffix(".")
