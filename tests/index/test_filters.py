"""Which rows a filter passes, for each type of column."""

import math
from datetime import date, datetime, time, timedelta

import numpy as np
import pyarrow as pa
import pytest

from ucan_dist.cli.where import parse_conditions
from ucan_dist.errors import InputError
from ucan_dist.index.filters import FilterColumn

WIDENED = pa.array([4.1, 4.5, None, 0.3, 4.1], pa.float32()).cast(pa.float64())


def passing(column, wanted):
    return np.flatnonzero(FilterColumn("rating", column).passing(wanted)).tolist()


@pytest.mark.parametrize("wanted", [4.1, "4.1", "4.10", [4.1], [4.1, 7], np.float32(4.1), float(np.float32(4.1))])
def test_a_float32_column_matches_a_value_as_it_is_written_or_stored(wanted):
    assert passing(WIDENED, wanted) == [0, 4]


def test_a_list_may_mix_values_that_float32_rounds_with_others():
    assert passing(WIDENED, [0.3, 4.5, None, 1e300, 1e-300]) == [1, 2, 3]


@pytest.mark.parametrize(
    ("values", "wanted", "rows"),
    [
        ([4.1, float(np.float32(4.1)), 4.10000001], 4.1, [0]),
        ([0.2, float(np.float32(4.1))], 4.1, []),
        ([4.5, 4.0], 4.50000001, []),
        ([2.0**24, 2.0**30], [2**24 + 1, 1_073_741_800], []),
        ([np.inf, 0.0], [1e300, 1e-300], []),
    ],
)
def test_different_float64_values_never_match(values, wanted, rows):
    assert passing(pa.array(values), wanted) == rows


def test_some_rows_of_a_column_pass_as_they_do_in_the_whole():
    whole = FilterColumn("rating", pa.array([float(np.float32(4.1)), 0.2]))
    assert whole.subset(np.array([0])).passing(4.1).tolist() == [False]


def test_only_a_column_that_is_all_float32_gives_its_fractions_as_float32_prints_them():
    narrow = [float(np.float32(4.1)), 2.0**30, None]
    assert FilterColumn("rating", pa.array(narrow)).as_written(np.arange(3)).to_pylist() == [4.1, 2**30, None]
    assert FilterColumn("rating", pa.array([*narrow, 0.2])).as_written(np.arange(3)).to_pylist() == narrow


BIG = 2**53
DAYS = [date(2024, 1, 30), date(2024, 1, 31), None, date(2024, 2, 1)]
NOONS = [day and datetime(day.year, day.month, day.day, 12) for day in DAYS]


@pytest.mark.parametrize(
    ("column", "wanted", "rows"),
    [
        (WIDENED, {">=": "4.1"}, [0, 1, 4]),
        (WIDENED, {">": np.float32(4.1)}, [1]),
        (WIDENED, {">=": 0.3, "<=": 0.3}, [3]),
        (WIDENED, {"<": 4.1}, [3]),
        (WIDENED, {"<": math.inf, ">": -(10**400)}, [0, 1, 3, 4]),
        (WIDENED, {"!=": 4.1}, [1, 2, 3]),
        (WIDENED, {"!=": [4.1, None]}, [1, 3]),
        ([4.1, float(np.float32(4.1))], {">=": 4.1}, [0]),
        ([BIG, BIG + 1, None], {">": BIG}, [1]),
        ([BIG, BIG + 1, None], {"<": str(BIG + 1)}, [0]),
        ([1, 2, 3, None], {">": "1.5", "<=": 2.5}, [1]),
        ([1, 2, 3, None], {">=": 1.5, "<": "2.5"}, [1]),
        ([1, 2, 3, None], {">": [1, 2]}, [2]),
        ([1, None], {"<": 10**30, ">": "-1e999999999"}, [0]),
        ([1, None], {">": 10**30}, []),
        (pa.array([2**64 - 1, 2**64 - 2, 0], pa.uint64()), {"=": [2**64 - 1, "0"], ">": -1}, [0, 2]),
        (DAYS, {">=": "2024-01-31"}, [1, 3]),
        (DAYS, {">=": datetime(2024, 1, 31, 12)}, [3]),
        (NOONS, {">": date(2024, 1, 31), "<": "2024-02-01 12:00"}, [1]),
        (pa.array(NOONS, pa.timestamp("us", "UTC")), {">=": "2024-01-31T13:00+01:00", "<": "2024-02-01"}, [1]),
        (pa.array(NOONS, pa.timestamp("us", "UTC")), "2024-01-31T12:00", [1]),
        ([time(9), time(17, 30)], {">": "17:00"}, [1]),
        ([True, False, None], {"!=": "true"}, [1, 2]),
        (["apple", "pear", None], {">=": "b"}, [1]),
        (["9", "10", " 10.5", "9,5", "n/a", None], {">": 9}, [1, 2, 3]),
        (["9", "10", "10.0", "010", "10.00", "100"], "10", [1, 2, 4]),
        (["10", "100"], "10.0", [0]),
        (["1.1", "1.10", "01234", "1234"], ["1.1", "01234"], [0, 2]),
        (["4.5", "4.50", "4,50", "4.500", "4.05", "45"], 4.5, [0, 1, 2]),
        (["4.50", "-0,25", "4.10", None], {"!=": [np.float32(4.1), -0.25]}, [0, 3]),
        (["True", "FALSE", "TRUE", "true", None], True, [0, 2, 3]),
        (["True", "False", None], {"!=": "true"}, [1, 2]),
        ([timedelta(minutes=29), timedelta(hours=1)], {"<=": "PT1740S"}, [0]),
        ([str(10**25), str(10**25 + 1)], {">": str(10**25)}, [1]),
        (["2024-01-31 12:00:00", "2024-01-31T12:00:00+05:00", "2024-02-01", "-"], {">": "2024-01-31T09:00"}, [0, 2]),
        (pa.nulls(9, pa.string()), {"<": 3}, []),
    ],
)
def test_ranges_and_negation_compare_values_as_they_are_meant(column, wanted, rows):
    assert passing(pa.array(column), wanted) == rows


@pytest.mark.parametrize(
    ("column", "wanted", "message"),
    [
        ([1], {">": "many"}, "int64"),
        ([1.5], [">4"], "'>4' is not one. The operators are: = != < <= > >="),
        ([1.5], {">": math.nan}, "nan is not one"),
        (["a"], {"<": None}, "None is not one"),
        (NOONS, {">": 2020}, "2020 is not one"),
        (NOONS, {">": "2024-01-31T12:00Z"}, "is not one. The column has no time zone"),
        (["5", "$1,200"], {">": 3}, r'"\$1,200" in it cannot be read as a number'),
        (["01/31/2024"], {">": "2024-01-01"}, "cannot be read as a date"),
    ],
)
def test_a_bound_that_cannot_be_compared_is_refused(column, wanted, message):
    with pytest.raises(InputError, match=message):
        passing(pa.array(column), wanted)


@pytest.mark.parametrize(
    ("conditions", "where"),
    [
        (["note=>5", "note=a=b", "note= x"], {"note": {"=": [">5", "a=b", " x"]}}),
        (["n>=1", "n < 5", "n!=3"], {"n": {">=": ["1"], "<": ["5"], "!=": ["3"]}}),
        (["a>=1", "a>>=2"], {"a>": {"=": ["1"], ">=": ["2"]}}),
        (["n is null", "a> IS NOT NULL"], {"n": {"=": [None]}, "a>": {"!=": [None]}}),
        (["note=it is null"], {"note": {"=": ["it is null"]}}),
    ],
)
def test_the_commands_conditions_keep_operators_that_are_part_of_a_name_or_a_value(conditions, where):
    assert parse_conditions(conditions, ["note", "n", "a", "a>"]) == where
