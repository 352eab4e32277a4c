"""The config's `require` object, to and from JSON."""

from dataclasses import asdict, fields
from typing import Any

from compiler.target import values
from compiler.target.config import Requirements


def read_requirements(value: object) -> Requirements:
    members = values.read_object("require", value, [field.name for field in fields(Requirements)])
    return Requirements(**members)


def requirements_to_json(requirements: Requirements) -> dict[str, Any]:
    return {key: value for key, value in asdict(requirements).items() if value is not None}
