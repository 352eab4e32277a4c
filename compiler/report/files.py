"""Every report of one compilation."""

import json
from dataclasses import dataclass

from compiler.layout import Layout
from compiler.report.allocation import allocation_report
from compiler.report.listing import command_listing
from compiler.report.performance import performance_report
from compiler.report.summary import Report, summarise
from compiler.report.warnings import warnings_of
from compiler.sim.program import Program
from compiler.target.config import Config
from compiler.tflite.model import Model


@dataclass(frozen=True)
class Reports:
    files: dict[str, bytes]
    allocation: Report
    performance: Report
    summary: Report
    warnings: tuple[str, ...]


def make_reports(
    model: Model, layout: Layout, program: Program, config: Config, verification: Report, file_bytes: int
) -> Reports:
    allocation = allocation_report(model, layout, program.model)
    performance = performance_report(model, layout, program)
    files = {
        "allocation.json": _to_json(allocation),
        "performance.json": _to_json(performance),
        "verification.json": _to_json(verification),
        "commands.txt": command_listing(layout, program).encode(),
    }
    warnings = warnings_of(model, program, config.target, allocation, verification)
    return Reports(
        files, allocation, performance, summarise(file_bytes, allocation, performance, verification), warnings
    )


def _to_json(report: Report) -> bytes:
    return json.dumps(report, indent=1).encode() + b"\n"
