"""Times each kind of request to `ucan serve`, one at a time, on any output. Then it times `ucan search` as a command.

    python benchmarks/requests_by_kind.py OUTPUT [--repeats 50]

The first query by vector is timed after the start, and again after a switch. The switch and the pins need two releases
in the output, as `serving.py` leaves in FOLDER/out. The release that was current is made so again at the end.
"""

import argparse
import contextlib
import http.client
import json
import os
import signal
import statistics
import time

import numpy as np
import pyarrow as pa
from measuring import UCAN, markdown, stay_on_loopback, timed
from serving import UCAN_SERVE, running

import ucan_dist
from ucan_dist.release.output import Output


class Client:
    def __init__(self, port, repeats):
        self._connection, self._repeats, self.table = http.client.HTTPConnection("127.0.0.1", port), repeats, {}

    def send(self, path, body=None, status=200):
        """Return the response's body, and the milliseconds that it took."""
        data = body and json.dumps(body)
        began = time.perf_counter()
        self._connection.request("POST" if body else "GET", path, data)
        response = self._connection.getresponse()
        text = response.read()
        assert response.status == status, text
        return text, 1e3 * (time.perf_counter() - began)

    def measure(self, title, path, bodies=(None,), status=200):
        """Add a row to the table. The bodies are sent in turn, so that later requests do not just repeat the first."""
        first, second, *later = (self.send(path, bodies[n % len(bodies)], status)[1] for n in range(self._repeats))
        times = {"first ms": first, "second ms": second, "later, median ms": statistics.median(later)}
        self.table[title] = {column: f"{milliseconds:.1f}" for column, milliseconds in times.items()}


def queries(release, count=50):
    """Return searches by id and by vector from the release's last domain within its first."""
    domain, within = release.domains[-1], release.domains[0]
    rows = pa.ipc.open_file(release.folder.read(release.manifest.shards[domain][0].rows_file)).read_all()
    width = release.report.widths.get(domain, release.report.dimension)
    vectors = np.random.default_rng(0).normal(size=(count, width)).round(4).tolist()
    shared = {"domain": domain, "within": within}
    return [shared | {"id": id} for id in rows["id"][:count].to_pylist()], [shared | {"vector": v} for v in vectors]


def measure_service(client, output, release):
    by_id, by_vector = queries(release)

    def with_fields(bodies, **fields):
        return [body | fields for body in bodies]

    client.send("/health")  # which opens the connection
    client.measure("By vector, as the service's first query", "/search", by_vector)
    client.measure("By id", "/search", by_id)
    client.measure("By id, expecting a space", "/search", with_fields(by_id, expect_space=release.space))
    client.measure("By id, expecting another space (409)", "/search", with_fields(by_id, expect_space="x"), 409)
    client.measure("By id, in every domain", "/search", with_fields(by_id, within=None))
    client.measure("By id, excluding 100 ids", "/search", with_fields(by_id, exclude=[f"{n}" for n in range(100)]))
    ids = ([body["id"] for body in by_id] * 1_000)[:1_000]
    client.measure("1,000 rows by id", "/get", [{"ids": ids, "domain": by_id[0]["domain"]}])
    client.measure("Metrics", "/metrics")
    client.measure("The OpenAPI page's script", "/docs/static/swagger-ui-bundle.js")
    for other in [name for name in output.finished() if name != release.name][-1:]:
        output.use(other)
        while json.loads(client.send("/health")[0])["release"] != other:
            time.sleep(0.1)
        client.measure("By vector, after a switch", "/search", queries(ucan_dist.load(release.output, other))[1])
        client.measure("By id, pinned to a closed release", "/search", with_fields(by_id, release=release.name))


def main(options):
    stay_on_loopback()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job, the service would ignore Ctrl-C
    os.environ.pop("UCAN_TOKEN", None)
    output, release = Output(options.output), ucan_dist.load(options.output)
    with contextlib.ExitStack() as exits:
        exits.callback(output.use, release.name)
        client = Client(exits.enter_context(running(UCAN_SERVE, {}, options.output)), options.repeats)
        measure_service(client, output, release)
    print(markdown(client.table), end="\n\n")
    (by_id, *_), (by_vector, *_) = queries(release)
    search = [*UCAN, "search", options.output, "--domain", by_id["domain"], "--within", by_id["within"]]
    commands = {"`ucan search ID`": by_id["id"], "`ucan search --vector`": f"--vector={by_vector['vector']}"}
    seconds = {title: min(timed(*search, query).seconds for _ in range(3)) for title, query in commands.items()}
    print(markdown({title: {"best of 3, s": f"{best:.2f}"} for title, best in seconds.items()}))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output")
    parser.add_argument("--repeats", type=int, default=50)
    main(parser.parse_args())
