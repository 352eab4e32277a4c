"""The few figures that a job shows, drawn from its reports."""

from typing import Any

from compiler.target.config import Config

Report = dict[str, Any]


def summarise(allocation: Report, performance: Report, verification: Report, config: Config) -> Report:
    on_npu = [layer for layer in performance["layers"] if layer["runs_on"] in ("npu", "fused")]
    on_cpu = [layer for layer in performance["layers"] if layer["runs_on"] == "cpu"]
    return {
        "accelerator": performance["accelerator"],
        "sram_bytes": allocation["sram_bytes"],
        "arena_bytes": allocation["arena_bytes"],
        "runtime_overhead_bytes": allocation["runtime_overhead_bytes"],
        "flash_bytes": allocation["flash_bytes"],
        "cycles": performance["cycles"],
        "inference_ms": performance["inference_ms"],
        "npu_operators": len(on_npu),
        "cpu_operators": len(on_cpu),
        "npu_macs": sum(layer["source_macs"] for layer in on_npu),
        "cpu_macs": sum(layer["source_macs"] for layer in on_cpu),
        "verification": verification["status"],
        "sram_limit": config.sram_limit,
        "max_flash": config.require.max_flash,
        "max_inference_ms": config.require.max_inference_ms,
    }
