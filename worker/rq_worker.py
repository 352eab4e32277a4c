"""RQ's worker, made to outlast its Redis, to notice a lost job in seconds, and to spend little on each job.

RQ delivers tickets and lists the workers. Its own account of a job is left out: that is a dozen writes, each of which
waits for the disk, and it finds a dead worker's job only under locks that a killed worker holds for minutes.
"""

import gc
import os
import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages
from threading import Event, Thread
from types import FrameType

from redis import RedisError
from redis.client import Pipeline
from rq import Queue, Worker, worker_registration
from rq.exceptions import StopRequested
from rq.job import Job
from rq.worker import WorkerStatus

import compiler
from compiler.errors import InputError
from compiler.npu.weights.encoder import is_native
from worker import runs, settings
from worker.execution import run_job
from worker.jobs import Jobs, open_jobs
from worker.logs import configure_logging, log
from worker.recovery import Recovery
from worker.settings import Limits, read_limits

_BEAT_SECONDS = 2
_LAZY_MODULES = (
    "ai_edge_litert.interpreter",
    "flatbuffers.flexbuffers",
    "concurrent.futures.thread",
    "encodings.cp437",
    "numpy.ma",
    "numpy.random",
)


class CompileWorker(Worker):
    max_connection_wait_time = 1.0  # between tries to reach Redis; RQ's grows to a minute

    def __init__(self, jobs: Jobs, limits: Limits) -> None:
        super().__init__([jobs.runs.queue], connection=jobs.redis, serializer="json")
        self._jobs = jobs
        self._limits = limits
        self._ticket: str | None = None
        self._drain_deadline = float("inf")
        self._ended = Event()
        self._heart = Thread(target=self._keep_beating, name="heartbeat", daemon=True)

    def execute_job(self, job: Job, queue: Queue) -> None:
        """Only the entry's id is used, so nothing in Redis can choose what is run."""
        self._ticket = job.id
        self.set_state(WorkerStatus.BUSY)
        run_job(self._jobs, self._limits, job.id, self.name, lambda: time.monotonic() >= self._drain_deadline)
        self._ticket = None

    def request_stop(self, signum: int, frame: FrameType | None) -> None:
        """The job in hand gets some time to finish, and then goes back to the queue."""
        if not self._stop_requested:
            self._stop_requested = True
            self._drain_deadline = time.monotonic() + self._limits.drain_seconds
            if self._ticket is None:
                raise StopRequested

    @property
    def dequeue_timeout(self) -> int:
        return 2  # under the client's own timeout, and soon over if a stop came just before it

    def dequeue_job_and_maintain_ttl(
        self, timeout: int | None, max_idle_time: int | None = None
    ) -> tuple[Job, Queue] | None:
        while not self._stop_requested:
            if taken := super().dequeue_job_and_maintain_ttl(timeout, self.dequeue_timeout):
                return taken
        return None

    def register_birth(self) -> None:
        super().register_birth()  # type: ignore[no-untyped-call]
        self._heart.start()

    def register_death(self) -> None:
        self._ended.set()
        self._heart.join(_BEAT_SECONDS)
        with suppress(RedisError):
            super().register_death()  # type: ignore[no-untyped-call]

    def _keep_beating(self) -> None:
        """In a thread, so that a slow store does not pass for a dead worker."""
        recovery, is_failing = Recovery(self.connection, self._jobs.runs, self._limits.job_tries), False
        while not self._ended.is_set():
            try:
                self._beat()
                recovery.look()
                worker_registration.clean_worker_registry(self.queues[0])
                is_failing = False
            except Exception as error:
                if not is_failing:
                    is_outage = isinstance(error, RedisError)
                    log.warning(
                        "A worker's heartbeat failed, and it will keep trying: %s", error, exc_info=not is_outage
                    )
                recovery.forget()
                is_failing = True
            self._ended.wait(_BEAT_SECONDS)

    def _beat(self) -> None:
        with self.connection.pipeline() as transaction:
            transaction.hset(self.key, mapping=self.serialize() | {"state": self.get_state()})
            super().heartbeat(runs.LEASE_SECONDS, transaction)
            worker_registration.register(self, transaction)  # again, in case it expired while Redis was away
            if ticket := self._ticket:
                self._jobs.runs.renew_lease(transaction, ticket)
            transaction.execute()

    # What RQ would do between jobs, the heartbeat's thread does.

    def heartbeat(self, timeout: int | None = None, pipeline: Pipeline | None = None) -> None:
        pass

    def set_state(self, state: str, pipeline: Pipeline | None = None) -> None:
        self._state = WorkerStatus(state).value

    @property
    def should_run_maintenance_tasks(self) -> bool:
        return False

    # We send workers no commands.

    def subscribe(self) -> None:
        pass

    def check_for_suspension(self, burst: bool) -> None:
        pass


def preload() -> None:
    """What is loaded here, no job has to load again after its fork."""
    for name in (*(module.name for module in walk_packages(compiler.__path__, "compiler.")), *_LAZY_MODULES):
        import_module(name)
    gc.collect()
    gc.freeze()  # the collector would otherwise write to every page that a horse shares with us


def main() -> int:
    configure_logging()
    if not is_native():
        log.warning("The compiler runs as plain Python, which is slow: install a C compiler, then reinstall")
    try:
        jobs = open_jobs(os.environ[settings.REDIS_URL], Path(os.environ[settings.DATA_DIR]))
        worker = CompileWorker(jobs, read_limits())
        preload()
        worker.work(logging_level="ERROR")
    except (InputError, RedisError) as error:
        log.error("A worker cannot start: %s", error.__cause__ or error)
        return 1
    return 0
