"""The baseline: apply and index as one would first write them with Ray Data and FAISS.

    python benchmarks/plain_pipeline.py INPUT RELEASE_OUTPUT FOLDER [LISTS]

It applies the very same maps as the release does, and brings each index to the same recall. Writes FOLDER/result.json.
An index has 4 sqrt(rows) lists and is trained on all its rows, or has LISTS and is trained on 64 rows for each.
"""

import json
import sys
import time
from pathlib import Path

from measuring import stay_on_loopback

RECALL = 0.95
TRAINING_ROWS_PER_LIST = 64


class Apply:
    def __init__(self, output):
        import ucan_dist

        self.alignment = ucan_dist.load(output).alignment

    def __call__(self, batch):
        import numpy as np

        return batch | {"vector": self.alignment.transform(np.stack(batch["vector"]), batch["domain"])}


def build_index(folder, domain, other, lists):
    import faiss
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    def read(name):
        table = pq.read_table(folder / "aligned" / name, columns=["id", "vector"])
        column = table["vector"].combine_chunks()
        return table["id"], getattr(column, "storage", column).flatten().to_numpy().reshape(len(table), -1)

    ids, vectors = read(domain)
    factory = f"IVF{lists or int(4 * len(ids) ** 0.5)},SQ8"
    index = faiss.index_factory(vectors.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
    drawn = np.random.default_rng(0).permutation(len(ids))[: TRAINING_ROWS_PER_LIST * lists] if lists else slice(None)
    index.train(vectors[drawn])
    index.add(vectors)
    queries = read(f"{other}/{next((folder / 'aligned' / other).iterdir()).name}")[1][:256]
    truth = faiss.knn(queries, vectors, 10, faiss.METRIC_INNER_PRODUCT)[1]
    while True:
        recall = np.mean((index.search(queries, 10)[1][:, :, None] == truth[:, None]).any(2))
        if recall >= RECALL or index.nprobe >= index.nlist:
            break
        index.nprobe *= 2
    faiss.write_index(index, str(folder / f"{domain}.faiss"))
    pq.write_table(pa.table({"id": ids}), folder / f"{domain}.ids.parquet")
    return float(recall)


def main(source, output, folder, lists=None):
    stay_on_loopback()
    import ray

    ray.init(include_dashboard=False, logging_level="ERROR", log_to_driver=False)
    ray.data.DataContext.get_current().enable_progress_bars = False
    cpus, gpus = (int(ray.cluster_resources().get(name, 0)) for name in ("CPU", "GPU"))
    began = time.perf_counter()
    # Whole CPUs for the actors would leave none for reading, and hang.
    actors = ray.data.ActorPoolStrategy(size=min(cpus, 8 * gpus) if gpus else cpus)
    ray.data.read_parquet(source).map_batches(
        Apply,
        fn_constructor_args=(output,),
        batch_size=65_536,
        compute=actors,
        num_cpus=0.5,
        num_gpus=gpus / actors.min_size,
    ).write_parquet(str(folder / "aligned"), partition_cols=["domain"])
    applied = time.perf_counter()
    domains = sorted(path.name for path in (folder / "aligned").iterdir())
    task = ray.remote(num_cpus=max(1, cpus // len(domains)))(build_index)
    recalls = ray.get([task.remote(folder, name, domains[place - 1], lists) for place, name in enumerate(domains)])
    result = {"apply": applied - began, "index": time.perf_counter() - applied, "recall": min(recalls)}
    (folder / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), *map(int, sys.argv[4:]))
