"""One arena for all subgraphs, within one `sram_limit`.

Each subgraph has a plan of its own, whose addresses count from its `scratch` tensor, so a plan moves with that tensor.
A callee lies above all that its callers keep alive while it runs. Entry points never run together, and share.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Literal

from compiler.errors import InputError
from compiler.integers import round_up
from compiler.ir.graph import Graph
from compiler.memory.plan import Plan
from compiler.npu.isa import Region
from compiler.records import record
from compiler.schedule.steps import CpuStep
from compiler.selection import describe_peak, select_plan
from compiler.target.config import Config
from compiler.target.memories import MemoryKind, Target
from compiler.tflite.model import Model, Subgraph

_NAMED_SUBGRAPHS = 4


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
        """The commands lie with the constants, and the state with the arena."""
        use = Counter({self.target.memory(Region.CONSTANTS).kind: self.command_bytes})
        for region in Region:
            use[self.target.memory(region).kind] += self.size_bytes(region)
        use[self.target.memory(Region.ARENA).kind] += self.state_bytes
        return use

    @property
    def sram_bytes(self) -> int:
        return self.bytes_by_memory[MemoryKind.SRAM]


def plan_file(model: Model, graphs: Mapping[int, Graph], config: Config) -> Layout:
    """`graphs` has callers first. Under a tight limit all start at their smallest, and take turns to grow."""

    def select(number: int, wanted: Config) -> Plan:
        # A callee's inputs are copies, made afresh for each call.
        preserve = config.preserve_inputs and number in model.entry_points
        return select_plan(graphs[number], model.subgraphs[number], replace(wanted, preserve_inputs=preserve))

    def laid_out(plans: Mapping[int, Plan]) -> Layout:
        return _stack(model, graphs, plans, config)

    @cache
    def best_for(goal: Literal["performance", "size"]) -> dict[int, Plan]:
        plans = {number: select(number, replace(config, optimise=goal, sram_limit=None)) for number in graphs}
        if goal == "size" and config.target.is_sram(Region.CONSTANTS):
            # An arena that lies under another's costs nothing, and a faster plan has fewer commands.
            fastest = best_for("performance")
            for change in [*({number: fastest[number]} for number in graphs), fastest]:
                plans = min(plans, plans | change, key=lambda each: laid_out(each).sram_bytes)
        return plans

    if len(graphs) == 1:
        return laid_out({number: select(number, config) for number in graphs})
    limit, best = config.sram_limit, laid_out(best_for(config.optimise))
    if limit is None or best.sram_bytes <= limit:
        return best
    plans = best_for("size")
    if laid_out(plans).sram_bytes > limit:
        raise _limit_too_small(laid_out(plans), limit)
    for number in reversed(list(graphs)):  # callees first: a loop's body runs many times
        layout = laid_out(plans)
        part = next(part for part in layout.parts if part.number == number)
        slack = limit - layout.sram_bytes
        # It may also be able to grow into bytes that another subgraph needs anyway.
        headroom = layout.size_bytes(Region.ARENA) - part.top, layout.size_bytes(Region.FAST_SCRATCH)
        for spare in sorted({slack, *(slack + extra for extra in headroom)}, reverse=True):
            with suppress(InputError):
                grown = plans | {number: select(number, replace(config, sram_limit=part.plan.sram_bytes + spare))}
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


def _limit_too_small(smallest: Layout, limit: int) -> InputError:
    largest = sorted(smallest.parts, key=lambda part: -part.plan.sram_bytes)[:_NAMED_SUBGRAPHS]
    shares = ", ".join(
        f"subgraph {part.number} ({(part.source.name or '')[-80:]!r}) takes {part.plan.sram_bytes:,}"
        for part in largest
    )
    peak, layers = describe_peak(largest[0].plan, largest[0].source)
    return InputError(
        f"The model needs {smallest.sram_bytes:,} bytes of SRAM, {smallest.sram_bytes - limit:,} more than the limit "
        f"of {limit:,}. A called subgraph lies above what its callers keep, and signatures share: {shares}. "
        f"In subgraph {largest[0].number}: {peak} Raise sram_limit, or make those smaller.",
        code="sram_limit_too_small",
        minimum_sram_bytes=smallest.sram_bytes,
        layers=layers,
        subgraph=largest[0].number,
    )
