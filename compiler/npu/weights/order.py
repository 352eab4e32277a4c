"""The order in which the NPU reads a weight tensor, with the filler zeros that it expects."""

from enum import Enum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

INPUT_GROUP = 8  # input channels that are read together
SUB_KERNEL_SPAN = 8  # rows and columns of input that one sub-kernel may cover


class Traversal(Enum):
    DEPTH_FIRST = "depth-first"
    PART_KERNEL_FIRST = "part-kernel-first"
    DEPTHWISE = "depthwise"

    __hash__ = object.__hash__  # Enum's own runs as Python


class WeightOrder(NamedTuple):
    traversal: Traversal
    block_depth: int
    micro_block_depth: int
    ifm_bits: int
    dilation: tuple[int, int]  # y, x

    @property
    def tap_multiple(self) -> int:
        """Each sub-kernel is lengthened with filler taps to a multiple of this."""
        if self.traversal is Traversal.DEPTH_FIRST:
            return 1
        return 2 if self.traversal is Traversal.PART_KERNEL_FIRST and self.ifm_bits == 16 else 4

    @property
    def input_slice_depth(self) -> int:
        """Input channels read in one pass over the kernel."""
        return 32 if self.traversal is Traversal.DEPTH_FIRST and self.ifm_bits == 8 else 16

    def simplest_for(self, shape: tuple[int, ...]) -> "WeightOrder":
        """The one that stands for all block depths that give weights of shape [O, KH, KW, I] this order."""
        outputs, height, width, inputs = shape
        is_one_pass = len(_sub_kernels(height, width, self)) == 1 and self.padded_input_depth(inputs) <= (
            INPUT_GROUP if self.traversal is Traversal.PART_KERNEL_FIRST else self.input_slice_depth
        )
        return self._replace(block_depth=outputs if is_one_pass else min(self.block_depth, outputs))

    def padded_input_depth(self, depth: int) -> int:
        if self.traversal is Traversal.DEPTHWISE:
            return 1
        return _round_up(depth, self.input_slice_depth if self.traversal is Traversal.DEPTH_FIRST else INPUT_GROUP)


def stream_length(shape: tuple[int, ...], order: WeightOrder) -> int:
    """How many values, fillers included, `reorder` gives for weights of shape [O, KH, KW, I]."""
    outputs, height, width, inputs = shape
    taps = sum(
        _round_up((rows.stop - rows.start) * (columns.stop - columns.start), order.tap_multiple)
        for rows, columns in _sub_kernels(height, width, order)
    )
    return _round_up(outputs, order.micro_block_depth) * taps * order.padded_input_depth(inputs)


def reorder(weights: NDArray[np.int16], order: WeightOrder) -> NDArray[np.int16]:
    """Flattens weights of shape [O, KH, KW, I], where I is 1 for depthwise."""
    outputs, height, width, inputs = weights.shape
    if order.traversal is Traversal.DEPTHWISE and inputs != 1:
        raise ValueError(f"depthwise weights have one input channel, not {inputs}")
    if order.block_depth % order.micro_block_depth and order.block_depth < outputs:
        raise ValueError(f"a block depth of {order.block_depth} is no multiple of {order.micro_block_depth}")
    padded_outputs = _round_up(outputs, order.micro_block_depth)
    padded_inputs = order.padded_input_depth(inputs)

    sub_kernels = []
    for rows, columns in _sub_kernels(height, width, order):
        real = weights[:, rows, columns].reshape(outputs, -1, inputs)
        padded = np.zeros((padded_outputs, _round_up(real.shape[1], order.tap_multiple), padded_inputs), np.int16)
        padded[:outputs, : real.shape[1], :inputs] = real
        sub_kernels.append(padded)

    parts = []
    for channels, blocks in _equal_pieces(padded_outputs, _round_up(order.block_depth, order.micro_block_depth)):
        passes = [
            _join([_inner_order(taps[channels, :, depths], blocks, slices, order) for taps in sub_kernels], 2)
            for depths, slices in _equal_pieces(padded_inputs, order.input_slice_depth)
        ]
        parts.append(_join([values.reshape(blocks, -1) for values in passes], 1).ravel())
    return _join(parts, 0)


def _inner_order(taps: NDArray[np.int16], blocks: int, slices: int, order: WeightOrder) -> NDArray[np.int16]:
    """Turns [output, tap, input] into [output block, input slice, values in reading order]."""
    unit, tap_count = order.micro_block_depth, taps.shape[1]
    # An input group never comes apart, and NumPy moves it far faster as one element.
    groups = taps if order.traversal is Traversal.DEPTHWISE else taps.view(f"V{INPUT_GROUP * taps.itemsize}")
    split = groups.reshape(blocks, -1, unit, tap_count, slices, groups.shape[2] // slices)
    block, output_group, channel, tap, input_slice, input_group = range(6)
    if order.traversal is Traversal.PART_KERNEL_FIRST:
        moved = split.transpose(block, input_slice, input_group, output_group, tap, channel)
    else:
        moved = split.transpose(block, input_slice, output_group, tap, input_group, channel)
    return np.ascontiguousarray(moved).reshape(blocks, slices, -1).view(np.int16)


def _sub_kernels(height: int, width: int, order: WeightOrder) -> list[tuple[slice, slice]]:
    rows, columns = (SUB_KERNEL_SPAN // dilation for dilation in order.dilation)
    return [
        (slice(y, min(y + rows, height)), slice(x, min(x + columns, width)))
        for y in range(0, height, rows)
        for x in range(0, width, columns)
    ]


def _equal_pieces(total: int, size: int) -> list[tuple[slice, int]]:
    """The span and count of the whole pieces, then of the short last one."""
    count, rest = divmod(total, size)
    pieces = [(slice(0, total - rest), count), (slice(total - rest, total), 1 if rest else 0)]
    return [piece for piece in pieces if piece[1]]


def _join(arrays: list[NDArray[np.int16]], axis: int) -> NDArray[np.int16]:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
