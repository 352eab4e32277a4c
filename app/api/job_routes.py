"""Submitting a job, waiting for it and fetching what it made."""

import asyncio
import io
import time
import zipfile
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from redis import RedisError

from app.api.backend import Backend, TheBackend, TheJob, find_job
from app.api.errors import ApiError, problem_response
from app.api.negotiation import negotiate
from app.api.owner import Owner
from app.api.schemas import Job, job_url, public_job
from app.api.submission import REQUEST_BODY, read_submission
from compiler.target.values import quote
from worker.artifacts import BINARY, MEDIA_TYPES, MODEL
from worker.jobs import Jobs
from worker.problems import problem
from worker.records import JobRecord

_JSON, _ZIP = "application/json", "application/zip"
_FILE = {"schema": {"type": "string", "format": "binary"}}
_JOB_HEADERS: dict[str, Any] = {
    "Location": {"description": "The job's URL.", "schema": {"type": "string"}},
    "X-Job-Id": {"description": "The job's id.", "schema": {"type": "string"}},
}


Wait = Annotated[float, Query(ge=0, le=3600, description="How many seconds to wait for the job to finish.")]

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post(
    "/compile",
    response_model=Job,
    openapi_extra={"requestBody": REQUEST_BODY},
    responses={
        200: {
            "description": "By `Accept`: the model (the default), the job, or a zip of all artifacts.",
            "content": {BINARY: _FILE, _ZIP: _FILE},
            "headers": _JOB_HEADERS,
        },
    },
)
async def compile_model(request: Request, backend: TheBackend, owner: Owner, wait: Wait = 300) -> Response:
    """Submits a job and waits for it.

    A failed job is answered with its `error`. If the wait runs out, the answer is 504 and the job goes on. Every
    answer about a job has `Location` and `X-Job-Id`.
    """
    media_type = negotiate(", ".join(request.headers.getlist("accept")), (BINARY, _JSON, _ZIP))
    record = await _wait(request, backend, await _submit(request, backend, owner), wait)
    if record.status == "succeeded":
        response = await run_in_threadpool(_result, backend.jobs, record, media_type)
    else:
        detail = f"The job is still {record.status}, and is not lost. Get {job_url(record)}?wait=60 to wait for it."
        response = problem_response(record.error or problem(504, "wait_timeout", detail))
    response.headers.update(_job_headers(record))
    return response


@router.post(
    "/jobs",
    status_code=202,
    openapi_extra={"requestBody": REQUEST_BODY},
    responses={202: {"description": "The job, stored and queued.", "headers": _JOB_HEADERS}},
)
async def submit_job(request: Request, response: Response, backend: TheBackend, owner: Owner) -> Job:
    """Submits a job and answers at once."""
    record = await _submit(request, backend, owner)
    response.headers.update(_job_headers(record))
    return public_job(record)


@router.get("/jobs/{id}", response_description="The job, finished or not.")
async def get_job(request: Request, backend: TheBackend, record: TheJob, wait: Wait = 0) -> Job:
    return public_job(await _wait(request, backend, record, wait))


@router.get(
    "/jobs/{id}/artifacts/{name}",
    response_class=Response,
    responses={200: {"description": "The file.", "content": {media_type: {} for media_type in MEDIA_TYPES.values()}}},
)
def get_artifact(backend: TheBackend, record: TheJob, name: str) -> Response:
    if not record.is_finished:
        raise ApiError(409, "job_not_finished", f"The job is still {record.status}. Get {job_url(record)}?wait=60.")
    if name not in record.artifacts:
        others = f"It has {', '.join(record.artifacts)}" if record.artifacts else f"It {record.status}: see its error"
        raise ApiError(404, "artifact_not_found", f"The job has no artifact {quote(name)}. {others}.")
    return _artifact(backend.jobs, record, name)


async def _submit(request: Request, backend: Backend, owner: str) -> JobRecord:
    submission = await read_submission(request, backend.limits)
    return await run_in_threadpool(backend.jobs.submit, owner, submission.model, submission.resolved)


async def _wait(request: Request, backend: Backend, record: JobRecord, seconds: float) -> JobRecord:
    """Polls, ever more slowly. A blocking read would hold a Redis connection for each waiting client."""
    start = time.monotonic()
    while not record.is_finished and (waited := time.monotonic() - start) < seconds:
        if backend.stopping.is_set() or await request.is_disconnected():
            break
        await asyncio.sleep(min(0.02 + waited / 20, 0.5, seconds - waited))
        with suppress(RedisError):  # the job outlasts a restart of Redis, so the wait does too
            record = await run_in_threadpool(find_job, backend, record.owner, record.id)
    return record


def _job_headers(record: JobRecord) -> dict[str, str]:
    return {"Location": job_url(record), "X-Job-Id": record.id}


def _result(jobs: Jobs, record: JobRecord, media_type: str) -> Response:
    if media_type == BINARY:
        return _artifact(jobs, record, MODEL)
    if media_type == _JSON:
        return Response(public_job(record).model_dump_json(), media_type=_JSON)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in record.artifacts:
            entry = zipfile.ZipInfo(name)  # with no date, so that equal artifacts give an equal archive
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, jobs.artifact(record, name), archive.compression)
    return _download(buffer.getvalue(), "artifacts.zip", _ZIP)


def _artifact(jobs: Jobs, record: JobRecord, name: str) -> Response:
    return _download(jobs.artifact(record, name), name, MEDIA_TYPES.get(name, BINARY))


def _download(data: bytes, name: str, media_type: str) -> Response:
    headers = {"Content-Disposition": f'attachment; filename="{name}"', "X-Content-Type-Options": "nosniff"}
    return Response(data, media_type=media_type, headers=headers)
