"""Where a feature map's elements lie. Every box of a map is a few strided pieces, which NumPy can view in place."""

from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from compiler.records import record
from compiler.sim.pieces import BRICK, Axes, Shape, Tiling

__all__ = ["BRICK", "LIMITS", "Bytes", "FeatureMap", "Piece", "Shape", "Span"]

Bytes = NDArray[np.uint8]
LIMITS = {
    np.dtype(f"{kind}{size}"): (low, low + 256**size - 1)
    for size in (1, 2, 4)
    for kind, low in (("u", 0), ("i", -(256**size) // 2))
}


class Span(NamedTuple):
    """Contiguous bytes of a region."""

    region: int
    address: int
    size_bytes: int


class Piece(NamedTuple):
    origin: Shape  # of its first element, in the feature map
    address: int
    shape: Axes
    strides: Axes  # bytes; the last is the element's size

    def part_of(self, values: NDArray[Any]) -> NDArray[Any]:
        """The view of a whole map's values that this piece holds."""
        (y, x, c), (rows, columns, bricks, lanes) = self.origin, self.shape
        return values[y : y + rows, x : x + columns, c : c + bricks * lanes].reshape(self.shape)


class _Move(NamedTuple):
    """A piece, with each brick or pixel as one item, as NumPy is slow along short axes. It checks all bounds."""

    shape: Shape
    item: np.dtype[np.void]
    address: int
    strides: Shape
    dense_address: int
    dense_strides: Shape


@lru_cache(maxsize=1024)
def _item(size_bytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size_bytes))


@record
class FeatureMap:
    region: int
    shape: Shape  # what the operation touches; a broadcast axis has length 1
    dtype: np.dtype[Any]
    zero_point: int
    is_bricked: bool  # NHCWB16
    bases: tuple[int, ...]
    tile_sizes: Shape  # height of tile 0, height of tile 1, width of tiles 0 and 2
    strides: Shape  # y, x and brick, in bytes

    def tiling(self) -> Tiling:
        return Tiling(self.dtype.itemsize, self.is_bricked, self.bases, self.tile_sizes, self.strides)

    @property
    def reach(self) -> int:
        """No value is further than this from the zero point."""
        lowest, highest = LIMITS[self.dtype]
        return max(highest - self.zero_point, self.zero_point - lowest)

    @cached_property
    def pieces(self) -> tuple[Piece, ...]:
        return tuple(map(Piece._make, self.tiling().pieces((0, 0, 0), self.shape)))

    @cached_property
    def spare_lanes(self) -> tuple[Piece, ...]:
        """The unused channels of the last brick, which a write may overwrite."""
        height, width, depth = self.shape
        spare = -depth % BRICK if self.is_bricked else 0
        return tuple(map(Piece._make, self.tiling().pieces((0, 0, depth), (height, width, spare)))) if spare else ()

    @cached_property
    def _moves(self) -> list[_Move]:
        (_, width, depth), size = self.shape, self.dtype.itemsize
        dense = width * depth * size, depth * size, BRICK * size
        return [
            _Move(
                shape[:3], _item(shape[3] * size), address, strides[:3], y * dense[0] + x * dense[1] + c * size, dense
            )
            for (y, x, c), address, shape, strides in self.pieces
        ]

    @cached_property
    def _in_place(self) -> tuple[int, Shape] | None:
        """The address and strides of a map whose rows are each contiguous."""
        _, address, (_, columns, bricks, lanes), (y, x, brick, size) = self.pieces[0]
        is_dense = (bricks == 1 or brick == lanes * size) and (columns == 1 or x == bricks * lanes * size)
        return (address, (y, x, size)) if is_dense and len(self.pieces) == 1 else None

    def load(self, memory: Bytes) -> NDArray[Any]:
        """The stored values. The result may be a view of `memory`."""
        if place := self._in_place:
            return np.ndarray(self.shape, self.dtype, memory, *place)
        values = np.empty(self.shape, self.dtype)
        for shape, item, address, strides, dense_address, dense_strides in self._moves:
            stored = np.ndarray(shape, item, memory, address, strides)
            np.ndarray(shape, item, values, dense_address, dense_strides)[...] = stored
        return values

    def store(self, memory: Bytes, values: NDArray[Any]) -> None:
        if place := self._in_place:
            np.ndarray(self.shape, self.dtype, memory, *place)[...] = values
            return
        values = np.ascontiguousarray(values, self.dtype)
        for shape, item, address, strides, dense_address, dense_strides in self._moves:
            dense = np.ndarray(shape, item, values, dense_address, dense_strides)
            np.ndarray(shape, item, memory, address, strides)[...] = dense

    def spoil_spare_lanes(self, memory: Bytes, noise: Bytes) -> None:
        for _, address, shape, strides in self.spare_lanes:
            item = _item(shape[3] * strides[3])
            np.ndarray(shape[:3], item, memory, address, strides[:3])[...] = np.ndarray((), item, noise)
