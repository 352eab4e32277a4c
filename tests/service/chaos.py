"""`make chaos`: real jobs go through the API while horses, workers, the API and Redis are killed with SIGKILL.

Every job that was accepted must succeed, once, with the artifacts of an undisturbed compilation. The seed chooses the
models, the order of the victims, and after which submission and how long a pause each dies.
"""

import logging
import random
import shutil
import sys
import time
from argparse import ArgumentParser
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from tempfile import mkdtemp
from threading import Event

import httpx2
from redis import RedisError

from compiler.pipeline import compile_model
from compiler.target.settings import read_config
from examples.builder import ModelBuilder
from tests.service.cluster import running_cluster
from worker import database
from worker.keys import LOCAL
from worker.listing import JobFilter
from worker.logs import log

KILLS = {"horse": 20, "worker": 8, "api": 6, "redis": 6}
RESTART_SECONDS = 30
_CLIENTS = 16
_STUCK_SECONDS = 120  # with no job ending


@dataclass(frozen=True)
class Kill:
    after_jobs: int
    pause_seconds: float
    victim: str


@dataclass
class Findings:
    accepted: list[str] = field(default_factory=list)
    kills: Counter = field(default_factory=Counter)
    restart_seconds: list[float] = field(default_factory=list)  # from a worker's death to its job's next start
    retries: int = 0
    artifacts_compared: int = 0
    faults: list[str] = field(default_factory=list)


class StuckError(Exception):
    pass


def small_model(seed):
    builder = ModelBuilder(seed=seed)
    size, depth = (int(builder.rng.integers(4, 13)) for _ in range(2))
    x = builder.conv(builder.input((1, size, size, 4)), depth, activation="RELU")
    return builder.build(builder.depthwise(x) if seed % 2 else builder.pool("MAX_POOL_2D", x))


def plan_kills(rng, job_count, kills):
    """Spread evenly over the submissions, in a shuffled order."""
    victims = list(Counter(kills).elements())
    rng.shuffle(victims)
    share = 0.9 * job_count / len(victims)
    return [Kill(1 + int(share * (i + rng.random())), rng.uniform(0, 0.2), name) for i, name in enumerate(victims)]


class Client:
    """Does what the docs ask of a client: it sends a request again after a lost connection or a 503."""

    def __init__(self, cluster, http, findings):
        self._cluster = cluster
        self._http = http
        self._findings = findings
        self.given_up = Event()

    def compile(self, number, model):
        """The job, and the digests of its artifacts as they were downloaded."""
        answer = self._ask("POST", "/v1/jobs", files={"model": model}, headers={"Idempotency-Key": f"job-{number}"})
        job = answer.json()
        self._findings.accepted.append(job["id"])
        while job["status"] in ("queued", "running"):
            job = self._ask("GET", answer.headers["location"], params={"wait": 10}).json()
        return job, digests({name: self._ask("GET", entry["url"]).content for name, entry in job["artifacts"].items()})

    def _ask(self, method, path, **options):
        while not self.given_up.is_set():
            with suppress(httpx2.TransportError):
                if url := self._cluster.url:
                    answer = self._http.request(method, url + path, **options)
                    if not (answer.status_code == 503 and "retry-after" in answer.headers):
                        return answer.raise_for_status()
            time.sleep(0.1)
        raise StuckError(f"it is stuck at {method} {path}")


def digests(files):
    return {name: sha256(data).hexdigest() for name, data in files.items()}


def run_chaos(folder, job_count, kills, seed, worker_module="worker"):
    rng, findings = random.Random(seed), Findings()
    models = [small_model(model_seed) for model_seed in rng.sample(range(10**9), job_count)]
    undisturbed = [digests(compile_model(model, read_config().config).artifacts) for model in models]
    with (
        running_cluster(folder, worker_module) as cluster,
        httpx2.Client(timeout=30, trust_env=False) as http,
        ThreadPoolExecutor(min(_CLIENTS, max(1, job_count // 3))) as pool,
    ):
        client = Client(cluster, http, findings)
        try:
            results = [pool.submit(client.compile, *numbered) for numbered in enumerate(models)]
            _wreak_havoc(cluster, plan_kills(rng, job_count, kills), results, findings)
        finally:
            client.given_up.set()
        for number, (result, expected) in enumerate(zip(results, undisturbed, strict=True)):
            _judge_job(number, result, expected, findings)
        _judge_what_is_left(cluster, findings)
    return findings


def _wreak_havoc(cluster, plan, results, findings):
    orphans = []  # each the run of a killed worker, and the time of the kill
    due_at, ended, last_end = None, 0, time.monotonic()
    while ended < len(results) and time.monotonic() - last_end < _STUCK_SECONDS:
        cluster.revive()
        if plan and due_at is None and len(findings.accepted) >= plan[0].after_jobs:
            due_at = time.monotonic() + plan[0].pause_seconds
        if due_at and time.monotonic() >= due_at and (struck := getattr(cluster, f"kill_{plan[0].victim}")()):
            victim, due_at = plan.pop(0).victim, None
            findings.kills[victim] += 1
            if victim == "worker":
                orphans.append((struck, time.monotonic()))
        orphans = [orphan for orphan in orphans if not _has_moved_on(cluster, *orphan, findings)]
        if (now_ended := sum(result.done() for result in results)) > ended:
            ended, last_end = now_ended, time.monotonic()
        time.sleep(0.02)
    for orphan in orphans:
        _has_moved_on(cluster, *orphan, findings)


def _has_moved_on(cluster, run, killed_at, findings):
    with suppress(RedisError):
        current = cluster.jobs.runs.get(run.id)
        if current.started_at != run.started_at:
            findings.restart_seconds.append(time.monotonic() - killed_at)
            return True
        return current.is_finished  # just before its worker died
    return False


def _judge_job(number, result, expected, findings):
    if error := result.exception():
        findings.faults.append(f"Job {number} did not come to an end: {error}")
        return
    job, found = result.result()
    findings.artifacts_compared += len(found)
    if job["status"] != "succeeded" or job["cached"]:
        findings.faults.append(f"Job {number} was not compiled: {job['status']}, {job['error'] or 'from the cache'}")
    elif found != expected:
        names = sorted({name for name, _ in found.items() ^ expected.items()})
        findings.faults.append(f"Job {number} differs from an undisturbed run in {', '.join(names)}")


def _judge_what_is_left(cluster, findings):
    jobs = cluster.jobs
    deadline = time.monotonic() + _STUCK_SECONDS
    while True:  # the last victim may have been Redis
        try:
            recorded = jobs.page(LOCAL, JobFilter(), 2 * len(findings.accepted) + 1, None).records
            break
        except RedisError:
            if time.monotonic() > deadline:
                raise
            cluster.revive()
            time.sleep(0.1)
    findings.retries = sum(job.crashes for job in recorded)
    if sorted(job.id for job in recorded) != sorted(findings.accepted):
        findings.faults.append(f"{len(findings.accepted)} jobs were accepted, and {len(recorded)} are on record")
    queue = jobs.runs.queue
    for key in (database.QUEUED, database.RUNNING, queue.key, queue.intermediate_queue_key):
        if jobs.redis.exists(key):
            findings.faults.append(f"Something is left in {key}")


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    log.setLevel(logging.ERROR)  # that Redis has died is no news
    kills = {victim: max(1, round(count * options.jobs / 200)) for victim, count in KILLS.items()}
    folder, start = Path(mkdtemp(prefix="microkiln-chaos-")), time.monotonic()
    findings = run_chaos(folder, options.jobs, kills, options.seed)
    longest = max(findings.restart_seconds, default=0)
    if longest > RESTART_SECONDS:
        findings.faults.append(f"A killed worker's job waited more than {RESTART_SECONDS} s")
    findings.faults += [f"No {victim} was killed: use more jobs" for victim in kills if not findings.kills[victim]]
    print(f"Seed {options.seed}: {len(findings.accepted)} jobs accepted in {time.monotonic() - start:.0f} s")
    print("Killed:", ", ".join(f"{victim} {findings.kills[victim]} of {count}" for victim, count in kills.items()))
    print(f"Tries lost and made again: {findings.retries}")
    print(f"Longest restart of a killed worker's job: {longest:.1f} s, of {len(findings.restart_seconds)}")
    print(f"Artifacts compared with an undisturbed run's: {findings.artifacts_compared}")
    if findings.faults:
        print(*findings.faults, f"The logs are in {folder}", sep="\n")
        return 1
    print("None lost, none stuck, none different")
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
