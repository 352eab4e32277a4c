"""The few figures that a job shows, drawn from its reports."""

from typing import Any

from compiler.npu.isa import Region
from compiler.target.config import Config

Report = dict[str, Any]
Place = tuple[int, int]  # a source operator's subgraph and index


def place_of(entry: Report) -> Place:
    return entry["subgraph"], entry["index"]


def cpu_reasons(performance: Report) -> dict[Place, str]:
    return {place_of(each): each["reason"] for each in performance["cpu_operators"]}


def summarise(allocation: Report, performance: Report, verification: Report, config: Config) -> Report:
    on_npu = [layer for layer in performance["layers"] if layer["runs_on"] in ("npu", "fused")]
    on_cpu = [layer for layer in performance["layers"] if layer["runs_on"] == "cpu"]
    has_control_flow = any(layer["type"] in ("WHILE", "IF") for layer in on_cpu)
    return {
        "accelerator": performance["accelerator"],
        "sram_bytes": allocation["sram_bytes"],
        "total_sram_bytes": allocation["total_sram_bytes"],
        "arena_bytes": allocation["arena_bytes"],
        "arena_memory": config.target.memory(Region.ARENA).kind.value,
        "tensor_arena_bytes": allocation["tensor_arena_bytes"],
        "runtime_overhead_bytes": allocation["runtime_overhead_bytes"],
        "flash_bytes": allocation["flash_bytes"],
        "cycles": performance["cycles"],
        "inference_ms": performance["inference_ms"],
        "time_varies": has_control_flow and any(layer["subgraph"] and layer["cycles"] for layer in on_npu),
        "npu_operators": len(on_npu),
        "cpu_operators": len(on_cpu),
        "npu_macs": sum(layer["source_macs"] for layer in on_npu),
        "cpu_macs": sum(layer["source_macs"] for layer in on_cpu),
        "verification": verification["status"],
        "sram_limit": config.sram_limit,
        "max_flash": config.require.max_flash,
        "max_inference_ms": config.require.max_inference_ms,
    }
