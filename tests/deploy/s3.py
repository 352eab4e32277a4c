"""A real S3 server on loopback: conda-forge's SeaweedFS."""

import os
import random
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from tests.tools import unavailable
from worker.conda import cached_program

BUCKET = "microkiln"
KEYS = {"AWS_ACCESS_KEY_ID": "test-key", "AWS_SECRET_ACCESS_KEY": "test-secret"}
_GRPC_OFFSET = 10_000


def conda_program(package, program):
    try:
        return cached_program(package, f"bin/{program}", package)
    except Exception as error:  # rattler's errors share no base class
        return unavailable(f"conda-forge's {package} cannot be installed: {error}")


def client_variables(endpoint):
    """All that boto3 needs, so that it reads no settings of the user's and looks for no cloud."""
    return KEYS | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "*",
    }


def free_ports(count):
    """Below the range that the system hands out, and each free at 10,000 higher too, which SeaweedFS also takes."""
    ports = []
    with ExitStack() as held:
        while len(ports) < count:
            port = random.SystemRandom().randrange(12_000, 22_000)
            with suppress(OSError):
                for number in (port, port + _GRPC_OFFSET):
                    held.enter_context(socket.create_server(("127.0.0.1", number)))
                ports.append(port)
    return ports


@contextmanager
def running(command, folder, variables):
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=log, stderr=log) as process,
    ):
        try:
            yield process
        finally:
            process.kill()
