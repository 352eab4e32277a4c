"""From a view and a format to addresses."""

from dataclasses import replace

from compiler.integers import ceil_div
from compiler.ir.buffer import BRICK, Bricks
from compiler.ir.tensor import DType
from compiler.ir.view import View
from compiler.npu.isa import Layout
from compiler.records import record

Triple = tuple[int, int, int]


def is_addressable(view: View, written: bool) -> bool:
    """Whether the NPU can walk a view of an NHWC tensor. Zero strides and negative input strides are left alone: no
    stream that runs on silicon is known to use them."""
    if len(view.shape) != 3:
        return False
    (height, width, depth), (y, x, channel) = view.shape, view.strides
    if written:
        y, x = abs(y), abs(x)
    return (height <= 1 or y > 0) and (width <= 1 or x > 0) and (depth <= 1 or channel == 1)


def fits_bricks(view: View, bricks: Bricks, written: bool) -> bool:
    """Whether the NPU can still walk an addressable view once its tensor is stored in bricks."""
    height, width, depth = view.shape
    row = bricks.width * bricks.depth
    x, channel = divmod(view.offset % row, bricks.depth)
    if view.tensor.elements % row or channel % BRICK or channel + depth > bricks.depth:
        return False
    if written and depth % BRICK and channel + depth != bricks.depth:
        return False  # a write spoils the rest of its last brick
    if width > 1 and (view.strides[1] != bricks.depth or x + width > bricks.width):
        return False
    return height == 1 or (view.strides[0] > 0 and view.strides[0] % row == 0)


def stored_bytes(elements: int, dtype: DType, bricks: Bricks | None) -> int:
    if bricks is None:
        return elements * dtype.itemsize
    return elements // bricks.depth * (bricks.depth + -bricks.depth % BRICK) * dtype.itemsize


@record
class RowWalk:
    """Row y of an operand lies within the `span` elements from `first + y * step`. If its rows do not go forward,
    the step is 0 and the span covers them all."""

    first: int
    step: int
    span: int

    @classmethod
    def of(cls, view: View) -> "RowWalk":
        step, first, span = max(view.strides[0], 0), view.offset, 1
        for axis in range(step > 0, len(view.shape)):
            reach = (view.shape[axis] - 1) * view.strides[axis]
            first, span = first + reach * (reach < 0), span + abs(reach)
        return cls(first, step, span)


@record
class FeatureMap:
    """An operand as the NPU's registers describe it. Addresses and strides are in bytes."""

    region: int
    base: int
    shape: Triple
    dtype: DType
    layout: Layout
    stride_y: int
    stride_x: int
    stride_c: int  # from brick to brick, or from channel to channel
    wrap: tuple[int, int] | None = None  # in a rolling buffer: the first row of the second tile, and its address

    @classmethod
    def in_ring(cls, view: View, bricks: Bricks | None, region: int, address: int, ring: int) -> "FeatureMap":
        """As `locate`, where the tensor rolls through a buffer of `ring` elements."""
        walk = RowWalk.of(view)
        offset = view.offset - walk.first // ring * ring
        place = cls.locate(view, bricks, region, address, offset)
        rows = ceil_div(ring - walk.first % ring, walk.step) if walk.step else view.shape[0]
        if rows >= view.shape[0]:
            return place
        wrapped = cls.locate(view, bricks, region, address, offset + rows * walk.step - ring)
        return replace(place, wrap=(rows, wrapped.base))

    @classmethod
    def locate(
        cls, view: View, bricks: Bricks | None, region: int, address: int, offset: int | None = None
    ) -> "FeatureMap":
        """Where a view lies if its tensor starts at `address`. An axis of length 1 gets its dense stride."""
        height, width, depth = view.shape
        shape, dtype, offset = (height, width, depth), view.tensor.dtype, view.offset if offset is None else offset
        size = dtype.itemsize
        if bricks is None:
            step_x = view.strides[1] or depth
            step_y = view.strides[0] or width * abs(step_x)
            base = address + offset * size
            return cls(region, base, shape, dtype, Layout.NHWC, step_y * size, step_x * size, size)
        row = bricks.width * bricks.depth
        y, (x, channel) = offset // row, divmod(offset % row, bricks.depth)
        stride_x = BRICK * size
        stride_c = bricks.width * stride_x
        row_bytes = ceil_div(bricks.depth, BRICK) * stride_c
        base = address + y * row_bytes + channel // BRICK * stride_c + x * stride_x
        stride_y = (view.strides[0] // row or 1) * row_bytes
        return cls(region, base, shape, dtype, Layout.NHCWB16, stride_y, stride_x, stride_c)

    def address(self, y: int, x: int, channel: int) -> int:
        brick, lane = divmod(channel, BRICK) if self.layout == Layout.NHCWB16 else (0, channel)
        row = self.base + y * self.stride_y
        if self.wrap and y >= self.wrap[0]:
            row = self.wrap[1] + (y - self.wrap[0]) * self.stride_y
        return row + x * self.stride_x + brick * self.stride_c + lane * self.dtype.itemsize
