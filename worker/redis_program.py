"""Finds a Redis server program, or fetches conda-forge's Valkey."""

import shutil

from compiler.errors import MicrokilnError
from worker.conda import cached_program


def find_redis_program() -> str:
    if program := shutil.which("valkey-server") or shutil.which("redis-server"):
        return program
    try:
        return str(cached_program("valkey-server", "bin/valkey-server", "valkey"))
    except Exception as error:  # rattler's errors share no base class
        cause = str(error).partition("\n")[0]
        raise MicrokilnError(
            f"There is no Redis server here, and fetching one failed ({cause}): "
            "run `apt install redis-server` or `brew install valkey`, or set REDIS_URL.",
            code="no_redis",
        ) from error
