"""The settings that error messages advise are taken from the message, applied, and must then give the right rows."""

import base64
import json
import re
import shlex

import numpy as np
import pytest
from input_files import CLEAN, DOMAINS, IDS, VECTORS, clean_columns, delimited, put, read, refusal

from ucan_dist.cli import main
from ucan_dist.config import Config

TABLE = delimited([("id", "domain", "vector"), *CLEAN])
PACKED = [np.float32(vector).tobytes() for vector in VECTORS]


def json_lines(vectors):
    rows = zip(IDS, DOMAINS, vectors, strict=True)
    return "\n".join(json.dumps({"id": name, "domain": domain, "vector": vector}) for name, domain, vector in rows)


CASES = {
    "Excel's CSV": ({"a.csv": TABLE.encode("cp1252")}, 0),
    "Excel's Unicode text": ({"a.txt": TABLE.encode("utf-16")}, 1),
    "UTF-16 with no mark": ({"a.csv": TABLE.replace("ã", "a").encode("utf-16-le")}, 0),
    "no header": ({"a.csv": delimited(CLEAN)}, 0),
    "no header and a column for each coordinate": (
        {"a.tsv": delimited(([*row[:2], *row[2]] for row in CLEAN), "\t")},
        0,
    ),
    "no header beside a matrix": ({"a.npy": np.array(VECTORS), "a.csv": "007,paris\nSão Paulo,NA\nNA,paris"}, 0),
    "bytes": ({"a.parquet": clean_columns(vector=PACKED)}, 0),
    "base64": ({"a.jsonl": json_lines(base64.b64encode(data).decode() for data in PACKED)}, 0),
    "nested": ({"a.jsonl": json_lines({"data": [{"embedding": vector}]} for vector in VECTORS)}, 0),
    "unknown format": ({"a.csv": TABLE, "more/model [1].pt": "weights"}, 0),
}


def follow_advice(folder, which):
    """Read with one of the `--set` arguments in the refusal, parsed as the shell and the command would."""
    advised = re.findall(r"--set ('[^']+'|[\w=-]+)", refusal(folder))[which]
    config = Config.read(None, shlex.split(advised), input="in", output="out")
    return read(folder, **config.columns.model_dump(), **config.reading().model_dump())


@pytest.mark.parametrize("case", CASES)
def test_following_the_advice_gives_the_right_rows(tmp_path, case):
    files, which = CASES[case]
    for name, content in files.items():
        put(tmp_path / name, content)
    rows = follow_advice(tmp_path, which).rows
    assert [(name.replace("Sao", "São"), *rest) for name, *rest in rows] == CLEAN


@pytest.mark.parametrize(
    ("suffix", "line_format"), [("txt", "%d"), ("txt", "%.6e"), ("csv", "%d,%.1f,%.1f"), ("tsv", "%d\t%.1f\t%.1f")]
)
def test_a_first_column_of_whole_numbers_may_be_ids_or_coordinates(tmp_path, suffix, line_format):
    for name in ("en", "fr"):
        np.savetxt(tmp_path / f"{name}.{suffix}", [[5, 1, 2], [7, 3, 4]], line_format)
    assert follow_advice(tmp_path, 0).vectors.tolist() == [[1, 2], [3, 4]] * 2
    assert "holds vectors and no ids" in refusal(tmp_path, header="vector")
    for name in ("en", "fr"):
        put(tmp_path / f"{name}_ids.txt", "a\nb\n")
    assert read(tmp_path, header="vector").rows[:2] == [("a", "en", [5, 1, 2]), ("b", "en", [7, 3, 4])]


def test_a_dry_run_counts_the_na_that_it_kept_and_its_advice_makes_them_missing(tmp_path, capsys):
    path = put(tmp_path / "a.csv", TABLE + 'x,rome,"1,2,3"\n')
    command = ["run", "--input", str(path), "--output", str(tmp_path / "out"), "--dry-run"]
    assert main(command) == 0
    assert (
        "may be a name: 2. If it stands for a missing value, give --set missing_values=NA." in capsys.readouterr().out
    )
    assert main([*command, "--set", "missing_values=NA"]) == 0
    assert "Rows that will be rejected: 2 (no domain: 1, no id: 1). That is over limits." in capsys.readouterr().out


def test_a_dry_run_names_domains_that_are_spelt_nearly_alike(tmp_path, capsys):
    path = put(tmp_path / "a.parquet", clean_columns(domain=["Z\xfcrich", "zu\u0308rich", "Bern"]))
    assert main(["run", "--input", str(path), "--output", str(tmp_path / "out"), "--dry-run"]) == 0
    assert "spelt nearly alike: 'Z\\xfcrich' and 'zu\\u0308rich'." in capsys.readouterr().out
