import os
import time

import pytest

from tests.worker.by_hand import STORED, assert_nothing_is_left, compiled, current, files_after_sweep, submit
from tests.worker.services import eventually
from worker import database
from worker.keys import LOCAL
from worker.processes import running_workers

DAY = 86400


@pytest.fixture
def days_pass(monkeypatch):
    def set_clock(days):
        monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + days * DAY)

    return set_clock


def test_finished_jobs_expire_and_unfinished_ones_never_do(jobs, days_pass):
    finished, cancelled, queued = compiled(jobs), submit(jobs, b"cancelled"), submit(jobs, b"queued")
    jobs.cancel(LOCAL, cancelled.id)
    days_pass(6)
    assert files_after_sweep(jobs, 7 * DAY) == [STORED, b"queued"]
    days_pass(8)
    assert files_after_sweep(jobs, 7 * DAY) == [b"queued"]
    assert [bool(current(jobs, job)) for job in (finished, cancelled, queued)] == [False, False, True]
    assert submit(jobs).status == "queued"


def test_a_model_expires_by_its_last_use(jobs, days_pass):
    used, _ = (jobs.models.add(LOCAL, data, None) for data in (b"used", b"unused"))
    days_pass(5)
    jobs.delete(LOCAL, submit(jobs, used).id)
    days_pass(8)
    assert files_after_sweep(jobs, 7 * DAY) == [b"used"]
    days_pass(13)
    assert files_after_sweep(jobs, 7 * DAY) == []
    assert_nothing_is_left(jobs)


def test_only_old_files_of_ours_that_nothing_holds_are_orphans(jobs, tmp_path):
    submit(jobs, b"held")
    jobs.store.put("artifacts/orphan", b"orphan")
    jobs.store.put("notes/of-the-operator", b"foreign")
    for key, _ in jobs.store.list(""):
        os.utime(tmp_path / "store" / key, (0, 0))
    jobs.store.put("uploads/about-to-be-held", b"new")
    assert files_after_sweep(jobs, retention_seconds=0) == [b"foreign", b"held", b"new"]


def test_a_file_that_cannot_be_deleted_holds_up_no_other(jobs, tmp_path):
    keys = [jobs.blobs.put_upload(b"upload", "digest") for _ in range(20)]
    stubborn = [f"uploads/folder-{number}" for number in range(3)]
    for key in stubborn:
        (tmp_path / "store" / key).mkdir()
    jobs.blobs.discard([*stubborn, *keys])
    for _ in range(200):
        with pytest.raises(OSError):
            jobs.blobs.delete_released()
    assert (list(jobs.store.list("")), jobs.redis.scard(database.RELEASED)) == ([], len(stubborn))


def test_a_server_with_no_workers_sweeps_by_its_setting(jobs, redis_url, tmp_path, monkeypatch):
    monkeypatch.setenv("MICROKILN_RETENTION", "1s")
    job = compiled(jobs)
    with running_workers(0, redis_url, tmp_path):
        eventually(lambda: not list(jobs.store.list("")))
    assert current(jobs, job) is None
