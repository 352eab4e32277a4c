"""Puts the API together."""

from copy import deepcopy
from functools import cache
from threading import Event

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.types import ASGIApp

from app.api import access_routes, info_routes, probe_routes
from app.api.access import Access
from app.api.backend import Backend
from app.api.browsers import Cors
from app.api.document import DESCRIPTION, complete
from app.api.errors import handle_errors
from app.api.gate import Gate
from app.api.policy import Policy
from app.api.prometheus import create_registry
from app.api.readiness import Readiness
from app.api.request_log import RequestLog
from app.api.routers import ROUTERS
from app.web import routes as web_routes
from compiler.version import VERSION
from worker.jobs import Jobs
from worker.settings import Limits


def create_app(jobs: Jobs, limits: Limits, stopping: Event, policy: Policy) -> ASGIApp:
    api = create_api(limits)
    api.state.backend = Backend(jobs, limits, stopping)
    api.state.access = access = Access(jobs.redis, limits, policy)
    api.state.readiness = Readiness(jobs)
    api.state.registry = registry = create_registry(jobs)
    # These wrap FastAPI whole, so that even its answer to a fault has an id and can be read by a web tool.
    return RequestLog(Cors(Gate(api, access, limits.upload_bytes), policy), registry)


def create_api(limits: Limits) -> FastAPI:
    """The routes with nothing behind them, which is enough for the schema."""
    api: FastAPI = FastAPIOffline(
        title="microkiln",
        summary="Compiles TFLite models for the Arm Ethos-U55 NPU, and verifies the result.",
        description=DESCRIPTION,
        version=VERSION,
        redoc_url=None,  # its script fetches a logo from the internet
        swagger_ui_parameters={"validatorUrl": None},
        max_body_size=limits.upload_bytes,
        generate_unique_id_function=lambda route: route.name,
    )
    for router in (*ROUTERS, access_routes.router, info_routes.router, probe_routes.router, web_routes.router):
        api.include_router(router)
    handle_errors(api, limits.upload_bytes)
    # On a copy, as FastAPI keeps what it generates.
    generate = api.openapi
    api.openapi = cache(lambda: complete(deepcopy(generate())))  # type: ignore[method-assign]
    return api
