"""Jobs: records in Redis, bytes in the store, and an RQ entry for each job that has yet to finish.

The record is the truth, and RQ only delivers. A change to a record is one transaction, with the queue entry that it
implies, and takes effect only for the holder of the record's ticket. So a run that was given up for dead, or delivered
twice, changes nothing.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

from redis import Redis, RedisError
from redis.client import Pipeline
from rq import Queue, Worker
from rq.job import JobStatus

from compiler.errors import InputError, MicrokilnError
from compiler.target.settings import ResolvedConfig, config_to_json
from compiler.version import VERSION
from worker import records
from worker.logs import log
from worker.problems import Problem, problem
from worker.records import JobRecord, StoredArtifact, now
from worker.store import Store, open_store

# These names are in Redis, and so outlive a release.
_QUEUE = "microkiln"
_TASK = "worker.execution.run_job"
_UNFINISHED = "microkiln:unfinished"
_RECORD = "microkiln:job:{}"

_RETRIES = 1


class Jobs:
    def __init__(self, redis: Redis, store: Store) -> None:
        self.redis = redis
        self.store = store
        self.queue = Queue(_QUEUE, connection=redis, serializer="json")

    def submit(self, owner: str, model: bytes, resolved: ResolvedConfig) -> JobRecord:
        digest = sha256(model).hexdigest()
        self.store.put(f"uploads/{digest}", model)
        config = config_to_json(resolved.config)
        record = JobRecord(
            uuid4().hex, uuid4().hex, now(), config, VERSION, digest, owner, warnings=list(resolved.warnings)
        )
        with self.redis.pipeline() as transaction:
            self._write(transaction, record)
            transaction.execute()
        return record

    def queue_depth(self) -> int:
        return self.queue.count

    def live_workers(self) -> int:
        return len(Worker.all(queue=self.queue, serializer="json"))

    def get(self, owner: str, job_id: str) -> JobRecord | None:
        record = self._load(job_id)
        return record if record and record.owner == owner else None

    def _load(self, job_id: str) -> JobRecord | None:
        stored = self.redis.get(_RECORD.format(job_id))
        return None if stored is None else records.decode(stored)

    def model(self, record: JobRecord) -> bytes:
        return self._read(f"uploads/{record.model_sha256}", "model")

    def artifact(self, record: JobRecord, name: str) -> bytes:
        return self._read(f"jobs/{record.id}/{record.artifacts[name].sha256}", name)

    def start(self, job_id: str, ticket: str) -> JobRecord | None:
        """None if the job is not this ticket's to run."""
        running: dict[str, Any] = {"status": "running", "started_at": now(), "compiler_version": VERSION}
        return self._change(job_id, ticket, lambda job: replace(job, **running) if job.status == "queued" else None)

    def set_stage(self, record: JobRecord, stage: str) -> None:
        self._change(record.id, record.ticket, lambda job: replace(job, stage=stage))

    def succeed(
        self, record: JobRecord, artifacts: dict[str, bytes], summary: dict[str, Any], warnings: tuple[str, ...]
    ) -> None:
        stored = {name: StoredArtifact(sha256(data).hexdigest(), len(data)) for name, data in artifacts.items()}
        for name, data in artifacts.items():
            self.store.put(f"jobs/{record.id}/{stored[name].sha256}", data)
        outcome: dict[str, Any] = {"artifacts": stored, "summary": summary, "warnings": [*record.warnings, *warnings]}
        self._change(
            record.id,
            record.ticket,
            lambda job: replace(job, status="succeeded", stage=None, finished_at=now(), **outcome),
        )

    def fail(self, job_id: str, ticket: str, error: Problem) -> None:
        self._change(job_id, ticket, lambda job: _failed(job, error))

    def requeue(self, job_id: str, ticket: str) -> None:
        """For a run that was stopped through no fault of the job's."""
        self._change(job_id, ticket, _queued_again)

    def retry_or_fail(self, job_id: str, ticket: str, cause: str) -> None:
        """For a run that ended with no outcome."""

        def change(job: JobRecord) -> JobRecord:
            if job.crashes < _RETRIES:
                return replace(_queued_again(job), crashes=job.crashes + 1)
            detail = (
                f"The job crashed twice, the second time in stage {job.stage or 'start'}: {cause}. "
                "Unless the machine ran out of memory, this is a fault in microkiln: please report it with the model."
            )
            return _failed(job, problem(500, "job_crashed", detail))

        self._change(job_id, ticket, change)

    def recover_lost(self) -> None:
        """Finds the jobs that RQ has given up or forgotten, as it does when their worker dies."""
        for record in self._unfinished():
            entry = self.queue.fetch_job(record.ticket)
            if entry is None or entry.get_status(refresh=False) not in (JobStatus.QUEUED, JobStatus.STARTED):
                self.retry_or_fail(record.id, record.ticket, "its worker was lost")

    def _unfinished(self) -> Iterator[JobRecord]:
        for job_id in self.redis.sscan_iter(_UNFINISHED):
            with suppress(records.RecordFormatError):  # a newer worker's to look after
                if record := self._load(job_id.decode()):
                    yield record

    def _read(self, key: str, name: str) -> bytes:
        if (data := self.store.get(key)) is None:
            cure = "Give the server and all workers the same --data-dir, and submit the job again."
            raise MicrokilnError(f"The job's {name} is not in the data folder. {cure}", code="data_missing")
        return data

    def _change(self, job_id: str, ticket: str, change: Callable[[JobRecord], JobRecord | None]) -> JobRecord | None:
        record: JobRecord | None = None

        def attempt(transaction: Pipeline) -> None:
            nonlocal record
            old = self._load(job_id)
            record = change(old) if old and not old.is_finished and old.ticket == ticket else None
            if record:
                self._write(transaction, record)

        self.redis.transaction(attempt, _RECORD.format(job_id))  # again, if the record changes meanwhile
        if record and (record.is_finished or record.status == "queued"):
            log.info("Job %s %s%s", job_id, record.status, f": {record.error['code']}" if record.error else "")
        return record

    def _write(self, transaction: Pipeline, record: JobRecord) -> None:
        transaction.multi()
        transaction.set(_RECORD.format(record.id), records.encode(record))
        if record.is_finished:
            transaction.srem(_UNFINISHED, record.id)
        elif record.status == "queued":
            transaction.sadd(_UNFINISHED, record.id)
            self.queue.enqueue_call(
                _TASK,
                (record.id, record.ticket),
                job_id=record.ticket,
                timeout=-1,  # RQ's is an exception, which code can swallow; the job sets a harder one
                result_ttl=0,
                failure_ttl=3600,
                at_front=record.started_at is not None,
                pipeline=transaction,
            )


def open_jobs(redis_url: str, data_dir: Path) -> Jobs:
    try:
        redis = Redis.from_url(redis_url)
        redis.ping()
    except (RedisError, ValueError) as error:
        # The URL may hold a password, so it is not shown.
        raise InputError(f"Cannot use the Redis at REDIS_URL: {error} Start it, or correct REDIS_URL.") from error
    return Jobs(redis, open_store(data_dir))


def _queued_again(job: JobRecord) -> JobRecord:
    return replace(job, status="queued", stage=None, ticket=uuid4().hex)


def _failed(job: JobRecord, error: Problem) -> JobRecord:
    return replace(job, status="failed", finished_at=now(), error=error)
