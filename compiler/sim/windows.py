"""Convolution and pooling, as far as the output stage.

They work in floats, which add integers exactly while no partial sum outgrows the mantissa, and are far quicker.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import PoolMode, Upscale
from compiler.sim.operations import Kernel
from compiler.sim.taps import LEAST, MAXIMUM, SUM, WEIGHTED_SUM, Taps
from compiler.sim.weight_decoder import Weights

_FLOAT32_EXACT = 1 << 24
_RUN_ELEMENTS = 256


def upscaled(kernel: Kernel, ifm: NDArray[Any]) -> NDArray[Any]:
    if kernel.window.upscale == Upscale.NEAREST:
        doubled = ifm.repeat(2, 0).repeat(2, 1)
    else:
        doubled = np.full((2 * ifm.shape[0], 2 * ifm.shape[1], ifm.shape[2]), kernel.ifm.zero_point, np.int32)
        doubled[::2, ::2] = ifm
    rows, columns = (kernel.window.real_extent(axis, kernel.ofm.shape[axis]) for axis in (0, 1))
    return doubled[:rows, :columns]


class Windowed:
    def __init__(self, kernel: Kernel, reach: int, padding: float = 0) -> None:
        self.reach, self.output_scale = reach, kernel.ofm_scale or (1, 0)  # no sum is larger in size than the reach
        self._kernel, self._padding, self._is_padded = kernel, padding, kernel.window.is_padded
        self._dtype: type[np.floating[Any]] = np.float32 if reach <= _FLOAT32_EXACT else np.float64
        self._columns = (kernel.ofm.shape[1] - 1) * kernel.window.stride[1] + kernel.window.extent[1]  # with padding

    def sums(self, ifm: NDArray[Any], ifm2: NDArray[Any] | None, top: int, rows: int) -> NDArray[Any]:
        """Flat, for these rows of the OFM."""
        sums = self._sums(ifm, top, rows)
        return sums.astype(np.int64) if sums.dtype == np.float64 else sums

    def _sums(self, ifm: NDArray[Any], top: int, rows: int) -> NDArray[Any]:
        raise NotImplementedError

    def _inputs(self, ifm: NDArray[Any], top: int, rows: int) -> NDArray[Any]:
        """All that these rows of the OFM read, less the zero point."""
        window, zero_point = self._kernel.window, self._kernel.ifm.zero_point
        (above, left), height = window.pad_before, (rows - 1) * window.stride[0] + window.extent[0]
        first = top * window.stride[0] - above
        if self._is_padded:
            inputs = np.empty((height, self._columns, ifm.shape[2]), self._dtype)
            inputs.fill(self._padding + zero_point)
            real, start = ifm[max(0, first) : max(0, first + height)], max(0, -first)
            inputs[start : start + len(real), left : left + ifm.shape[1]] = real
        else:
            inputs = ifm[first : first + height].astype(self._dtype, order="C")
        if zero_point:
            inputs -= zero_point
        return inputs


class Convolution(Windowed):
    def __init__(self, kernel: Kernel, weights: Weights, shared: dict[object, Any]) -> None:
        super().__init__(kernel, kernel.ifm.reach * weights.largest_sum)
        if (key := (id(weights), self._dtype)) not in shared:
            shared[key] = weights.values.reshape(len(weights.values), -1).astype(self._dtype).T
        self._matrix: NDArray[Any] = shared[key]
        self._is_pointwise = kernel.window.extent == kernel.window.stride == (1, 1)

    def _sums(self, ifm: NDArray[Any], top: int, rows: int) -> NDArray[Any]:
        windows = self._inputs(ifm, top, rows)
        if not self._is_pointwise:
            window, (y, x, c) = self._kernel.window, windows.strides
            strides = y * window.stride[0], x * window.stride[1], y * window.dilation[0], x * window.dilation[1], c
            shape = rows, self._kernel.ofm.shape[1], *window.taps, ifm.shape[2]
            windows = np.ndarray(shape, self._dtype, windows, 0, strides)
        sums: NDArray[Any] = windows.reshape(-1, len(self._matrix)).dot(self._matrix)
        return sums.ravel()


class _ByChannel(Windowed):
    def _lay_out(self, kind: int) -> None:
        """With no stride across, neighbouring pixels are joined together, in runs long enough to be quick."""
        window, (_, width, depth) = self._kernel.window, self._kernel.ofm.shape
        self._run_pixels = pixels = min(width, -(-_RUN_ELEMENTS // depth)) if window.stride[1] == 1 else 1
        ys, xs = range(0, window.extent[0], window.dilation[0]), range(0, window.extent[1], window.dilation[1])
        offsets = [(y * self._columns + x) * depth for y in ys for x in xs]
        row_step, run_step = window.stride[0] * self._columns * depth, window.stride[1] * pixels * depth
        self._taps = Taps(kind, offsets, row_step, width * depth, run_step, pixels * depth)

    def _joined(self, inputs: NDArray[Any], weights: memoryview, rows: int) -> NDArray[Any]:
        _, width, depth = self._kernel.ofm.shape
        results = np.empty(rows * width * depth, self._dtype)
        self._taps.join(inputs.ravel().data, weights, results.data)
        return results


class Depthwise(_ByChannel):
    def __init__(self, kernel: Kernel, weights: Weights, shared: dict[object, Any]) -> None:
        super().__init__(kernel, kernel.ifm.reach * weights.largest_sum)
        self._lay_out(WEIGHTED_SUM)
        if (key := (id(weights), self._dtype, self._run_pixels)) not in shared:
            by_tap = weights.values.reshape(len(weights.values), 1, -1).T
            shared[key] = by_tap.astype(self._dtype).repeat(self._run_pixels, axis=1).ravel().data
        self._weights: memoryview = shared[key]

    def _sums(self, ifm: NDArray[Any], top: int, rows: int) -> NDArray[Any]:
        return self._joined(self._inputs(ifm, top, rows), self._weights, rows)


class Pooling(_ByChannel):
    def __init__(self, kernel: Kernel) -> None:
        height, width = kernel.window.extent
        if kernel.mode is PoolMode.MAX:
            super().__init__(kernel, kernel.ifm.reach, LEAST)
        else:
            terms = kernel.ifm.shape[2] if kernel.sums_channels else height * width
            super().__init__(kernel, kernel.ifm.reach * terms)
        if height * width > 1:
            self._lay_out(MAXIMUM if kernel.mode is PoolMode.MAX else SUM)

    def _sums(self, ifm: NDArray[Any], top: int, rows: int) -> NDArray[Any]:
        kernel, inputs = self._kernel, self._inputs(ifm, top, rows)
        if kernel.window.extent == (1, 1):
            inputs = inputs[:: kernel.window.stride[0], :: kernel.window.stride[1]]
            return (inputs.sum(2) if kernel.mode is PoolMode.REDUCE_SUM else inputs).ravel()
        sums = self._joined(inputs, np.empty(0, self._dtype).data, rows)
        if kernel.mode is PoolMode.MAX or not self._is_padded:
            return sums
        down, across = self._real_taps(ifm, 0, top, rows), self._real_taps(ifm, 1, 0, kernel.ofm.shape[1])
        counts, sums = np.outer(down, across).repeat(ifm.shape[2]), sums.astype(np.int64)
        averages: NDArray[np.int64] = np.sign(sums) * ((np.abs(sums) + counts // 2) // counts)
        return averages

    def _real_taps(self, ifm: NDArray[Any], axis: int, first: int, outputs: int) -> NDArray[np.int64]:
        window = self._kernel.window
        starts = np.arange(first, first + outputs) * window.stride[axis] - window.pad_before[axis]
        counts: NDArray[np.int64] = np.minimum(starts + window.extent[axis], ifm.shape[axis]) - np.maximum(starts, 0)
        return counts
