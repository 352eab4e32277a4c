# cython: infer_types=True, cdivision=True
"""What an operation costs in each block shape that fits SHRAM.

This is the search's own estimate. The simulator's timing, which scores the result, shares no code with it.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from compiler.ir.buffer import BRICK
from compiler.ir.operations import Kind, Operation
from compiler.ir.view import View
from compiler.npu.blocks import MAX_BLOCK, Block, has_wide_accumulators, is_single_row, job_depth
from compiler.npu.isa import InputScaling, Region
from compiler.npu.shram import Shram
from compiler.npu.weights.order import SUB_KERNEL_SPAN, Traversal
from compiler.target.accelerators import Accelerator
from compiler.target.memories import Target

# Cycles of the output stage for one element, by MACs per cycle: 32, 64, 128, 256.
_PLAIN = (2, 1, 0.5, 0.25)
_MAX_POOL = (1, 0.5, 0.25, 0.125)
_MUL = (3, 1.5, 0.75, 0.375)
_WIDENING_MUL = (3, 1.5, 0.75, 0.5)
_ADD = (4, 2, 1, 0.5)
_SCALED_ADD = (6, 3, 1.5, 0.75)
_UNARY_32 = (2, 1, 0.75, 0.625)
_BINARY_32 = (3, 1.5, 1.25, 1.125)
_FIXED_OVERHEAD = 40
_REFILL_SHARE = 0.5  # how much of a refill shows depends on a BLOCKDEP that is not known yet
_TRAFFIC_WEIGHT = 0.02  # among blocks equally fast, take the one that moves least: real buses are not ideal
_BRICK = BRICK  # the .pxd makes a C variable of it, which it cannot do for an imported name


class Home(NamedTuple):
    """As much of where an operand lies as its cost depends on."""

    region: Region
    in_bricks: bool
    is_rolling: bool = False


class Choice(NamedTuple):
    score: float
    block: Block
    cycles: float
    passes: int  # over the weights: one for each block position in the plane


def geometry(operation: Operation) -> Hashable:
    """All of an operation that its costs depend on, so that equal layers are costed once."""
    views = (operation.ofm.view, *operation.reads)
    operands = tuple([(view.shape[1:], view.dtype, view.strides[1] == view.shape[2]) for view in views])
    rows = tuple([view.shape[0] for view in (views[0], *views[2:])])
    window, activation = operation.window, operation.activation
    output_stage = (activation.table is None, activation.function, operation.input_scaling, operation.ifm2 is None)
    return operation.kind, operands, rows, window.taps, window.stride, window.dilation, output_stage


class _Cut:
    """One axis of the output, in blocks of one side."""

    def __init__(self, size: int, side: int, unit: int) -> None:
        self.side, self.blocks = side, _ceil_div(size, side)
        self.last = size - (self.blocks - 1) * side
        self.side_units, self.last_units = _ceil_div(side, unit), _ceil_div(self.last, unit)  # in micro-blocks
        self.fetched = 0  # input rows or columns, summed over blocks and sub-kernels


class _Shape:
    """One block shape, and its cycles in each stage."""

    height: int
    width: int
    depth: int
    passes: int
    compute: float
    reads0: float  # of feature maps, on each port
    reads1: float
    writes: float
    refill: float  # to fill and drain the pipeline


class _Traffic:
    """Moves one operand. Each run of bytes is rounded up to the bus: a pixel's channels, or a row of a dense tensor."""

    def __init__(self, view: View, home: Home, written: bool, stride: int, target: Target) -> None:
        self.height, self.width, self.depth = view.shape
        self.port, self._element_bytes, self._stride = target.port(home.region), view.dtype.itemsize, stride
        self._in_bricks, self._is_dense = home.in_bricks, not home.in_bricks and view.strides[1] == view.shape[2]
        self._bus_bytes, self._bandwidth = target.accelerator.bus_bytes, target.bytes_per_cycle(self.port)
        memory = target.memory(home.region)
        self._burst_bytes, self._burst_cycles = memory.burst_bytes, memory.burst_cycles(written)

    def cycles(self, pixels: float, block_width: int, block_depth: int) -> float:
        depth, size, bus = self.depth, self._element_bytes, self._bus_bytes
        taken = min(block_depth, depth)
        in_rows = self._is_dense and taken == depth
        if in_rows:
            per_pixel = depth * size + (bus / 2.0 / min(block_width, self.width) if depth * size % bus else 0.0)
        else:
            per_pixel = depth // taken * _round_up(taken * size, bus) + _round_up(depth % taken * size, bus)
        cycles = pixels * per_pixel / self._bandwidth
        if not self._burst_cycles:
            return cycles
        columns = min(block_width * self._stride, self.width)
        if self._in_bricks:
            runs, run_bytes = float(_ceil_div(depth, _BRICK)) / columns, columns * _BRICK * size
        elif in_rows:
            runs, run_bytes = 1.0 / columns, columns * depth * size
        else:
            runs, run_bytes = _ceil_div(depth, taken), taken * size
        return max(cycles, pixels * runs * _ceil_div(run_bytes, self._burst_bytes) * self._burst_cycles)


class BlockCosts:
    def __init__(self, operation: Operation, traversal: Traversal, homes: Sequence[Home], target: Target) -> None:
        """`homes` are those of the output and then of the inputs."""
        npu, reads = target.accelerator, operation.reads
        self.traversal, self._mixes_channels = traversal, operation.kind.mixes_channels
        self._ofm = _Traffic(operation.ofm.view, homes[0], True, 1, target)
        self._ifm = _Traffic(reads[0], homes[1], False, operation.window.stride[1], target)
        self._ifm2 = _Traffic(reads[1], homes[2], False, 1, target) if len(reads) > 1 else None
        self._jobs = _ceil_div(self._ifm.depth, job_depth(operation, traversal)) if self._mixes_channels else 1
        self._latency = target.memory(homes[1].region).read_latency + target.memory(homes[0].region).write_latency
        self._position_cycles, self._least_cycles = _mac_cycles(operation, traversal, npu)
        self._output_cycles = npu.micro_block[2] * _output_rate(operation, npu)
        self._shapes: list[_Shape] = []
        heights, widths = _plane_cuts(operation, 0, npu), _plane_cuts(operation, 1, npu)
        self._cost_all(
            Shram(operation, traversal, npu), heights, widths, _depth_cuts(self._ofm.depth, npu.micro_block[2])
        )

    def best(self, slice_depth: int, port: int, weight_cycles: float, flash_cycles: float) -> Choice | None:
        """The weights take `weight_cycles` on that port for each pass, and `flash_cycles` to be fetched once."""
        best, best_score, best_cycles = None, 0.0, 0.0
        for shape in self._shapes:
            if slice_depth < self._ofm.depth and slice_depth % shape.depth:
                continue
            reads0 = shape.reads0 + (0 if port else shape.passes * weight_cycles)
            reads1 = shape.reads1 + (shape.passes * weight_cycles if port else 0)
            cycles = max(shape.compute, shape.writes, reads0, reads1) + _REFILL_SHARE * shape.refill
            score = max(cycles, flash_cycles) + _TRAFFIC_WEIGHT * (cycles + reads0 + reads1)
            if best is None or score < best_score:
                best, best_score, best_cycles = shape, score, cycles
        if best is None:
            return None
        return Choice(best_score, Block(best.height, best.width, best.depth, self.traversal), best_cycles, best.passes)

    def _cost_all(self, shram: Shram, heights: list[_Cut], widths: list[_Cut], depths: list[_Cut]) -> None:
        for rows in heights:
            for columns in widths:
                for layers in depths:
                    if not shram.fits(rows.side, columns.side, layers.side):
                        break
                    self._shapes.append(self._cost(rows, columns, layers))

    def _cost(self, rows: _Cut, columns: _Cut, layers: _Cut) -> _Shape:
        shape = _Shape.__new__(_Shape)
        shape.height, shape.width, shape.depth = rows.side, columns.side, layers.side
        shape.passes = rows.blocks * columns.blocks
        # Along each axis, all blocks but the last are alike.
        whole = self._row_of_blocks(rows.side, rows.side_units, columns)
        last = self._row_of_blocks(rows.last, rows.last_units, columns)
        shape.compute = ((rows.blocks - 1) * whole + last) * (
            (layers.blocks - 1) * layers.side_units + layers.last_units
        )
        drain = layers.last_units * min(
            self._multiplying(rows.last_units * columns.last_units), rows.last * columns.last * self._output_cycles
        )

        ifm, second, pixels = self._ifm, self._ifm2, rows.fetched * columns.fetched
        if self._mixes_channels:
            reads = ifm.cycles(pixels * layers.blocks, columns.side, ifm.depth)
        else:
            reads = ifm.cycles(pixels, columns.side, layers.side)
        shape.refill = reads / (shape.passes * layers.blocks * self._jobs) + drain + self._latency + _FIXED_OVERHEAD
        shape.reads0, shape.reads1 = 0 if ifm.port else reads, reads if ifm.port else 0
        if second is not None:  # each block reads a broadcast axis anew
            pixels = rows.blocks if second.height == 1 else second.height
            pixels *= columns.blocks if second.width == 1 else second.width
            reads = second.cycles(pixels * (layers.blocks if second.depth == 1 else 1), columns.side, layers.side)
            shape.reads0 += 0 if second.port else reads
            shape.reads1 += reads if second.port else 0
        shape.writes = self._ofm.cycles(self._ofm.height * self._ofm.width, columns.side, layers.side)
        return shape

    def _row_of_blocks(self, height: int, units: int, columns: _Cut) -> float:
        """For one micro-block of depth: the slower of the MACs and the output stage."""
        whole = max(self._multiplying(units * columns.side_units), height * columns.side * self._output_cycles)
        last = max(self._multiplying(units * columns.last_units), height * columns.last * self._output_cycles)
        return (columns.blocks - 1) * whole + last

    def _multiplying(self, positions: int) -> float:
        return max(positions * self._position_cycles, self._least_cycles)


def _plane_cuts(operation: Operation, axis: int, npu: Accelerator) -> list[_Cut]:
    size, unit, limit = operation.ofm.view.shape[axis], npu.micro_block[axis], MAX_BLOCK[axis]
    sides = set()
    for units in range(1, min(_ceil_div(size, unit), limit // unit) + 1):
        # Of the sides that give one number of blocks, the shortest evens them out. Powers of two fill SHRAM well.
        side = units * unit
        sides.add(_round_up(_ceil_div(size, _ceil_div(size, side)), unit))
        if side & (side - 1) == 0:
            sides.add(side)
    if operation.kind is Kind.CONV and is_single_row(operation, npu) and operation.ofm.view.shape[1] % 2 == 0:
        unit = 4 if axis else 1
    window, cuts = operation.window, [_Cut(size, each, unit) for each in sorted(sides)]
    for count, taps in _sub_kernel_taps(operation, axis):
        stride, extent = window.stride[axis], (taps - 1) * window.dilation[axis] + 1
        for cut in cuts:
            cut.fetched += count * ((size - cut.blocks) * stride + cut.blocks * extent)
    return cuts


def _depth_cuts(depth: int, unit: int) -> list[_Cut]:
    whole = _round_up(depth, unit)
    sides = [*range(BRICK, min(whole, MAX_BLOCK[2] + 1), BRICK), *[whole] * (whole <= MAX_BLOCK[2])]
    return [_Cut(depth, side, unit) for side in sides]


def _sub_kernel_taps(operation: Operation, axis: int) -> list[tuple[int, int]]:
    """Along one axis, how many sub-kernels have each number of taps."""
    span = SUB_KERNEL_SPAN // operation.window.dilation[axis]
    whole, rest = divmod(operation.window.taps[axis], span)
    return [(count, taps) for count, taps in ((whole, span), (1, rest)) if count and taps]


def _mac_cycles(operation: Operation, traversal: Traversal, npu: Accelerator) -> tuple[int, int]:
    """For one micro-block of depth: the cycles of each position in the plane, and the least that a block takes."""
    kind, channels, size = operation.kind, operation.ifm.view.shape[2], operation.ifm.view.dtype.itemsize
    if kind.is_elementwise:
        return 0, 0
    if kind is Kind.REDUCE_SUM:
        return _ceil_div(channels * size, 32) * 4, 0
    sub_kernels = [(a * b, y * x) for a, y in _sub_kernel_taps(operation, 0) for b, x in _sub_kernel_taps(operation, 1)]
    if operation.filters is None:
        return sum([count * max(4, taps) for count, taps in sub_kernels]) * (size if npu.macs > 32 else 1), 0
    if kind is Kind.DEPTHWISE:
        steps = sum([count * _ceil_div(taps, 4) for count, taps in sub_kernels])
    elif traversal is Traversal.DEPTH_FIRST:
        steps = sum([count * taps for count, taps in sub_kernels]) * _ceil_div(channels * size, 32)
    else:
        steps = sum([count * _ceil_div(taps * size, 4) for count, taps in sub_kernels]) * _ceil_div(channels, 8)
    # A step's weights serve every position, and take as long to decode as a micro-block's depth of them to compute.
    return steps * 4 * (size if kind is Kind.DEPTHWISE else 1), steps * 4 * npu.micro_block[2]


def _output_rate(operation: Operation, npu: Accelerator) -> float:
    rates: tuple[float, ...] = {Kind.MAX_POOL: _MAX_POOL, Kind.MUL: _MUL}.get(operation.kind, _PLAIN)
    if operation.kind.is_elementwise and operation.ifm.view.dtype.itemsize == 4:
        rates = _BINARY_32 if operation.ifm2 else _UNARY_32
    elif operation.kind == Kind.MUL and operation.ofm.view.dtype.itemsize == 4:
        rates = _WIDENING_MUL
    elif has_wide_accumulators(operation):
        rates = _MUL
    elif operation.kind in (Kind.ADD, Kind.SUB):
        rates = _ADD if operation.input_scaling == InputScaling.BOTH_16_BIT else _SCALED_ADD
    is_looked_up = operation.activation.table is not None or bool(operation.activation.function)
    return max(rates[npu.macs.bit_length() - 6], float(is_looked_up))


def _ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def _round_up(value: int, multiple: int) -> int:
    return _ceil_div(value, multiple) * multiple
