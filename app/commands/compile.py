"""`microkiln compile`: one job, in this process."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path

from app.commands.inputs import add_config, read_file, resolve_config
from app.terminal import complain, say
from compiler.errors import InputError
from compiler.pipeline import compile_model
from compiler.target.settings import KEYS
from worker.artifacts import MEDIA_TYPES, MODEL
from worker.store import write_atomically
from worker.text import printable

_SUMMARY = """\
  accelerator   {accelerator}
  operators     {npu_operators} on the NPU, {cpu_operators} on the CPU
  SRAM          {sram_bytes:,} bytes (arena {arena_bytes:,})
  flash         {flash_bytes:,} bytes
  NPU time      {inference_ms:,.3f} ms, {cycles:,} cycles (estimated)
  verification  {verification}"""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="a quantised .tflite file")
    parser.add_argument(
        "-o", "--output", type=Path, default="output", metavar="DIR", help="folder for the artifacts (default output)"
    )
    add_config(parser, tuple(KEYS))


def run(options: Namespace) -> int:
    folder: Path = options.output
    try:
        _clear(folder, [path for path in (options.model, options.config) if path])
    except OSError as error:
        raise _unwritable(folder, error) from error
    resolved = resolve_config(options)
    result = compile_model(read_file(options.model, "model"), resolved.config)
    try:
        # The model goes last, so that it is never there without its reports.
        for name in sorted(result.artifacts, key=lambda name: name == MODEL):
            write_atomically(folder / name, result.artifacts[name], sync=False)
    except OSError as error:
        raise _unwritable(folder, error) from error
    for warning in (*resolved.warnings, *result.warnings):
        complain("warning", warning)
    say(f"Wrote {printable(str(folder / MODEL))} and its reports.\n{_SUMMARY.format(**result.summary)}")
    return 0


def _clear(folder: Path, inputs: Iterable[Path]) -> None:
    """Removes the last run's artifacts, so that a failure cannot leave them to be taken for this run's."""
    stale = [folder / name for name in MEDIA_TYPES if (folder / name).exists()]
    for path in inputs:
        if path.exists() and any(path.samefile(artifact) for artifact in stale):
            raise InputError(f"The output would overwrite the input {path}. Choose another folder with -o.")
    if folder / MODEL in stale and _is_source_model((folder / MODEL).read_bytes()):
        raise InputError(f"The output would overwrite the uncompiled {folder / MODEL}. Choose another folder with -o.")
    for path in stale:
        path.unlink()


def _is_source_model(data: bytes) -> bool:
    """Sources are often called model.tflite too. Whatever we write carries an offline memory plan."""
    return data[4:8] == b"TFL3" and b"OfflineMemoryAllocation" not in data


def _unwritable(folder: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another with -o.")
