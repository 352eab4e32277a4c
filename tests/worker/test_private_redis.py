import pytest

from compiler.errors import InputError, MicrokilnError
from tests.worker.by_hand import current, start_next, submit
from tests.worker.services import require_redis
from worker.jobs import open_jobs
from worker.private_redis import private_redis
from worker.redis_program import find_redis_program


def test_a_job_outlasts_a_killed_redis_even_in_a_folder_too_deep_for_a_socket(tmp_path):
    require_redis()
    folder = tmp_path / ("déep #? " * 15)
    with private_redis(folder) as redis:
        job = submit(open_jobs(redis.url, folder))
        redis.child.process.kill()
    with private_redis(folder) as redis:
        jobs = open_jobs(redis.url, folder)
        assert current(jobs, job) == job
        assert jobs.blobs.read(start_next(jobs).model_key, "model") == b"model"


def test_a_second_redis_is_refused_the_folder(tmp_path):
    require_redis()
    with private_redis(tmp_path), pytest.raises(InputError, match="Another server"), private_redis(tmp_path):
        pass


def test_having_no_redis_names_the_ways_to_get_one(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(MicrokilnError, match=r"apt install redis-server.*brew install valkey.*REDIS_URL"):
        find_redis_program()
