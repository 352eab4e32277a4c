"""Sums of products: which float holds them exactly, and their way from there to a layer's output."""

from typing import Any

import numpy as np

from compiler.reference.fixed_point import Rescale, clamp_range, stored
from compiler.reference.node import Array, Node, type_range, zero_point_of
from compiler.tflite.model import NUMPY_TYPES, Tensor

_FLOAT32_EXACT = 2**24


def exact_float(x: Tensor, filters: Array) -> tuple[type[np.floating[Any]], int]:
    """The narrowest float that holds every partial sum of `x` times a column, and a bound on those sums."""
    largest_input = max(abs(end - zero_point_of(x)) for end in type_range(x))
    reach = largest_input * int(np.abs(filters).sum(axis=0, dtype=np.float64).max())
    return np.float32 if reach <= _FLOAT32_EXACT else np.float64, reach


class OutputStage:
    """Bias, rescaling, zero point and clamp, on rows that run through the channels `repeats` times."""

    def __init__(self, node: Node, rescale: Rescale, bias: Array, reach: int, repeats: int) -> None:
        bias = bias.ravel().astype(np.int64)
        self._output, self._bounds, self._rescale, self._bias = node.output, clamp_range(node), rescale, bias
        self._terms: Array | None = None
        left, right = np.maximum(rescale.exponent, 0), np.maximum(-rescale.exponent, 0)
        if rescale.wide or ((reach + np.abs(bias.astype(np.float64))) * 2.0**left).max() >= 2**31:
            return
        # With no int32 to overflow, `Rescale` comes down to these terms.
        terms = np.empty((5, repeats, len(bias)), np.int64)
        terms[0] = rescale.mantissa << left
        terms[1] = bias * terms[0, 0] + 2**30
        terms[2], terms[3], terms[4] = np.minimum(right, 1), (1 << right) >> 1, right
        self._terms = terms.reshape(5, -1)

    def __call__(self, sums: Array) -> Array:
        if self._terms is None:
            by_channel = sums.astype(np.int64).reshape(-1, len(self._bias))
            return stored(self._rescale(by_channel + self._bias), self._output, self._bounds).reshape(sums.shape)
        factor, offset, is_shifted, half, shift = self._terms
        zero_point = zero_point_of(self._output)
        low, high = (np.int64(bound - zero_point) for bound in self._bounds)
        values = sums.astype(np.int64)
        values *= factor
        values += offset
        values >>= 31
        if low < 0:  # halves go away from zero
            values -= (values >> 63) & is_shifted
        values += half
        values >>= shift
        result = values.clip(low, high, out=values).astype(NUMPY_TYPES[self._output.type])
        result += np.array(zero_point).astype(result.dtype)  # wraps back into range
        return result
