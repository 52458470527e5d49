"""Logs the requests that a front refuses, without anything that a caller wrote.

Headers, query strings, unknown paths and bodies may hold tokens or customers' ids, and so may the error that the caller
gets. A line is therefore made only of this module's own words, the name of a known route, and an IP address.
"""

import asyncio
import collections
import contextvars
import ipaddress
import logging
from http import HTTPMethod

from starlette.types import Scope

from ucan_dist.errors import counted

OTHER_ROUTE = "other"
"""The route of every unknown path, here and in the metrics."""
SUMMARY_SECONDS = 10
"""Each route and status gets one line in this time, with a count of the rest. A flood then cannot fill a disk."""
MAX_UNREAD_LINES = 200
"""How many lines are kept for `ucan serve` to print. It takes them every second, and without it nothing does."""
_CAUSES = {
    400: "the request is invalid",
    401: "the token is missing or wrong",
    403: "the request is not local",
    404: "there is no such route",
    405: "the route takes another method",
    408: "the body came too slowly",
    409: "the release or space is not the one asked for",
    413: "the body is too large",
    429: "the front is full",
    503: "the service cannot answer now",
}


class RefusalLog:
    """Writes the first refusal of each route and status at once, and then a count of the further ones."""

    def __init__(self) -> None:
        self._unread: collections.deque[str] = collections.deque(maxlen=MAX_UNREAD_LINES)
        self._further: dict[tuple[str, int], tuple[int, str]] = {}
        """For each route and status that was logged lately, the count since then and the last sender."""

    def record(self, scope: Scope, route: str, status: int, fault: str = "") -> None:
        """Log a refused request. `route` must be the name of a known route, and not the path that was asked for.

        `fault` is the message of an error in the service itself, which the operator needs in order to mend it.
        """
        path = "an unknown path" if route == OTHER_ROUTE else route
        key = path, status
        if key in self._further:
            self._further[key] = self._further[key][0] + 1, _sender(scope)
        else:
            method = scope["method"] if scope["method"] in HTTPMethod.__members__ else "a request to"
            self._write(key, f"{method} {path} from {_sender(scope)}", fault)

    def take_lines(self) -> list[str]:
        """Return the lines that were written since the last call."""
        return [self._unread.popleft() for _ in range(len(self._unread))]

    def _summarise(self, key: tuple[str, int]) -> None:
        count, sender = self._further.pop(key)
        if count:
            self._write(key, f"{counted(count, 'more request')} to {key[0]}, the last from {sender}")

    def _write(self, key: tuple[str, int], requests: str, fault: str = "") -> None:
        status = key[1]
        line = f"Refused {requests}: status {status}, {_CAUSES.get(status, 'the service failed')}."
        line += f" {fault!r}" if fault else ""
        self._unread.append(line)
        # In the request's own context, Serve would add its X-Request-ID header to the line.
        no_request = contextvars.Context()
        no_request.run(logging.getLogger("ray.serve").warning, line)
        self._further[key] = 0, ""
        asyncio.get_running_loop().call_later(SUMMARY_SECONDS, self._summarise, key, context=no_request)


def _sender(scope: Scope) -> str:
    """Return the client's IP address. A proxy may have taken it from a header, so it is not trusted to be one."""
    host = (scope.get("client") or [""])[0]
    try:
        return str(ipaddress.ip_address(str(host).partition("%")[0]))  # Any text may follow the % of an IPv6 address.
    except ValueError:
        return "an unknown address"
