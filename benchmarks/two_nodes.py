"""A default run on a two-node local Ray whose nodes meet only in S3, with each stage's traffic.

    python benchmarks/two_nodes.py FOLDER [--weed PATH] [--rows 1e6]

The S3 server is SeaweedFS (`weed`, from conda-forge's seaweedfs), on loopback.
"""

import argparse
import json
import os
import socket
import subprocess
import time
from pathlib import Path

from large_input import add_shape_options, shape, write_input
from measuring import UCAN, markdown, stay_on_loopback, timed

PORT = 8333


def start_store(weed, folder):
    (folder / "s3").mkdir(exist_ok=True)
    keys = {"accessKey": os.environ["AWS_ACCESS_KEY_ID"], "secretKey": os.environ["AWS_SECRET_ACCESS_KEY"]}
    identity = {"name": "benchmark", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = f"-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3 -s3.port={PORT} -s3.port.iceberg=0"
    sizes = "-master.volumeSizeLimitMB=1024 -volume.max=100"
    command = [
        weed,
        "server",
        f"-dir={folder / 's3'}",
        f"-s3.config={folder / 's3.json'}",
        *flags.split(),
        *sizes.split(),
    ]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=folder)
    for _ in range(120):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return server
        time.sleep(0.5)
    server.kill()
    raise SystemExit("SeaweedFS did not start.")


def main(options):
    stay_on_loopback()
    os.environ.update(AWS_ENDPOINT_URL=f"http://127.0.0.1:{PORT}", UCAN_CACHE=str(options.folder / "cache"))
    import s3fs
    from ray.cluster_utils import Cluster

    import ucan_dist

    write_input(options.folder / "input", **shape(options))
    server, cluster = start_store(options.weed, options.folder), Cluster()
    try:
        store = s3fs.S3FileSystem()
        store.mkdir("benchmark")
        store.put(str(options.folder / "input"), "benchmark/input", recursive=True)
        for _ in range(2):
            cluster.add_node(num_cpus=max(1, os.cpu_count() // 2), include_dashboard=False)
        output = "s3://benchmark/output"
        run = timed(
            *UCAN,
            "run",
            "--input",
            "s3://benchmark/input",
            "--output",
            output,
            "--keep",
            "category",
            "--address",
            cluster.address,
        )
        report = ucan_dist.load(output).report
        table = {
            stage: {"seconds": seconds} | {f"MB {name}": f"{count / 1e6:,.0f}" for name, count in report.traffic[stage]}
            for stage, seconds in report.seconds.items()
        }
        table["whole command"] = {"seconds": f"{run.seconds:.1f}"}
        for cache in ("empty", "warm"):
            search = timed(*UCAN, "search", output, "merchant-1", "--within", "city-1")
            table[f"`ucan search`, {cache} cache"] = {"seconds": f"{search.seconds:.1f}"}
        print(f"Input: {store.du('benchmark/input') / 1e6:,.0f} MB\n\n{markdown(table)}")
    finally:
        cluster.shutdown()
        server.kill()
        server.wait()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--weed", default="weed")
    add_shape_options(parser)
    main(parser.parse_args())
