"""Quantised CONV_2D and DEPTHWISE_CONV_2D as matrix products: the reference kernels' numbers, only sooner.

Only the ordinary forms are taken. Any other, and any that is malformed, is left to LiteRT.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from compiler.reference.dense import with_zero_bias
from compiler.reference.fixed_point import centred, sums_in_64_bits, weighted_rescale
from compiler.reference.litert import LiteRtKernel
from compiler.reference.node import Array, Kernel, Node, scale_of, zero_point_of
from compiler.reference.sums import OutputStage, exact_float
from compiler.tflite.schema import PADDING_NAMES

_BAND_ELEMENTS = 1 << 15  # of the output at a time, to stay in the processor's cache
_BAND_WINDOW_ELEMENTS = 1 << 20
_MAX_EXTRA_PADDING = 64
_TYPES = {
    ("INT8", "INT8", "INT32"),
    ("UINT8", "UINT8", "INT32"),
    ("INT16", "INT8", "INT32"),
    ("INT16", "INT8", "INT64"),
}


def convolution(node: Node) -> Kernel | None:
    margins = _margins(node) if _is_ordinary(node) else None
    if margins is None:
        return with_zero_bias(node)
    prepared = cache(partial(_Convolution, node, margins))  # not yet: lowering asks only whether there is a kernel
    return lambda inputs: prepared()(inputs)


class _Convolution:
    def __init__(self, node: Node, margins: list[tuple[int, int]]) -> None:
        x, weights = node.input(0), node.input(1)
        self._node, self._margins, self._steps = node, margins, _steps(node)
        self._is_depthwise = node.operator.type == "DEPTHWISE_CONV_2D"
        _, _, width, depth = node.output.shape
        filters = centred(weights.values(), weights, np.float32)
        filters = filters.reshape(-1, depth) if self._is_depthwise else filters.reshape(depth, -1).T
        self._float, reach = exact_float(x, filters)
        self._filters = filters.astype(self._float, copy=False)
        if self._is_depthwise:  # over a whole row, as NumPy is slow along short axes
            self._filters = np.tile(self._filters, width).reshape(*weights.shape[1:3], -1)
        window_elements = len(filters) if self._is_depthwise else len(filters) * width
        self._band_rows = max(1, min(_BAND_ELEMENTS // (width * depth), _BAND_WINDOW_ELEMENTS // window_elements))
        rescale = weighted_rescale(x, weights, scale_of(node.output), is_dense=False, wide=sums_in_64_bits(node))
        self._finish = OutputStage(node, rescale, node.input(2).values(), reach, repeats=width)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        _, height, width, depth = self._node.output.shape
        if inputs[0].shape != self._node.input(0).shape:  # a loop has changed it
            return LiteRtKernel(self._node)(inputs)
        output = np.empty((len(inputs[0]), height, width * depth), inputs[0].dtype)
        for image, result in zip(inputs[0], output, strict=True):
            for top in range(0, height, self._band_rows):
                rows = result[top : top + self._band_rows]
                rows[...] = self._finish(self._sums(self._windows(image, top, len(rows))))
        return [output.reshape(self._node.output.shape)]

    def _windows(self, image: Array, top: int, rows: int) -> Array:
        """Indexed by output row and column, tap row and column, and channel."""
        (above, _), (left, right) = self._margins
        (stride_y, dilation_y), (stride_x, dilation_x) = self._steps
        _, taps_y, taps_x, depth = self._node.input(1).shape
        first, count = top * stride_y - above, (rows - 1) * stride_y + (taps_y - 1) * dilation_y + 1
        real = image[max(first, 0) : max(first + count, 0)]
        real = real if real.shape[2] == depth else real.repeat(depth // real.shape[2], axis=2)
        shape = count, left + real.shape[1] + right, depth
        padded = np.empty(shape, self._float)
        zero_point = zero_point_of(self._node.input(0))
        if shape != real.shape:
            padded.fill(zero_point)
        padded[max(-first, 0) :][: len(real), left : left + real.shape[1]] = real
        padded -= zero_point
        y, x, c = padded.strides
        strides = y * stride_y, x * stride_x, y * dilation_y, x * dilation_x, c
        return np.ndarray(
            (rows, self._node.output.shape[2], taps_y, taps_x, depth), self._float, padded.data, 0, strides
        )

    def _sums(self, windows: Array) -> Array:
        """A row of them for each output row."""
        rows = len(windows)
        if self._is_depthwise:
            by_tap = windows.transpose(0, 2, 3, 1, 4).reshape(rows, *self._filters.shape)
            sums: Array = np.einsum("yijk,ijk->yk", by_tap, self._filters)
            return sums
        sums = windows.reshape(-1, len(self._filters)) @ self._filters
        return sums.reshape(rows, -1)


def _steps(node: Node) -> list[tuple[int, int]]:
    """The stride and the dilation, down and across."""
    return [(node.option(f"stride{axis}"), node.option(f"dilation{axis}Factor", 1)) for axis in "HW"]


def _is_ordinary(node: Node) -> bool:
    x, weights, bias, output = node.optional(0), node.optional(1), node.optional(2), node.output
    if not (x and weights and bias and x.quantisation and weights.quantisation and output.quantisation):
        return False
    if (x.type, weights.type, bias.type) not in _TYPES or output.type != x.type:
        return False
    if any(len(tensor.shape) != 4 or 0 in tensor.shape for tensor in (x, weights, output)):
        return False
    depth, scales = output.shape[3], weights.quantisation.scales
    if node.operator.type == "DEPTHWISE_CONV_2D":
        fits, channel_axis = weights.shape[::3] == (1, depth) and depth % x.shape[3] == 0, 3
    else:
        fits, channel_axis = weights.shape[::3] == (depth, x.shape[3]), 0
    is_per_channel = x.type != "UINT8" and (len(scales), weights.quantisation.axis) == (depth, channel_axis)
    symmetric = {"UINT8": (bias,), "INT8": (weights, bias), "INT16": (x, weights, bias, output)}[x.type]
    return (
        fits
        and (x.shape[0], bias.elements) == (output.shape[0], depth)
        and all(tensor.is_dense_constant and not tensor.is_variable for tensor in (weights, bias))
        and (len(scales) == 1 or is_per_channel)
        and all(0 < scale < np.inf for scale in (*scales, *x.quantisation.scales, *output.quantisation.scales))
        and not any(any(tensor.quantisation.zero_points) for tensor in symmetric if tensor.quantisation)
    )


def _margins(node: Node) -> list[tuple[int, int]] | None:
    """The padding before and after, down and across. None if the output's shape does not follow from the options, or if
    the padding would dwarf the input."""
    margins, padding = [], PADDING_NAMES.get(node.option("padding"))
    for axis, (stride, dilation) in enumerate(_steps(node), 1):
        size, extent = node.input(0).shape[axis], (node.input(1).shape[axis] - 1) * dilation + 1
        if min(stride, dilation) < 1 or padding is None:
            return None
        outputs = -(-size // stride) if padding == "SAME" else (size - extent) // stride + 1
        if outputs != node.output.shape[axis]:
            return None
        total = max((outputs - 1) * stride + extent - size, 0)
        if total > size + _MAX_EXTRA_PADDING:
            return None
        margins.append((total // 2, total - total // 2))
    return margins
