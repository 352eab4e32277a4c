"""The files and config flags that commands share."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from compiler.errors import InputError
from compiler.target.settings import KEYS, SWITCHES, ResolvedConfig, read_config


def add_config(parser: ArgumentParser, keys: Sequence[str]) -> None:
    group = parser.add_argument_group("config", "Flags win over the file.")
    group.add_argument("-c", "--config", type=Path, help="a JSON or Vela .ini file")
    for key in keys:
        flag = f"--{key.replace('_', '-')}"
        group.add_argument(flag, help=KEYS[key], action=BooleanOptionalAction if key in SWITCHES else "store")


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isdecimal() and least <= int(text) <= most):
            raise ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return read


def read_file(path: Path, role: str) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the {role} {path}: {error.strerror}. Check the path.") from error


def config_flags(options: Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(options).items() if key in KEYS and value is not None}


def resolve_config(options: Namespace, known_accelerator: str | None = None) -> ResolvedConfig:
    file = read_file(options.config, "config") if options.config else None
    return read_config(file, config_flags(options), known_accelerator)
