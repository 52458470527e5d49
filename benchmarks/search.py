"""The speed of searches against bare FAISS, and the choice of a score for searches of several domains.

python benchmarks/search.py speed OUTPUT    about 20 seconds, on a local release such as pipeline.py's FOLDER/reused
python benchmarks/search.py scale DATA      about 30 seconds
"""

import argparse
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from measuring import UCAN, best_of, markdown, timed

import ucan_dist
from ucan_dist.data.arrays import as_matrix, unit_rows

QUERIES = 2_000
RECALL_QUERIES = 500


def shard_ids(release, shard):
    return pa.ipc.open_file(release.folder.path(shard.rows_file)).read_all()["id"]


def against_faiss(release, ids, source, within):
    """Bare FAISS searches the same shards at their stored effort, and is handed the query vectors."""
    shards = [
        (faiss.read_index(release.folder.path(shard.index_file)), shard) for shard in release.manifest.shards[within]
    ]
    vectors = faiss.read_index(release.folder.path(release.manifest.shards[source][0].index_file)).reconstruct_n(
        0, len(ids)
    )
    dimension, names = release.manifest.dimension, np.concatenate([shard_ids(release, shard) for _, shard in shards])
    if release.manifest.ranking == "csls":
        vectors[:, dimension] = -1

    def bare(queries=vectors, exact=False):
        found, start = [], 0
        for index, shard in shards:
            parameters = faiss.SearchParametersIVF(nprobe=10**6 if exact else shard.effort) if shard.effort else None
            scores, rows = index.search(queries, 10, params=parameters)
            found.append((scores, rows + start))
            start += shard.rows
        return faiss.merge_knn_results(*map(np.array, zip(*found, strict=True)), keep_max=True)[1]

    def recall(hits):
        return f"{(np.reshape(hits, (-1, 10, 1))[:RECALL_QUERIES] == truth[:, None]).any(2).mean():.3f}"

    truth, aligned = names[bare(vectors[:RECALL_QUERIES], exact=True)], vectors[:, :dimension].copy()
    ways = {
        "bare FAISS": bare,
        "`search_aligned`, with the same vectors": lambda: release.search_aligned(ids, aligned, source, within),
        "`search_many`, which also looks up each id": lambda: release.search_many(ids, within),
    }
    seconds = np.min([[best_of(5, way) for way in ways.values()] for _ in range(4)], 0)  # They take turns.
    hits = [names[bare()], *(way()["id"].to_numpy() for way in list(ways.values())[1:])]
    return {
        f"{len(ids):,} queries, {label}": {
            "ms": f"{1e3 * time:.1f}",
            "ratio": f"{time / seconds[0]:.2f}",
            "recall@10": recall(found),
        }
        for label, time, found in zip(ways, seconds, hits, strict=True)
    }


def speed(output):
    """Print the times of batches and of single searches, with each option in turn."""
    release = ucan_dist.load(output)
    (source, within), column = release.domains[:2], release.manifest.filters[0]
    ids = shard_ids(release, release.manifest.shards[source][0])[:QUERIES].to_pylist()
    print(markdown(against_faiss(release, ids, source, within)), end="\n\n", flush=True)

    ids = ids[:200]
    values = sorted(row[column] for row in release.get(ids, fields=column)["fields"].to_pylist())
    first_page = np.reshape(release.search_many(ids, within)["id"].to_numpy(), (len(ids), -1)).tolist()
    cases = {
        "No options": {},
        "One field": {"fields": [column]},
        "A range that passes half the rows": {"where": {column: {">=": values[len(ids) // 2]}}},
        "`!=` one value": {"where": {column: {"!=": values[0]}}},
        "The best 10 excluded": {"exclude": first_page},
        f"All {len(release.domains):,} domains": {"within": None},
    }
    table = {}
    for label, options in cases.items():
        options = {"within": within} | options
        singles = [options | ({"exclude": page} if "exclude" in options else {}) for page in first_page[:20]]
        alone = best_of(
            3, lambda calls=singles: [release.search(id, **call) for id, call in zip(ids, calls, strict=False)]
        )
        batch = best_of(3, lambda options=options: release.search_many(ids, **options))
        table[label] = {
            "ms alone": f"{1e3 * alone / len(singles):.2f}",
            "ms in a batch": f"{1e3 * batch / len(ids):.3f}",
        }
    print(markdown(table))
    for label, flags in (("one domain", ["--within", within]), ("all domains", [])):
        seconds = min(timed(*UCAN, "search", output, ids[0], *flags).seconds for _ in range(3))
        print(f"ucan search, {label}: {seconds:.2f} s")


def scale(data):
    """Print each score's quality when 1,000 rows search all domains, and the share of hits in their own domain."""
    rng, table = np.random.default_rng(0), {}
    for name in ("venues_yelp", "venues_foursquare_us", "venues_simulated", "tatoeba_mbert"):
        rows = pq.read_table(data / f"{name}.parquet")
        vectors, domains = as_matrix(rows["vector"].to_numpy()).copy(), rows["domain"].to_numpy()
        if "category" in rows.column_names:  # The fit sees half of the labels, and the other half score the hits.
            labels, is_hidden = rows["category"].to_numpy(), rng.random(len(rows)) < 0.5
            alignment = ucan_dist.fit(vectors, domains, {"category": np.where(is_hidden, None, labels)}, steps=0)
            vectors, is_scored = (
                alignment.transform(vectors, domains),
                is_hidden & rows["category"].is_valid().to_numpy(),
            )
            queries = rng.permutation(np.flatnonzero(is_scored))[:1_000]
        else:
            for domain in set(domains):
                vectors[domains == domain] = unit_rows(vectors[domains == domain] - vectors[domains == domain].mean(0))
            pairs, ids = pq.read_table(data / f"{name}_pairs.parquet")[::3], rows["id"].to_pylist()
            queries, answers = (
                np.array([ids.index(id) for id in pairs[f"{side}_id"].to_pylist()]) for side in ("source", "target")
            )
        penalties = np.zeros(len(rows), np.float32)
        for domain in sorted(set(domains)):
            others = vectors[rng.permutation(np.flatnonzero(domains != domain))[:4_096]]
            nearest = np.partition(vectors[domains == domain] @ others.T, -10, axis=1)[:, -10:]
            penalties[domains == domain] = nearest.mean(1) / 2
        cosines, is_own = vectors[queries] @ vectors.T, domains[queries][:, None] == domains
        cosines[np.arange(len(queries)), queries] = -9
        table[name] = {}
        for label, scores in {
            "mixed": cosines - penalties * ~is_own,
            "cosine": cosines,
            "CSLS": cosines - penalties,
        }.items():
            best = np.argpartition(-scores, 10, axis=1)[:, :10]
            if "category" in rows.column_names:
                quality = (labels[best] == labels[queries][:, None])[is_scored[best]].mean()
            else:
                quality = (best == answers[:, None]).any(1).mean()
            table[name][label] = f"{quality:.2f} / {np.take_along_axis(is_own, best, 1).mean():.0%}"
    print(markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=["speed", "scale"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    {"speed": speed, "scale": scale}[options.part](options.folder)
