"""What a rule is given, and what it gives."""

from typing import Any, Literal, NamedTuple

from compiler.report.summary import Report
from compiler.target.config import Config
from compiler.tflite.model import Model


class Facts(NamedTuple):
    source: Model
    config: Config
    allocation: Report
    performance: Report
    summary: Report


class Advice(NamedTuple):
    kind: str
    saves: Literal["time", "sram", "flash", "cpu_time"]
    gain: float  # the share that it saves, from 0 to 1
    text: str
    config: dict[str, Any] | None = None  # the keys to change, if no more than that is needed
