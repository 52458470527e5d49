"""Where Serve listens."""

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica
from ray.serve.context import _get_global_client


def http_address() -> tuple[str, int]:
    """What Serve was started with, by whoever started it. It has no public call for this."""
    options = _get_global_client().http_config
    return options.host or "127.0.0.1", options.port  # with no host, there is no proxy


def keep_replica_on_node_address() -> None:
    """Every Serve replica opens a gRPC port on all interfaces once its constructor has run, and no setting says not to.

    Its peers dial the node's address, which in an embedded Ray is loopback.
    """
    address = build_address(ray.util.get_node_ip_address(), 0)
    replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, address)
