"""Convert dates and timestamps to their stored form: days or microseconds, in the years 1 to 9999.

Python, NumPy, pandas and Arrow each truncate or wrap some times when they convert them. These functions raise instead.
"""

import re
from collections.abc import Callable
from datetime import MAXYEAR, MINYEAR, UTC, date, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from sluicedb.core.errors import InputError

RowNamer = Callable[[int], str]  # names a row in an error, such as "line 12"

TOO_FAR = "outside the years 1 to 9999"
TOO_FINE = "finer than a microsecond"
FIRST_DAY, LAST_DAY = ((day - date(1970, 1, 1)).days for day in (date.min, date.max))
PER_DAY = {"D": 1, "s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6, "ns": 86_400 * 10**9}  # Arrow's units
FINE_UNITS = ("ns", "ps", "fs", "as")
# `fromisoformat` takes more, and misreads it: "T10.5" as half a second past ten, and "2024-01-02+02:00" as two o'clock.
ISO_8601 = re.compile(r"[\dW-]+([Tt ]\d\d(:?\d\d(:?\d\d([.,]\d+)?)?)? ?(Z|[+-][\d:]+)?)?")
EXTRA_DECIMALS = r"[.,]\d{6}0*[1-9]"


def to_python_time(value: datetime | np.datetime64, name: str = "") -> date | datetime:
    """Convert one time to a `date` or `datetime`, in UTC if it has a zone. Errors begin with `name`."""
    if isinstance(value, np.datetime64):
        stored = value.astype(_stored_dtype(value.dtype))
        if not isinstance(found := stored.item(), date) or stored.astype(value.dtype) != value:
            raise _numpy_time_error(name, value)
        return found
    if type(value) is not datetime:  # pandas' Timestamp has nanoseconds, and more years
        if getattr(value, "nanosecond", 0):
            raise _time_error(name, value, TOO_FINE)
        if not MINYEAR <= value.year <= MAXYEAR:
            raise _time_error(name, f"in the year {value.year}", TOO_FAR)
        value = datetime.combine(datetime.date(value), value.timetz())
    try:
        return value if value.utcoffset() is None else value.astimezone(UTC)
    except OverflowError:
        raise _time_error(name, value, f"{TOO_FAR} in UTC") from None


def from_text(text: str, is_date: bool, name: str) -> date | datetime | None:
    """Parse a date or a timestamp. Returns None if the text is not in ISO 8601."""
    if not ISO_8601.fullmatch(text):
        return None
    if re.search(EXTRA_DECIMALS, text):
        raise _time_error(name, text, TOO_FINE)
    try:
        value = date.fromisoformat(text) if is_date else datetime.fromisoformat(text)
    except ValueError:
        return None
    return to_python_time(value, name) if isinstance(value, datetime) else value


def from_numpy(values: NDArray[np.datetime64], name_row: RowNamer) -> Any:
    """Convert to an Arrow array: of dates if the unit is days, and otherwise of timestamps. NaT becomes null."""
    if values.dtype.isnative and np.datetime_data(values.dtype) in ((unit, 1) for unit in PER_DAY if unit != "D"):
        return from_arrow(pa.array(values), name_row)
    stored = values.astype(_stored_dtype(values.dtype))
    days = stored.astype("M8[D]").view(np.int64)
    # A time that was truncated or that wrapped does not survive the round trip.
    bad = ~np.isnat(values) & ((days < FIRST_DAY) | (days > LAST_DAY) | (stored.astype(values.dtype) != values))
    if bad.any():
        raise _numpy_time_error(name_row(row := int(bad.argmax())), values[row])
    return pa.array(stored)


def from_arrow(array: Any, name_row: RowNamer) -> Any:
    """Convert Arrow dates or timestamps of any unit. Arrow holds zoned times in UTC, so no zone is looked up."""
    given, is_date = array.type, pa.types.is_date(array.type)
    unit: Any = given.unit if not is_date else "D" if given == pa.date32() else "ms"
    counts = array.view(pa.int32() if unit == "D" else pa.int64()).fill_null(0).to_numpy()
    first, end = FIRST_DAY * PER_DAY[unit], (LAST_DAY + 1) * PER_DAY[unit]
    if int(counts.min(initial=0)) < first or int(counts.max(initial=0)) >= end:
        row = int(((counts < first) | (counts >= end)).argmax())
        raise _time_error(name_row(row), np.datetime64(int(counts[row]), unit), TOO_FAR)
    step = PER_DAY[unit] // PER_DAY["D" if is_date else "us"]
    if step > 1 and len(inexact := np.flatnonzero(counts % step)):
        name, value = name_row(int(inexact[0])), np.datetime64(int(counts[inexact[0]]), unit)
        if is_date:
            raise InputError(f"{name} is {value}, which is not a whole day; store it as a timestamp")
        raise _time_error(name, value, TOO_FINE)
    stored = pa.date32() if is_date else pa.timestamp("us", "UTC" if given.tz else None)
    return array if given == stored else array.cast(stored)


def as_text(array: Any) -> Any:
    """Format any Arrow times as text, with every decimal. Zoned times are in UTC, and a duration ends in its unit."""
    given, text = array.type, pa.large_string()
    if pa.types.is_duration(given):
        bare, ending = array.cast(pa.int64()), f" {given.unit}"
    elif pa.types.is_timestamp(given) and given.tz:
        bare, ending = array.cast(pa.timestamp(given.unit)), "Z"
    else:
        bare, ending = array, ""
    texts = bare.cast(text)
    if pc.any(pc.starts_with(texts, "<")).as_py():  # "<value out of range>"
        raise InputError("it has a time that is too far away to be written as text")
    return pc.binary_join_element_wise(texts, pa.scalar(ending, text), pa.scalar("", text))


def _stored_dtype(given: np.dtype[Any]) -> str:
    return "M8[D]" if np.datetime_data(given)[0] == "D" else "M8[us]"


def _numpy_time_error(name: str, value: np.datetime64) -> InputError:
    return _time_error(name, value, TOO_FINE if np.datetime_data(value.dtype)[0] in FINE_UNITS else TOO_FAR)


def _time_error(name: str, value: object, why: str) -> InputError:
    remedy = "round it to microseconds" if why == TOO_FINE else "correct it"
    return InputError(f"{name} is {value}, which is {why}; {remedy}, or use text to keep it exactly")
