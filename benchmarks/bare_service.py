"""The baseline for `serving.py`: a Serve app that makes one FAISS call for each request, on an embedded Ray.

    python benchmarks/bare_service.py OUTPUT PORT [--ours]

It holds every shard and a dictionary of every vector, and checks nothing. It has the same options of Serve as the
project's own application, which with `--ours` runs in its place, behind the same proxy.
"""

import contextlib
import signal
import sys

import faiss
import numpy as np
import pyarrow as pa

import ucan_dist
from ucan_dist.cluster.connection import Cluster
from ucan_dist.config import Resources


class BareSearch:
    """Answers a POST as a search by id, and any GET as a readiness check. Each domain must have a single shard."""

    def __init__(self, output):
        from ucan_dist.cluster.ray_internals import keep_replica_on_node_address

        keep_replica_on_node_address()
        release, self.shards, self.vectors = ucan_dist.load(output), {}, {}
        for domain, (shard,) in release.manifest.shards.items():
            index = faiss.read_index(release.folder.path(shard.index_file))
            ids = pa.ipc.open_file(release.folder.path(shard.rows_file)).read_all()["id"].to_pylist()
            self.vectors |= zip(ids, index.reconstruct_n(0, index.ntotal), strict=True)
            parameters = faiss.SearchParametersIVF(nprobe=shard.effort) if shard.effort else None
            self.shards[domain] = index, parameters, ids

    async def __call__(self, request):
        if request.method == "GET":
            return "ready"
        query = await request.json()
        index, parameters, ids = self.shards[query["within"]]
        scores, rows = index.search(self.vectors[query["id"]][np.newaxis], query["k"], params=parameters)
        hits = zip(rows[0].tolist(), scores[0].tolist(), strict=True)
        return {"hits": [{"id": ids[row], "domain": query["within"], "score": score} for row, score in hits]}


def main(output, port, ours_flag=None):
    with contextlib.suppress(KeyboardInterrupt), Cluster("local", Resources()) as cluster:
        _ = cluster.ray  # starts Ray, which must happen before Serve is imported
        from ray import serve

        from ucan_dist.serve.app import LOGGING, SINGLE_EVENT_LOOP, build

        serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
        options = {"ray_actor_options": {"runtime_env": {"env_vars": SINGLE_EVENT_LOOP}}, "logging_config": LOGGING}
        bare = serve.deployment(BareSearch, max_ongoing_requests=512, **options)
        serve.run(build({"output": output}) if ours_flag else bare.bind(output))
        signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
