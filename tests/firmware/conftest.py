import pytest

from tests.firmware.board import Toolchain


@pytest.fixture(scope="session")
def toolchain(tmp_path_factory):
    return Toolchain(tmp_path_factory.mktemp("board"))
