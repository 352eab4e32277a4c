"""What stands behind the routes, and the dependencies through which they reach it."""

from dataclasses import dataclass
from threading import Event
from typing import Annotated

from fastapi import Depends, Path, Request

from app.api.errors import ApiError
from app.api.owner import Owner
from compiler.target.values import quote
from worker.jobs import Jobs
from worker.records import JobRecord
from worker.settings import Limits


@dataclass(frozen=True)
class Backend:
    jobs: Jobs
    limits: Limits
    stopping: Event  # once it is set, every wait ends


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


TheBackend = Annotated[Backend, Depends(_backend)]
JobId = Annotated[str, Path(alias="id")]


def find_job(backend: TheBackend, owner: Owner, job_id: JobId) -> JobRecord:
    if (record := backend.jobs.get(owner, job_id)) is None:
        raise ApiError(404, "job_not_found", f"There is no job {quote(job_id)}. Check the id.")
    return record


TheJob = Annotated[JobRecord, Depends(find_job)]
