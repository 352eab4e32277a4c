"""The few figures that a job shows, drawn from its reports."""

from typing import Any

Report = dict[str, Any]


def summarise(file_bytes: int, allocation: Report, performance: Report, verification: Report) -> Report:
    return {
        "accelerator": performance["accelerator"],
        "sram_bytes": allocation["sram_bytes"],
        "arena_bytes": allocation["arena_bytes"],
        "flash_bytes": file_bytes,
        "cycles": performance["cycles"],
        "inference_ms": performance["inference_ms"],
        "npu_operators": sum(layer["runs_on"] in ("npu", "fused") for layer in performance["layers"]),
        "cpu_operators": len(performance["cpu_operators"]),
        "verification": verification["status"],
        "advice": [],
    }
