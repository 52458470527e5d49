"""Inputs for the pipeline's tests, and checks on what a run leaves."""

import sys
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import ucan_dist
from ucan_dist.data.arrow_vectors import vector_column, vector_matrix
from ucan_dist.demo import made_up_cities
from ucan_dist.release.output import Output
from ucan_dist.storage.folder import Folder

UCAN = [sys.executable, "-m", "ucan_dist"]
SIZES = {"north": 1_200, "south": 1_000, "east": 800}
DIMENSION = 48
ALIGN = {"alpha": [6, 60], "steps": 60, "start": "anchored"}


def cities(**more):
    """Further domains leave the first three as they are."""
    return made_up_cities(SIZES | more, DIMENSION)


def only(table, *domains):
    return table.filter(pc.is_in(table["domain"], pa.array(domains)))


def with_vectors(table, matrix):
    return table.set_column(table.column_names.index("vector"), "vector", vector_column(matrix.astype(np.float32)))


def write_file(folder, name, table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    Folder.at(str(folder)).write(name, sink.getvalue())


def write_input(folder, table, files=6):
    """Each file has rows of every domain."""
    for number in range(files):
        write_file(folder, f"{number}.parquet", table.take(np.arange(number, len(table), files)))
    return folder


def copy_folder(source, destination):
    """Copy every file below one path or URI to another."""
    source, destination = Folder.at(str(source)), Folder.at(str(destination))
    for name in source.files():
        destination.copy_from(source, name)


def config(source, output, **settings):
    return ucan_dist.Config(input=source, output=output, **{"keep": ["category"]} | settings)


def arguments(source, output, **settings):
    """Those of `ucan run`. A name such as align__steps stands for align.steps."""
    assignments = [f"--set={name.replace('__', '.')}={value}" for name, value in settings.items()]
    return ["run", "--input", str(source), "--output", str(output), "--keep", "category", *assignments]


def training_arguments(source, output):
    return arguments(source, output, **{f"align__{name}": value for name, value in ALIGN.items()})


def read_folder(folder):
    return pa.concat_tables(pq.read_table(pa.BufferReader(folder.read(name))) for name in sorted(folder.files()))


def in_order(table):
    return table.sort_by([("domain", "ascending"), ("id", "ascending")])


def aligned(release):
    return in_order(read_folder(Folder.at(release.report.aligned)))


def aligned_vectors(release):
    return vector_matrix(aligned(release)["vector"])


def assert_whole(release, table, tolerance=1e-5):
    """The release has just the files in its manifest, and each row of `table` once, aligned and searchable."""
    assert set(release.folder.files()) == {*release.manifest.files, "manifest.json"}
    for name in release.manifest.files:
        release.manifest.read(release.folder, name)
    rows, table = aligned(release), in_order(table)
    assert rows.select(["id", "domain"]).to_pydict() == table.select(["id", "domain"]).to_pydict()
    expected = release.alignment.transform(vector_matrix(table["vector"]), table["domain"])
    np.testing.assert_allclose(vector_matrix(rows["vector"]), expected, atol=tolerance)
    counts = release.report.rows
    assert (counts.indexed, counts.read) == (len(table), len(table) + counts.rejected + counts.forgotten)
    for domain in release.domains:
        own = only(table, domain)
        with warnings.catch_warnings(action="ignore", category=ucan_dist.FailedAlignmentWarning):
            hits = release.search_vector(vector_matrix(own["vector"])[0], domain, domain, k=len(own) + 5)
        assert sorted(hit.id for hit in hits) == own["id"].to_pylist()


def current(output):
    return Output(str(output)).current()


def names(output):
    return Output(str(output)).names()


def stage_lines(stderr):
    """What each stage's line says, by stage."""
    return {line.split()[1]: line.split(" s  ", 1)[1] for line in stderr.splitlines() if " s  " in line}


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*"))
