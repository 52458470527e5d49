"""A running `ucan serve`, clients for it, and releases for it to follow."""

import contextlib
import http.client
import ipaddress
import json
import os
import shutil
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import ray  # noqa: F401 (it brings psutil)
from waiting import wait_until

# isort: split
import psutil
from prometheus_client.parser import text_string_to_metric_families

import ucan_dist
from ucan_dist.release.manifest import BLEND, MANIFEST, REPORT, Stamp
from ucan_dist.release.output import Output
from ucan_dist.release.query.blend import Blend

TOKEN = "made-up-for-the-tests"
ROOM = 12
"""The `max_waiting` of the service on the cluster."""


class Service:
    def __init__(self, output, log, *options, **variables):
        with socket.create_server(("127.0.0.1", 0)) as trial:
            self.port = trial.getsockname()[1]
        self.uri, self.output, self.log, self.token = str(output), Output(str(output)), log, variables.get("UCAN_TOKEN")
        command = [sys.executable, "-m", "ucan_dist", "serve", self.uri, f"--port={self.port}", "--poll-seconds=0.1"]
        with log.open("w") as file:
            self.process = psutil.Popen(
                [*command, *options], stdout=file, stderr=file, env=os.environ | variables, start_new_session=True
            )

    def wait_for_start(self):
        wait_until(lambda: "Serving" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def close(self):
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)
        self.process.wait(120)

    def send(self, path, body=None, **headers):
        """The response, with its `text`. A dictionary goes as JSON, and an iterator in chunks."""
        headers = ({"Authorization": f"Bearer {self.token}"} if self.token else {}) | headers
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)) as connection:
            data = json.dumps(body) if isinstance(body, dict) else body
            with contextlib.suppress(
                BrokenPipeError, ConnectionResetError
            ):  # a refusal may come before the body has gone
                connection.request("GET" if body is None else "POST", path, data, headers)
            response = connection.getresponse()
            response.text = response.read().decode()
        return response

    def json(self, path, body=None):
        response = self.send(path, body)
        assert response.status == 200, response.text
        return json.loads(response.text)

    def metric(self, name, **labels):
        samples = (
            sample for family in text_string_to_metric_families(self.send("/metrics").text) for sample in family.samples
        )
        return sum(
            sample.value for sample in samples if sample.name == name and labels.items() <= sample.labels.items()
        )

    def switch(self, name):
        self.output.use(name)
        wait_until(lambda: self.json("/health")["release"] == name)

    @contextlib.contextmanager
    def under_load(self, local_output):
        """Every answer while the block runs must be that of the release that it names. Gives those names."""
        queries = [{"id": f"big-{n * 997}", "within": ("big", "chicago")[n % 2]} for n in range(6)]
        releases = {name: ucan_dist.load(local_output, name) for name in Output(str(local_output)).finished()}
        seen, over = set(), threading.Event()
        expected = {(name, n): release.search(**queries[n]) for name, release in releases.items() for n in range(6)}

        def client(number):
            while True:
                last, answer = over.is_set(), self.json("/search", queries[number])
                assert_same(answer["hits"], expected[answer["release"], number])
                seen.add(answer["release"])
                if last:
                    return
                time.sleep(0.02)

        with ThreadPoolExecutor(len(queries)) as pool:
            clients = [pool.submit(client, number) for number in range(len(queries))]
            try:
                wait_until(lambda: seen or any(future.done() for future in clients))
                yield seen
            finally:
                over.set()
            for future in clients:
                future.result()


def assert_same(served, hits):
    assert [(hit["id"], hit["domain"]) for hit in served] == [(hit.id, hit.domain) for hit in hits]
    assert [hit["score"] for hit in served] == pytest.approx([hit.score for hit in hits], abs=1e-5)
    assert [hit.get("fields", {}) for hit in served] == [hit.fields for hit in hits]


def twin(folder, name, copy=shutil.copyfile):
    """A release with the files of `name` under a name of its own, and a blend. It is not made current."""
    output = Output(str(folder))
    source, manifest = output.open(name)
    target = output.release(new := output.new_name())
    shutil.copytree(source.root, target.root, copy_function=copy)
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(manifest.dimension,) * 2))[0]
    files = {
        REPORT: source.read(REPORT).replace(name.encode(), new.encode()),
        BLEND: Blend(3.0, {"big": rotation}, {"chicago": rotation[0]}).to_bytes(),
    }
    for file, data in files.items():
        target.write(file, data)
    stamps = manifest.files | {file: Stamp.of(data) for file, data in files.items()}
    target.write(MANIFEST, manifest.model_copy(update={"name": new, "files": stamps}).model_dump_json().encode())
    return new


def is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != "zombie"
    return False


def titled(root, title):
    """Those of the processes that `root` has started whose command has `title`."""
    found = []
    for process in psutil.Process(root.pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] * (title in " ".join(process.cmdline()))
    return found


def mapped(process):
    """The names of the release files that it has in memory."""
    return {os.path.basename(region.path) for region in process.memory_maps() if region.path.endswith(".ucan")}


def shard_files(release):
    """Their names in a cache."""
    return {f"{stamp.checksum}.ucan" for name, stamp in release.manifest.files.items() if name.startswith("shards/")}


def assert_on_loopback(root):
    addresses = []
    for process in titled(root, ""):
        with contextlib.suppress(psutil.Error):
            addresses += [
                connection.laddr.ip for connection in process.net_connections("tcp") if connection.status == "LISTEN"
            ]
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
