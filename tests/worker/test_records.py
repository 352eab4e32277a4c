"""What earlier releases stored, and what later ones will."""

import pytest
from rq.job import Job

from tests.worker.by_hand import assert_nothing_is_left, files_after_sweep, start_next, succeed
from worker import records
from worker.keys import LOCAL
from worker.listing import JobFilter
from worker.records import JobRecord
from worker.upgrade import upgrade

# As the first release stores a job. Do not update it: it must stay readable.
FORMAT_1 = """{"format": 1, "id": "a1", "ticket": "b2", "created_at": "2020-12-25T13:00:00.000Z", "config": {},
"compiler_version": "0.1.0", "model_sha256": "c3", "status": "succeeded", "stage": null,
"started_at": "2020-12-25T13:00:01.000Z", "finished_at": "2020-12-25T13:00:02.000Z", "crashes": 0,
"summary": {"cycles": 5}, "warnings": ["w"], "error": null,
"artifacts": {"model.tflite": {"sha256": "d4", "bytes": 7}}}"""
FORMAT_1_QUEUED = """{"format": 1, "id": "e5", "ticket": "f6", "created_at": "2020-12-25T13:00:03.000Z", "config": {},
"compiler_version": "0.1.0", "model_sha256": "c3", "status": "queued", "stage": null, "started_at": null,
"finished_at": null, "crashes": 0, "summary": null, "warnings": [], "error": null, "artifacts": {}}"""


def test_a_record_reads_back_equal():
    record = records.decode(JobRecord, FORMAT_1.replace('"id"', '"steps": [["running", "read"]], "id"'))
    assert records.decode(JobRecord, records.encode(record)) == record


def test_a_newer_format_is_refused_and_a_newer_field_is_not():
    assert records.decode(JobRecord, FORMAT_1.replace('"id"', '"colour": 1, "id"')).id == "a1"
    with pytest.raises(records.RecordFormatError, match="Upgrade"):
        records.decode(JobRecord, FORMAT_1.replace('"format": 1', f'"format": {records.FORMAT + 1}'))


def test_the_first_releases_jobs_are_read_listed_run_and_swept(jobs):
    jobs.redis.mset({"microkiln:job:a1": FORMAT_1, "microkiln:job:e5": FORMAT_1_QUEUED})
    jobs.redis.sadd("microkiln:unfinished", "e5")
    jobs.runs.queue.enqueue_call("worker.execution.run_job", ("e5", "f6"), job_id="f6")
    jobs.store.put("jobs/a1/d4", b"old one")
    jobs.store.put("uploads/c3", b"upload")
    before = jobs.get(LOCAL, "a1")
    assert jobs.artifact(before, "model.tflite") == b"old one"

    upgrade(jobs)
    upgrade(jobs)
    queued, finished = jobs.page(LOCAL, JobFilter(), 10, None).records
    assert (queued.id, queued.status, jobs.queue_depth()) == ("e5", "queued", 1)
    assert vars(finished) == vars(before) | {"run": "a1"}
    assert not Job.exists("f6", jobs.redis)
    run = start_next(jobs)
    assert jobs.blobs.read(run.model_key, "model") == b"upload"
    succeed(jobs, run, {"model.tflite": b"new one"})
    assert files_after_sweep(jobs) == [b"new one", b"old one"]
    assert files_after_sweep(jobs, retention_seconds=3600) == [b"new one"]
    jobs.delete(LOCAL, "e5")
    assert_nothing_is_left(jobs)
