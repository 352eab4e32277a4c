"""The data folder of `serve` and `worker`."""

from argparse import ArgumentParser
from pathlib import Path
from tempfile import TemporaryFile

from app.commands.inputs import whole_number
from compiler.errors import InputError


def add_workers(parser: ArgumentParser, least: int) -> None:
    parser.add_argument(
        "--data-dir", type=Path, default=".data", metavar="DIR", help="where jobs are kept (default .data)"
    )
    parser.add_argument(
        "--workers", type=whole_number(least, 256), default=2, metavar="N", help="jobs at once (default 2)"
    )


def prepare_data_dir(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=folder).close()
    except OSError as error:
        message = f"Cannot write to the data folder {folder}: {error.strerror}. Choose another with --data-dir."
        raise InputError(message) from error
