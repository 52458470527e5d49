"""Measures single searches by id over HTTP on loopback, for `ucan serve` and for a bare Serve app on the same shards.

    python benchmarks/serving.py FOLDER [--rows 4e5] [--clients 64] [--seconds 8] [--only NAME ...]

FOLDER is scratch space, where two releases of made-up rows are built once. Each client searches for a random row within
a random domain, and sends its next request as soon as it has the answer. The other release is made current during the
load, which `ucan serve` follows and the bare app does not.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np
import uvloop
from large_input import add_shape_options, shape, write_input
from measuring import UCAN, markdown, stay_on_loopback, timed

from ucan_dist.release.output import Output

BARE = [sys.executable, str(Path(__file__).with_name("bare_service.py")), "{output}", "{port}"]
UCAN_SERVE = [*UCAN, "serve", "{output}", "--port", "{port}"]
THROUGHPUT_OPTIMISED = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",  # the replica listens itself, on a port from this range
    "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": "{direct_port}",
    "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": "{direct_port_end}",
}
GRPC = {"RAY_SERVE_USE_GRPC_BY_DEFAULT": "1", "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "0"}
"""Serve's own ways to speed up its proxy. They have to be set on every node."""
SERVICES = {
    "bare": ("Behind Serve's proxy: bare app", BARE, {}),
    "proxied": ("Behind Serve's proxy: the service", [*BARE, "--ours"], {}),
    "bare-grpc": ("Behind the proxy, over gRPC: bare app", BARE, GRPC),
    "proxied-grpc": ("Behind the proxy, over gRPC: the service", [*BARE, "--ours"], GRPC),
    "bare-direct": ("No proxy: bare app, in Serve's throughput-optimised mode", BARE, THROUGHPUT_OPTIMISED),
    "ours": ("No proxy: `ucan serve`", UCAN_SERVE, {}),
    "holders": ("No proxy: `ucan serve --holders 2`", [*UCAN_SERVE, "--holders", "2"], {}),
}
"""For each name that `--only` takes: the row's title, the command, and its environment variables."""
BASELINES = {"proxied": "bare", "proxied-grpc": "bare-grpc", "ours": "bare-direct"}
"""The bare app that has the same layout."""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


@contextlib.contextmanager
def running(command, variables, output):
    """Run a service for the length of the block, and yield its port once it is ready."""
    proxy_port, direct_port = free_port(), free_port()
    placeholders = {
        "output": output,
        "port": proxy_port,
        "direct_port": direct_port,
        "direct_port_end": direct_port + 1,
    }
    port = direct_port if variables == THROUGHPUT_OPTIMISED else proxy_port
    variables = {name: value.format(**placeholders) for name, value in variables.items()}
    with subprocess.Popen([part.format(**placeholders) for part in command], env=os.environ | variables) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/ready"):
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.send_signal(signal.SIGINT)


async def load(port, requests, clients, seconds):
    """Apply load, and return each request's time in seconds, the number that failed, and the releases that answered.

    The clients use raw sockets, because they share the cores with the service and must take little from it.
    """
    times, failed, releases = [], [], set()
    end = time.perf_counter() + seconds

    async def client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        while (began := time.perf_counter()) < end:
            writer.write(next(requests))
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"content-length: (\d+)", head)
            body = await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"0\r\n\r\n"))
            times.append(time.perf_counter() - began)
            failed.append(not head.startswith(b"HTTP/1.1 200") or body.count(b'"score"') != 10)
            releases.add(body.partition(b'"release"')[2])
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return np.array(times), sum(failed), releases - {b""}


async def measure(port, requests, options, switch):
    """Return one row of the table. `switch` is called a quarter of the way through the load."""
    await load(port, requests, options.clients, 1)  # to warm up
    one_client_times, *_ = await load(port, requests, 1, 1)
    asyncio.get_running_loop().call_later(options.seconds / 4, switch)
    began = time.perf_counter()
    times, failed, releases = await load(port, requests, options.clients, options.seconds)
    return {
        "queries a second": round(len(times) / (time.perf_counter() - began)),
        "times the bare app": "",
        "p50 ms": f"{np.median(times) * 1e3:.1f}",
        "p99 ms": f"{np.quantile(times, 0.99) * 1e3:.1f}",
        "errors": failed,
        "releases seen": len(releases) or "",
        "one client, p50 ms": f"{np.median(one_client_times) * 1e3:.2f}",
    }


def encoded_requests(options):
    """Yield the bytes of random search requests, so that none has to be built during the load."""
    rng = np.random.default_rng(0)
    for row, domain in rng.integers([options.rows, options.domains], size=(50_000, 2)):
        body = json.dumps({"id": f"merchant-{row}", "within": f"city-{domain}", "k": 10})
        head = (
            f"POST /search HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        yield f"{head}\r\n\r\n{body}".encode()


def main(options):
    stay_on_loopback()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job, services would ignore Ctrl-C
    os.environ.pop("UCAN_TOKEN", None)
    os.environ.update(RAY_worker_niceness="0", UCAN_CACHE=str(options.folder / "cache"))
    output, source = Output(str(options.folder / "out")), options.folder / "input"
    write_input(source, **shape(options))
    for _ in range(len(output.finished()), 2):
        settings = ("--fresh", "--set=align.steps=0", "--set=align.start=centre", "--set=index.ranking=cosine")
        timed(*UCAN, "run", "--input", source, "--output", output.folder.uri(), *settings)
    first, second = output.finished()[:2]
    requests = itertools.cycle(list(encoded_requests(options)))
    table = {}
    for title, command, variables in (SERVICES[name] for name in options.only):
        output.use(first)
        began = time.perf_counter()
        with running(command, variables, output.folder.uri()) as port:
            start = {"start s": f"{time.perf_counter() - began:.1f}"}
            table[title] = uvloop.run(measure(port, requests, options, lambda: output.use(second))) | start
    for name in options.only:
        if BASELINES.get(name) in options.only:
            ours, bare = table[SERVICES[name][0]], table[SERVICES[BASELINES[name]][0]]
            ours["times the bare app"] = f"{ours['queries a second'] / bare['queries a second']:.2f}"
    print(markdown(table))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--only", nargs="+", choices=SERVICES, default=list(SERVICES))
    add_shape_options(parser)
    parser.set_defaults(rows=400_000, domains=8)
    main(parser.parse_args())
