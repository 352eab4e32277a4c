"""Deletes the jobs and models that have outlived the retention, and the files that nothing holds any more.

Every server and every `microkiln worker` sweeps. They need not know of each other, as each step is safe to repeat.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from redis import RedisError

from worker import database
from worker.database import text
from worker.jobs import Jobs
from worker.logs import log
from worker.records import RecordFormatError

_INTERVAL_SECONDS = 1
_ORPHAN_SEARCH_SECONDS = 3600  # between searches, and the least age of an orphan: a new file has no holder yet
_BATCH = 500


def sweep(jobs: Jobs, retention_seconds: float) -> None:
    cutoff = time.time() - retention_seconds
    for ages, expire in ((database.JOB_AGES, jobs.expire), (database.MODEL_AGES, jobs.models.expire)):
        for record_id in jobs.redis.zrangebyscore(ages, "-inf", cutoff, 0, _BATCH):
            with suppress(RecordFormatError):  # a newer release's to look after
                expire(text(record_id), cutoff)
    if jobs.redis.set(database.ORPHAN_SEARCH, 1, nx=True, ex=_ORPHAN_SEARCH_SECONDS):
        jobs.blobs.discard_orphans(min(cutoff, time.time() - _ORPHAN_SEARCH_SECONDS))
    jobs.blobs.delete_released()


@contextmanager
def sweeping(jobs: Jobs, retention_seconds: float) -> Iterator[None]:
    stopped = Event()

    def keep_sweeping() -> None:
        is_failing = False
        while not stopped.wait(_INTERVAL_SECONDS):
            try:
                sweep(jobs, retention_seconds)
                is_failing = False
            except Exception as error:
                if not is_failing and not stopped.is_set():
                    is_outage = isinstance(error, RedisError | OSError)
                    log.warning("The sweeper failed, and will keep trying: %s", error, exc_info=not is_outage)
                is_failing = True

    sweeper = Thread(target=keep_sweeping, name="sweeper", daemon=True)
    sweeper.start()
    try:
        yield
    finally:
        stopped.set()
        sweeper.join(_INTERVAL_SECONDS)  # a long sweep is abandoned, which is safe
