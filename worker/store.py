"""Where uploads and artifacts are kept: a folder, or S3 across machines. Keys are ours, never a user's text."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Protocol

from compiler.errors import InputError
from worker.atomic_file import write_atomically
from worker.s3_store import S3Store

STORE = "MICROKILN_STORE"
_ABANDONED_DRAFT_SECONDS = 24 * 3600
_PUT_TRIES = 5


class Store(Protocol):
    """Safe to share between threads, and to use after a fork. Every failure is an `OSError` with a `strerror`."""

    def put(self, key: str, data: bytes) -> None:
        """On return the bytes outlast a power cut. No reader ever sees a part of them."""

    def get(self, key: str) -> bytes | None: ...

    def delete(self, key: str) -> None:
        """A key that is not there is no error."""

    def list(self, prefix: str) -> Iterator[tuple[str, float]]:
        """Each key that begins with `prefix`, and when it was last put, in seconds since the epoch. In no order."""

    def check(self) -> None:
        """Fails unless the store can be used. Cheap enough for a readiness probe."""


def open_store(data_dir: Path) -> Store:
    """Reaches no disk and no network: `require_store` does."""
    if url := os.environ.get(STORE):
        return S3Store(url)
    return FolderStore(data_dir / "store")


def require_store(store: Store) -> None:
    """For a command's start, where a store that does not work is a wrong setting."""
    try:
        store.check()
    except OSError as error:
        raise InputError(f"Cannot use the store: {error.strerror}.") from error


class FolderStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def put(self, key: str, data: bytes) -> None:
        for _ in range(_PUT_TRIES - 1):
            # Deleting a neighbour may take the empty folder away just as it is made.
            with suppress(FileNotFoundError, FileExistsError):
                return self._put(key, data)
        return self._put(key, data)

    def _put(self, key: str, data: bytes) -> None:
        write_atomically(self._root / key, data, sync=True)
        # A new name, of the file or of a folder above it, is durable only once its parent is synced.
        for parent in Path(key).parents:
            descriptor = os.open(self._root / parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def get(self, key: str) -> bytes | None:
        try:
            return (self._root / key).read_bytes()
        except FileNotFoundError:
            return None

    def delete(self, key: str) -> None:
        (self._root / key).unlink(missing_ok=True)
        with suppress(OSError):  # at the first folder that is not empty
            for parent in Path(key).parents[:-1]:
                (self._root / parent).rmdir()

    def list(self, prefix: str) -> Iterator[tuple[str, float]]:
        """It also clears away the drafts of writers that were killed, which have no key to be deleted by."""
        for folder, _, names in os.walk(self._root / prefix.rpartition("/")[0], onerror=_raise_unless_gone):
            for name in names:
                path = Path(folder, name)
                key = path.relative_to(self._root).as_posix()
                try:
                    modified = path.stat().st_mtime
                except FileNotFoundError:
                    continue
                if name.startswith("."):
                    if time.time() - modified > _ABANDONED_DRAFT_SECONDS:
                        self.delete(key)
                elif key.startswith(prefix):
                    yield key, modified

    def check(self) -> None:
        self._root.mkdir(parents=True, exist_ok=True)
        with TemporaryFile(dir=self._root, prefix=".", buffering=0) as file:
            file.write(bytes(4096))  # an empty file still fits on a full disk


def _raise_unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
