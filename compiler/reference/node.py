"""One operator with its tensors, and what a kernel for it looks like."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.records import record
from compiler.tflite.model import NO_TENSOR, NUMPY_TYPES, Operator, Subgraph, Tensor

Array = NDArray[Any]
# Gets one value for each operand: an array, a resource handle, or None where it is absent or a packed constant.
# It changes no operand but the variable tensors.
Kernel = Callable[[Sequence[Any]], list[Any]]


class Refusal(Exception):
    """A kernel cannot take this operator, or these values."""


class Unsupported(Refusal):
    """No values would do: some of LiteRT's kernels look at types only when they run."""


@record
class Node:
    operator: Operator
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    intermediates: tuple[Tensor, ...] = ()

    @classmethod
    def of(cls, graph: Subgraph, operator: Operator) -> "Node":
        return cls(
            operator,
            tuple(None if index == NO_TENSOR else graph.tensors[index] for index in operator.inputs),
            tuple(graph.tensors[index] for index in operator.outputs),
            tuple(graph.tensors[index] for index in operator.intermediates),
        )

    def optional(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def input(self, position: int) -> Tensor:
        tensor = self.optional(position)
        if tensor is None:
            raise Refusal(f"it lacks operand {position}")
        return tensor

    @property
    def output(self) -> Tensor:
        if not self.outputs:
            raise Refusal("it has no output")
        return self.outputs[0]

    def option(self, name: str, default: Any = 0) -> Any:
        return self.operator.options.get(name, default)


def scale_of(tensor: Tensor) -> float:
    if tensor.quantisation is None or not 0 < tensor.quantisation.scales[0] < np.inf:
        raise Refusal(f"tensor {tensor.name!r} has no positive scale")
    return tensor.quantisation.scales[0]


def zero_point_of(tensor: Tensor) -> int:
    return tensor.quantisation.zero_points[0] if tensor.quantisation else 0


def type_range(tensor: Tensor) -> tuple[int, int]:
    limits = np.iinfo(NUMPY_TYPES[tensor.type])
    return int(limits.min), int(limits.max)


def initial_state(tensor: Tensor) -> Array:
    """What TFLite Micro resets a variable to: the zero point for int8, and 0 for every other type."""
    return np.full(tensor.shape, zero_point_of(tensor) if tensor.type == "INT8" else 0, NUMPY_TYPES[tensor.type])
