"""A crash inside LiteRT is an error that names the operator. Any other is left to be a crash."""

import signal
import subprocess
import sys

from examples.builder import ModelBuilder
from tests.worker.services import ROOT


def crashes_litert():
    """SPLIT_V reads its axis from a tensor that is empty."""
    b = ModelBuilder()
    operands = b.input((1, 8)), b.constant([8]), b.constant([])
    part = b.tensor((1, 8), b.scaling(operands[0]), name="the part")
    return b.build(b.operator("SPLIT_V", operands, part, "SplitVOptions", numSplits=1))


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


def test_the_command_line_names_the_operator_and_leaves_no_model(tmp_path):
    (tmp_path / "damaged.tflite").write_bytes(crashes_litert())
    run = python("-m", "app", "compile", tmp_path / "damaged.tflite", "-o", tmp_path, "--cpu-operators", "all")
    assert run.returncode == 2
    (line,) = run.stderr.splitlines()
    assert "crashed (SIGSEGV) on the SPLIT_V that writes tensor 'the part'" in line
    assert not (tmp_path / "model.tflite").exists()


def test_a_crash_elsewhere_is_not_blamed_on_the_model():
    program = """
import ctypes, os, resource
from compiler.reference.crashes import explaining_crashes
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
with explaining_crashes(lambda error: os._exit(2)):
    ctypes.string_at(0)
"""
    assert python("-c", program).returncode == -signal.SIGSEGV
