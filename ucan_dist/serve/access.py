"""Decides where the service may listen and who may query it. Ray's own token does not cover the HTTP port.

With `UCAN_TOKEN` set, requests must carry it as a bearer token. Without it, the service is for this machine only.
"""

import functools
import hmac
import ipaddress
import os
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from ucan_dist.errors import InputError
from ucan_dist.serve.http_error import HTTPError

TOKEN_VARIABLE = "UCAN_TOKEN"
FORGET_TOKEN_VARIABLE, FORGET_PATH = "UCAN_FORGET_TOKEN", "/forget"
"""The route that erases rows exists only if this token is set, and takes no other."""
LISTEN_BACKLOG = 2_048
"""How many connections may wait to be accepted. This is uvicorn's default for a socket that it opens itself."""


def token(variable: str = TOKEN_VARIABLE) -> bytes:
    """Return one of the service's tokens, or empty bytes if none is set.

    It is stripped, because a secret that was made from a file often ends in a newline, which no header can carry.
    """
    return os.fsencode(os.environ.get(variable, "").strip())


def forget_token() -> bytes:
    """Return the token of the route that erases rows, or empty bytes if it is off."""
    if (own := token(FORGET_TOKEN_VARIABLE)) and own == token():
        raise InputError(
            f"{FORGET_TOKEN_VARIABLE} should differ from {TOKEN_VARIABLE}, or any caller could erase rows."
        )
    return own


def check_address(host: str) -> None:
    """Raise an `InputError` if other machines could reach `host` and no token is set."""
    if not token() and not is_loopback(host):
        raise InputError(
            f'Serving on "{host}" would let anyone who can reach it read the release. '
            f"Set {TOKEN_VARIABLE} to a secret on every node, or serve on 127.0.0.1."
        )


def listening_socket(host: str, port: int, shared: bool = False) -> socket.socket:
    """Open a listening socket. With `shared`, several processes can, and the kernel spreads connections among them."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, backlog=LISTEN_BACKLOG, reuse_port=shared)
    except OSError as error:
        cause = str(error.strerror).partition(" (while")[0]  # the rest only repeats the address
        raise InputError(f"Cannot listen on port {port} of {host}: {cause}. Choose another --port or --host.") from None


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or "localhost". Other names are not resolved, and count as remote."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_bearer(headers: Mapping[bytes, bytes], expected_token: bytes, variable: str = TOKEN_VARIABLE) -> None:
    """Raise a 401 unless the request's `Authorization` header carries the token."""
    scheme, _, given_token = headers.get(b"authorization", b"").partition(b" ")
    if scheme.lower() != b"bearer" or not hmac.compare_digest(given_token.strip(), expected_token):
        raise HTTPError(401, f"Send the service's {variable} in the header `Authorization: Bearer TOKEN`.")


def check_local(headers: Mapping[bytes, bytes]) -> None:
    """Raise a 403 if a web page may have made a browser on this machine send the request.

    Listening on loopback does not stop that. The `Origin` header gives away a cross-site request, and the `Host` header
    gives away DNS rebinding, in which a site points its own name at 127.0.0.1.
    """
    host = headers.get(b"host", b"localhost").decode("latin-1")
    if not _names_loopback(host):
        raise HTTPError(403, f"Without {TOKEN_VARIABLE}, the Host header must be localhost or a loopback address.")
    if b"origin" in headers and headers[b"origin"].decode("latin-1").partition("://")[2] != host:
        raise HTTPError(403, f"Without {TOKEN_VARIABLE}, the service refuses requests from the pages of other sites.")


@functools.lru_cache(16)  # A service goes by few names, and parsing one is a fifth of a front's own work on a request.
def _names_loopback(host_header: str) -> bool:
    try:
        return is_loopback(urlsplit(f"//{host_header}").hostname or "")
    except ValueError:
        return False
