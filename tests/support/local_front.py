"""A real front in the test's own process, with no Ray, on an output that has the two stored releases."""

import asyncio
import contextlib
import json
import shutil
from types import SimpleNamespace
from unittest import mock

from paths import FORMAT1, FORMAT2
from prometheus_client.parser import text_string_to_metric_families

from ucan_dist.cluster import ray_internals
from ucan_dist.release.output import Output
from ucan_dist.serve import front
from ucan_dist.serve.settings import Settings

QUERY = {"id": "south-0", "within": "north"}


def stored_output(folder):
    """Return an output whose releases `old` and `new` are in different spaces. `new` is the current one."""
    output = Output(str(shutil.copytree(FORMAT1 / "out", folder)))
    shutil.copytree(FORMAT2 / "out/releases", folder / "releases", dirs_exist_ok=True)
    old, new = output.finished()
    output.use(new)
    return SimpleNamespace(folder=folder, output=output, old=old, new=new)


async def call(app, path, body=None, method=None, headers=(), client=("127.0.0.1", 1)):
    """Return the status and the parsed body of an ASGI application's response."""
    sent = []

    async def receive():
        return {"type": "http.request", "body": json.dumps(body).encode()}

    async def send(message):
        sent.append(message)

    path, _, query = path.partition("?")
    scope = {"type": "http", "path": path, "query_string": query.encode(), "headers": list(headers), "client": client}
    await app(scope | {"method": method or ("GET" if body is None else "POST")}, receive, send)
    return sent[0]["status"], sent[1]["body"].decode() if path == "/metrics" else json.loads(sent[1]["body"])


class LocalFront(front.Front):
    """It polls when it is told to, unless `poll_seconds` is given."""

    def __init__(self):
        self.opened = []

    def __del__(self):
        pass

    async def _open_everywhere(self, name):
        self.opened.append(name)
        return await super()._open_everywhere(name)

    async def call(self, *arguments, **options):
        return await call(self._app, *arguments, **options)

    async def search(self, **fields):
        """Return a search's status and the release that the response names."""
        status, body = await self.call("/search", QUERY | fields)
        return status, body.get("release")

    async def switch(self, name):
        Output(self._output).use(name)
        await self._watcher.poll()

    async def samples(self):
        page = (await self.call("/metrics"))[1]
        return [sample for family in text_string_to_metric_families(page) for sample in family.samples]

    async def metric(self, name, **labels):
        found = [s.value for s in await self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert found, name
        return sum(found)


@contextlib.asynccontextmanager
async def local_front(folder, host="127.0.0.1", port=0, token_required=False, proxies=(), **settings):
    serve = mock.Mock()
    serve.get_replica_context.return_value = SimpleNamespace(world_size=1, rank=SimpleNamespace(rank=0))
    serve.status.return_value = SimpleNamespace(proxies=proxies)
    with (
        mock.patch.object(front, "serve", serve),
        mock.patch.object(front, "ray_internals", mock.Mock(ray_internals, serve_http_address=lambda: (host, port))),
    ):
        local = LocalFront()
        settings = Settings(output=str(folder), **{"poll_seconds": 1_000, "wait": False} | settings)
        await front.Front.__init__(local, settings, [], token_required)
        await local.check_health()
        try:
            yield local
        finally:
            await local.drain()
            for task in local._tasks:
                task.cancel()


def with_front(folder, test, **settings):
    """Run the coroutine function `test` with a front, and return its result."""

    async def main():
        async with local_front(folder, **settings) as local:
            return await asyncio.wait_for(test(local), 60)  # which only turns a hang into a failure

    return asyncio.run(main())
