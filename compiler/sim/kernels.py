"""The values that a kernel operation computes. Blocks change no result, so rows go in bands sized for our caches."""

from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import Accumulator, ElementwiseMode, InputScaling, Op, PoolMode, Upscale
from compiler.sim.addressing import Bytes, Span
from compiler.sim.arithmetic import ChannelScales, Wide, activate, keeps_negatives, scale
from compiler.sim.operations import Kernel
from compiler.sim.weight_decoder import WeightCache, Weights, decode_scales

_BAND_ELEMENTS = 1 << 15
_BAND_WINDOW_ELEMENTS = 1 << 21
_FEW_TAPS = 9
_FLOAT32_EXACT = 1 << 24
Band = Callable[[range], Wide]  # OFM rows to their values before the output's scaling


class _Filters(NamedTuple):
    matrix: NDArray[Any]
    reach: int  # no sum is larger in size


class Evaluator:
    """Computes one operation, run after run. It must keep within the hardware's limits and its regions."""

    def __init__(self, kernel: Kernel, cache: WeightCache, shared: dict[object, Any]) -> None:
        self._kernel, self._cache, self._shared = kernel, cache, shared
        _, width, depth = kernel.ofm.shape
        window_elements = kernel.window.taps[0] * kernel.window.taps[1] * kernel.ifm.shape[2]
        self._band_rows = max(1, min(_BAND_ELEMENTS // depth, _BAND_WINDOW_ELEMENTS // window_elements) // width)
        self._keeps_negatives = keeps_negatives(kernel)
        self._streams: tuple[bytes, bytes] | None = None  # of weights and scales, as they were last read
        self._filters: _Filters | None = None
        self._scales: ChannelScales | None = None

    def __call__(self, regions: dict[int, Bytes]) -> NDArray[Any]:
        def fetch(span: Span) -> Bytes:
            return regions[span.region][span.address : span.address + span.size_bytes]

        kernel = self._kernel
        weights, scales = (fetch(span).tobytes() if span else b"" for span in (kernel.weights, kernel.scales))
        if (weights, scales) != self._streams:
            self._decode(weights, scales)
        ifm = kernel.ifm.load(regions[kernel.ifm.region])
        if self._filters:
            band = _convolution(kernel, _upscaled(kernel, ifm), self._filters)
        elif kernel.op is Op.POOL:
            band = _pooling(kernel, _upscaled(kernel, ifm))
        else:
            band = _elementwise(kernel, ifm, kernel.ifm2.load(regions[kernel.ifm2.region]) if kernel.ifm2 else None)
        table = fetch(kernel.activation.table) if kernel.activation.table else None
        ofm = np.empty(kernel.ofm.shape, kernel.ofm.dtype)
        for top in range(0, len(ofm), self._band_rows):
            values = band(range(top, min(len(ofm), top + self._band_rows)))
            if self._scales:
                values = self._scales(values, self._keeps_negatives)
            elif kernel.ofm_scale and kernel.op is not Op.ELEMENTWISE:
                values = scale(values, *kernel.ofm_scale, kernel.rounding)
            activate(kernel, values, table, ofm[top : top + self._band_rows])
        return ofm

    def _decode(self, weights: bytes, scales: bytes) -> None:
        kernel = self._kernel
        if kernel.weights:
            decoded = self._cache.decode(weights, kernel.weight_order)
            key = id(decoded), kernel.ifm.dtype, kernel.ifm.zero_point, kernel.ofm.shape[1]
            self._filters = self._shared[key] = self._shared.get(key) or _laid_out(kernel, decoded)
        if kernel.scales:
            reach = self._filters.reach if self._filters else None
            alike = scales, kernel.ofm.shape[1:], kernel.rounding, reach
            if alike not in self._shared:
                self._shared[alike] = ChannelScales(kernel, *decode_scales(scales, kernel.ofm.shape[2]), reach)
            self._scales = self._shared[alike]
        self._streams = weights, scales


def evaluators(kernels: Iterable[Kernel], cache: WeightCache) -> list[Evaluator]:
    """The stripes of a layer share its weights and scales, as laid out for computing."""
    shared: dict[object, Any] = {}
    return [Evaluator(kernel, cache, shared) for kernel in kernels]


def _upscaled(kernel: Kernel, ifm: NDArray[Any]) -> NDArray[Any]:
    if kernel.window.upscale == Upscale.NONE:
        return ifm
    if kernel.window.upscale == Upscale.NEAREST:
        doubled = ifm.repeat(2, 0).repeat(2, 1)
    else:
        doubled = np.full((2 * ifm.shape[0], 2 * ifm.shape[1], ifm.shape[2]), kernel.ifm.zero_point, np.int32)
        doubled[::2, ::2] = ifm
    rows, columns = (kernel.window.real_extent(axis, kernel.ofm.shape[axis]) for axis in (0, 1))
    return doubled[:rows, :columns]


def _windows(kernel: Kernel, ifm: NDArray[Any], rows: range, dtype: type[np.generic], fill: int = 0) -> NDArray[Any]:
    """Inputs less their zero point, indexed by output row and column, tap row and column, and channel."""
    window = kernel.window
    if window.extent == window.stride == (1, 1) and not window.is_padded:
        pixels = ifm[rows.start : rows.stop, : kernel.ofm.shape[1], None, None].astype(dtype, order="C")
        if kernel.ifm.zero_point:
            pixels -= kernel.ifm.zero_point
        return pixels
    top, left = rows.start * window.stride[0] - window.pad_before[0], window.pad_before[1]
    height = (len(rows) - 1) * window.stride[0] + window.extent[0]
    real = ifm[max(0, top) : max(0, top + height)]
    shape = (height, left + ifm.shape[1] + window.pad_after[1], ifm.shape[2])
    padded = np.empty(shape, dtype)
    if shape != real.shape:
        padded.fill(fill + kernel.ifm.zero_point)
    padded[max(0, -top) : max(0, -top) + len(real), left : left + ifm.shape[1]] = real
    if kernel.ifm.zero_point:
        padded -= kernel.ifm.zero_point
    y, x, c = padded.strides
    strides = (y * window.stride[0], x * window.stride[1], y * window.dilation[0], x * window.dilation[1], c)
    return np.ndarray((len(rows), kernel.ofm.shape[1], *window.taps, shape[2]), dtype, padded.data, 0, strides)


def _wrapped(kernel: Kernel, sums: NDArray[Any]) -> Wide:
    spare_bits = 24 if kernel.accumulator == Accumulator.INT40 else 32
    return sums.astype(np.int64) << spare_bits >> spare_bits


def _laid_out(kernel: Kernel, weights: Weights) -> _Filters:
    limits, zero_point = np.iinfo(kernel.ifm.dtype), kernel.ifm.zero_point
    reach = max(limits.max - zero_point, zero_point - limits.min) * weights.largest_sum
    # Floats add integers exactly while no partial sum outgrows the mantissa, and are far quicker.
    dtype = np.float32 if reach <= _FLOAT32_EXACT else np.float64
    matrix: NDArray[Any] = weights.values.reshape(len(weights.values), -1).astype(dtype).T
    if kernel.op is Op.DEPTHWISE:  # over a whole row, as NumPy is slow along short axes
        matrix = np.tile(np.ascontiguousarray(matrix), kernel.ofm.shape[1]).reshape(*kernel.window.taps, -1)
    return _Filters(matrix, reach)


def _convolution(kernel: Kernel, ifm: NDArray[Any], filters: _Filters) -> Band:
    matrix = filters.matrix

    def band(rows: range) -> Wide:
        windows = _windows(kernel, ifm, rows, matrix.dtype.type)
        if kernel.op is Op.DEPTHWISE:
            sums = np.einsum("yijk,ijk->yk", windows.transpose(0, 2, 3, 1, 4).reshape(-1, *matrix.shape), matrix)
        else:
            sums = windows.reshape(-1, len(matrix)) @ matrix
        sums = sums.reshape(*windows.shape[:2], -1)
        return sums.astype(np.int64) if filters.reach < 1 << 31 else _wrapped(kernel, sums)

    return band


def _over_taps(function: np.ufunc, windows: NDArray[Any]) -> NDArray[Any]:
    """NumPy reduces over few taps far more slowly than it joins them one by one."""
    rows, columns = windows.shape[2:4]
    if rows * columns > _FEW_TAPS:
        reduced: NDArray[Any] = function.reduce(windows, (2, 3))
        return reduced
    return reduce(function, (windows[:, :, i, j] for i in range(rows) for j in range(columns)))


def _pooling(kernel: Kernel, ifm: NDArray[Any]) -> Band:
    def real_taps(axis: int, outputs: range) -> Wide:
        starts = np.array(outputs) * kernel.window.stride[axis] - kernel.window.pad_before[axis]
        counts: Wide = np.minimum(starts + kernel.window.extent[axis], ifm.shape[axis]) - np.maximum(starts, 0)
        return counts

    def band(rows: range) -> Wide:
        if kernel.mode is PoolMode.MAX:
            return _over_taps(np.maximum, _windows(kernel, ifm, rows, np.int32, -(1 << 30))).astype(np.int64)
        sums = _over_taps(np.add, _windows(kernel, ifm, rows, np.int64))
        sums = _wrapped(kernel, sums.sum(2, keepdims=True) if kernel.sums_channels else sums)
        if not kernel.window.is_padded:
            return sums
        count = np.outer(real_taps(0, rows), real_taps(1, range(kernel.ofm.shape[1])))[..., None]
        averages: Wide = np.sign(sums) * ((np.abs(sums) + count // 2) // count)
        return averages

    return band


def _elementwise(kernel: Kernel, ifm: NDArray[Any], ifm2: NDArray[Any] | None) -> Band:
    def band(rows: range) -> Wide:
        a = _centred(ifm[rows.start : rows.stop], kernel.ifm.zero_point)
        if kernel.ifm2 and ifm2 is not None:
            b = _centred(ifm2[rows.start : rows.stop] if len(ifm2) > 1 else ifm2, kernel.ifm2.zero_point)
        else:
            b = np.array(kernel.scalar or 0, np.int64, ndmin=3)
        return _combine(kernel, *((b, a) if kernel.swap_operands else (a, b)))

    return band


def _centred(stored: NDArray[Any], zero_point: int) -> Wide:
    values = stored.astype(np.int64, order="C")
    if zero_point:
        values -= zero_point
    return values


def _combine(kernel: Kernel, a: Wide, b: Wide) -> Wide:
    multiplier, shift = kernel.ofm_scale or (1, 0)
    is_32_bit = kernel.ifm.dtype.itemsize == 4

    def rescaled(values: Wide) -> Wide:
        return scale(values, 1 if is_32_bit else multiplier, shift, kernel.rounding)

    match kernel.mode:
        case ElementwiseMode.MUL:
            return rescaled(a * b)
        case ElementwiseMode.ADD | ElementwiseMode.SUB:
            a, b = (a, b) if is_32_bit else _scaled_operands(kernel, a, b)
            return rescaled(a + b if kernel.mode is ElementwiseMode.ADD else a - b)
        case ElementwiseMode.MIN:
            return np.minimum(a, b)
        case ElementwiseMode.MAX:
            return np.maximum(a, b)
        case ElementwiseMode.LRELU:
            return np.where(a >= 0, a, rescaled(a))
        case ElementwiseMode.ABS:
            return rescaled(np.abs(a))
        case ElementwiseMode.CLZ:
            bit_lengths: Wide = np.frexp(a & 0xFFFFFFFF)[1].astype(np.int64)
            return 32 - bit_lengths
        case ElementwiseMode.SHR:
            return scale(np.broadcast_arrays(a, b)[0], 1, b & 63, kernel.rounding)
        case _:
            return a << (b & 31)


def _scaled_operands(kernel: Kernel, a: Wide, b: Wide) -> tuple[Wide, Wide]:
    multiplier, shift = kernel.opa_scale
    if kernel.input_scaling == InputScaling.BOTH_16_BIT:
        return a * (multiplier & 0xFFFF), b * kernel.opb_scale
    lift = 20 if kernel.ifm.dtype.itemsize == 1 else 15
    if kernel.input_scaling == InputScaling.OPERAND_A_32_BIT:
        return scale(a << lift, multiplier, shift + lift, kernel.input_rounding), b << (lift - 1)
    return a << (lift - 1), scale(b << lift, multiplier, shift + lift, kernel.input_rounding)
