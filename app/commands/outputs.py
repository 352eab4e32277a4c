"""A command's output folder, which never holds a model without the reports of the same run."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from compiler.errors import InputError
from worker.artifacts import MEDIA_TYPES, MODEL
from worker.atomic_file import write_atomically


def clear_folder(folder: Path, inputs: Iterable[Path | None], names: Iterable[str] = MEDIA_TYPES) -> None:
    """Removes the last run's artifacts, so that a failure cannot leave them to be taken for this run's."""
    with _writing_to(folder):
        stale = [folder / name for name in names if (folder / name).exists()]
        for path in inputs:
            if path and path.exists() and any(path.samefile(artifact) for artifact in stale):
                raise InputError(f"The output would overwrite the input {path}. Choose another output folder.")
        for path in stale:
            if path.suffix == ".tflite" and _is_source_model(path.read_bytes()):
                raise InputError(f"The output would overwrite the uncompiled {path}. Choose another output folder.")
        for path in stale:
            path.unlink()


def write_folder(folder: Path, artifacts: Mapping[str, bytes]) -> None:
    """The model goes last, so that it is never there without its reports."""
    with _writing_to(folder):
        for name in sorted(artifacts, key=lambda name: name.endswith(Path(MODEL).suffix)):
            write_atomically(folder / name, artifacts[name], sync=False)


def _is_source_model(data: bytes) -> bool:
    """Sources are often called model.tflite too. Whatever we write carries an offline memory plan."""
    return data[4:8] == b"TFL3" and b"OfflineMemoryAllocation" not in data


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write to the folder {folder}: {error.strerror}. Choose another.") from error
