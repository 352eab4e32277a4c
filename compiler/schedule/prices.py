# cython: infer_types=True
"""Rough times for whole stages, given the room that is left for weights."""

from collections.abc import Callable
from functools import cache
from operator import attrgetter

from compiler.ir.graph import Graph
from compiler.ir.operations import Operation
from compiler.npu.isa import Region
from compiler.schedule.block_costs import Home
from compiler.schedule.options import (
    CYCLES_PER_FLASH_BYTE,
    DMA_COMMAND_BYTES,
    KERNEL_COMMAND_BYTES,
    SLICE_COMMAND_BYTES,
    Option,
    OptionStore,
)
from compiler.target.memories import Target

_OVERLAP_SLIP = 0.15  # the share of the shorter of computing and fetching that the longer does not hide

Striping = tuple[int, int, int]  # a position, the rows of its tallest stripe, and how many stripes it has


class _Price:
    """Of one way to run all the stripes of an operation."""

    def __init__(self, cycles: float, fetch_cycles: float, room: int, toll: float) -> None:
        self.cycles, self.room = cycles, room
        self.fetch_cycles = fetch_cycles  # on the constants' port
        self.toll = toll  # what its commands cost in flash, in cycles
        self.alone = _time(cycles, fetch_cycles) + toll


class Ways:
    """To run all the stripes of an operation: with weights fetched anew for each stripe, or kept in SRAM."""

    def __init__(self, passing: list[_Price], resident: _Price | None) -> None:
        in_place = passing[0]
        self._passing, self._resident = sorted(passing, key=attrgetter("alone")), resident
        self.comfort = min([price.room for price in passing[1:]], default=0)  # the least room to stage weights in
        self.weight_bytes = 0 if resident is None else resident.room
        # Cycles saved for each byte, by keeping the weights.
        self.gain = 0 if resident is None else (in_place.alone - resident.alone) / resident.room

    def cycles(self, room: float) -> float:
        return self._fastest(room).alone

    def _fastest(self, room: float) -> _Price:
        for price in self._passing:
            if price.room <= room:
                return price
        raise AssertionError("weights in place need no room")


class CascadePrice:
    """Weights stay in SRAM for the whole cascade where that gains most for each byte, while room lasts."""

    def __init__(self, members: list[Ways]) -> None:
        self._members = sorted(members, key=attrgetter("gain"), reverse=True)

    def cycles(self, room: float) -> float:
        chosen, others = [], []
        for ways in self._members:
            if ways._resident is not None and ways.weight_bytes <= room:
                room -= ways.weight_bytes
                chosen.append(ways._resident)
            else:
                others.append(ways)
        for ways in others:
            chosen.append(ways._fastest(room))
        cycles = fetching = toll = 0.0
        for price in chosen:
            cycles, fetching, toll = cycles + price.cycles, fetching + price.fetch_cycles, toll + price.toll
        return _time(cycles, fetching) + toll


class Prices:
    def __init__(
        self, graph: Graph, options: OptionStore, homes: Callable[[int], tuple[Home, ...]], target: Target
    ) -> None:
        self._graph, self._options, self._homes = graph, options, cache(homes)
        self._bandwidth = target.stream_bytes_per_cycle(target.port(Region.CONSTANTS))
        self._known: dict[Striping, Ways] = {}

    def whole(self, position: int) -> Ways:
        if not isinstance(node := self._graph.nodes[position], Operation):
            return Ways([_Price(0, 0, 0, 0)], None)
        return self.striped((position, node.ofm.view.shape[0], 1))

    def striped(self, striping: Striping) -> Ways:
        if (ways := self._known.get(striping)) is None:
            position, rows, count = striping
            options = self._options.options(position, rows, self._homes(position))
            # A short stripe is not quite as much quicker as it is shorter.
            full_stripes = (count + self._graph.nodes[position].writes[0].shape[0] / rows) / 2
            passing = [self._price(option, count, full_stripes, count) for option in options]
            resident = self._price(options[1], count, full_stripes, 1) if len(options) > 1 else None
            ways = self._known[striping] = Ways(passing, resident)
        return ways

    def _price(self, option: Option, stripes: int, full_stripes: float, loads: int) -> _Price:
        slices, weights = len(option.slice_bytes), sum(option.slice_bytes)
        commands = stripes * (KERNEL_COMMAND_BYTES + (slices - 1) * SLICE_COMMAND_BYTES)
        commands += loads * slices * DMA_COMMAND_BYTES * option.staged
        fetched = commands + weights * loads * (1 if option.staged else option.flash_passes)
        room = min(weights, 2 * max(option.slice_bytes)) if option.staged else 0
        return _Price(option.cycles * full_stripes, fetched / self._bandwidth, room, CYCLES_PER_FLASH_BYTE * commands)


def _time(cycles: float, fetch_cycles: float) -> float:
    return max(cycles, fetch_cycles) + _OVERLAP_SLIP * min(cycles, fetch_cycles)
