"""Keeps Ray and the AWS clients of every test on loopback, and away from the user's home."""

import os
import shutil
import site
import tempfile
from pathlib import Path

OFFLINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the switch, on Linux too, that keeps every address on loopback
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummysecret",
    "AWS_REGION": "us-east-1",
    "AWS_DEFAULT_REGION": "us-east-1",
}


def pytest_configure(config):
    home = Path(tempfile.mkdtemp(prefix="t", dir="/tmp"))  # short, since Ray's sockets go below it
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")  # without it, a Ray head queries cloud metadata addresses
    for name in [name for name in os.environ if name.startswith("AWS_") or name == "RAY_ADDRESS"]:
        del os.environ[name]
    os.environ.update(OFFLINE, PYTHONUSERBASE=site.getuserbase())
    os.environ.update(HOME=str(home), RAY_TMPDIR=str(home), UCAN_CACHE=str(home / "cache"))
