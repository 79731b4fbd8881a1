"""Every public parameter that takes a column or a list takes it in every form that the data libraries hand out."""

import collections

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import sluicedb as sdb
from sluicedb.cluster import sources
from sluicedb.cluster.scatter_gather import split_filters
from sluicedb.core import sequences


class OnlyArrow:
    """A column of some library that we know nothing about."""

    def __init__(self, values):
        self.__arrow_c_array__ = pa.array(values).__arrow_c_array__


def objects(values):
    return np.fromiter(values, object, len(values))


def sliced(array):
    return pa.concat_arrays([array[:1], array, array[:1]])[1:-1]


def chunked(array):
    return pa.chunked_array([array[:1], array[:0], array[1:]])


def runs(array):
    return pa.RunEndEncodedArray.from_arrays(range(1, len(array) + 2), pa.concat_arrays([array[:1], array]))[1:]


def coded(array):
    return pa.DictionaryArray.from_arrays(pa.array(range(len(array)), pa.uint8()), array)


def element(values):
    return pa.array(values).type.value_type


ANY = {
    "tuple": tuple,
    "deque": collections.deque,
    "dict values": lambda values: dict(enumerate(values)).values(),
    "objects": objects,
    "pandas objects": lambda values: pd.Series(objects(values), range(7, 7 + len(values)), object),
    "pandas Arrow": lambda values: pd.Series(pd.arrays.ArrowExtensionArray(pa.array(values))),
    "Polars": pl.Series,
    "Polars chunks": lambda values: pl.concat([pl.Series(values)[:1], pl.Series(values)[1:]], rechunk=False),
    "Arrow": pa.array,
    "Arrow slice": lambda values: sliced(pa.array(values)),
    "Arrow chunks": lambda values: chunked(pa.array(values)),
    "Arrow runs": lambda values: runs(pa.array(values)),
    "Arrow dictionary": lambda values: coded(pa.array(values)),
    "Arrow list scalar": lambda values: pa.array([values])[0],
    "Arrow protocol": OnlyArrow,
}
FLAT = ANY | {
    "dict keys": lambda values: dict.fromkeys(values).keys() if len(set(values)) == len(values) else values,
    "NumPy": np.array,
    "NumPy scalars": lambda values: list(np.array(values)),
    "Arrow scalars": lambda values: list(pa.array(values)),
    "pandas": pd.Series,
    "pandas Index": pd.Index,
    "pandas nullable": pd.array,
    "pandas nullable Series": lambda values: pd.Series(values).convert_dtypes(),
    "pandas array": lambda values: pd.Series(values).array,
    "pandas Categorical": pd.Categorical,
    "pandas category": lambda values: pd.Series(values, dtype="category"),
    "pandas CategoricalIndex": pd.CategoricalIndex,
    "pandas sparse": lambda values: pd.Series(pd.arrays.SparseArray(values)),
    "Polars objects": lambda values: pl.Series(values, dtype=pl.Object),
}
TEXTS = FLAT | {
    "NumPy StringDType": lambda values: np.array(values, np.dtypes.StringDType()),
    "pandas Python strings": lambda values: pd.Series(values, dtype="string[python]"),
    "Polars Categorical": lambda values: pl.Series(values, dtype=pl.Categorical),
    "Polars Enum": lambda values: pl.Series(values, dtype=pl.Enum(["unused", *values])),
    "large_string": lambda values: pa.array(values, pa.large_string()),
    "string_view": lambda values: sliced(pa.array(values, pa.string_view())),
    "runs of string_view": lambda values: runs(pa.array(values, pa.string_view())),
    "dictionaries that differ": lambda values: pa.chunked_array([pc.dictionary_encode([each]) for each in values]),
}
INTEGERS = FLAT | {
    "range": lambda values: range(values[0], values[-1] + 1),
    "RangeIndex": lambda values: pd.RangeIndex(values[0], values[-1] + 1),
    "Polars UInt8": lambda values: pl.Series(values, dtype=pl.UInt8),
    "Polars Int128": lambda values: pl.Series(values, dtype=pl.Int128),
}
MASKS = FLAT | {"bool8": lambda values: pa.ExtensionArray.from_storage(pa.bool8(), pa.array(np.int8(values)))}
LISTS = ANY | {
    "NumPy": np.array,
    "pandas of arrays": lambda values: pa.array(values).to_pandas(),
    "list of pandas": lambda values: list(map(pd.Series, values)),
    "list of Polars": lambda values: list(pl.Series(values)),
    "list of Arrow scalars": lambda values: list(pa.array(values)),
    "Polars Array": lambda values: pl.Series(values).list.to_array(len(values[0])),
    "large_list": lambda values: pa.array(values, pa.large_list(element(values))),
    "fixed_size_list": lambda values: sliced(pa.array(values, pa.list_(element(values), len(values[0])))),
    "list_view": lambda values: pa.array(values[::-1], pa.list_view(element(values))).take([2, 1, 0]),
    "large_list_view": lambda values: pa.array(values, pa.large_list_view(element(values))),
}
TOKENS = LISTS | {"Polars Categorical": lambda values: pl.Series(values, dtype=pl.List(pl.Categorical))}
VECTORS = LISTS | {
    "pandas frame": pd.DataFrame,
    "pandas nullable frame": lambda values: pd.DataFrame(values, dtype="Float32"),
    "pandas frame of lists": lambda values: pd.DataFrame({"vector": values}),
    "Polars frame": lambda values: pl.DataFrame(values, orient="row"),
    "Polars frame of lists": lambda values: pl.DataFrame({"vector": values}),
    "Arrow table of lists": lambda values: pa.table({"vector": values}),
}


def maps(values):
    pairs = [list(zip(row["indices"], row["values"], strict=True)) for row in values]
    return pa.array(pairs, pa.map_(pa.int32(), pa.float32()))


SPARSE = ANY | {"map": maps, "Polars from a map": lambda values: pl.Series(maps(values))}
DICTS = ANY | {
    "iterator": iter,
    "pandas frame": pd.DataFrame,
    "Polars frame": lambda values: pl.DataFrame(values, schema_overrides={"word": pl.Categorical}),
    "Arrow table": pa.Table.from_pylist,
    "Arrow stream": lambda values: pa.Table.from_pylist(values).to_reader(),
    "NumPy records": lambda values: pd.DataFrame(values).to_records(index=False),
}

WORDS, ROWS = ["owl", "kite", "wren"], [[1.0, 0.5], [0.25, 1.0], [-1.0, 2.0]]
BAGS = [{"indices": [2, 9, 2], "values": [1.0, 2.0, 0.5]}, {"indices": [9], "values": [3.0]}]
BAGS.append({"indices": [4], "values": [-1.0]})


def added(db, *arguments, **options):
    db.upsert(*arguments, **options)
    return next(db.batches()).to_arrow().to_pylist()


def filled(db, ids=(1, 2, 3)):
    db.upsert(list(ids), ROWS, {"word": WORDS, "n": [1, 2, 3]}, WORDS, BAGS)
    return db


def updated(db, ids, metadata):
    db.update_metadata(ids, metadata)
    return next(db.batches()).metadata


def dense():
    return sdb.Index.build(ROWS, device="cpu")


def keywords(texts=WORDS, **options):
    return sdb.TextIndex.build(texts, device="cpu", **options)


def sparse(vectors=BAGS):
    return sdb.SparseIndex.build(vectors, device="cpu")


def after(index, change, queries=ROWS):
    change(index)
    return index.search(queries)


def row_set(rows):
    (members := dense().row_set()).add(rows)
    return list(members)


def without(forms, name):
    return {each: form for each, form in forms.items() if each != name}


def ids_cases(forms, ids, name):
    return {
        f"{name} ids of add": (forms, ids, lambda db, x: added(db, x, ROWS)),
        f"{name} ids of get": (forms, ids[1:], lambda db, x: filled(db, ids).get(x).ids),
        f"{name} ids of delete": (forms, ids[1:], lambda db, x: filled(db, ids).delete(x)),
        f"{name} ids of update": (forms, ids[1:], lambda db, x: updated(filled(db, ids), x, {"n": [8, 9]})),
        f"{name} ids of exclude": (forms, ids[1:], lambda db, x: filled(db, ids).search(ROWS, exclude=x).ids),
    }


# For each parameter: the forms that suit it, a list to put in them, and a call that shows how it was read.
CASES = {
    **ids_cases(TEXTS, WORDS, "text"),
    **ids_cases(INTEGERS, [1, 2, 3], "integer"),
    "text": (TEXTS, WORDS, lambda db, x: added(db, [1, 2, 3], text=x)),
    "vectors of a collection": (VECTORS, ROWS, lambda db, x: added(db, [1, 2, 3], x)),
    "sparse": (SPARSE, BAGS, lambda db, x: added(db, [1, 2, 3], sparse=x)),
    "metadata": (DICTS, [{"n": 1, "word": each} for each in WORDS], lambda db, x: added(db, [1, 2, 3], ROWS, x)),
    "metadata of update": (DICTS, [{"word": "a"}, {"word": "b"}], lambda db, x: updated(filled(db), [1, 2], x)),
    "field of text": (TEXTS, WORDS, lambda db, x: added(db, [1, 2, 3], ROWS, {"x": x})),
    "field of integers": (INTEGERS, [1, 2, 3], lambda db, x: added(db, [1, 2, 3], ROWS, {"x": x})),
    "field of floats": (FLAT, [0.5, 1.5, 2.5], lambda db, x: added(db, [1, 2, 3], ROWS, {"x": x})),
    "field of booleans": (MASKS, [True, False, True], lambda db, x: added(db, [1, 2, 3], ROWS, {"x": x})),
    "field of lists": (TOKENS, [[each, "a"] for each in WORDS], lambda db, x: added(db, [1, 2, 3], ROWS, {"x": x})),
    "one row's list": (TEXTS, WORDS, lambda db, x: added(db, 1, ROWS[0], {"x": x})),
    "$in of text": (TEXTS, WORDS[1:], lambda db, x: filled(db).count({"word": {"$in": x}})),
    "$nin of integers": (INTEGERS, [2, 3], lambda db, x: filled(db).count({"n": {"$nin": x}})),
    "text queries": (without(TEXTS, "Arrow scalars"), WORDS, lambda db, x: filled(db).search(text=x).ids),
    "vector queries": (VECTORS, ROWS, lambda db, x: filled(db).search(x).ids),
    "one vector query": (FLAT, ROWS[1], lambda db, x: filled(db).search(x).scores),
    "sparse queries": (SPARSE, BAGS, lambda db, x: filled(db).search(sparse=x).scores),
    "weights": (FLAT, [0.5, 2.0], lambda db, x: filled(db).search(ROWS[0], text="wren", weights=x).scores),
    "Index.build": (VECTORS, ROWS, lambda _, x: sdb.Index.build(x, device="cpu").search(ROWS)),
    "Index.add": (VECTORS, ROWS, lambda _, x: after(dense(), lambda index: index.add(x))),
    "Index.update": (INTEGERS, [1, 2], lambda _, x: after(dense(), lambda index: index.update(x, ROWS[:2]))),
    "Index.remove": (INTEGERS, [1, 2], lambda _, x: after(dense(), lambda index: index.remove(x))),
    "Index.gather": (INTEGERS, [1, 2], lambda _, x: dense().gather(x)),
    "exclude": (INTEGERS | {"iterator": iter, "set": set}, [1, 2], lambda _, x: dense().search(ROWS, exclude=x)),
    "only": (MASKS, [True, False, True], lambda _, x: dense().search(ROWS, only=x)),
    "groups": (FLAT, [5, 7, 5], lambda _, x: dense().search(ROWS, groups=x)),
    "RowSet.add": (INTEGERS, [1, 2], lambda _, x: row_set(x)),
    "TextIndex.build": (TEXTS, WORDS, lambda _, x: keywords(x).search(WORDS)),
    "TextIndex.search": (TEXTS, WORDS, lambda _, x: keywords().search(x)),
    "TextIndex.remove": (INTEGERS, [1, 2], lambda _, x: after(keywords(), lambda index: index.remove(x), WORDS)),
    "tokens": (TOKENS, [[each, "a"] for each in WORDS], lambda _, x: keywords(x).search(WORDS)),
    "stopwords": (TEXTS | {"set": set}, WORDS[1:], lambda _, x: keywords(stopwords=x).search(WORDS)),
    "SparseIndex.build": (SPARSE, BAGS, lambda _, x: sparse(x).search(BAGS)),
    "SparseIndex.search": (SPARSE, BAGS, lambda _, x: sparse().search(x)),
    "dense rows of a SparseIndex": (VECTORS, ROWS, lambda _, x: sparse(x).search(ROWS)),
    "sparse indices": (INTEGERS, [2, 3], lambda _, x: sparse().search({"indices": x, "values": [1, 2]})),
    "sparse values": (FLAT, [0.5, 2.0], lambda _, x: sparse().search({"indices": [2, 9], "values": x})),
    "ops.topk": (FLAT, [0.5, 2.5, 1.5], lambda _, x: sdb.ops.topk(x, 2)),
    "a sharded index's files": (without(TEXTS, "Arrow protocol"), ["a.npy", "b.npy"], lambda _, x: sources.as_paths(x)),
    "a sharded index's filter": (INTEGERS, [1, 2], lambda _, x: split_filters([range(2), range(2, 4)], only=x)),
}


@pytest.mark.parametrize("parameter", CASES)
def test_every_form_is_read_as_a_list_is(tmp_path, parameter):
    forms, values, call = CASES[parameter]

    def result(name, form):
        with sdb.open(tmp_path / name, device="cpu") as db:
            try:
                return repr(call(db, form(values)))
            except Exception as error:
                return error

    want = result("list", list)
    assert isinstance(want, str), want
    assert {name: got for name, form in forms.items() if (got := result(name, form)) != want} == {}


def test_missing_values_stay_in_their_rows():
    words, lists = ["a", None, "b"], [["a", None], None, []]
    for name in "pandas Arrow", "Polars", "Arrow slice", "Arrow chunks", "Arrow runs", "Arrow dictionary":
        assert [sequences.to_list(ANY[name](values)) for values in (words, lists)] == [words, lists], name


def test_weights_in_a_series_go_by_their_labels(tmp_path):
    db = filled(sdb.open(tmp_path, device="cpu"))
    assert db.search(ROWS[0], text="wren", weights=pd.Series({"text": 1, "vector": 0})).ids == [3]
    with pytest.raises(ValueError, match="weight of text"):
        db.search(ROWS[0], text="wren", weights={"text": 10**400})


@pytest.mark.parametrize("in_lists", [False, True])
def test_chunks_of_text_can_be_joined_past_2_gb(in_lists):
    """The chunks share one buffer, and are not joined here: 64-bit offsets are all that joining needs."""
    chunk = pa.array([["x" * 2**20]] if in_lists else ["x" * 2**20])
    column = sequences.to_native(pa.chunked_array([chunk] * 2100))
    assert column.type == (pa.large_list(pa.large_string()) if in_lists else pa.large_string())
    assert column[2099].as_py() == chunk[0].as_py()
