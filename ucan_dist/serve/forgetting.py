"""The route `POST /forget`. It destroys data, so it exists only if the operator has given it a token of its own."""

import asyncio
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from ucan_dist.errors import explained
from ucan_dist.progress import Progress
from ucan_dist.release import live
from ucan_dist.release.output import Output
from ucan_dist.serve import access, schemas

if TYPE_CHECKING:
    from ucan_dist.apps.forget import Forgotten

MAX_IDS = 10_000
"""The most ids in one request, which keeps the response's lists of them small."""
WAIT_SECONDS = 18
"""How much longer a request waits for the erasing once the rows are hidden, before it gets status 202. It ends before
the request's deadline does."""


class ForgetRequest(schemas.StrictBody):
    """The rows to forget."""

    ids: list[schemas.Name] = Field(min_length=1, max_length=MAX_IDS)
    domain: schemas.Name | None = Field(None, description="Forget the ids in this domain alone. By default, in all.")


class ForgetResponse(BaseModel):
    """With either status, the rows have left the service's answers, and stay out of later runs."""

    erased: bool = Field(description="False, with status 202, while the erasing goes on. Repeat the request to ask.")
    result: dict[str, Any] | None = Field(None, description="What `ucan forget --json` prints, once it is erased.")


def add_forget_route(app: FastAPI, output_uri: str) -> None:
    """Add the route to a front's application. `Guard` checks its token."""
    from ucan_dist.apps.forget.api import add_tombstones, erase_added  # Other services need not load all this.

    output, eraser = Output(output_uri), ThreadPoolExecutor(1, "ucan-forget")
    token = HTTPBearer(auto_error=False, scheme_name="ForgetToken", description=access.FORGET_TOKEN_VARIABLE)
    body = {"required": True, "content": {"application/json": {"schema": ForgetRequest.model_json_schema()}}}

    @app.post(
        access.FORGET_PATH,
        summary="Erase rows from every answer and every release",
        dependencies=[Security(token)],
        responses={"default": {"model": schemas.ErrorResponse, "description": "An error, with its cause"}},
        openapi_extra={"requestBody": body},
    )
    async def forget(request: Request, response: Response) -> ForgetResponse:
        asked = ForgetRequest.parse(request.scope["body"])

        def start() -> "Future[Forgotten]":  # Both steps are in one thread, so a deadline cannot come between them.
            erasing = eraser.submit(
                erase_added, output, add_tombstones(output, asked.ids, asked.domain), Progress(False)
            )
            erasing.add_done_callback(_log_failure)
            return erasing

        erasing = await asyncio.to_thread(start)
        # Every front and holder polls for tombstones by itself. A caller who checks at once must not find the row.
        await asyncio.sleep(2 * live.POLL_SECONDS)
        try:
            result = await asyncio.wait_for(asyncio.shield(asyncio.wrap_future(erasing)), WAIT_SECONDS)
        except TimeoutError:
            response.status_code = 202
            return ForgetResponse(erased=False, result=None)
        return ForgetResponse(erased=True, result=result.model_dump())


def _log_failure(erasing: "Future[Forgotten]") -> None:
    if error := erasing.exception():
        logging.getLogger("ray.serve").error("Forgotten rows could not be erased: %r", str(explained(error)))
