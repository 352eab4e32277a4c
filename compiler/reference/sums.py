"""Sums of products: which float holds them exactly, and their way from there to a layer's output."""

from typing import Any

import numpy as np

from compiler.reference.fixed_point import Rescale, clamp_range
from compiler.reference.loops import MOST_BIAS, MOST_EXPONENT, requantise
from compiler.reference.node import Array, Node, Refusal, type_range, zero_point_of
from compiler.tflite.model import Tensor

_FLOAT32_EXACT = 2**24
INT32_RANGE = (-(2**31), 2**31 - 1)


def largest_sum(x: Tensor, filters: Array) -> int:
    """Bounds the size of every partial sum of `x` times a row of whole numbers."""
    largest_input = max(abs(end - zero_point_of(x)) for end in type_range(x))
    # Sums of sizes only grow, so one that ends below 2^24 was exact all the way.
    sizes = np.abs(filters)
    total = int(sizes.dot(np.ones(sizes.shape[1], sizes.dtype)).max())
    return largest_input * (total if total < _FLOAT32_EXACT else int(sizes.sum(1, np.float64).max()))


def exact_float(reach: int) -> type[np.floating[Any]]:
    return np.float32 if reach <= _FLOAT32_EXACT else np.float64


def require_per_channel(rescale: Rescale, bias: Tensor | None, depth: int) -> None:
    if {rescale.mantissa.size, bias.elements if bias else 1} - {1, depth}:
        raise Refusal(f"its scales or its bias do not fit {depth} output channels")


class OutputStage:
    """Bias, rescaling, zero point and clamp. Channels are along the last axis."""

    def __init__(
        self, rescale: Rescale, bias: Array | int = 0, zero_point: int = 0, bounds: tuple[int, int] = INT32_RANGE
    ) -> None:
        self._rescale, self._bias, self._clamp = rescale, np.ravel(bias).astype(np.int64), (zero_point, *bounds)
        self._terms: memoryview | None = None
        mantissa, exponent, biases = rescale.mantissa, rescale.exponent, self._bias
        if exponent.max() >= MOST_EXPONENT or biases.max() > MOST_BIAS or biases.min() < -MOST_BIAS:
            return
        if rescale.wide:
            mantissa, right = rescale.short_mantissa, 15 - exponent
        else:
            right = np.maximum(-exponent, 0)
        terms = np.empty((max(len(biases), mantissa.size), 5), np.int64)
        for column, values in enumerate((biases, 1 << np.maximum(exponent, 0), mantissa, (1 << right) >> 1, right)):
            terms[:, column] = values
        self._terms = terms.ravel().data

    @classmethod
    def of(cls, node: Node, rescale: Rescale, bias: Array | int = 0) -> "OutputStage":
        return cls(rescale, bias, zero_point_of(node.output), clamp_range(node))

    def __call__(self, sums: Array) -> Array:
        """Whole numbers in, as float32, float64, int32 or int64. Gives int32."""
        if self._terms is None:
            zero_point, low, high = self._clamp
            by_channel = sums.astype(np.int64).reshape(-1, max(len(self._bias), self._rescale.mantissa.size))
            rescaled: Array = (self._rescale(by_channel + self._bias) + zero_point).clip(low, high)
            return rescaled.astype(np.int32).reshape(sums.shape)
        flat = (sums.astype(np.int64) if sums.dtype == np.float64 else sums).ravel()
        results = np.empty(sums.shape, np.int32)
        requantise(flat.data, self._terms, results.ravel().data, self._rescale.wide, *self._clamp)
        return results
