"""Quantised CONV_2D and DEPTHWISE_CONV_2D with constant weights, mostly as matrix products."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from compiler.reference.fixed_point import centred, sums_in_64_bits, weighted_rescale
from compiler.reference.node import Array, Maker, Node, scale_of, type_range, zero_point_of
from compiler.reference.sliding import Axis, ChannelSums, axes_of, covered, windows_in
from compiler.reference.sums import OutputStage, exact_float, largest_sum, require_per_channel
from compiler.tflite.model import NUMPY_TYPES

_BAND_ELEMENTS = 1 << 15  # of the output at a time, to stay in the processor's cache
_BAND_WINDOW_ELEMENTS = 1 << 18
_LEAST_PRODUCT_ROWS = 256  # each product lays the weights out anew
_TYPES = {
    ("INT8", "INT8", "INT32"),
    ("INT8", "INT8", None),
    ("UINT8", "UINT8", "INT32"),
    ("INT16", "INT8", "INT32"),
    ("INT16", "INT8", "INT64"),
}


class Convolution:
    """For any types and groups. The weights must take the input's channels to the output's."""

    def __init__(self, node: Node, axes: tuple[Axis, Axis]) -> None:
        x, weights, bias, self._output = node.input(0), node.input(1), node.optional(2), node.output
        self._axes, self._zero_point = axes, zero_point_of(x)
        self._is_vast = any(axis.is_vast for axis in axes)
        _, height, width, depth = node.output.shape
        filters = centred(weights.values(), weights, np.float32)
        if is_depthwise := node.operator.type == "DEPTHWISE_CONV_2D":
            filters = filters.swapaxes(0, 3)
        self._groups = x.shape[3] // filters.shape[3]
        filters = filters.reshape(depth, -1)
        reach = largest_sum(x, weights, filters)
        window_elements = 1 if is_depthwise else filters.shape[1] * self._groups
        pixels = max(_BAND_ELEMENTS // depth, 0 if is_depthwise else _LEAST_PRODUCT_ROWS)
        self._band_rows = max(1, min(pixels, _BAND_WINDOW_ELEMENTS // window_elements) // width)
        self._by_channel = None
        fits_int16 = max(self._zero_point - type_range(x)[0], type_range(x)[1] - self._zero_point + 1) <= 2**15
        fits_int16 &= max(abs(self._zero_point), abs(zero_point_of(weights))) < 2**14
        if is_depthwise and weights.shape[0] == 1 and fits_int16 and reach < 2**31 and not self._is_vast:
            self._by_channel = ChannelSums(axes, filters.T, min(height, self._band_rows))
        by_group = filters.astype(exact_float(reach), copy=False).reshape(self._groups, depth // self._groups, -1)
        self._matrices = by_group.swapaxes(1, 2)
        rescale = weighted_rescale(x, weights, scale_of(node.output), is_dense=False, wide=sums_in_64_bits(node))
        require_per_channel(rescale, bias, depth)
        self._finish = OutputStage.of(node, rescale, reach, bias.values() if bias else 0)

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        output = np.empty(self._output.shape, NUMPY_TYPES[self._output.type])
        for batch in range(len(output)):
            for top in range(0, output.shape[1], self._band_rows):
                rows = output[batch, top : top + self._band_rows]
                rows.ravel()[:] = self._finish(self._sums(inputs[0][batch], top, len(rows)))
        return [output]

    def _sums(self, image: Array, top: int, rows: int) -> Array:
        """Flat."""
        groups, terms, outputs = self._matrices.shape
        if self._by_channel:
            inputs = self._covered(image, top, rows, np.int16)
            return self._by_channel(inputs if outputs == 1 else inputs.repeat(outputs, axis=2), rows)
        if self._is_vast:
            windows = self._gathered(image, top, rows)
        else:
            windows = windows_in(self._covered(image, top, rows, self._matrices.dtype.type), self._axes, rows)
        if groups == 1:
            sums: Array = windows.reshape(-1, terms).dot(self._matrices[0])
        else:
            by_group = np.moveaxis(windows.reshape(*windows.shape[:4], groups, -1), 4, 0).reshape(groups, -1, terms)
            sums = (by_group @ self._matrices).swapaxes(0, 1)
        return sums.ravel()

    def _covered(self, image: Array, top: int, rows: int, dtype: type[np.number[Any]]) -> Array:
        inputs = covered(image, self._axes, top, rows, dtype, self._zero_point)
        if self._zero_point:
            inputs -= self._zero_point
        return inputs

    def _gathered(self, image: Array, top: int, rows: int) -> Array:
        """The windows, from within a border of one that stands for all padding, however wide."""
        down, across = self._axes
        bordered = np.pad(image.astype(self._matrices.dtype) - self._zero_point, [(1, 1), (1, 1), (0, 0)])
        ys = (down.positions(top, rows) + 1).clip(0, down.size + 1)
        xs = (across.positions(0, across.outputs) + 1).clip(0, across.size + 1)
        windows: Array = bordered[ys[:, None, :, None], xs[:, None]]
        return windows


def shortcut(node: Node) -> Maker | None:
    axes = axes_of(node, node.input(1).shape[1:3]) if is_ordinary(node) else None
    return partial(Convolution, node, axes) if axes and not any(axis.is_vast for axis in axes) else None


def is_ordinary(node: Node) -> bool:
    x, weights, bias, output = node.optional(0), node.optional(1), node.optional(2), node.output
    if not (x and weights and x.quantisation and weights.quantisation and output.quantisation):
        return False
    if (x.type, weights.type, bias and bias.type) not in _TYPES or output.type != x.type:
        return False
    if any(len(tensor.shape) != 4 or 0 in tensor.shape for tensor in (x, weights, output)):
        return False
    depth, scales = output.shape[3], weights.quantisation.scales
    if node.operator.type == "DEPTHWISE_CONV_2D":
        fits, channel_axis = weights.shape[::3] == (1, depth) and depth % x.shape[3] == 0, 3
    else:
        groups, rest = divmod(x.shape[3], weights.shape[3])
        fits, channel_axis = weights.shape[0] == depth and not rest and groups > 0 and depth % groups == 0, 0
        fits = fits and (groups == 1 or (node.operator.type == "CONV_2D" and x.type != "UINT8"))
    is_per_channel = x.type != "UINT8" and (len(scales), weights.quantisation.axis) == (depth, channel_axis)
    symmetric = {"UINT8": (bias,), "INT8": (weights, bias), "INT16": (x, weights, bias, output)}[x.type]
    return (
        fits
        and (x.shape[0], bias.elements if bias else depth) == (output.shape[0], depth)
        and all(tensor.is_dense_constant and not tensor.is_variable for tensor in (weights, bias) if tensor)
        and (len(scales) == 1 or is_per_channel)
        and all(0 < scale < np.inf for scale in (*scales, *x.quantisation.scales, *output.quantisation.scales))
        and not any(any(tensor.quantisation.zero_points) for tensor in symmetric if tensor and tensor.quantisation)
    )
