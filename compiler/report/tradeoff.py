"""SRAM against cycles: the plans that the search found, each with the config that gives it."""

from typing import Any

from compiler.layout import Layout
from compiler.memory.plan import Point
from compiler.npu.isa import Region

# By how much the search may underrate constants and commands that it never encoded.
_CONSTANTS_DOUBT = 0.1


def tradeoff(layout: Layout, cycles: int) -> list[dict[str, Any]]:
    """The front of one subgraph. Among several, each one's SRAM depends on the others', so only the result is given."""
    points = layout.parts[0].plan.tradeoff
    if len(layout.parts) > 1 or len(points) == 1:
        return [_entry(Point(layout.sram_bytes, cycles, True), layout, {})]
    (smallest, *others), least_safe = points, _least_safe_limit(points, layout)
    return [
        _entry(smallest, layout, {"optimise": "size"}),
        *(
            _entry(point, layout, {"optimise": "performance", "sram_limit": point.sram_bytes})
            for point in others
            if point.sram_bytes >= least_safe
        ),
    ]


def _entry(point: Point, layout: Layout, config: dict[str, Any]) -> dict[str, Any]:
    return {
        "sram_bytes": point.sram_bytes,
        "cycles": point.cycles,
        "simulated": point.is_simulated,
        "chosen": point.sram_bytes == layout.sram_bytes,
        "config": config,
    }


def _least_safe_limit(points: tuple[Point, ...], layout: Layout) -> float:
    """An estimated size is a bound, unless the constants count. Then a limit too near the least might fit no plan."""
    if not layout.target.is_sram(Region.CONSTANTS):
        return 0
    doubt = _CONSTANTS_DOUBT * (layout.size_bytes(Region.CONSTANTS) + layout.command_bytes)
    return min([points[0].sram_bytes + doubt, *(point.sram_bytes for point in points if point.is_simulated)])
