"""How many requests the stages make to an object store when every part of the input has rows of every domain."""

from pipeline_support import DIMENSION, assert_whole, config, write_input

import ucan_dist
from ucan_dist.data import keys
from ucan_dist.demo import made_up_cities
from ucan_dist.pipeline import gather

PARTS, DOMAINS, BUCKETS = 8, 6, 8


def test_gathering_reads_each_parts_files_once_and_changes_nothing_in_the_release(
    cluster, store, small_parts, tmp_path, monkeypatch
):
    table = made_up_cities({f"city-{number}": 120 for number in range(DOMAINS)}, DIMENSION)
    source, settings = (
        write_input(tmp_path / "in", table, PARTS),
        {"keep": [], "align": {"steps": 0, "start": "centre"}},
    )
    monkeypatch.setattr(keys, "BUCKET_KEYS", 2 * len(table) // BUCKETS)
    monkeypatch.setattr(gather, "TASK_FILES", PARTS // 2)
    reads = []
    store.before = lambda method, path: reads.append(path.split("/", 5)[-1]) if method == "GET" else None
    gathered = ucan_dist.run(config(source, f"{store.uri}/out", **settings))
    store.before = None

    def reads_of(prefix):
        return [position for position, name in enumerate(reads) if name.startswith(prefix)]

    for prefix in ("keys/", "work/sample-", "samples/", "aligned/"):
        assert len(reads_of(prefix)) == PARTS, prefix
    # Each bucket of keys, and each shard, then makes one request for each of the two gathering tasks.
    assert sum(position < reads_of("work/sample-")[0] for position in reads_of("work/gather-")) == 2 * BUCKETS
    assert sum(position > reads_of("aligned/")[0] for position in reads_of("work/gather-")) == 2 * DOMAINS
    assert len(gathered.manifest.lookup) == BUCKETS
    assert_whole(gathered, table)
    direct = ucan_dist.run(config(source, tmp_path / "out", **settings))
    compared = [name for name in direct.manifest.files if name.startswith(("shards/", "lookup/", "reference"))]
    assert [gathered.manifest.files[name] for name in compared] == [direct.manifest.files[name] for name in compared]
