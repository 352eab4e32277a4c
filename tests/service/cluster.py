"""A Redis, an API and workers, each a process that can be killed and is then started again."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

from redis import RedisError
from rq import Worker

from tests.worker.services import ROOT, children_of
from worker import database
from worker.jobs import open_jobs
from worker.private_redis import private_redis
from worker.processes import die_with_parent, worker_environment

# Chance may strike one job several times, and giving up is not what is on trial.
SETTINGS = {"MICROKILN_JOB_TRIES": "100", "MICROKILN_UPLOAD_RATE": "0", "MICROKILN_REQUEST_RATE": "0"}


class Service:
    """A Python module that runs with its output in a file."""

    def __init__(self, arguments, environment, log_file):
        self._command = [sys.executable, "-m", *map(str, arguments)]
        self._environment = environment
        self._log_file = log_file
        self._start()

    def _start(self):
        with self._log_file.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                self._command,
                cwd=ROOT,
                env=self._environment,
                stdout=log,
                stderr=log,
                preexec_fn=lambda: die_with_parent(signal.SIGKILL),
            )

    def revive(self):
        if self.process.poll() is not None:
            self._start()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def output(self):
        """What it has written since it last started."""
        with self._log_file.open("rb") as log:
            log.seek(self._log_start)
            return log.read().decode(errors="replace")


class Cluster:
    """Each `kill_` method gives None or False if its victim is not at work just now."""

    def __init__(self, redis, api, workers, jobs):
        self._redis = redis
        self._api = api
        self._workers = workers
        self.jobs = jobs
        self.url = None  # while the API is down

    def revive(self):
        for service in (self._redis.child, self._api, *self._workers):
            service.revive()
        if self.url is None and (address := re.search(r"Serving on (http://\S+) ", self._api.output())):
            self.url = address[1]

    def kill_redis(self):
        with suppress(RedisError):
            self.jobs.redis.ping()
            self._redis.child.process.kill()
            self._redis.child.process.wait()
            return True
        return False

    def kill_api(self):
        if self.url is None:
            return False
        self.url = None
        self._api.kill()
        return True

    def kill_horse(self):
        for worker in self._workers:
            for horse in children_of(worker.process.pid):
                with suppress(ProcessLookupError):
                    os.kill(horse, signal.SIGKILL)
                    return True
        return False

    def kill_worker(self):
        """Gives the run that it had."""
        by_pid = {worker.process.pid: worker for worker in self._workers}
        with suppress(RedisError):
            for run_id in self.jobs.redis.hvals(database.RUNNING):
                run = self.jobs.runs.get(run_id.decode())
                pid = self.jobs.redis.hget(f"{Worker.redis_worker_namespace_prefix}{run.worker}", "pid")
                if run.status == "running" and pid and int(pid) in by_pid:
                    by_pid[int(pid)].kill()
                    return run
        return None


@contextmanager
def running_cluster(folder, worker_module, worker_count=2):
    with ExitStack() as stack:
        redis = stack.enter_context(private_redis(folder))
        environment = worker_environment(redis.url, folder) | SETTINGS

        def start(name, *arguments):
            service = Service(arguments, environment, folder / f"{name}.log")
            stack.callback(service.kill)
            return service

        api = start("api", "app", "serve", "--port", 0, "--workers", 0, "--data-dir", folder)
        workers = [start(f"worker-{index}", worker_module) for index in range(worker_count)]
        yield Cluster(redis, api, workers, open_jobs(redis.url, folder))
