"""One arena for all subgraphs, within one `sram_limit`.

Each subgraph has a plan of its own, whose addresses count from its `scratch` tensor, so a plan moves with that tensor.
A callee lies above all that its callers keep alive while it runs. Entry points never run together, and share.
"""

from collections import Counter
from collections.abc import Mapping
from functools import cache

from compiler.integers import round_up
from compiler.ir.graph import Graph
from compiler.memory.plan import Plan
from compiler.memory.usage import bytes_by_memory
from compiler.npu.isa import Region
from compiler.records import record
from compiler.schedule.steps import CpuStep
from compiler.selection import Goal, Selector
from compiler.shortfall import limit_too_small
from compiler.target.config import Config
from compiler.target.memories import MemoryKind, Target
from compiler.tflite.model import Model, Subgraph


@record
class Part:
    number: int  # of its subgraph in the source
    source: Subgraph
    graph: Graph
    plan: Plan
    base: int  # where its plan begins in the arena

    @property
    def top(self) -> int:
        return self.base + self.plan.size_bytes(Region.ARENA)


@record
class Layout:
    target: Target
    parts: tuple[Part, ...]  # in the order of the output file

    def size_bytes(self, region: Region) -> int:
        if region == Region.CONSTANTS:  # the file holds equal buffers once
            return sum(map(len, {part.plan.constants for part in self.parts}))
        return max(part.top if region == Region.ARENA else part.plan.size_bytes(region) for part in self.parts)

    @property
    def command_bytes(self) -> int:
        return sum(part.plan.command_bytes for part in self.parts)

    @property
    def state_bytes(self) -> int:
        return sum(part.plan.arena.state.size_bytes for part in self.parts)

    @property
    def bytes_by_memory(self) -> Counter[MemoryKind]:
        sizes = {region: self.size_bytes(region) for region in Region}
        return bytes_by_memory(self.target, sizes, self.command_bytes, self.state_bytes)

    @property
    def sram_bytes(self) -> int:
        return self.bytes_by_memory[MemoryKind.SRAM]


def plan_file(model: Model, graphs: Mapping[int, Graph], config: Config) -> Layout:
    """`graphs` has callers first. Under a tight limit all start at their smallest, and take turns to grow."""
    # A callee's inputs are copies, made afresh for each call.
    selectors = {
        number: Selector(graph, config, config.preserve_inputs and number in model.entry_points)
        for number, graph in graphs.items()
    }

    def laid_out(plans: Mapping[int, Plan]) -> Layout:
        return _stack(model, graphs, plans, config)

    @cache
    def best_for(goal: Goal) -> dict[int, Plan]:
        plans = {number: selector.best(goal) for number, selector in selectors.items()}
        if goal == "size" and config.target.is_sram(Region.CONSTANTS):
            # An arena that lies under another's costs nothing, and a faster plan has fewer commands.
            fastest = best_for("performance")
            for change in [*({number: fastest[number]} for number in graphs), fastest]:
                plans = min(plans, plans | change, key=lambda each: laid_out(each).sram_bytes)
        return plans

    limit, is_alone = config.sram_limit, len(graphs) == 1
    if is_alone:
        plans = {number: selector.best(config.optimise, limit) for number, selector in selectors.items()}
    else:
        plans = best_for(config.optimise)
    best = laid_out(plans)
    if limit is None or best.sram_bytes <= limit:
        return best
    plans = plans if is_alone else best_for("size")
    if (least := laid_out(plans).sram_bytes) > limit:
        raise limit_too_small(least, limit, plans, model.subgraphs)
    for number in reversed(list(graphs)):  # callees first: a loop's body runs many times
        layout = laid_out(plans)
        part = next(part for part in layout.parts if part.number == number)
        slack = limit - layout.sram_bytes
        # It may also be able to grow into bytes that another subgraph needs anyway.
        headroom = layout.size_bytes(Region.ARENA) - part.top, layout.size_bytes(Region.FAST_SCRATCH)
        for spare in sorted({slack, *(slack + extra for extra in headroom)}, reverse=True):
            grown = plans | {number: selectors[number].best(config.optimise, part.plan.sram_bytes + spare)}
            if laid_out(grown).sram_bytes <= limit:
                plans = grown
                break
    return laid_out(plans)


def _stack(model: Model, graphs: Mapping[int, Graph], plans: Mapping[int, Plan], config: Config) -> Layout:
    bases, parts = dict.fromkeys(graphs, 0), list[Part]()
    for number, graph in graphs.items():
        if config.preserve_inputs:  # nothing is shared, so no subgraph lies over another's inputs
            bases[number] = round_up(max((part.top for part in parts), default=0), config.tensor_alignment)
        parts.append(part := Part(number, model.subgraphs[number], graph, plans[number], bases[number]))
        for index, step in enumerate(part.plan.steps):
            for callee in part.source.operators[step.origin].callees if isinstance(step, CpuStep) else ():
                bases[callee] = max(bases[callee], part.base + _live_top(part.plan, index, config.tensor_alignment))
    return Layout(config.target, tuple(sorted(parts, key=lambda part: part.number)))


def _live_top(plan: Plan, step: int, alignment: int) -> int:
    ends = (
        address + buffer.size_bytes
        for buffer, address in plan.addresses.items()
        if buffer.region == Region.ARENA and buffer.lifetime.first <= step <= buffer.lifetime.last
    )
    return round_up(max(ends, default=0), alignment)
