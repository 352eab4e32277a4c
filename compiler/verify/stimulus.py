"""Seeded values of several characters, for a model's inputs and for the tensors that are stirred."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from compiler.reference.interpreter import Resource
from compiler.reference.node import Array, scale_of, type_range, zero_point_of
from compiler.tflite.model import NUMPY_TYPES, Subgraph, Tensor

Generator = np.random.Generator
Shape = tuple[int, ...]
Bounds = tuple[int, int]


def _uniform(rng: Generator, shape: Shape, zero: float) -> Array:
    """In 65,536 steps, which reach every int16, and take a third of the time of `rng.random`."""
    count = math.prod(shape)
    steps = rng.bit_generator.random_raw(count // 4 + 1).astype("<u8", copy=False).view("<u2")[:count]
    shares = steps.astype(np.float32).reshape(shape)
    shares *= np.float32(2**-16)
    return shares


def _near_zero(rng: Generator, shape: Shape, zero: float) -> Array:
    """Like real activations: few layers saturate, so the last bit of their rounding shows."""
    noise = _uniform(rng, shape, zero) - _uniform(rng, shape, zero)
    shares: Array = zero + noise * np.float32(2 ** rng.uniform(-4, -1.5))
    return shares


def _extremes(rng: Generator, shape: Shape, zero: float) -> Array:
    """Both ends of the range, with real zeros between: the largest sums, and the clamps."""
    levels: Array = np.array([0, 1, zero], np.float32)[rng.integers(0, 3, shape, np.uint8)]
    return levels


def _patchy(rng: Generator, shape: Shape, zero: float) -> Array:
    """A level for each channel and one for each row, under some noise. Averaging flattens noise alone."""
    channels = _uniform(rng, shape[-1:], zero) ** 2
    rows = _uniform(rng, (*shape[:2], *(1,) * len(shape[2:])), zero)
    mixed: Array = 0.7 * channels + 0.2 * rows + 0.2 * _uniform(rng, shape, zero)
    return mixed


def _positive(rng: Generator, shape: Shape, zero: float) -> Array:
    return zero + (1 - zero) * (0.02 + 0.98 * _uniform(rng, shape, zero))


# Each gives shares of the range, from 0 to 1, and is told the share at which the real number zero lies.
CHARACTERS: dict[str, Callable[[Generator, Shape, float], Array]] = {
    "uniform": _uniform,
    "near zero": _near_zero,
    "extremes": _extremes,
    "patchy": _patchy,
    "positive": _positive,  # for a model that refuses the others: RSQRT, DIV …
}


def drawn(rng: Generator, character: str, tensor: Tensor, bounds: Bounds) -> Array:
    """Integers for a tensor, within the bounds, both included."""
    low, high = bounds
    count = high - low + 1
    zero = min(max((zero_point_of(tensor) - low + 0.5) / count, 0), 1)
    shares = np.asarray(CHARACTERS[character](rng, tensor.shape, zero))
    steps = np.asarray(shares * count, np.int32).clip(np.int32(0), np.int32(count - 1))
    return np.asarray(steps + low).astype(NUMPY_TYPES[tensor.type])


def model_inputs(rng: Generator, character: str, graph: Subgraph) -> list[Any]:
    """A subgraph that takes a variable's handle gets a variable of its own."""
    return [
        Resource(b"stimulus", f"{graph.name} {index}".encode())
        if graph.tensors[index].type == "RESOURCE"
        else _input(rng, character, graph, index)
        for index in graph.inputs
    ]


def alternatives(rng: Generator, character: str, graph: Subgraph) -> Iterator[list[Any]]:
    """Inputs of this character. Then, for a subgraph that refuses those, others whose wide integers are all 0."""
    yield model_inputs(rng, character, graph)
    wide = [graph.tensors[index].type in ("INT32", "INT64") for index in graph.inputs]
    if any(wide):
        inputs = model_inputs(rng, character, graph)
        yield [np.zeros_like(values) if is_wide else values for values, is_wide in zip(inputs, wide, strict=True)]


def _input(rng: Generator, character: str, graph: Subgraph, index: int) -> Array:
    tensor = graph.tensors[index]
    if tensor.type not in NUMPY_TYPES:  # strings and the like, which only stand-ins read
        return rng.integers(0, 256, 16, np.uint8)
    dtype = NUMPY_TYPES[tensor.type]
    readers = [operator for operator in graph.operators if index in operator.inputs and operator.outputs]
    for reader in readers:
        result = graph.tensors[reader.outputs[0]]
        is_shape = {"TRANSPOSE_CONV": 0, "RESHAPE": 1}.get(reader.type) == reader.inputs.index(index)
        if is_shape and tensor.elements == len(result.shape):
            return np.array(result.shape, dtype).reshape(tensor.shape)
        if reader.type == "QUANTIZE" and dtype.kind == "f" and result.type in ("INT8", "UINT8", "INT16"):
            steps = drawn(rng, character, result, type_range(result)).astype(np.float64) - zero_point_of(result)
            jittered = steps + rng.uniform(-0.5, 0.5, result.shape)
            return np.asarray(jittered * scale_of(result), dtype).reshape(tensor.shape)
    if dtype.kind in "fc":
        return np.asarray(4 * CHARACTERS[character](rng, tensor.shape, 0.5) - 2, dtype)
    if dtype.kind == "b":
        return drawn(rng, character, tensor, (0, 1))
    if dtype.itemsize <= 2:
        return drawn(rng, character, tensor, type_range(tensor))
    if character == "positive":  # wide integers are often indices or divisors
        return np.ones(tensor.shape, dtype)
    is_index = tensor.quantisation is None or dtype.kind == "u"
    return drawn(rng, character, tensor, (0, 15) if is_index else (-(2**15), 2**15))
