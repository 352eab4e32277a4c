"""A job's files as HTTP responses."""

import io
import zipfile

from fastapi import Response

from worker.artifacts import BINARY, MEDIA_TYPES, REPORT
from worker.jobs import Jobs
from worker.records import JobRecord

ZIP = "application/zip"
# A report is full of names from an upload, so it gets an origin of its own and can reach nothing.
_SANDBOX = "sandbox; default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def artifact_response(jobs: Jobs, job: JobRecord, name: str) -> Response:
    return _download(jobs.artifact(job, name), name, MEDIA_TYPES.get(name, BINARY))


def archive_response(jobs: Jobs, job: JobRecord) -> Response:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in jobs.artifacts(job, job.artifacts).items():
            entry = zipfile.ZipInfo(name)  # with no date, so that equal artifacts give an equal archive
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data, archive.compression)
    return _download(buffer.getvalue(), "artifacts.zip", ZIP)


def _download(data: bytes, name: str, media_type: str) -> Response:
    headers = {
        "Content-Disposition": f'{"inline" if name == REPORT else "attachment"}; filename="{name}"',
        "X-Content-Type-Options": "nosniff",
    }
    if name == REPORT:
        headers["Content-Security-Policy"] = _SANDBOX
    return Response(data, media_type=media_type, headers=headers)
