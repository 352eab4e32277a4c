"""Quick forms of `tests.fuzz.corrupt` and `tests.fuzz.readers`, on a model of our own."""

import random
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz.reader_targets import TARGETS, attempt, small_network


def test_a_damaged_model_is_compiled_or_blamed(tmp_path):
    (tmp_path / "small.tflite").write_bytes(small_network())
    command = [sys.executable, "-m", "tests.fuzz.corrupt", "--count", "20", str(tmp_path / "small.tflite")]
    run = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert all(kind in run.stdout for kind in ("compiled (exact)", "(damaged_model)", "(invalid_model)"))


@pytest.mark.parametrize("reader", TARGETS)
def test_a_reader_takes_or_refuses_changed_bytes(reader):
    read, samples = TARGETS[reader]
    chance, sound, taken = random.Random(0), list(samples())[:3], set()
    for _ in range(80):
        data = bytearray(chance.choice(sound))
        for _ in range(chance.choice((1, 4))):
            data[chance.randrange(len(data))] = chance.choice((0, 255, *b'19,"=', chance.randrange(256)))
        taken.add(attempt(read, bytes(data)))
    assert taken == {True, False}
