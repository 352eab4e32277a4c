# cython: infer_types=True
"""Plays the stages forward within a budget of SRAM, choosing an option for each operation as it comes.

Two things are scarce: the NPU, and the port to the constants. DMAs go in the order in which they are needed, each as
early as the port is free and a gap between the feature maps, which already have their addresses, will hold it. Double
buffering, and fetching several layers ahead, both follow from that one rule, and nothing placed can overflow.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple, cast

from compiler.ir.graph import Graph
from compiler.ir.operations import Operation
from compiler.memory.arena import Arena
from compiler.memory.skyline import IN_USE, Skyline
from compiler.npu.isa import Region
from compiler.schedule.block_costs import Home
from compiler.schedule.options import (
    CYCLES_PER_FLASH_BYTE,
    DMA_COMMAND_BYTES,
    KERNEL_COMMAND_BYTES,
    SLICE_COMMAND_BYTES,
    Option,
    OptionStore,
    staging_region,
)
from compiler.schedule.prices import Prices
from compiler.schedule.steps import Transfer
from compiler.schedule.tables import TableSlots
from compiler.target.memories import Target

_PORT_WEIGHT = 0.3  # what it is worth, beside finishing sooner, to leave the port free sooner
_CLOSE_CALL = 0.02  # of an operation's cycles: a smaller lead is not worth encoding the runner-up for
_NO_ROOM = float("inf")  # as a score
# The .pxd makes C variables of these, which it cannot do for imported names.
_KERNEL_BYTES, _SLICE_BYTES, _DMA_BYTES = KERNEL_COMMAND_BYTES, SLICE_COMMAND_BYTES, DMA_COMMAND_BYTES
_CYCLES_PER_BYTE, _IN_USE = CYCLES_PER_FLASH_BYTE, IN_USE

_home = cache(Home)  # there are few, and making one takes longer than finding it

Staging = tuple[int, Transfer | None]  # an address, and the DMA that fills it unless an earlier one did


class Run(NamedTuple):
    """One stripe of an operation, or all of it."""

    stage: int
    position: int
    rows: tuple[int, int]  # the first, and how many
    option: Option
    stagings: tuple[Staging, ...]  # one for each depth slice, if staged
    table: Staging | None


class Outcome(NamedTuple):
    options: dict[int, Option]  # by position
    cycles: float
    staging_top: int  # the end of the highest weight buffer
    steps: int


class _Work:
    """An operation in its stage, and what the present play has settled for it."""

    def __init__(self, position: int, operation: Operation, tallest: int, options: Sequence[Option]) -> None:
        self.position, self.tallest, self.options = position, tallest, options
        self.depth, table = operation.ofm.view.shape[2], operation.activation.table
        self.table = None if table is None or table.values is None else table.values.tobytes()
        # An operation keeps to its first choice, so that its weights are encoded only once.
        self.chosen: Option | None = None
        self.resident_at = -1  # where its weights stay for a whole cascade, if they do
        self.free_after: int | None = None  # the last step that uses those bytes before; None once they are loaded


class _Stage:
    def __init__(self) -> None:
        self.works: dict[int, _Work] = {}  # by position; none on the CPU
        self.stripes: Sequence[tuple[int, int, int]] = ()
        self.would_stay: list[_Work] = []  # those that gain most from keeping their weights in SRAM come first
        # The address and size of feature maps. An overlay is one that starts here, over one that ends here.
        self.born: list[tuple[int, int]] = []
        self.dying: list[tuple[int, int]] = []
        self.overlays: list[tuple[int, int]] = []


class Timeline:
    """Of one arena, for any budget."""

    def __init__(self, graph: Graph, options: OptionStore, prices: Prices, arena: Arena, target: Target) -> None:
        self._options, self._spoils_tables = options, target.accelerator.shares_table_banks
        self._bandwidth = target.stream_bytes_per_cycle(target.port(Region.CONSTANTS))
        self._latency = target.memory(Region.CONSTANTS).read_latency
        self._stages = _prepare(graph, options, prices, arena, staging_region(target))
        self._runs: list[Run | int] = []
        self._ends: memoryview[float]  # of each step

    def estimate(self, budget: int) -> Outcome:
        self._play(budget, False)
        options = {position: work.chosen for stage in self._stages for position, work in stage.works.items()}
        return Outcome(cast("dict[int, Option]", options), self._now(), self._staging_top, self._steps)

    def realise(self, budget: int) -> list[Run | int]:
        """Each option's estimated sizes give way to true ones as it is about to win. An int is a stage on the CPU."""
        self._play(budget, True)
        runs, self._runs = self._runs, []
        return runs

    def _play(self, budget: int, is_real: bool) -> None:
        self._is_real, self._tables = is_real, TableSlots()
        self._stagings: list[Staging] = []  # of the present run
        self._skyline, self._trial_skyline = Skyline(budget), Skyline(budget)
        self._runs, self._ends = [], _floats(bytes(512))
        self._steps = self._staging_top = 0
        self._first_step = 0  # of the present NPU operator
        self._port_free_at = 0.0
        self._port_before = 0  # where the last DMA is issued
        for index, stage in enumerate(self._stages):
            self._skyline.settle(self._settled())
            self._hold(stage.born, _IN_USE)
            if stage.works:
                self._run_stage(index, stage)
            else:
                self._hand_to_cpu(index)
            self._hold(stage.dying, self._steps - 1)
            self._hold(stage.overlays, _IN_USE)

    def _now(self) -> float:
        return self._ends[self._steps - 1] if self._steps else 0

    def _end_step(self, end: float) -> None:
        if self._steps == len(self._ends):
            self._ends = _floats(bytes(self._ends) * 2)
        self._ends[self._steps] = end
        self._steps += 1

    def _hold(self, places: list[tuple[int, int]], until: int) -> None:
        for address, size_bytes in places:
            self._skyline.use(address, size_bytes, until)

    def _hand_to_cpu(self, stage: int) -> None:
        self._tables.spoil(self._steps)
        self._end_step(self._now())
        self._runs.append(stage)
        self._port_free_at = self._now()
        self._port_before = self._first_step = self._steps

    def _sized(self, position: int, option: Option) -> Option:
        return self._options.sized(position, option) if self._is_real else option

    def _run_stage(self, index: int, stage: _Stage) -> None:
        for work in stage.works.values():
            work.chosen, work.resident_at = None, -1
        skyline, settled, residents = self._skyline, self._settled(), []
        for work in stage.would_stay:
            if skyline.find(work.options[1].slice_bytes[0] * 7 // 8, settled):
                option = self._sized(work.position, work.options[1])
                if skyline.find(option.slice_bytes[0], settled):
                    work.chosen, work.resident_at, work.free_after = option, skyline.found_at, skyline.found_free_after
                    residents.append((work.resident_at, option.slice_bytes[0]))
                    skyline.use(work.resident_at, option.slice_bytes[0], _IN_USE)
        first_run = len(self._runs)
        for position, start, rows in stage.stripes:
            self._run(index, stage.works[position], start, rows)
        self._hold(residents, self._steps - 1)
        for number in range(first_run, len(self._runs)):
            run = self._runs[number]
            assert isinstance(run, Run)
            work = stage.works[run.position]
            if work.resident_at >= 0 and (load := run.stagings[0][1]):
                kept = (work.resident_at, replace(load, last_step=self._steps - 1))
                self._runs[number] = run._replace(stagings=(kept,))

    def _run(self, stage: int, work: _Work, start: int, rows: int) -> None:
        table, use, load, ready = work.table, None, None, 0.0
        if table is not None and (use := self._tables.use(table)).free_after is not None:
            load = self._transfer(len(table), use.free_after, self._is_real)
            ready = self._port_free_at
        share = (1 + rows / work.tallest) / 2
        if work.chosen is None:
            work.chosen = self._choose(work, share, ready)
        option = work.chosen
        if work.resident_at >= 0:
            self._run_resident(work, option, share, ready)
        elif self._run_slices(work.depth, option, share, ready, True) == _NO_ROOM:
            raise AssertionError("weights that had room for one stripe have none for the next")
        if table is not None and use is not None:
            self._tables.mark(table, use, self._steps - 1)
        elif self._spoils_tables:
            self._tables.spoil(self._steps - 1)
        if self._is_real:
            table_staging = (use.address, load) if use else None
            self._runs.append(Run(stage, work.position, (start, rows), option, tuple(self._stagings), table_staging))
            self._stagings.clear()

    def _run_resident(self, work: _Work, option: Option, share: float, ready: float) -> None:
        size_bytes, cycles, load = option.slice_bytes[0], option.cycles, None
        if work.free_after is not None:
            load = self._transfer(size_bytes, work.free_after, self._is_real)
            ready, work.free_after = self._port_free_at, None
        self._end_step(max(self._now(), ready) + max(cycles * share, _KERNEL_BYTES / self._bandwidth))
        self._note_staging(work.resident_at, size_bytes, load)

    def _choose(self, work: _Work, share: float, ready: float) -> Option:
        if len(work.options) == 1:
            return work.options[0]
        trials: list[tuple[float, int]] = []
        for number, option in enumerate(work.options):
            if (score := self._try(work.depth, option, share, ready)) < _NO_ROOM:
                trials.append((score, number))
                if len(trials) > 3 and score > trials[-2][0] > trials[-3][0]:
                    break  # thinner slices only cost more from here
        if not self._is_real:
            return work.options[min(trials)[1]]
        best, best_score = work.options[0], _NO_ROOM
        for estimate, number in sorted(trials):
            if best_score < estimate + _CLOSE_CALL * work.options[number].cycles:
                break
            option = self._sized(work.position, work.options[number])
            if (score := self._try(work.depth, option, share, ready)) < best_score:
                best, best_score = option, score
        return best

    def _try(self, depth: int, option: Option, share: float, ready: float) -> float:
        steps, port_free_at, port_before = self._steps, self._port_free_at, self._port_before
        self._trial_skyline.copy(self._skyline)
        score = self._run_slices(depth, option, share, ready, False)
        self._steps, self._port_free_at, self._port_before = steps, port_free_at, port_before
        return score

    def _run_slices(self, depth: int, option: Option, share: float, ready: float, is_chosen: bool) -> float:
        """Gives the option's score."""
        skyline = self._skyline if is_chosen else self._trial_skyline
        cycles, slice_depth, staged, passes = option.cycles, option.slice_depth, option.staged, option.flash_passes
        flash_bytes = start = 0
        for size in option.slice_bytes:
            commands = _SLICE_BYTES if start else _KERNEL_BYTES
            begin = max(self._now(), ready)
            end = begin + max(cycles * share * min(slice_depth, depth - start) / depth, commands / self._bandwidth)
            if staged:
                if not skyline.find(size, self._settled()):
                    return _NO_ROOM
                load = self._transfer(size + commands, skyline.found_free_after, is_chosen and self._is_real)
                if is_chosen:
                    self._note_staging(skyline.found_at, size, load)
                skyline.use(skyline.found_at, size, self._steps)
                end += max(self._port_free_at - begin, 0)
            elif size:
                self._port_free_at = max(begin, self._port_free_at) + (passes * size + commands) / self._bandwidth
                end = max(end, self._port_free_at)
            self._end_step(end)
            flash_bytes += size + commands + _DMA_BYTES * staged
            start += slice_depth
        return (1 - _PORT_WEIGHT) * self._now() + _PORT_WEIGHT * self._port_free_at + _CYCLES_PER_BYTE * flash_bytes

    def _note_staging(self, address: int, size_bytes: int, load: Transfer | None) -> None:
        self._staging_top = max(self._staging_top, address + size_bytes)
        if self._is_real:
            self._stagings.append((address, load))

    def _settled(self) -> int:
        """The last step that is over before the next DMA could start anyway."""
        low, high = self._first_step, self._steps
        while low < high:
            middle = (low + high) >> 1
            if self._port_free_at < self._ends[middle]:
                high = middle
            else:
                low = middle + 1
        return low - 1

    def _transfer(self, size_bytes: int, free_after: int, describe: bool) -> Transfer | None:
        """A DMA for the next step, into bytes that are in use until step `free_after` is over."""
        running = max(free_after, self._settled()) + 1
        begin = max(self._port_free_at, self._ends[running - 1] if running else 0)
        # The parser runs one operation ahead, and a DMA holds it up while an earlier one lasts. So the DMA goes
        # after the operation that follows the running one, and starves neither.
        self._port_before = min(max(running + 2, self._port_before), self._steps)
        self._port_free_at = begin + self._latency + (size_bytes + _DMA_BYTES) / self._bandwidth
        return Transfer(self._port_before, running, self._steps) if describe else None


def _prepare(graph: Graph, options: OptionStore, prices: Prices, arena: Arena, region: Region | None) -> list[_Stage]:
    """All that does not depend on the budget."""
    stages = [_Stage() for _ in arena.stages]
    for buffer, address in arena.addresses.items() if stages else ():
        if buffer.region == region:
            stage, place = stages[buffer.lifetime.first], (address, buffer.size_bytes)
            stage.born.append(place)
            stage.overlays += [place] * (buffer in arena.overlays)
            stages[buffer.lifetime.last].dying.append(place)
    for stage, (first, _, rows), stripes in zip(stages, arena.stages, arena.stripes, strict=True):
        if not isinstance(node := graph.nodes[first], Operation):
            continue
        stage.stripes = stripes if rows else [(first, 0, node.ofm.view.shape[0])]
        heights: dict[int, list[int]] = {}
        for position, _, height in stage.stripes:
            heights.setdefault(position, []).append(height)
        gains: list[tuple[float, int, _Work]] = []
        for position, each in heights.items():
            operation = graph.nodes[position]
            assert isinstance(operation, Operation)
            found = options.options(position, tallest := max(each), _homes(operation, arena))
            work = stage.works[position] = _Work(position, operation, tallest, found)
            if len(each) > 1 and len(found) > 1:
                gains.append((-prices.striped((position, tallest, len(each))).gain, len(gains), work))
        stage.would_stay = [entry[2] for entry in sorted(gains)]
    return stages


def _homes(operation: Operation, arena: Arena) -> tuple[Home, ...]:
    homes = []
    for view in (operation.ofm.view, *operation.reads):
        if (buffer := arena.buffers.get(view.tensor)) is not None:
            homes.append(_home(buffer.region, buffer.bricks is not None, bool(buffer.ring_elements)))
        else:
            homes.append(_home(Region.CONSTANTS if view.tensor.is_constant else Region.ARENA, False, False))
    return tuple(homes)


def _floats(data: bytes) -> "memoryview[float]":
    return memoryview(bytearray(data)).cast("d")
