"""Answers a plain `GET /v1/jobs/{id}` without FastAPI, whose routing and dependencies would add half to its cost.

Clients that poll send little else. The answer is `get_job`'s to the byte, and a request with a query goes there.
"""

import re

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from app.api import job_routes
from app.api.backend import Backend
from app.api.errors import SERVICE_ERRORS, error_response
from app.api.schemas import public_job

_PATH = re.compile(r"/v1/jobs/([0-9a-f]{32})")
_ROUTE = next(route for route in job_routes.router.routes if getattr(route, "endpoint", None) is job_routes.get_job)


class StatusShortcut:
    def __init__(self, app: ASGIApp, backend: Backend) -> None:
        self._app = app
        self._backend = backend

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "GET" or scope["query_string"] or not (path := _PATH.fullmatch(scope["path"])):
            await self._app(scope, receive, send)
            return
        scope["route"] = _ROUTE  # for the metrics
        try:
            job = await self._backend.find_job(scope["state"]["caller"].owner, path[1])
            response = Response(public_job(job).model_dump_json(), media_type="application/json")
        except SERVICE_ERRORS as error:
            response = error_response(error, Request(scope), self._backend.limits.upload_bytes)
        await response(scope, receive, send)
