"""A job as it is stored.

Every later release must read these records. A new field gets a default; any other change raises `FORMAT` and converts
old records in `decode`.
"""

import json
from dataclasses import asdict, dataclass, field, fields
from datetime import UTC, datetime
from typing import Any, Literal

from compiler.errors import MicrokilnError
from worker.keys import LOCAL
from worker.problems import Problem

FORMAT = 1
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]


class RecordFormatError(MicrokilnError):
    code = "unknown_record_format"


@dataclass(frozen=True)
class StoredArtifact:
    sha256: str
    bytes: int


@dataclass(frozen=True)
class JobRecord:
    id: str
    ticket: str  # the queue entry that may run the job; a retry gets a new one, which shuts the old run out
    created_at: str
    config: dict[str, Any]
    compiler_version: str
    model_sha256: str
    owner: str = LOCAL
    status: Status = "queued"
    stage: str | None = None
    started_at: str | None = None
    finished_at: str | None = None
    crashes: int = 0
    summary: dict[str, Any] | None = None
    warnings: list[str] = field(default_factory=list)
    error: Problem | None = None
    artifacts: dict[str, StoredArtifact] = field(default_factory=dict)

    @property
    def is_finished(self) -> bool:
        return self.status not in ("queued", "running")


def encode(record: JobRecord) -> str:
    return json.dumps({"format": FORMAT, **asdict(record)})


def decode(stored: bytes | str) -> JobRecord:
    members = json.loads(stored)
    if members["format"] != FORMAT:
        raise RecordFormatError("The job was stored by a newer release of microkiln. Upgrade this server to read it.")
    members["artifacts"] = {
        name: StoredArtifact(entry["sha256"], entry["bytes"]) for name, entry in members["artifacts"].items()
    }
    return JobRecord(**{field.name: members[field.name] for field in fields(JobRecord) if field.name in members})


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
