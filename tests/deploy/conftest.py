import os

import pytest

from tests.deploy.compose import stack_in
from tests.worker.services import ROOT


@pytest.fixture(scope="package")
def s3_stack(tmp_path_factory):
    """The S3 profile, with no shared folder. Only the S3 server is up."""
    dotenv = (ROOT / "docker" / "s3.env").read_text().replace("ACCESS_KEY=\n", "ACCESS_KEY=test-secret\n")
    with stack_in(tmp_path_factory.mktemp("s3"), f"{dotenv}REDIS_PASSWORD=test-password\n", False) as stack:
        stack.up("bucket")  # early: SeaweedFS holds up writes for its first 15 s, which other tests can fill
        yield stack


@pytest.fixture
def s3_variables(s3_stack, monkeypatch):
    """Points this process at the S3 server, and at nothing else."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_stack.variables("api").items():
        if name.startswith("AWS_"):
            monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "*")
