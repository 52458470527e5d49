"""word2vec text and JSON Lines."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from input_files import CLEAN, clean_columns, put, read, refusal

from ucan_dist.data import text

WORDS = ["new york", "route 66", "web 2.0", "a\u00a0b", "\u00a0", "\u2028", "id", "vector", '"', ",", "1984", "3.14159"]


def read_words(folder, content, **columns):
    put(folder / "wiki.fr.txt", "")
    put(folder / "wiki.de.txt", "0 2\n")
    put(folder / "wiki.en.txt", content)
    return read(folder, **columns)


@pytest.mark.parametrize("count_line", ["", f"{len(WORDS)} 2\n"])
@pytest.mark.parametrize("line", ["{} {} 0.5\n", "{} {} 0.5 \n", "{}\t{}\t0.5\n", "{}\t{}  0.5\n"])
def test_the_last_fields_are_the_vector(tmp_path, count_line, line):
    found = read_words(tmp_path, count_line + "".join(line.format(word, n) for n, word in enumerate(WORDS)))
    assert found.rows == [(word, "wiki.en", [n, 0.5]) for n, word in enumerate(WORDS)]
    assert found.origins == [("wiki.en.txt", n + 1) for n in range(len(WORDS))]


def test_word_files_go_by_their_names_whatever_the_columns_are_called(tmp_path):
    assert read_words(tmp_path, "cat 1 2\n", id="word", domain="language").rows == [("cat", "wiki.en", [1, 2])]


def test_bad_lines_among_words(tmp_path):
    found = read_words(tmp_path, "a 0.125 0.25 0.5\nb 1\nc 1 2\nd\ne 1 x\nf 3 4\ng 5 6\nh 7 8\n")
    assert found["id"] == list("cfgh")
    assert [one[1:] for one in found.rejects] == [
        (1, None, "more values than the other lines have"),
        (2, "b", "1 values where the other vectors have 2"),
        (4, "d", "no vector"),
        (5, "e", "text that is not a number"),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("3 2\na 1 2\nb 3 4\n", "has 2 rows, and its first line promises 3"),
        ("1 2\na 0.125 0.25 0.5\n", "Check the dimension on the first line"),
        ("2 3\n0.5 1.5 2.5\n3.5 4.5 5.5\n", "promises an id and 3 values on each line"),
        ("name city v0 v1\na 1 0.5 1.5\n", "Found: name, city, v0, v1. Set columns.id"),
        ("a 0,5 1,5\n", "is not word2vec text"),
    ],
)
def test_word_files_that_cannot_be_read_say_why(tmp_path, content, expected):
    put(tmp_path / "fr.vec", "0 2\n")
    put(tmp_path / "en.vec", content)
    assert expected in refusal(tmp_path)


def put_lines(folder, objects):
    return put(folder / "a.jsonl", "\n".join(one if isinstance(one, str) else json.dumps(one) for one in objects))


@pytest.mark.parametrize(
    "vector",
    [
        lambda values: {"vector": values},
        lambda values: {"Embedding": values},
        lambda values: {"vector": str(values)},
        lambda values: {"vector": list(map(str, values))},
        lambda values: {"features": {"type": 1, "values": values}},
        lambda values: {f"v{n}": value for n, value in enumerate(values)},
    ],
)
def test_ways_to_put_a_vector_in_json(tmp_path, vector):
    noise = {"meta": {"id": 5, "tags": ["a"]}, "text": 'say "id": 5'}
    objects = [noise | {"id": one, "domain": domain} | vector(values) for one, domain, values in CLEAN]
    assert read(put_lines(tmp_path, objects)).rows == CLEAN


def test_json_ids_are_exact_and_may_change_type(tmp_path):
    ids = [2**53, None, 2**53 + 1, 2**64 - 1, "007", -1, float("nan")]
    found = read(put_lines(tmp_path, ({"id": one, "domain": 1, "vector": [1, 2]} for one in ids)))
    assert found["id"] == [str(2**53), str(2**53 + 1), str(2**64 - 1), "007", "-1"]
    assert found.rejects == [("a.jsonl", 2, None, "no id"), ("a.jsonl", 7, None, "no id")]


def test_a_nan_in_a_column_that_is_not_read_does_no_harm(tmp_path):
    objects = [{"id": one, "domain": domain, "vector": values, "price": float("nan")} for one, domain, values in CLEAN]
    assert read(put_lines(tmp_path, objects)).rows == CLEAN


@pytest.mark.parametrize("half", [chr(0xD83D), chr(0xDE00)], ids=["high", "low"])
def test_half_a_surrogate_pair_harms_only_a_row_that_needs_it(tmp_path, half):
    noise = {f"cut {half}": 1, "meta": {half: half}}
    objects = [noise | {"id": one, "domain": domain, "vector": values} for one, domain, values in CLEAN]
    assert read(put_lines(tmp_path, objects)).rows == CLEAN
    assert read(put(tmp_path / "b.json", json.dumps(objects))).rows == CLEAN
    assert 'Column "kind" is not in' in refusal(put_lines(tmp_path, objects), ["kind"])
    found = read(put_lines(tmp_path, [*objects, objects[0] | {"id": half}]))
    assert (found.rows, len(found.rejects)) == (CLEAN, 1)


def test_bad_json_lines(tmp_path):
    good = json.dumps({"id": "a", "domain": "x", "vector": [1, 2]})
    bad = [good.replace("[1, 2]", '"none"'), good[:-5], "[1, 2]", good + good]
    found = read(put_lines(tmp_path, [*bad, *[good] * 5, '{"id": "b", "domain": "x"}', "{}"]))
    assert found.origins == [("a.jsonl", number) for number in range(5, 10)]
    assert [one[1:] for one in found.rejects] == [
        *((number, None, "not a JSON object like the others") for number in range(1, 5)),
        (10, "b", "no vector"),
        (11, None, "no id"),
    ]


def test_a_rare_json_label_is_found_and_a_misspelt_one_is_not(tmp_path):
    row = {"id": "a", "domain": "x", "vector": [1, 2]}
    path = put_lines(tmp_path, [row] * 300 + [row | {"größe": 7}, row | {"größe": True}])
    assert read(path, ["größe"])["größe"] == [None] * 300 + ["7", "true"]
    assert 'Column "grösse" is not in' in refusal(path, ["grösse"])


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_and_objects_that_follow_each_other(tmp_path, monkeypatch, indent):
    monkeypatch.setattr(text, "BLOCK_BYTES", 7)
    frame, path = pd.DataFrame(clean_columns()), tmp_path / "a.json"
    assert read(put(path, frame.to_json(orient="records", indent=indent, force_ascii=False))).rows == CLEAN
    assert (
        read(put(path, "\r\n".join(json.dumps(row, indent=indent) for row in frame.to_dict("records")))).rows == CLEAN
    )
    assert "If it is cut short" in refusal(put(path, frame.to_json(orient="records", indent=indent)[:-1]))


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table"])
def test_the_advice_for_the_other_json_of_pandas_works(tmp_path, orient):
    frame, path = pd.DataFrame(clean_columns()), tmp_path / "a.json"
    assert 'orient="records", lines=True' in refusal(put(path, frame.to_json(orient=orient)))
    assert read(put(path, frame.to_json(orient="records", lines=True))).rows == CLEAN


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_nested_keys_by_dotted_names(tmp_path, suffix):
    rows = [
        {"a.b": name, "meta": {"City": domain, "kind": 7}, "reply": {"data": [{"index": 0, "embedding": vector}]}}
        for name, domain, vector in CLEAN
    ]
    rows.append({"a.b": "empty", "meta": {"City": "x"}, "reply": {"data": []}})
    path = (
        put_lines(tmp_path, rows)
        if suffix == "jsonl"
        else put(tmp_path / "a.parquet", pa.Table.from_pylist(rows).to_pydict())
    )
    for vector in ("reply.data[0].embedding", "reply.data.0.embedding"):
        found = read(path, ["meta.kind"], id="a.b", domain="meta.city", vector=vector)
        assert (found.rows, list(map(str, found["meta.kind"]))) == (CLEAN, ["7"] * 3)
        assert [reject[2:] for reject in found.rejects] == [("empty", "no vector")]
    assert "meta.City, meta.kind" in refusal(path, id="a.b", domain="meta.town")


def test_a_nested_key_may_be_rare_and_its_neighbours_irregular(tmp_path):
    rows = [{"id": "a", "domain": "x", "vector": [1, 2], "meta": {"other": other}} for other in [1, [2], {}] * 99]
    path = put_lines(tmp_path, [*rows, rows[0] | {"meta": {"kind": 5}}])
    assert read(path, ["meta.kind"])["meta.kind"] == [None] * 297 + ["5"]


def test_word_vectors_with_commas_between_their_values(tmp_path):
    found = read_words(tmp_path, "2 2\nnew york 0.5,-1\nb 2,0.25\n")
    assert found.rows == [("new york", "wiki.en", [0.5, -1]), ("b", "wiki.en", [2, 0.25])]


def test_numbered_nodes_are_ids(tmp_path):
    assert read_words(tmp_path, "7 0.5 1.5\n3 2.5 3.5\n")["id"] == ["7", "3"]


def test_binary_word2vec_as_gensim_writes_it(tmp_path):
    from gensim.models import KeyedVectors

    words, vectors = ["é", "a", "日本"], np.frombuffer(b" \n ?" * 6, np.float32).reshape(3, 2)
    model = KeyedVectors(2)
    model.add_vectors(words, vectors)
    for name in ("en", "fr"):
        model.save_word2vec_format(str(tmp_path / f"{name}.bin"), binary=True)
    found = read(tmp_path)
    assert (found["id"], found.vectors.tolist()) == (words * 2, vectors.tolist() * 2)
    model.save_word2vec_format(str(tmp_path / "fr.bin"), binary=False)
    assert "fr.bin is word2vec text, not binary. Name it .vec." in refusal(tmp_path)
    (tmp_path / "fr.bin").rename(tmp_path / "fr.vec")
    assert read(tmp_path).rows == found.rows
