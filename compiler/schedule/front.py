"""The front of schedules, SRAM against cycles.

It is built without looking at the limit, so a larger limit only ever adds candidates.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import pairwise

from compiler.integers import round_up
from compiler.ir.buffer import ALIGNMENT, BRICK
from compiler.ir.graph import Graph
from compiler.ir.operations import Operation
from compiler.ir.tensor import Tensor
from compiler.memory.arena import Arena, ArenaPlanner
from compiler.memory.storage import Storage
from compiler.npu.isa import Region
from compiler.records import entity
from compiler.schedule.block_costs import Homes
from compiler.schedule.cuts import Cuts
from compiler.schedule.kernels import KernelMaker
from compiler.schedule.options import find_layers, staging_region
from compiler.schedule.order import reorder, stand_rows_upright
from compiler.schedule.prices import Prices
from compiler.schedule.steps import Step
from compiler.schedule.stripes import Flows
from compiler.schedule.timeline import Timeline
from compiler.target.memories import Target

# By how much the search may overrate one candidate's cycles beside another's: a share of them, and for each step a
# refill of the pipeline with the memory's latencies, since only final addresses tell whether that shows.
_CYCLES_DOUBT, _STEP_DOUBT_CYCLES = 0.01, 90
_SMALL_FRONT_STEPS = 800  # a front with no more in all is cheap to time whole, and small plans are estimated worst
_WEIGHT_BYTES_PER_STEP = 4096  # take about as long to encode as a step to emit and time
_HUGE_STEPS = 2000
# Each candidate that could win is emitted and timed, so those that are too close to tell apart count as one.
_LEAST_GAIN, _LEAST_HUGE_GAIN, _LEAST_SAVING = 1.003, 1.035, 1.005
_HALVINGS, _STEEP = 4, 1.15  # of steps in the front, across which the cycles fall by such a factor
_NEAR_ENOUGH = 1.002  # of the fewest cycles: more SRAM is not tried beyond this
_SMALLEST_STEP_BYTES = 128
_LARGEST_STEP, _LARGEST_CACHE_STEP = 0.12, 1.0  # of the budget
_NODES_FOR_DOUBLING = 2000  # a larger graph gets a coarser front, which bounds the work
_EFFORT_AT_THE_FLOOR = 5
_SMALLEST_CACHE_BYTES = 1024
_CACHE_SHARE = 0.85  # of a fast scratch, for feature maps; the rest, and the gaps, are for weights
_CUT_FOR_CACHE = 4  # cascades are tried once the least arena is within this many fast scratches
_STAGING_DOUBT = 0.1  # by how much weights may turn out smaller than estimated
_STAGING_DOUBT_BYTES = 256  # on top of that: short streams are estimated worst
_TYPICAL_COMMAND_BYTES = 70
# Fetching ever further ahead keeps gaining a little, until the arena holds most of the model. So the front ends where
# weights add this share to the uncut feature maps: the application needs SRAM too.
_STAGING_SHARE = 0.25
_LEAST_STAGING_BYTES = 12 * 1024


@entity
class Candidate:
    arena: Arena
    budget: int  # bytes of the region where weights are staged, feature maps included
    cycles: float  # the search's estimate
    least_cycles: float  # what it might come down to, beside other candidates' estimates
    steps: int
    sram_bytes: int  # a bound once it is encoded, unless the constants are in SRAM too
    least_sram_bytes: int  # what encoding might bring it down to


class Scheduler:
    def __init__(self, graph: Graph, target: Target, preserve_inputs: bool, tensor_alignment: int) -> None:
        graph = stand_rows_upright(reorder(graph))
        self._graph, self._target = graph, target
        layers, flows = find_layers(graph, target), Flows(graph)
        planner = ArenaPlanner(graph, flows, preserve_inputs, tensor_alignment)
        bandwidth = target.stream_bytes_per_cycle(target.port(Region.CONSTANTS))
        self._prices = prices = Prices(layers, _usual_homes(graph, planner.all_interleaved, target), bandwidth)
        self._cuts = Cuts(flows, planner.all_interleaved, prices, len(graph.nodes))
        self._coarseness = len(graph.nodes) / _NODES_FOR_DOUBLING
        self._arena, self._kernels = cache(planner.plan), KernelMaker(graph)
        self._timeline = cache(lambda arena: Timeline(graph, layers, prices, arena, target))

    def front(self) -> list[Candidate]:
        """By rising SRAM and falling cycles."""
        cuts = self._cuts
        cached = staging_region(self._target) == Region.FAST_SCRATCH
        found = list(self._with_cache(cuts) if cached else self._in_one_arena(cuts))
        front = _front_of(found)
        weight_steps = self._weight_bytes() // _WEIGHT_BYTES_PER_STEP
        if sum(each.steps + weight_steps for each in front) <= _SMALL_FRONT_STEPS:
            return [replace(each, least_cycles=0) for each in front]
        return _thinned(front if cached else self._filled_in(front))

    def _filled_in(self, front: list[Candidate]) -> list[Candidate]:
        """A rung of the ladder can miss by a few bytes what would save much time. So the largest steps of the front
        are halved, with the arenas on either side."""
        tried: dict[Candidate, int] = {}  # the highest budget below each one's

        def gap(pair: tuple[Candidate, Candidate]) -> tuple[float, int]:
            """Its area, and its middle."""
            slow, fast = pair
            low = max(slow.budget, tried.get(fast, 0))
            is_open = slow.cycles > _STEEP * fast.cycles and low * _LEAST_SAVING < fast.budget
            area = (slow.cycles / fast.cycles - 1) * (fast.budget - low) / fast.budget if is_open else 0
            return area * (slow.steps < _HUGE_STEPS), (low + fast.budget) // 2 // ALIGNMENT * ALIGNMENT

        for _ in range(_HALVINGS if len(front) > 1 else 0):
            slow, fast = pair = max(pairwise(front), key=gap)
            area, tried[fast] = gap(pair)
            if not area:
                break
            arenas = [arena for arena in dict.fromkeys((slow.arena, fast.arena)) if arena.size_bytes() <= tried[fast]]
            front = _front_of([*front, *(self._candidate(arena, tried[fast]) for arena in arenas)])
        return front

    def _in_one_arena(self, cuts: Cuts) -> Iterator[Candidate]:
        floor, ceiling = cuts.least_bytes(), cuts.uncut_bytes
        if staging_region(self._target) is not None:
            ceiling += max(int(ceiling * _STAGING_SHARE), _LEAST_STAGING_BYTES) // ALIGNMENT * ALIGNMENT
        yield (roomiest := self._candidate(self._arena(cuts.fastest(ceiling), 0, 1), ceiling))
        if not self._target.is_sram(Region.ARENA):
            return
        arenas, leader = [roomiest.arena], None
        for budget in _budgets(floor, ceiling, max(_LARGEST_STEP, self._coarseness)):
            arenas.append(self._arena(cuts.fastest(budget), 0, _EFFORT_AT_THE_FLOOR if budget == floor else 1))
            # The cuts know nothing of fetching ahead, so tighter ones with the extra room for weights may do better.
            rivals = [arenas[-1], *([leader.arena, arenas[-2]] if leader and leader.steps < _HUGE_STEPS else ())]
            tried = [self._candidate(arena, budget) for arena in dict.fromkeys(rivals)]
            yield from tried
            leader = min(tried, key=lambda each: (each.budget > budget, each.cycles))
            if leader.cycles <= roomiest.cycles * (_LEAST_HUGE_GAIN if leader.steps > _HUGE_STEPS else _NEAR_ENOUGH):
                break
        yield self._candidate(min(arenas, key=Arena.size_bytes), 0)

    def _with_cache(self, cuts: Cuts) -> Iterator[Candidate]:
        """For each size of the fast scratch, with the graph uncut and with it cut to suit that size."""
        floor = cuts.least_bytes()
        ceiling = self._target.memory_mode.cache_bytes
        if ceiling is None:
            ceiling = cuts.uncut_bytes + self._weight_bytes()
        ceiling = ceiling // ALIGNMENT * ALIGNMENT
        uncut = cuts.fastest(math.inf)
        yield self._candidate(
            self._arena(cuts.fastest(floor) if self._target.is_sram(Region.ARENA) else uncut, 0, 1), 0
        )
        fewest = math.inf
        for budget in [
            ceiling,
            *_budgets(_SMALLEST_CACHE_BYTES, ceiling, max(_LARGEST_CACHE_STEP, 4 * self._coarseness)),
        ]:
            for_maps = int(budget * _CACHE_SHARE) // ALIGNMENT * ALIGNMENT
            ways = dict.fromkeys([uncut, *[cuts.fastest(max(budget, floor))] * (floor < _CUT_FOR_CACHE * budget)])
            candidates = [self._candidate(self._arena(stages, for_maps, 1), budget) for stages in ways]
            yield from candidates
            cycles = min(each.cycles for each in candidates)
            if cycles <= fewest * _NEAR_ENOUGH < math.inf:
                break
            fewest = min(fewest, cycles)

    def realise(self, candidate: Candidate) -> tuple[Step, ...]:
        """Plays the candidate again with its weights really encoded, so it keeps to its budget."""
        return self._kernels.steps(self._timeline(candidate.arena).realise(candidate.budget), candidate.arena.stages)

    def _candidate(self, arena: Arena, budget: int) -> Candidate:
        region = staging_region(self._target) or Region.ARENA
        (outcome := self._timeline(arena)).estimate(max(budget, arena.size_bytes(region)))
        budget = max(arena.size_bytes(region), outcome.staging_top)
        sizes = {Region.FAST_SCRATCH: 0, Region.ARENA: arena.size_bytes()} | {region: budget}
        sizes[Region.ARENA] += arena.state.size_bytes
        sram = sum(size for each, size in sizes.items() if self._target.is_sram(each))
        staged = (budget - arena.size_bytes(region)) * self._target.is_sram(region)
        least = sram - min(staged, int(_STAGING_DOUBT * staged) + _STAGING_DOUBT_BYTES)
        if self._target.is_sram(Region.CONSTANTS):
            weights, commands = self._constant_bytes(outcome), outcome.steps * _TYPICAL_COMMAND_BYTES
            sram, least = sram + weights + commands, least + int(weights * (1 - _STAGING_DOUBT)) + commands // 4
        memory = self._target.memory(Region.ARENA)
        step_doubt = _STEP_DOUBT_CYCLES + memory.read_latency + memory.write_latency
        least_cycles = outcome.cycles * (1 - _CYCLES_DOUBT) - outcome.steps * step_doubt
        return Candidate(arena, budget, outcome.cycles, least_cycles, outcome.steps, sram, least)

    def _weight_bytes(self) -> int:
        """Of those that could be staged."""
        return sum(self._prices.whole(position).weight_bytes for position in range(len(self._graph.nodes)))

    def _constant_bytes(self, outcome: Timeline) -> int:
        """Of weights and other constants, each counted once however many operations share it."""
        sizes: dict[object, int] = {}
        for position, option in outcome.choices():
            node = self._graph.nodes[position]
            assert isinstance(node, Operation)
            sizes[node.filters] = option.total_bytes
            constants = (tensor for tensor in (node.activation.table, *(view.tensor for view in node.reads)) if tensor)
            sizes.update({tensor: tensor.size_bytes for tensor in constants if tensor.is_constant})
        return sum(sizes.values())


def _usual_homes(graph: Graph, storage: Mapping[Tensor, Storage], target: Target) -> list[int]:
    """By position, before any arena is planned: bricks wherever they need no padding."""
    bricks = {home for home in storage.values() if home.bricks is not None and home.bricks.depth % BRICK == 0}
    homes = Homes(storage, bricks, (), (), target)
    return [homes.of(node) if isinstance(node, Operation) else 0 for node in graph.nodes]


def _front_of(candidates: list[Candidate]) -> list[Candidate]:
    return _unbeaten(sorted(candidates, key=lambda each: (each.sram_bytes, each.cycles)), 1)


def _unbeaten(by_sram: list[Candidate], least_gain: float) -> list[Candidate]:
    front = by_sram[:1]
    for candidate in by_sram[1:]:
        is_huge = max(candidate.steps, front[-1].steps) > _HUGE_STEPS
        if candidate.cycles * (_LEAST_HUGE_GAIN if is_huge else least_gain) < front[-1].cycles:
            front.append(candidate)
    return front


def _thinned(front: list[Candidate]) -> list[Candidate]:
    """Any candidate that might turn out the smallest stays."""
    smallest = [each for each in front if each.least_sram_bytes <= front[0].sram_bytes]
    distinct = front[-1:]
    for candidate in reversed(front[:-1]):
        if candidate is front[0] or candidate.sram_bytes * _LEAST_SAVING < distinct[-1].sram_bytes:
            distinct.append(candidate)
    kept = {*smallest, *_unbeaten(distinct[::-1], _LEAST_GAIN)}
    return [each for each in front if each in kept]


def _budgets(floor: int, ceiling: int, largest_step: float) -> Iterator[int]:
    """Close together near the floor, where a few bytes can save half the time."""
    budget = floor
    while budget < ceiling:
        yield budget
        step = min(max((budget - floor) * 0.7, budget * largest_step / 6), budget * largest_step)
        budget += round_up(max(int(step), _SMALLEST_STEP_BYTES), ALIGNMENT)
