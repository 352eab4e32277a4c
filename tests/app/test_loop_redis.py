"""The event loop's client, against a real Redis."""

import asyncio
import signal
from contextlib import aclosing

import pytest
from redis import exceptions

from app.api import loop_redis
from app.api.loop_redis import LoopRedis
from tests.worker.services import require_redis, revive
from worker.private_redis import private_redis


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    require_redis()
    with private_redis(tmp_path_factory.mktemp("redis")) as redis:
        yield redis


def with_client(server, action):
    async def run():
        async with aclosing(LoopRedis(server.url)) as redis:
            await action(redis)

    asyncio.run(run())


def test_many_at_once_share_a_few_connections_and_each_gets_its_own_reply(server):
    async def check(redis):
        words = [str(number) for number in range(300)]
        assert await asyncio.gather(*(redis.ask("ECHO", word) for word in words)) == [word.encode() for word in words]
        assert len(set(await asyncio.gather(*(redis.ask("CLIENT", "ID") for _ in words)))) == loop_redis._CONNECTIONS

    with_client(server, check)


def test_a_silent_redis_is_given_up_on_and_its_late_reply_reaches_nobody(server, monkeypatch):
    async def check(redis):
        await redis.ask("PING")
        server.child.process.send_signal(signal.SIGSTOP)
        try:
            with monkeypatch.context() as patch, pytest.raises(exceptions.TimeoutError):
                patch.setattr(loop_redis, "_SILENCE_SECONDS", 0.05)
                await redis.ask("ECHO", "late")
        finally:
            server.child.process.send_signal(signal.SIGCONT)
        assert await redis.ask("ECHO", "next") == b"next"

    with_client(server, check)


def test_no_command_fails_once_redis_is_back(server):
    async def check(redis):
        await asyncio.gather(*(redis.ask("PING") for _ in range(4)))
        server.child.process.kill()
        server.child.process.wait()
        with pytest.raises(exceptions.ConnectionError):
            await redis.ask("PING")
        revive(server)
        assert await asyncio.gather(*(redis.ask("ECHO", "back") for _ in range(4))) == [b"back"] * 4

    with_client(server, check)
