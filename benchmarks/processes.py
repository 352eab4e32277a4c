"""Times a command as a whole process, and finds its own peak memory."""

import os
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]

# A child's peak counts the memory of the process that started it. So a bare interpreter, which is smaller than
# anything worth measuring, starts the command for us.
_LAUNCHER = """
import os, sys, time
started = time.perf_counter()
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=[(os.POSIX_SPAWN_DUP2, 2, 1)])
_, status, usage = os.wait4(child, 0)
print(os.waitstatus_to_exitcode(status), time.perf_counter() - started, usage.ru_maxrss)
"""
_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


class CommandError(Exception):
    """The command failed. The message is its exit status and its last line."""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    last_line: str = ""  # of what it printed


def measure(command: Sequence[str]) -> Cost:
    """`command` starts with the program's full path."""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # or we would time Python's compiler too
    launch = [sys.executable, "-I", "-S", "-c", _LAUNCHER, *command]
    result = subprocess.run(launch, cwd=ROOT, env=environment, capture_output=True, text=True, errors="replace")
    last_line = result.stderr.strip().rpartition("\n")[2]
    if result.returncode:
        raise CommandError(f"did not start: {last_line}")
    status, seconds, peak = result.stdout.split()
    if int(status):
        raise CommandError(f"exit {status}: {last_line}")
    return Cost(float(seconds), int(peak) * _MAXRSS_UNIT_BYTES, last_line)
