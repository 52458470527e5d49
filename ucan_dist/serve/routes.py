"""A front's application: which path leads to which handler, and how the OpenAPI page describes it."""

import json
from collections.abc import Awaitable, Callable
from importlib import metadata
from typing import Any, NamedTuple

from fastapi import FastAPI, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.datastructures import QueryParams
from starlette.types import ASGIApp, Receive, Scope, Send

from ucan_dist.release.query.opened import Release
from ucan_dist.serve import access, handlers, schemas
from ucan_dist.serve.batching import Batcher, Handler
from ucan_dist.serve.forgetting import add_forget_route
from ucan_dist.serve.guard import PAGE_FILES, Guard
from ucan_dist.serve.http_error import HTTPError
from ucan_dist.serve.metrics import Metrics
from ucan_dist.serve.refusal_log import RefusalLog

SINGLE_QUERY_THREADS = 8
"""How many batches of single queries run at once. Queries with different options go into different batches."""
LARGE_REQUEST_THREADS = 2
"""Large requests have threads of their own, so that single queries never queue behind them. Few bound their memory."""
MAX_LARGE_WAITING = 32
"""How many large requests may wait for those threads. A longer queue gives fewer 429s, and more missed deadlines."""


class _QueryEndpoint(NamedTuple):
    """A POST endpoint that queries the release."""

    path: str
    handler: Handler
    request_model: type[schemas.RequestBody]
    response_model: type[schemas.QueryResponse]
    summary: str


_QUERY_ENDPOINTS = (
    _QueryEndpoint(
        "/search",
        handlers.search,
        schemas.SearchRequest,
        schemas.HitsResponse,
        "Find the rows that are most similar to a row or a raw vector",
    ),
    _QueryEndpoint(
        "/search/batch",
        handlers.search_batch,
        schemas.SearchBatchRequest,
        schemas.BatchHitsResponse,
        "Run many searches at once",
    ),
    _QueryEndpoint(
        "/recommend",
        handlers.recommend,
        schemas.RecommendRequest,
        schemas.HitsResponse,
        "Recommend rows for a customer's history",
    ),
    _QueryEndpoint(
        "/recommend/batch",
        handlers.recommend_batch,
        schemas.RecommendBatchRequest,
        schemas.BatchHitsResponse,
        "Recommend rows for many histories at once",
    ),
    _QueryEndpoint(
        "/get", handlers.get, schemas.GetRequest, schemas.RowsResponse, "Fetch rows' aligned vectors and stored columns"
    ),
    _QueryEndpoint(
        "/transform", handlers.transform, schemas.TransformRequest, schemas.TransformResponse, "Align raw vectors"
    ),
)
_PROTECTED_ROUTE_DOCS: dict[str, Any] = {
    "dependencies": [Security(HTTPBearer(auto_error=False, description="UCAN_TOKEN, if the service has one."))],
    "responses": {"default": {"model": schemas.ErrorResponse, "description": "An error, with its cause"}},
}
"""These options only document the token and the errors on the OpenAPI page. `Guard` is what checks the token."""


ChooseRelease = Callable[[schemas.RequestBody], Awaitable[Release]]


def create_app(
    choose_release: ChooseRelease,
    current_state: Callable[[], schemas.ServiceState],
    scrape: Callable[[], Awaitable[bytes]],
    metrics: Metrics,
    log: RefusalLog,
    max_waiting: int,
    output: str,
) -> ASGIApp:
    """Return a front's ASGI application.

    `choose_release` returns the release that answers a request, and `scrape` returns the page for `/metrics`.
    """
    app = FastAPIOffline(  # which serves Swagger UI from its own package, where FastAPI would link to a CDN
        title="ucan-dist",
        version=metadata.version("ucan-dist"),
        redoc_url=None,
        redirect_slashes=False,
        static_url=PAGE_FILES,
        swagger_ui_parameters={"validatorUrl": None},  # or else it may send the page's address to swagger.io
    )
    for endpoint in _QUERY_ENDPOINTS:
        _document(app, endpoint)
    if access.forget_token():
        add_forget_route(app, output)

    fields = schemas.RequestBody.model_json_schema()["properties"]
    in_query = {"parameters": [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]}

    @app.get(
        "/domains", summary="List the domains, with their verdicts", openapi_extra=in_query, **_PROTECTED_ROUTE_DOCS
    )
    async def domains(request: Request) -> schemas.DomainsResponse:
        release = await choose_release(schemas.RequestBody.parse(json.dumps(dict(request.query_params)).encode()))
        from_report = release.report.model_dump(
            include={"domains", "target", "dimension", "widths", "space", "release"}
        )
        filters = release.manifest.filters
        return schemas.DomainsResponse(**from_report, filters=filters, fields=filters + release.manifest.display)

    @app.get("/health", summary="Return the state, always with status 200")
    async def health() -> schemas.ServiceState:
        return current_state()

    @app.get("/ready", summary="Return the state, with status 503 while queries cannot be answered")
    async def ready(response: Response) -> schemas.ServiceState:
        state = current_state()
        response.status_code = 200 if state.ready else 503
        return state

    @app.get("/metrics", summary="Return the metrics for Prometheus", response_class=Response, **_PROTECTED_ROUTE_DOCS)
    async def prometheus() -> Response:
        return Response(await scrape(), media_type=CONTENT_TYPE_LATEST)

    routes = {"/openapi.json", *(route.path for route in app.routes if isinstance(route, APIRoute))}
    return Guard(_QueryRouter(app, choose_release, metrics, max_waiting), routes, max_waiting, metrics, log)


def _document(app: FastAPI, endpoint: _QueryEndpoint) -> None:
    """Put a query endpoint on the OpenAPI page, and have FastAPI answer other methods on its path with status 405."""

    def never_called(body: Any) -> None: ...

    never_called.__annotations__["body"] = endpoint.request_model  # FastAPI takes the body's schema from the signature
    app.add_api_route(
        endpoint.path,
        never_called,
        methods=["POST"],
        summary=endpoint.summary,
        operation_id=endpoint.handler.__name__,
        response_model=endpoint.response_model,
        **_PROTECTED_ROUTE_DOCS,
    )


class _QueryRouter:
    """Answers the query endpoints itself, and passes other requests to FastAPI, which would slow a query down."""

    def __init__(self, app: FastAPI, choose_release: ChooseRelease, metrics: Metrics, max_waiting: int) -> None:
        self._app, self._choose_release = app, choose_release
        self._endpoints = {endpoint.path: endpoint for endpoint in _QUERY_ENDPOINTS}
        self._single_queries = Batcher(SINGLE_QUERY_THREADS, max_waiting, metrics.batch_sizes.observe)
        self._large_requests = Batcher(LARGE_REQUEST_THREADS, MAX_LARGE_WAITING, metrics.batch_sizes.observe)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_post = scope.get("method") == "POST"
        endpoint = self._endpoints.get(scope["path"].removeprefix(scope.get("root_path", ""))) if is_post else None
        if endpoint is None:
            await self._app(scope, receive, send)
            return
        if scope["query_string"] and schemas.RequestBody.model_fields.keys() & QueryParams(scope["query_string"]):
            raise HTTPError(400, "Give release, expect_release and expect_space in the body of a POST, not its URL.")
        body = await self._answer(endpoint.handler, endpoint.request_model.parse(scope["body"]))
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, handler: Handler, request: schemas.RequestBody) -> bytes:
        """Return a response's body. The release is chosen and checked here once, so no switch can come in between."""
        release, batch_key = await self._choose_release(request), handlers.batch_key(request)
        try:
            if batch_key is None:
                return await self._large_requests.answer(handler, release, request, object())  # equal to no other key
            return await self._single_queries.answer(handler, release, request, batch_key)
        except HTTPError as error:
            error.release, error.space = release.name, release.space
            raise
