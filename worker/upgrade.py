"""Brings what an earlier release left in Redis up to today's format."""

import json
from dataclasses import replace
from functools import partial
from uuid import uuid4

from redis.client import Pipeline
from rq.job import Job

from worker import database
from worker.database import text, transact, watched_text
from worker.jobs import Jobs
from worker.records import FORMAT, JobRecord, RunRecord, decode

_UNFINISHED_IN_FORMAT_1 = "microkiln:unfinished"


def upgrade(jobs: Jobs) -> None:
    """Safe to interrupt, and to run in several processes at once. Once it is done, it costs two reads."""
    redis = jobs.redis
    if int(redis.get(database.FORMAT) or 1) >= FORMAT and not redis.exists(_UNFINISHED_IN_FORMAT_1):
        return
    for key in redis.scan_iter(database.JOB.format("*"), count=1000):
        transact(redis, partial(_split_into_job_and_run, jobs, text(key)))
    redis.set(database.FORMAT, FORMAT)


def _split_into_job_and_run(jobs: Jobs, key: str, transaction: Pipeline) -> None:
    if (stored := watched_text(transaction, key)) is None or json.loads(stored)["format"] != 1:
        return
    job, run = decode(JobRecord, stored), decode(RunRecord, stored)
    transaction.multi()
    if not run.is_finished:
        transaction.srem(_UNFINISHED_IN_FORMAT_1, job.id)
        transaction.lrem(jobs.runs.queue.key, 1, run.ticket)
        transaction.delete(Job.key_for(run.ticket))
        run = replace(run, status="queued", stage=None, steps=[("queued", None)], ticket=uuid4().hex)
    jobs.add(transaction, replace(job, run=run.id))
    jobs.runs.add(transaction, replace(run, warnings=[]))
