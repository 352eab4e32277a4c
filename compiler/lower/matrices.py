"""Products of matrices, for FULLY_CONNECTED and BATCH_MATMUL. Both operands have the summed axis last."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.typing import NDArray

from compiler.integers import ceil_div
from compiler.ir.operations import MAX_EXTENT, Activation, Filters, Kind, Node, Operand, Operation, Window
from compiler.ir.tensor import INT16, limits
from compiler.ir.view import View, merge_axes
from compiler.ir.volumes import near_square
from compiler.lower.pointwise import copy, operation
from compiler.lower.site import Site
from compiler.lower.sliding import slide
from compiler.npu.isa import Rounding
from compiler.records import record

_LANES = 8  # output channels that a CONV gives at the price of one
_PRODUCTS = 1 << 15  # held at a time, unless that takes too many operations
_FEW_OPERATIONS = 2000
_FULL_SUM = 64  # products that one pixel of a summing CONV should hold at least


@record
class OutputStage:
    """From sums to stored values. The arrays have an entry for each column of the result."""

    biases: NDArray[np.int64]
    multipliers: NDArray[np.int64]
    shifts: NDArray[np.int64]
    rounding: Rounding
    activation: Activation

    @property
    def is_uniform(self) -> bool:
        return all(np.ptp(each) == 0 for each in (self.biases, self.multipliers, self.shifts))

    def filters(self, weights: NDArray[np.int16], first: int = 0, extra_bias: int = 0) -> Filters:
        part = slice(first, first + len(weights))
        return Filters(weights, self.biases[part] + extra_bias, self.multipliers[part], self.shifts[part])

    def conv(self, site: Site, ifm: Operand, ofm: Operand, filters: Filters) -> Operation:
        fields = {"window": Window((1, filters.weights.shape[2])), "rounding": self.rounding}
        return operation(site, Kind.CONV, ifm, ofm, filters=filters, activation=self.activation, **fields)


def with_dense_rows(site: Site, matrix: View, nodes: list[Node]) -> View:
    """The view itself if its last axis can be the NPU's depth. Otherwise a copy, whose making is added to `nodes`."""
    if matrix.shape[-1] == 1 or matrix.strides[-1] == 1:
        return matrix
    if (values := matrix.tensor.values) is not None:
        return View.of(site.constant("transposed", values.ravel()[matrix.indices()]))
    dense = View.of(site.temporary("transposed", matrix.shape, matrix.dtype))
    nodes.append(copy(site, matrix, dense))
    return dense


def batch_axes(*matrices: View) -> list[View]:
    """Stacks of matrices, broadcast to the last one's batch, with as few batch axes as can be, but at least one."""
    batch = matrices[-1].shape[:-2]
    stacks = [each.broadcast((*batch, *each.shape[-2:])) for each in matrices]
    merged = merge_axes([View(each.tensor, batch, each.strides[:-2]) for each in stacks])
    return [
        View(
            own.tensor,
            (*(outer.shape or (1,)), *own.shape[-2:]),
            (*(outer.strides or (0,)), *own.strides[-2:]),
            own.offset,
        )
        for outer, own in zip(merged, stacks, strict=True)
    ]


def by_constant(
    site: Site, rows: Operand, weights: NDArray[np.int16], result: Operand, stage: OutputStage
) -> Iterator[Node]:
    """A 1×1 CONV whose pixels are the rows, which may lie along one axis or two."""
    (outputs, inputs), source, target = weights.shape, rows.view, result.view
    if inputs > MAX_EXTENT:
        yield from _by_long_constant(site, rows, weights, result, stage)
        return
    plane = near_square(target.elements // outputs)
    if (squared := source.reshape((*plane, inputs))) and (squared_target := target.reshape((*plane, outputs))):
        source, target = squared, squared_target
    source, target = (view.broadcast((1, *view.shape)[-3:]) for view in (source, target))
    ifm, ofm = Operand(source, rows.zero_point), Operand(target, result.zero_point)
    yield from slide(site, stage.conv(site, ifm, ofm, stage.filters(weights[:, None, None, :])))


def _by_long_constant(
    site: Site, rows: Operand, weights: NDArray[np.int16], result: Operand, stage: OutputStage
) -> Iterator[Node]:
    """A row too long for the depth register becomes several taps. They overlap if it does not divide, and the
    weights are then zero wherever an input comes twice."""
    outputs, inputs = weights.shape
    taps = ceil_div(inputs, MAX_EXTENT // 2)
    step = inputs // taps
    depth = inputs - (taps - 1) * step
    kernel = np.zeros((outputs, 1, taps, depth), np.int16)
    kernel[:, 0, :-1, :step] = weights[:, : inputs - depth].reshape(outputs, taps - 1, step)
    kernel[:, 0, -1] = weights[:, inputs - depth :]
    filters = stage.filters(kernel)
    for index in np.ndindex(rows.view.shape[:-2]):
        source, target = rows.view.at(*index), result.view.at(*index)
        ifm = View(source.tensor, (source.shape[0], taps, depth), (source.strides[0], step, 1), source.offset)
        ofm = View(target.tensor, (target.shape[0], 1, outputs), (target.strides[0], 0, 1), target.offset)
        yield from slide(
            site, stage.conv(site, Operand(ifm, rows.zero_point), Operand(ofm, result.zero_point), filters)
        )


def by_variable(site: Site, left: Operand, right: Operand, result: Operand, stage: OutputStage) -> Iterator[Node]:
    """The MAC array takes only encoded weights, so the output stage forms every product of two 8-bit matrices, a
    tile of the result at a time, and a CONV of ones then sums and rescales them.

    Products are stored in 16 bits, which halves the traffic and lets a CONV read them. Whatever the zero points, they
    span at most 255², so an offset brings them within int16, and the bias takes it out again.
    """
    a, b, c = batch_axes(left.view, right.view, result.view)
    (batch, rows, depth), columns = a.shape[-3:], b.shape[-2]
    ends = ([end - each.zero_point for end in limits(each.view.dtype)] for each in (left, right))
    corners = [x * y for x, y in product(*ends)]
    lowest, highest = limits(INT16)
    offset = max(lowest - min(corners), 0) + min(highest - max(corners), 0)
    tile = _tile((batch if a.strides[-3] and b.strides[-3] else 1, rows, columns), depth, c.elements)
    sums = _Sums(site, stage, result.zero_point, offset, depth)
    for outer in np.ndindex(c.shape[:-3]):
        for start in product(*(range(0, size, side) for size, side in zip(c.shape[-3:], tile, strict=True))):
            count, height, width = (
                min(side, size - at) for side, size, at in zip(tile, c.shape[-3:], start, strict=True)
            )
            products = View.of(site.temporary("products", (count, height, width, depth), INT16))
            factors = (
                Operand(a.at(*outer).box((start[0], start[1], 0), (count, height, depth)), left.zero_point),
                Operand(b.at(*outer).box((start[0], start[2], 0), (count, width, depth)), right.zero_point),
            )
            yield from _multiply(site, *factors, Operand(products, offset))
            yield from sums.of(products, c.at(*outer).box(start, (count, height, width)), start[2])


def _tile(shape: tuple[int, int, int], depth: int, results: int) -> tuple[int, int, int]:
    """Matrices, rows and columns. The products of a tile take an operation for each row or each column, so it is as
    tall as it can be. Long sums are bound by reading their products, and lose nothing by filling few lanes."""
    batch, rows, columns = shape
    room = max(_PRODUCTS // depth, 2 * _LANES * results // _FEW_OPERATIONS, 1)
    lanes = min(columns, _LANES, room, ceil_div(_FULL_SUM, depth))
    height = ceil_div(rows, ceil_div(rows, min(room // lanes, MAX_EXTENT)))
    count = ceil_div(batch, ceil_div(batch, min(room // (lanes * height), MAX_EXTENT)))
    width = min(room // (count * height), MAX_EXTENT)
    return count, height, min(columns, width // _LANES * _LANES or width)


def _multiply(site: Site, left: Operand, right: Operand, products: Operand) -> Iterator[Operation]:
    """Only the second operand can repeat, so it is one line of the matrix that has fewer."""
    target = products.view
    if left.view.shape[1] < right.view.shape[1]:
        left, right, target = right, left, target.permute((0, 2, 1, 3))
    for line in range(right.view.shape[1]):
        repeated = Operand(right.view.slice(1, line, 1), right.zero_point)
        ofm = Operand(target.permute((2, 0, 1, 3)).at(line), products.zero_point)
        yield operation(site, Kind.MUL, left, ofm, ifm2=repeated)


class _Sums:
    """Sums tiles of products. Tiles share their filters where they can, so that each is stored once."""

    def __init__(self, site: Site, stage: OutputStage, zero_point: int, offset: int, depth: int) -> None:
        self._site, self._stage, self._zero_point, self._offset, self._depth = site, stage, zero_point, offset, depth
        self._is_uniform = stage.is_uniform
        self._filters: dict[tuple[int, int], Filters] = {}

    def of(self, products: View, target: View, first_column: int) -> Iterator[Operation]:
        """Eight columns go side by side, each with a filter of ones over its own products."""
        count, height, width, depth = products.shape
        lanes = min(_LANES, MAX_EXTENT // depth)
        if self._is_uniform and count * height < _LANES and (column := target.reshape((count * height, width, 1))):
            # Too few pixels to hide the decoding of weights, so the columns become pixels too.
            yield self._conv(View.of(products.tensor, (count * height, width, depth)), column, 0)
            return
        for first in range(0, width, lanes):
            taken = min(lanes, width - first)
            source = View.of(products.tensor, (count, height, width * depth)).slice(2, first * depth, taken * depth)
            yield self._conv(source, target.slice(2, first, taken), 0 if self._is_uniform else first_column + first)

    def _conv(self, source: View, target: View, first_column: int) -> Operation:
        if (key := (first_column, target.shape[2])) not in self._filters:
            ones = np.eye(target.shape[2], dtype=np.int16).repeat(self._depth, axis=1)[:, None, None, :]
            self._filters[key] = self._stage.filters(ones, first_column, -self._offset * self._depth)
        return self._stage.conv(self._site, Operand(source), Operand(target, self._zero_point), self._filters[key])
