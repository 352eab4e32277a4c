"""A tensor says what values are. Where they lie is the business of views, buffers and plans."""

import math
from dataclasses import field
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.records import entity
from compiler.tflite.model import Quantisation

DType = np.dtype[Any]
INT8, UINT8, INT16, INT32 = (np.dtype(name) for name in ("int8", "uint8", "int16", "int32"))


@cache
def limits(dtype: DType) -> tuple[int, int]:
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


@entity
class Tensor:
    """Compared by identity: two tensors with the same description still hold different values."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    quantisation: Quantisation | None = None
    values: NDArray[Any] | None = field(default=None, repr=False)  # None unless constant
    source: int | None = None  # its index in the source model, if it has one
    # State outlives an inference, and may be written again after it is read. This byte fills it before the first.
    state_fill: int | None = None

    @classmethod
    def constant(cls, name: str, values: NDArray[Any]) -> "Tensor":
        return cls(name, values.shape, values.dtype, values=values)

    @cached_property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.elements * self.dtype.itemsize

    @property
    def is_constant(self) -> bool:
        return self.values is not None

    @property
    def is_state(self) -> bool:
        return self.state_fill is not None

    @property
    def in_arena(self) -> bool:
        return self.values is None and self.state_fill is None
