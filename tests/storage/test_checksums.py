"""Whatever part of a stored file is read, the reader gets the bytes that were written or an error."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from paths import FORMAT1

from ucan_dist.data.arrow_vectors import vector_column
from ucan_dist.data.row_ranges import RowRange
from ucan_dist.release import aligned
from ucan_dist.release.aligned import AlignedReader, to_parquet
from ucan_dist.release.manifest import MANIFEST, Stamp, read_manifest
from ucan_dist.release.output import Output
from ucan_dist.release.workspace import Task
from ucan_dist.storage.damage import Damaged, read_notes
from ucan_dist.storage.folder import Folder, traffic
from ucan_dist.storage.frames import frame, read_framed, read_frames, unframe


def rows(sizes, dimension=4, note=""):
    domains = np.repeat(list(sizes), list(sizes.values()))
    vectors = np.random.default_rng(0).normal(size=(len(domains), dimension)).astype(np.float32)
    ids = [f"id-{number}" for number in range(len(domains))]
    return pa.table({"id": ids, "domain": domains, "vector": vector_column(vectors), "note": [note + id for id in ids]})


def flipped(data, place):
    damaged = bytearray(data)
    damaged[place] ^= 1
    return bytes(damaged)


def write_aligned(folder, table, sizes):
    task = Task(folder, "part")
    task.write("a.parquet", to_parquet(table, sizes)[0])
    return task.files


def test_an_aligned_file_is_plain_parquet_and_is_read_a_part_at_a_time(place):
    folder, sizes = Folder.at(place), {"a": 900, "b": 100}
    table = rows(sizes, dimension=64)
    stamps = write_aligned(folder, table, sizes)
    assert pq.read_table(pa.BufferReader(folder.read("a.parquet"))).equals(table)
    reader, before = AlignedReader(folder, stamps), traffic["read"]
    assert reader.row_groups("a.parquet", [1]).equals(table.slice(900))
    assert reader.row_groups("a.parquet", columns=["note", "id"]).equals(table.select(["note", "id"]))
    assert traffic["read"] - before < stamps["a.parquet"].size / 4


def test_no_flipped_bit_in_an_aligned_file_goes_unnoticed(tmp_path):
    folder, sizes = Folder.at(str(tmp_path)), {"a": 3, "b": 2}
    stamps = write_aligned(folder, rows(sizes), sizes)
    data = folder.read("a.parquet")
    for place in range(len(b"PAR1"), len(data), 3):
        folder.write("a.parquet", flipped(data, place))
        with pytest.raises(Damaged, match=r"a\.parquet does not match"):
            AlignedReader(folder, stamps).row_groups("a.parquet")


@pytest.mark.parametrize("harm", ["cut short", "removed", "replaced by a valid file"])
def test_an_aligned_file_that_is_not_the_one_written_is_refused(place, harm):
    folder, sizes = Folder.at(place), {"a": 30}
    table = rows(sizes)
    stamps = write_aligned(folder, table, sizes)
    if harm == "removed":
        folder.remove(["a.parquet"])
    elif harm == "cut short":
        folder.write("a.parquet", b"PAR1")
    else:
        other = table.set_column(2, "vector", table["vector"].take(np.arange(30)[::-1]))
        assert write_aligned(folder, other, sizes)["a.parquet"].size == stamps["a.parquet"].size
    with pytest.raises(Damaged):
        AlignedReader(folder, stamps).row_groups("a.parquet")


def test_an_aligned_file_of_the_first_version_is_checked_too(tmp_path):
    output = Output(str(shutil.copytree(FORMAT1 / "out", tmp_path / "out")))
    folder, manifest = output.open()
    (name,) = (name for name in manifest.files if name.startswith("aligned/"))
    assert AlignedReader.of_release(folder, manifest).row_groups(name).equals(pq.read_table(folder.path(name)))
    folder.write(name, flipped(folder.read(name), manifest.files[name].size // 2))
    with pytest.raises(Damaged):
        AlignedReader.of_release(folder, manifest).row_groups(name, [0])
    assert [note.files for note in read_notes(output.folder)] == [[name]]


def test_many_one_row_domains_with_long_text_are_written():
    sizes = {f"domain-{number}": 1 for number in range(2_000)}
    table = rows(sizes, note=np.random.default_rng(0).bytes(1_500).hex())
    assert pq.read_table(pa.BufferReader(to_parquet(table, sizes)[0])).equals(table)


def test_frames_are_read_by_range_and_checked(tmp_path):
    folder, payloads = Folder.at(str(tmp_path)), [b"first", b"", np.arange(3)]
    data = b"".join(map(frame, payloads))
    folder.write("file", data)
    assert read_frames(folder, [("file", len(frame(b"first")), len(data))]) == [b"", np.arange(3).tobytes()]
    for harmed in [b"", bytes(len(data)), data[:-1], *(flipped(data, place) for place in range(len(data)))]:
        with pytest.raises(Damaged):
            unframe(harmed, "file")
    for read in (lambda: read_frames(folder, [("file", 0, 999)]), lambda: read_framed(folder, "gone")):
        with pytest.raises(Damaged):
            read()


@pytest.mark.parametrize(("sound", "harmed"), [(b'"dimension":8', b'"dimension":9'), (b'"format":1', b'"format":3')])
def test_a_manifest_checks_itself(tmp_path, sound, harmed):
    folder, manifest = Output(str(shutil.copytree(FORMAT1 / "out", tmp_path / "out"))).open()
    manifest.write(folder)
    data = folder.read(MANIFEST)
    assert (read_manifest(folder), json.loads(data)["dimension"]) == (manifest, 8)
    folder.write(MANIFEST, data.replace(sound, harmed))
    with pytest.raises(Damaged, match="does not match its checksum"):
        read_manifest(folder)


def test_a_large_file_is_checked_block_by_block(place, monkeypatch):
    monkeypatch.setattr("ucan_dist.release.manifest._BLOCK_BYTES", 4)
    folder, stamp = Folder.at(place), Stamp.of(b"0123456789")
    faults = [stamp.fault(folder, "file")]
    for data in (b"01234", b"0123456780", b"0123456789"):
        folder.write("file", data)
        faults.append(stamp.fault(folder, "file"))
    assert faults == ["is missing", "has the wrong size", "does not match its checksum", None]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_vectors_read_from_their_pages_are_those_that_pyarrow_reads(tmp_path, monkeypatch, dtype):
    matrix = np.random.default_rng(0).normal(size=(25_003, 33)).astype(dtype)
    table = pa.table({"id": np.arange(len(matrix)).astype(str), "vector": vector_column(matrix)})
    table = table.cast(table.schema.set(1, table.field("vector").with_nullable(False)))
    task = Task(Folder.at(str(tmp_path)), "task")
    task.write("a.parquet", to_parquet(table, {"large": 25_000, "small": 3})[0])
    reader, whole = (
        AlignedReader(task.folder, task.files),
        [RowRange("a.parquet", 0, 0, 25_000), RowRange("a.parquet", 1, 0, 3)],
    )
    np.testing.assert_array_equal(reader.read([whole[0].slice(7, 100)])[1], matrix[7:107])
    monkeypatch.delattr(aligned, "split_vectors")  # Only pyarrow's reading needs it.
    rows, vectors = reader.read(whole)
    np.testing.assert_array_equal(vectors, matrix)
    assert rows.equals(table.drop_columns("vector"))
