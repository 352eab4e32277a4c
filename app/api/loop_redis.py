"""Redis for the few short commands that every request needs, sent from the event loop.

Handing a command to a thread costs more than all the rest of a status read. So does redis-py's asyncio client, in its
locks and counters, and so this uses only that client's connections.
"""

import asyncio
from collections.abc import Callable
from typing import Any

from redis import exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection

_CONNECTIONS = 16
_SILENCE_SECONDS = 5  # as for the blocking client


class LoopRedis:
    def __init__(self, url: str) -> None:
        pool = ConnectionPool.from_url(url, socket_timeout=None)
        self._connect: Callable[[], AbstractConnection] = pool.make_connection
        self._idle: list[AbstractConnection] = []
        self._turns = asyncio.Semaphore(_CONNECTIONS)

    async def ask(self, *command: str | int) -> Any:
        """The command must be harmless to repeat. Every failure is a `RedisError`."""
        try:
            async with self._turns, asyncio.timeout(_SILENCE_SECONDS):
                if self._idle:
                    try:
                        return await self._exchange(self._idle.pop(), command)
                    except exceptions.ConnectionError:
                        pass  # Redis may have restarted while the connection was idle
                return await self._exchange(self._connect(), command)
        except TimeoutError as error:
            raise exceptions.TimeoutError(f"It has not answered for {_SILENCE_SECONDS} s") from error

    async def aclose(self) -> None:
        while self._idle:
            await self._idle.pop().disconnect()

    async def _exchange(self, connection: AbstractConnection, command: tuple[str | int, ...]) -> Any:
        try:
            await connection.send_packed_command(b"".join(connection.pack_command(*command)), check_health=False)
            reply = await connection.read_response()
        except BaseException:
            await connection.disconnect(nowait=True)  # or a late reply would go to the next request
            raise
        self._idle.append(connection)
        return reply
