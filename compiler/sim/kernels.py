"""The values that a kernel operation computes. Blocks change no result, so rows go in bands sized for our caches."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import Op
from compiler.sim.addressing import Bytes, Span
from compiler.sim.elementwise import Elementwise
from compiler.sim.operations import Kernel
from compiler.sim.output_stage import OutputStage
from compiler.sim.weight_decoder import WeightCache
from compiler.sim.windows import Convolution, Depthwise, Pooling, Windowed, upscaled

_BAND_ELEMENTS = 1 << 15
_BAND_WINDOW_ELEMENTS = 1 << 18


class Evaluator:
    """Computes one operation, run after run. It must keep within the hardware's limits and its regions."""

    def __init__(self, kernel: Kernel, cache: WeightCache, shared: dict[object, Any]) -> None:
        """`shared` lets the stripes of a layer use the same weights and scales, as laid out for computing."""
        self._kernel, self._cache, self._shared = kernel, cache, shared
        self._streams: tuple[bytes, bytes] | None = None  # of weights and scales, as they were last read

    def __call__(self, regions: dict[int, Bytes]) -> NDArray[Any]:
        kernel = self._kernel
        streams = _fetch(regions, kernel.weights), _fetch(regions, kernel.scales)
        if streams != self._streams:
            self._prepare(*streams)
            self._streams = streams
        ifm = kernel.ifm.load(regions[kernel.ifm.region])
        ifm2 = kernel.ifm2.load(regions[kernel.ifm2.region]) if kernel.ifm2 else None
        if kernel.window.upscale:
            ifm = upscaled(kernel, ifm)
        table, ofm = _fetch(regions, kernel.activation.table), np.empty(kernel.ofm.shape, kernel.ofm.dtype)
        for top in range(0, len(ofm), self._band_rows):
            band = ofm[top : top + self._band_rows]
            band.ravel()[:] = self._output_stage(self._band.sums(ifm, ifm2, top, len(band)), table)
        return ofm

    def _prepare(self, weights: bytes, scales: bytes) -> None:
        kernel = self._kernel
        self._band: Windowed | Elementwise
        _, width, depth = kernel.ofm.shape
        rows = _BAND_ELEMENTS // depth
        if kernel.op is Op.ELEMENTWISE:
            self._band = Elementwise(kernel)
        elif kernel.op is Op.POOL:
            self._band = Pooling(kernel)
        elif kernel.op is Op.DEPTHWISE:
            self._band = Depthwise(kernel, self._cache.decode(weights, kernel.weight_order), self._shared)
        else:
            decoded = self._cache.decode(weights, kernel.weight_order)
            self._band = Convolution(kernel, decoded, self._shared)
            rows = min(rows, _BAND_WINDOW_ELEMENTS // decoded.values[0].size)
        self._band_rows = max(1, rows // width)
        self._output_stage = OutputStage(kernel, scales, self._band.output_scale, self._band.reach, self._shared)


def _fetch(regions: dict[int, Bytes], span: Span | None) -> bytes:
    return regions[span.region][span.address : span.address + span.size_bytes].tobytes() if span else b""
