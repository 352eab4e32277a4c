"""Weight and scale streams back to numbers."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from compiler.records import record
from compiler.sim.weight_slices import SliceReader, WeightStreamError

__all__ = ["WeightCache", "WeightOrder", "WeightStreamError", "decode_scales", "decode_weight_stream", "unorder"]

SCALE_RECORD_BYTES = 10
SUB_KERNEL = 8  # rows and columns, in dilated extent
_SCALE_RECORD = np.dtype([("bias_low", "<u4"), ("bias_high", "i1"), ("multiplier", "<u4"), ("shift", "u1")])


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


@record
class WeightOrder:
    """All that decides where each weight lies in the stream."""

    shape: tuple[int, int, int, int]  # output channels, tap rows, tap columns, input channels (1 for depthwise)
    block_depth: int
    micro_depth: int
    depthwise: bool = False
    part_kernel_first: bool = False
    input_bytes: int = 1
    dilation: tuple[int, int] = (1, 1)

    @property
    def slice_depth(self) -> int:
        return 16 if self.part_kernel_first or self.input_bytes > 1 else 32

    @property
    def tap_multiple(self) -> int:
        return 4 if self.depthwise else max(1, 4 // self.input_bytes) if self.part_kernel_first else 1

    @property
    def stored_inputs(self) -> int:
        return 1 if self.depthwise else round_up(self.shape[3], 8 if self.part_kernel_first else self.slice_depth)

    def sub_kernels(self) -> Iterator[tuple[int, int, int, int]]:
        """First tap row and column of each, and its rows and columns of taps."""
        _, height, width, _ = self.shape
        step_y, step_x = (SUB_KERNEL // dilation for dilation in self.dilation)
        for y in range(0, height, step_y):
            for x in range(0, width, step_x):
                yield y, x, min(step_y, height - y), min(step_x, width - x)

    @property
    def count(self) -> int:
        """How many values the stream holds, filler included."""
        blocks, rest = divmod(self.shape[0], self.block_depth)
        outputs = blocks * round_up(self.block_depth, self.micro_depth) + round_up(rest, self.micro_depth)
        taps = sum(round_up(rows * columns, self.tap_multiple) for _, _, rows, columns in self.sub_kernels())
        return outputs * taps * self.stored_inputs


def decode_weight_stream(data: bytes) -> NDArray[np.int16]:
    """The values in stream order. Raises WeightStreamError where the stream breaks a rule."""
    if len(data) % 16:
        raise WeightStreamError(f"its {len(data)} bytes are no multiple of 16")
    values = np.zeros(4 * len(data), np.int16)
    count = SliceReader(bytes(data)).read_into(values.data)
    if count > len(values):
        values = np.zeros(count, np.int16)
        SliceReader(bytes(data)).read_into(values.data)
    return values[:count]


def unorder(values: NDArray[np.int16], order: WeightOrder) -> NDArray[np.int16]:
    """Values in stream order to weights indexed by output channel, tap row, tap column and input channel."""
    if len(values) != order.count:
        raise WeightStreamError(f"it holds {len(values):,} weights and the operation takes {order.count:,}")
    outputs, height, width, inputs = order.shape
    weights = np.zeros((outputs, height, width, order.stored_inputs), np.int16)
    sub_kernels, micro, at = list(order.sub_kernels()), order.micro_depth, 0
    for first_output in range(0, outputs, order.block_depth):
        block = weights[first_output : first_output + order.block_depth]
        groups = -(-len(block) // micro)
        for first_input in range(0, order.stored_inputs, order.slice_depth):
            depth = min(order.slice_depth, order.stored_inputs - first_input)
            for y, x, rows, columns in sub_kernels:
                taps = round_up(rows * columns, order.tap_multiple)
                part = values[at : at + groups * micro * taps * depth]
                at += len(part)
                if order.depthwise:
                    by_channel = part.reshape(groups, taps, micro).transpose(0, 2, 1)
                elif order.part_kernel_first:
                    by_channel = part.reshape(depth // 8, groups, taps, micro, 8).transpose(1, 3, 2, 0, 4)
                else:
                    by_channel = part.reshape(groups, taps, depth // 8, micro, 8).transpose(0, 3, 1, 2, 4)
                real = by_channel.reshape(groups * micro, taps, depth)[: len(block), : rows * columns]
                target = block[:, y : y + rows, x : x + columns, first_input : first_input + depth]
                target[...] = real.reshape(target.shape)
    weights = np.ascontiguousarray(weights[..., :inputs])
    if np.count_nonzero(weights) != np.count_nonzero(values):
        raise WeightStreamError("a filler position holds a weight other than 0")
    return weights


@record
class Weights:
    values: NDArray[np.int16]
    largest_sum: int  # of magnitudes, over one output channel


class WeightCache:
    """Decodes each distinct stream once, however often it is copied, checked and run."""

    def __init__(self) -> None:
        self._decoded: dict[tuple[bytes, WeightOrder], Weights] = {}

    def decode(self, data: bytes, order: WeightOrder) -> Weights:
        if (weights := self._decoded.get((data, order))) is None:
            values = unorder(decode_weight_stream(data), order)
            weights = self._decoded[data, order] = Weights(values, int(np.abs(values).sum((1, 2, 3)).max()))
        return weights


def decode_scales(data: bytes, channels: int) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Bias, multiplier and shift of each channel."""
    if len(data) < channels * SCALE_RECORD_BYTES:
        raise WeightStreamError(f"its {len(data)} bytes are too few for {channels} records of {SCALE_RECORD_BYTES}")
    records = np.frombuffer(data, _SCALE_RECORD, channels)
    if records["shift"].max() > 63:
        raise WeightStreamError("a record's shift is above 63")
    bias = (records["bias_high"].astype(np.int64) << 32) + records["bias_low"]
    return bias, records["multiplier"].astype(np.int64), records["shift"].astype(np.int64)
