import json

import pytest

from compiler.errors import InputError, MicrokilnError
from compiler.target.settings import read_config
from tests.worker.services import require_redis
from worker import records
from worker.jobs import open_jobs
from worker.private_redis import private_redis
from worker.problems import problem
from worker.redis_program import find_redis_program
from worker.store import FolderStore

# As the first release stores a job. Do not update it: it must stay readable.
FORMAT_1 = """{"format": 1, "id": "a1", "ticket": "b2", "created_at": "2026-12-25T13:00:00.000Z", "config": {},
"compiler_version": "0.1.0", "model_sha256": "c3", "status": "succeeded", "stage": null,
"started_at": "2026-12-25T13:00:01.000Z", "finished_at": "2026-12-25T13:00:02.000Z", "crashes": 0,
"summary": {"cycles": 5}, "warnings": ["w"], "error": null,
"artifacts": {"model.tflite": {"sha256": "d4", "bytes": 7}}}"""


def test_records_of_the_first_format_stay_readable():
    record = records.decode(FORMAT_1)
    assert record.artifacts["model.tflite"].bytes == 7
    assert json.loads(records.encode(record)).items() >= json.loads(FORMAT_1).items()


def test_a_newer_format_is_refused_and_a_newer_field_is_not():
    assert records.decode(FORMAT_1.replace('"id"', '"owner": 1, "id"')).id == "a1"
    with pytest.raises(records.RecordFormatError, match="Upgrade"):
        records.decode(FORMAT_1.replace('"format": 1', '"format": 2'))


def test_a_job_starts_once_and_finishes_once(jobs):
    job = jobs.submit("local", b"model", read_config())
    running = jobs.start(job.id, job.ticket)
    assert jobs.start(job.id, job.ticket) is None
    jobs.succeed(running, {"model.tflite": b"first"}, {}, ())
    jobs.succeed(running, {"model.tflite": b"second"}, {}, ())
    jobs.fail(job.id, job.ticket, problem(500, "late", "Too late."))
    assert jobs.artifact(jobs.get("local", job.id), "model.tflite") == b"first"


def test_a_run_that_was_given_up_changes_nothing(jobs):
    job = jobs.submit("local", b"model", read_config())
    given_up = jobs.start(job.id, job.ticket)
    jobs.retry_or_fail(job.id, job.ticket, "lost")
    jobs.succeed(given_up, {}, {}, ())
    assert jobs.get("local", job.id).status == "queued"


def test_only_a_job_that_the_queue_forgot_is_queued_again(jobs):
    kept, lost = (jobs.submit("local", b"model", read_config()) for _ in range(2))
    jobs.queue.fetch_job(lost.ticket).delete()
    jobs.recover_lost()
    assert jobs.queue.job_ids == [kept.ticket, jobs.get("local", lost.id).ticket]


def test_a_job_outlasts_a_killed_redis_even_in_a_folder_too_deep_for_a_socket(tmp_path):
    require_redis()
    folder = tmp_path / ("déep #? " * 15)
    with private_redis(folder) as redis:
        job = open_jobs(redis.url, folder).submit("local", b"model", read_config())
        redis.child.process.kill()
    with private_redis(folder) as redis:
        jobs = open_jobs(redis.url, folder)
        assert (jobs.get("local", job.id), jobs.model(job), jobs.queue.job_ids) == (job, b"model", [job.ticket])


def test_a_second_redis_is_refused_the_folder(redis_url, tmp_path):
    with pytest.raises(InputError, match="Another server"), private_redis(tmp_path):
        pass


def test_having_no_redis_names_the_ways_to_get_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(MicrokilnError, match=r"apt install redis-server.*brew install valkey.*REDIS_URL"):
        find_redis_program()


def test_a_failed_write_leaves_the_old_bytes_and_no_draft(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError("full")

    store = FolderStore(tmp_path)
    store.put("a/b", b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="full"):
        store.put("a/b", b"new")
    assert (store.get("a/b"), store.get("a/c")) == (b"old", None)
    assert [path.name for path in (tmp_path / "a").iterdir()] == ["b"]
