"""Takes the best candidate of the front that keeps to the limit.

The search's figures are estimates. So the candidates that could win are encoded and emitted, and the choice goes by
their true size and by the simulator's timing: what the user is then told.
"""

import math
from dataclasses import replace
from typing import Literal

from compiler.ir.graph import Graph
from compiler.memory.placing import make_plan
from compiler.memory.plan import NpuOperator, Plan, Point
from compiler.schedule.front import find_front
from compiler.schedule.scheduler import Candidate, Scheduler
from compiler.shortfall import arena_too_large
from compiler.sim.timing import Timer
from compiler.target.config import Config
from compiler.tflite.validate import MAX_ARENA_BYTES

PERFORMANCE_MARGIN = 1.005  # `performance` takes the least SRAM that comes this close to the fewest cycles

Goal = Literal["performance", "size"]


class Selector:
    """Of one subgraph's plans, for any goal and limit. No answer depends on what was asked before, but for how much of
    its `tradeoff` is timed."""

    def __init__(self, graph: Graph, config: Config, preserve_inputs: bool) -> None:
        self._target, self._timer = config.target, Timer(config.target)
        self._scheduler = Scheduler(graph, config.target, preserve_inputs, config.tensor_alignment)
        front = find_front(self._scheduler)
        self._candidates = [each for each in front if _largest_region(each) <= MAX_ARENA_BYTES]
        if not self._candidates:
            raise arena_too_large(min(map(_largest_region, front)))
        self._realised: dict[Candidate, tuple[Point, Plan]] = {}

    def best(self, goal: Goal, limit: int | None = None) -> Plan:
        """The smallest, if none keeps to the limit."""
        fastest = self._fastest(math.inf if limit is None else limit) if goal == "performance" else None
        point, plan = fastest or self._smallest()
        return replace(plan, tradeoff=self._tradeoff(point))

    def _smallest(self) -> tuple[Point, Plan]:
        rivals = [each for each in self._candidates if each.least_sram_bytes <= self._candidates[0].sram_bytes]
        return min(map(self._realise, rivals), key=lambda each: each[0])

    def _fastest(self, limit: float) -> tuple[Point, Plan] | None:
        """A candidate is passed over only for one that fits and is surely faster. That does not depend on the limit,
        so it would not have won under any larger one either."""
        fitting: list[tuple[Point, Plan]] = []
        cutoff = math.inf
        for candidate in sorted(self._candidates, key=lambda each: each.cycles):
            could_win = candidate.least_cycles <= cutoff and candidate.least_sram_bytes <= limit
            if could_win and self._realise(candidate)[0].sram_bytes <= limit:
                fitting.append(self._realised[candidate])
                cutoff = min(cutoff, candidate.cycles * PERFORMANCE_MARGIN)
        fewest = min((point.cycles for point, _ in fitting), default=0)
        near = (each for each in fitting if each[0].cycles <= fewest * PERFORMANCE_MARGIN)
        return min(near, key=lambda each: each[0], default=None)

    def _tradeoff(self, chosen: Point) -> tuple[Point, ...]:
        """With estimates for the candidates that were not realised."""
        points = {
            self._realised[each][0] if each in self._realised else Point(each.sram_bytes, round(each.cycles), False)
            for each in self._candidates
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
            if len(self._candidates) > 1:
                payloads = (each.payload for each in plan.operators if isinstance(each, NpuOperator))
                point = Point(plan.sram_bytes, sum(map(self._timer.payload_cycles, payloads)), True)
            self._realised[candidate] = point, plan
        return self._realised[candidate]


def _largest_region(candidate: Candidate) -> int:
    return max(candidate.arena.size_bytes(), candidate.budget)
