import os
import shutil
import signal

import pytest

from compiler.target.settings import read_config
from tests.worker.rigged_worker import Cue
from tests.worker.services import alive, children_of, eventually, rigged_worker, small_model


@pytest.fixture
def worker(redis_url, tmp_path):
    with rigged_worker(redis_url, tmp_path) as process:
        yield process


def submit(jobs, cue=None):
    return jobs.submit("local", small_model(), read_config(None, {"sram_limit": cue and cue.value})).id


def outcome(jobs, job_id):
    eventually(lambda: jobs.get("local", job_id).is_finished)
    return jobs.get("local", job_id)


def held_job(jobs, worker):
    job_id = submit(jobs, Cue.HOLD)
    eventually(lambda: jobs.get("local", job_id).stage == "rigged")
    (horse,) = children_of(worker.pid)
    return job_id, horse


def test_failed_jobs_say_why_and_the_worker_lives_on(jobs, worker):
    for cue, code, crashes in [
        (Cue.CRASH, "job_crashed", 1),
        (Cue.EAT_MEMORY, "memory_limit_exceeded", 0),
        (Cue.RAISE, "internal_error", 0),
    ]:
        job = outcome(jobs, submit(jobs, cue))
        assert (job.status, job.error["code"], job.crashes) == ("failed", code, crashes)
        assert (job.stage, job.artifacts) == ("rigged", {})
    assert outcome(jobs, submit(jobs)).status == "succeeded"


def test_the_time_limit_reaches_into_native_code(jobs, redis_url, tmp_path):
    with rigged_worker(redis_url, tmp_path, MICROKILN_JOB_SECONDS="1") as worker:
        job = outcome(jobs, submit(jobs, Cue.STICK_IN_NATIVE_CODE))
        assert (job.error["code"], job.crashes) == ("time_limit_exceeded", 0)
        assert worker.poll() is None


def test_a_killed_horse_is_retried(jobs, worker, tmp_path):
    job_id, horse = held_job(jobs, worker)
    os.kill(horse, signal.SIGKILL)
    (tmp_path / "release").touch()
    job = outcome(jobs, job_id)
    assert (job.status, job.crashes) == ("succeeded", 1)


def test_a_stopped_worker_hands_its_job_back(jobs, worker):
    job_id, horse = held_job(jobs, worker)
    worker.terminate()
    assert worker.wait() == 0
    assert not alive([horse])
    job = jobs.get("local", job_id)
    assert (job.status, job.crashes, jobs.queue.job_ids) == ("queued", 0, [job.ticket])


def test_a_peer_takes_over_from_a_killed_worker(jobs, worker, redis_url, tmp_path):
    job_id, horse = held_job(jobs, worker)
    worker.kill()
    if os.uname().sysname == "Linux":
        eventually(lambda: not alive([horse]))
    else:
        os.kill(horse, signal.SIGKILL)
    (tmp_path / "release").touch()
    with rigged_worker(redis_url, tmp_path):
        job = outcome(jobs, job_id)
    assert (job.status, job.crashes) == ("succeeded", 1)


def test_a_worker_without_the_servers_data_says_so(jobs, redis_url, tmp_path):
    job_id = submit(jobs)
    shutil.rmtree(tmp_path / "store")
    with rigged_worker(redis_url, tmp_path):
        assert "same --data-dir" in outcome(jobs, job_id).error["detail"]
