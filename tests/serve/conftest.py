"""Two releases, and two services that follow copies of them: one as on a laptop, and one as on a cluster."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
from types import SimpleNamespace

import fsspec
import pytest
from local_front import stored_output
from loopback_s3 import Store
from paths import SUPPORT
from served import ROOM, TOKEN, Service
from served_releases import publish_cities


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.delenv("UCAN_TOKEN", raising=False)
    return stored_output(tmp_path / "out")


@pytest.fixture(scope="package")
def releases(tmp_path_factory):
    folder = tmp_path_factory.mktemp("releases") / "out"
    return SimpleNamespace(folder=folder, old=publish_cities(folder, 0), new=publish_cities(folder, 1))


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """In a process of its own, since this one may be connected to another Ray."""
    folder = tmp_path_factory.mktemp("nodes")
    with contextlib.closing(Store()) as store:
        variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        variables |= {"AWS_ENDPOINT_URL": store.url, "UCAN_TOKEN": TOKEN, "RAY_TMPDIR": f"{os.environ['RAY_TMPDIR']}/s"}
        command, pipe = [sys.executable, SUPPORT / "serving_cluster.py", folder], subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=os.environ | variables) as process:
            address = process.stdout.readline().strip()
            assert address
            yield SimpleNamespace(process=process, address=address, variables=variables, store=store, folder=folder)


@pytest.fixture(scope="module")
def laptop(releases, tmp_path_factory):
    folder = tmp_path_factory.mktemp("laptop")
    output = shutil.copytree(releases.folder, folder / "out")
    with contextlib.closing(
        Service(output, folder / "log", UCAN_TOKEN="", UCAN_CACHE=str(folder / "cache"))
    ) as service:
        service.wait_for_start()
        yield service


@pytest.fixture(scope="module")
def spread(nodes, releases):
    """From S3, with a token, behind Serve's proxies, and with two holders that do not fit on one node."""
    s3 = fsspec.get_filesystem_class("s3")
    options = ("--address", nodes.address, "--holders=2", "--holder-gb=1", f"--max-waiting={ROOM}", "--pin-seconds=0.2")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", nodes.store.url)
        s3.clear_instance_cache()  # a client keeps the endpoint that it began with
        s3().mkdir("served")
        s3().put(str(releases.folder), "served/out", recursive=True)
        with contextlib.closing(
            Service("s3://served/out", nodes.folder / "log", *options, **nodes.variables)
        ) as service:
            service.wait_for_start()
            yield service
        s3.clear_instance_cache()
