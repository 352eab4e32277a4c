"""The few ways worth trying to run one operation: each with its best block."""

import math
from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

from compiler.ir.buffer import BRICK
from compiler.ir.graph import Graph
from compiler.ir.operations import Kind, Operation, Pair
from compiler.npu.blocks import Block, traversals, weight_order
from compiler.npu.encoded_weights import EncodedWeights
from compiler.npu.isa import Region
from compiler.npu.weights.order import Traversal, stream_length
from compiler.schedule.block_costs import BlockCosts, Home, geometry
from compiler.schedule.order import MAX_KERNEL_HEIGHT
from compiler.schedule.weights import WeightStore
from compiler.target.memories import Target

_LEAST_WITH_MORE_FILLER = 0.98  # of the size of the same weights with less
CYCLES_PER_FLASH_BYTE = 0.25  # the exchange rate between the model's size and its time
KERNEL_COMMAND_BYTES = 90  # typical of the first slice of an operation
SLICE_COMMAND_BYTES = 48  # of each further slice
DMA_COMMAND_BYTES = 32


class Option(NamedTuple):
    block: Block
    slice_depth: int
    staged: bool  # whether a DMA brings the weights into SRAM first
    slice_bytes: tuple[int, ...]
    cycles: float  # of all slices, if their weights are there when needed
    flash_passes: int  # times that the operation itself reads the weights over the constants' port
    turned: bool = False  # whether its one column runs as a row, since a micro-block is two pixels wide


def staging_region(target: Target) -> Region | None:
    """Where weights can be staged: nowhere if they already lie behind the cache's port."""
    mode = target.memory_mode
    if mode.cache == mode.constants:
        return None
    return Region.ARENA if mode.cache == mode.arena else Region.FAST_SCRATCH


class OptionStore:
    """A memo for one compilation."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self._weights = WeightStore(target.accelerator)
        self._graph, self._target = graph, target
        self._options: dict[tuple[int, int, tuple[Home, ...]], tuple[Option, ...]] = {}
        self._turned: dict[int, Operation] = {}
        self._can_stage = staging_region(target) is not None
        self._flash_port, self._staging_port = target.port(Region.CONSTANTS), target.port(Region.FAST_SCRATCH)
        self._bandwidths = target.stream_bytes_per_cycle(0), target.stream_bytes_per_cycle(1)
        self._costs: dict[Hashable, list[BlockCosts]] = {}

    def options(self, position: int, rows: int, homes: tuple[Home, ...]) -> tuple[Option, ...]:
        """For a stripe of so many rows: first in place, which always fits, then staged in ever thinner slices."""
        if (key := (position, rows, homes)) not in self._options:
            stripe = partial(self.part, position, (0, rows), (0, self.depth(position)))
            options = self._find(upright := stripe(turned=False), homes)
            # Bricks fix the step from column to column, and a rolling buffer wraps between rows.
            is_free = not any(home.in_bricks or home.is_rolling for home in homes)
            if is_free and _can_turn(upright):
                turned = tuple(option._replace(turned=True) for option in self._find(stripe(turned=True), homes))
                options = min(options, turned, key=lambda each: min(option.cycles for option in each))
            self._options[key] = options
        return self._options[key]

    def depth(self, position: int) -> int:
        return self._whole(position, False).ofm.view.shape[2]

    def part(self, position: int, rows: Pair, channels: Pair, turned: bool) -> Operation:
        """Each pair is the first and how many."""
        whole = self._whole(position, turned)
        if (rows[1], channels[1]) == (whole.ofm.view.shape[turned], whole.ofm.view.shape[2]):
            return whole
        if turned:
            return whole.part((0, rows[0], channels[0]), (1, rows[1], channels[1]))
        return whole.part((rows[0], 0, channels[0]), (rows[1], whole.ofm.view.shape[1], channels[1]))

    def encode(self, position: int, option: Option) -> tuple[EncodedWeights, ...]:
        return self._weights.encode(self._whole(position, option.turned), option.block, option.slice_depth)

    def sized(self, position: int, option: Option) -> Option:
        """With true sizes in place of the estimated ones."""
        if not (encoded := self.encode(position, option)):
            return option
        return option._replace(slice_bytes=tuple([len(each.data) for each in encoded]))

    def _whole(self, position: int, turned: bool) -> Operation:
        operation = self._graph.nodes[position]
        assert isinstance(operation, Operation)
        if turned and position not in self._turned:
            self._turned[position] = operation.transposed()
        return self._turned[position] if turned else operation

    def _find(self, operation: Operation, homes: tuple[Home, ...]) -> tuple[Option, ...]:
        if (costs := self._costs.get(key := (geometry(operation), homes))) is None:
            by_length = sorted(traversals(operation), key=partial(self._stream_length, operation))
            costs = [BlockCosts(operation, each, homes, self._target) for each in by_length]
            self._costs[key] = costs
        depth = operation.ofm.view.shape[2]
        options = [self._best(operation, costs, depth, staged=False)]
        if operation.filters and self._can_stage:
            thinner = [BRICK << power for power in reversed(range(13)) if BRICK << power < depth]
            options += [self._best(operation, costs, slice_depth, staged=True) for slice_depth in (depth, *thinner)]
        return tuple(options)

    def _stream_length(self, operation: Operation, traversal: Traversal) -> int:
        if operation.kind is not Kind.CONV or operation.filters is None:
            return 0
        order = weight_order(operation, BRICK, traversal, self._target.accelerator)
        return stream_length(operation.filters.weights.shape, order)

    def _best(self, operation: Operation, costs: list[BlockCosts], slice_depth: int, staged: bool) -> Option:
        """`costs` has the traversal with the fewest filler zeros first."""
        port = self._staging_port if staged else self._flash_port
        bandwidth, flash_bandwidth = self._bandwidths[port], self._bandwidths[self._flash_port]
        best, best_score, least_bytes = None, math.inf, 0.0
        for each in costs:
            if best:  # most lose even if their weights are no larger, and then need no estimate
                hope = each.best(slice_depth, port, least_bytes / bandwidth, least_bytes / flash_bandwidth)
                if not hope or hope.score + CYCLES_PER_FLASH_BYTE * least_bytes >= best_score:
                    continue
            size_bytes = sum(sizes := self._weights.estimate(operation, each.traversal, slice_depth))
            choice = each.best(slice_depth, port, size_bytes / bandwidth, size_bytes / flash_bandwidth)
            if choice and (score := choice.score + CYCLES_PER_FLASH_BYTE * size_bytes) < best_score:
                best, best_score, least_bytes = (choice, sizes), score, size_bytes * _LEAST_WITH_MORE_FILLER
        assert best is not None
        choice, sizes = best
        return Option(choice.block, slice_depth, staged, sizes, choice.cycles, 0 if staged else choice.passes)


def _can_turn(operation: Operation) -> bool:
    """A kernel's height has a limit that its width has not."""
    height, width, _ = operation.ofm.view.shape
    return width == 1 < height and not operation.kind.is_elementwise and operation.window.extent(1) <= MAX_KERNEL_HEIGHT
