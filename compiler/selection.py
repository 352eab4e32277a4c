"""Takes the best candidate of the front that keeps to the limit, or says what would.

The search's figures are estimates. So the candidates that could win are encoded and emitted, and the choice goes by
their true size and by the simulator's timing: what the user is then told.
"""

import math
from dataclasses import replace

from compiler.errors import InputError
from compiler.ir.buffer import Purpose
from compiler.ir.graph import Graph
from compiler.memory.placing import make_plan
from compiler.memory.plan import NpuOperator, Plan, Point
from compiler.npu.isa import Region
from compiler.schedule.front import Candidate, Scheduler
from compiler.sim.timing import Timer
from compiler.target.config import Config
from compiler.tflite.model import Subgraph

PERFORMANCE_MARGIN = 1.005  # `performance` takes the least SRAM that comes this close to the fewest cycles
_NAMED_BUFFERS = 4


class _Contest:
    def __init__(self, graph: Graph, config: Config) -> None:
        self._target, self._timer = config.target, Timer(config.target)
        self._scheduler = Scheduler(graph, config.target, config.preserve_inputs, config.tensor_alignment)
        self.candidates = self._scheduler.front()
        self._realised: dict[Candidate, tuple[Point, Plan]] = {}

    def smallest(self) -> tuple[Point, Plan]:
        for candidate in self.candidates:
            if candidate.least_sram_bytes <= self.candidates[0].sram_bytes:
                self._realise(candidate)
        return min(self._realised.values(), key=lambda each: each[0])

    def fastest(self, limit: float) -> tuple[Point, Plan] | None:
        """A candidate is passed over only for one that fits and is surely faster. That does not depend on the limit,
        so it would not have won under any larger one either."""
        fitting: list[tuple[Point, Plan]] = []
        cutoff = math.inf
        for candidate in sorted(self.candidates, key=lambda each: each.cycles):
            could_win = candidate.least_cycles <= cutoff and candidate.least_sram_bytes <= limit
            if could_win and self._realise(candidate)[0].sram_bytes <= limit:
                fitting.append(self._realised[candidate])
                cutoff = min(cutoff, candidate.cycles * PERFORMANCE_MARGIN)
        fewest = min((point.cycles for point, _ in fitting), default=0)
        near = (each for each in fitting if each[0].cycles <= fewest * PERFORMANCE_MARGIN)
        return min(near, key=lambda each: each[0], default=None)

    def tradeoff(self, chosen: Point) -> tuple[Point, ...]:
        """With estimates for the candidates that were not realised."""
        points = {
            self._realised[each][0] if each in self._realised else Point(each.sram_bytes, round(each.cycles), False)
            for each in self.candidates
        }
        front: list[Point] = []
        for point in sorted(points):
            if point == chosen:
                front = [each for each in front if each.cycles > point.cycles]
            if not front or point.cycles < front[-1].cycles:
                front.append(point)
        return tuple(front)

    def _realise(self, candidate: Candidate) -> tuple[Point, Plan]:
        if candidate not in self._realised:
            plan = make_plan(self._scheduler.realise(candidate), candidate.arena, self._target)
            point = Point(plan.sram_bytes, round(candidate.cycles), False)
            if len(self.candidates) > 1:
                payloads = (each.payload for each in plan.operators if isinstance(each, NpuOperator))
                point = Point(plan.sram_bytes, sum(map(self._timer.payload_cycles, payloads)), True)
            self._realised[candidate] = point, plan
        return self._realised[candidate]


def select_plan(graph: Graph, source: Subgraph, config: Config) -> Plan:
    contest, limit = _Contest(graph, config), math.inf if config.sram_limit is None else config.sram_limit
    point, plan = (config.optimise == "performance" and contest.fastest(limit)) or contest.smallest()
    if point.sram_bytes > limit:
        raise _limit_too_small(plan, source, config)
    return replace(plan, tradeoff=contest.tradeoff(point))


def _limit_too_small(smallest: Plan, source: Subgraph, config: Config) -> InputError:
    assert config.sram_limit is not None
    peak, layers = describe_peak(smallest, source)
    return InputError(
        f"The model needs {smallest.sram_bytes:,} bytes of SRAM, {smallest.sram_bytes - config.sram_limit:,} more than "
        f"the limit of {config.sram_limit:,}. {peak} Raise sram_limit, or make those smaller.",
        code="sram_limit_too_small",
        minimum_sram_bytes=smallest.sram_bytes,
        layers=layers,
    )


def describe_peak(plan: Plan, source: Subgraph) -> tuple[str, list[int]]:
    """A sentence on what fills the SRAM, and the operators that run when it is fullest."""
    is_sram = plan.target.is_sram
    live = plan.live_bytes
    peak = live.index(max(live)) if live else 0
    maps = (buffer for buffer in plan.addresses if buffer.purpose == Purpose.FEATURE_MAP and is_sram(buffer.region))
    at_peak = sorted((b for b in maps if b.lifetime.first <= peak <= b.lifetime.last), key=lambda b: -b.size_bytes)
    layers = sorted({step.origin for step, size in zip(plan.steps, live, strict=True) if size == live[peak]})
    causes = [f"{buffer.name[-80:]!r} ({buffer.size_bytes:,})" for buffer in at_peak[:_NAMED_BUFFERS]]
    where = f" at operator {layers[0]} ({source.operators[layers[0]].label})" if layers and causes else ""
    if is_sram(Region.CONSTANTS):
        causes.append(f"the constants and commands ({len(plan.constants) + plan.command_bytes:,})")
    if plan.arena.state.size_bytes and is_sram(Region.ARENA):
        causes.append(f"the state ({plan.arena.state.size_bytes:,})")
    return f"The peak{where} holds {', '.join(causes)}.", layers
