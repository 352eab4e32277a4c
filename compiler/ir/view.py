"""Views: affine maps from coordinates to a tensor's elements, counted in row-major order.

A view knows nothing of bytes or formats, so slicing, permuting and reshaping stay the same simple algebra whatever
format the tensor is given later. `compiler.ir.feature_map` turns a view into addresses.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from operator import mul

import numpy as np
from numpy.typing import NDArray

from compiler.ir.tensor import DType, Tensor
from compiler.records import record


@record
class View:
    tensor: Tensor
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; 0 on an axis of length 1, so that equal maps compare equal
    offset: int = 0

    def __post_init__(self) -> None:
        assert len(self.shape) == len(self.strides)
        if 1 in self.shape:
            strides = tuple([0 if size == 1 else self.strides[axis] for axis, size in enumerate(self.shape)])
            object.__setattr__(self, "strides", strides)

    @classmethod
    def of(cls, tensor: Tensor, shape: Sequence[int] | None = None) -> "View":
        """All of a tensor, in its own shape or in another of the same size."""
        shape = tensor.shape if shape is None else tuple(shape)
        assert math.prod(shape) == tensor.elements, (tensor, shape)
        return cls(tensor, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))

    @property
    def dtype(self) -> DType:
        return self.tensor.dtype

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def extent(self) -> tuple[int, int]:
        """The first and last element touched."""
        first = last = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if (reach := (size - 1) * stride) < 0:
                first += reach
            else:
                last += reach
        return first, last

    @property
    def is_whole(self) -> bool:
        """Whether it walks its whole tensor in order."""
        return self.elements == self.tensor.elements and self == View.of(self.tensor, self.shape)

    def indices(self) -> NDArray[np.int64]:
        """The element behind each coordinate."""
        indices = np.array(self.offset, np.int64)
        for size, stride in zip(self.shape, self.strides, strict=True):
            indices = indices[..., None] + np.arange(size) * stride
        return indices

    def box(self, start: Sequence[int], shape: Sequence[int]) -> "View":
        assert len(start) == len(self.strides)
        return View(self.tensor, tuple(shape), self.strides, self.offset + sum(map(mul, start, self.strides)))

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.tensor, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def at(self, *leading: int) -> "View":
        """Fixes the leading coordinates, and drops their axes."""
        offset = self.offset + sum(index * stride for index, stride in zip(leading, self.strides, strict=False))
        return View(self.tensor, self.shape[len(leading) :], self.strides[len(leading) :], offset)

    def permute(self, order: Sequence[int]) -> "View":
        return View(
            self.tensor, tuple([self.shape[a] for a in order]), tuple([self.strides[a] for a in order]), self.offset
        )

    def flip(self, axes: Iterable[int]) -> "View":
        """Walks these axes backwards."""
        view = self
        for axis in axes:
            view = view.slice(axis, self.shape[axis] - 1, self.shape[axis], -1)
        return view

    def split(self, axis: int, inner: int) -> "View":
        """One axis as two, of which the second is `inner` long."""
        size, stride = self.shape[axis], self.strides[axis]
        shape = (*self.shape[:axis], size // inner, inner, *self.shape[axis + 1 :])
        return replace(self, shape=shape, strides=(*self.strides[:axis], stride * inner, *self.strides[axis:]))

    def broadcast(self, shape: Sequence[int]) -> "View":
        """By NumPy's rules: new leading axes, and axes of length 1, repeat."""
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def unbroadcast(self) -> "View":
        """Shrinks each repeating axis to length 1."""
        return replace(self, shape=tuple(size if s else 1 for size, s in zip(self.shape, self.strides, strict=True)))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """The same elements in the same order, or None if no strides can say that."""
        runs = list(self._runs)
        strides = []
        remaining, stride = 1, 0
        for size in reversed(shape):
            if remaining == 1 and size != 1:
                remaining, stride = runs.pop()
            if remaining % size:
                return None
            strides.append(stride)
            remaining, stride = remaining // size, stride * size
        return View(self.tensor, tuple(shape), tuple(reversed(strides)), self.offset)

    def through(self, home: "View") -> "View | None":
        """This view, given that the k-th element of its tensor really lies at the k-th element of `home`.

        An element's index is a number whose digits are its coordinates in `home`. The result is affine if walking
        this view never carries from one digit into the next.
        """
        runs = home._runs or [(1, 0)]
        if len(runs) == 1 and (extent := self.extent)[0] >= 0 and extent[1] < runs[0][0]:  # one digit cannot carry
            step = runs[0][1]
            strides = tuple([stride * step for stride in self.strides])
            return View(home.tensor, self.shape, strides, home.offset + self.offset * step)
        sizes = [size for size, _ in runs]

        def digits(value: int) -> list[int]:
            sign, rest, result = -1 if value < 0 else 1, abs(value), []
            for size in reversed(sizes):
                rest, digit = divmod(rest, size)
                result.append(sign * digit)
            return result[::-1]

        def place(position: list[int]) -> int:
            return sum(digit * stride for digit, (_, stride) in zip(position, runs, strict=True))

        origin, steps = digits(self.offset), [digits(stride) for stride in self.strides]
        for axis, size in enumerate(sizes):
            reaches = [(count - 1) * step[axis] for count, step in zip(self.shape, steps, strict=True)]
            if origin[axis] + sum(min(r, 0) for r in reaches) < 0:
                return None
            if origin[axis] + sum(max(r, 0) for r in reaches) >= size:
                return None
        return View(home.tensor, self.shape, tuple(map(place, steps)), home.offset + place(origin))

    @cached_property
    def _runs(self) -> list[tuple[int, int]]:
        """Length and stride of each axis, after merging those that continue one another."""
        (merged,) = merge_axes([self])
        return list(zip(merged.shape, merged.strides, strict=True))


def merge_axes(views: Sequence[View]) -> list[View]:
    """Views of one shape with as few axes as they can all share, and none of length 1."""
    axes: list[tuple[int, tuple[int, ...]]] = []
    for axis, size in enumerate(views[0].shape):
        if size == 1:
            continue
        strides = tuple(view.strides[axis] for view in views)
        if axes and axes[-1][1] == tuple(stride * size for stride in strides):
            size *= axes.pop()[0]
        axes.append((size, strides))
    shape = tuple(size for size, _ in axes)
    return [View(view.tensor, shape, tuple([s[i] for _, s in axes]), view.offset) for i, view in enumerate(views)]
