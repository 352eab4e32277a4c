"""The exact bytes that an operand touches, so that interleaved operands do not count as overlapping."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from compiler.records import record
from compiler.sim.addressing import Bytes, FeatureMap, Piece, Span
from compiler.sim.operations import SHRAM, Dma, Kernel
from compiler.sim.program import Extent


class Lattice(NamedTuple):
    """A piece as a set of bytes: strides positive and falling, the last one 1, and contiguous axes merged."""

    start: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _lattice(piece: Piece, base: int) -> Lattice:
    axes = [(abs(stride), count) for count, stride in zip(piece.shape, piece.strides, strict=True) if count > 1]
    shape, strides = [piece.strides[3]], [1]
    for stride, count in sorted(axes):
        if stride == shape[0] * strides[0]:
            shape[0] *= count
        else:
            shape.insert(0, count)
            strides.insert(0, stride)
    return Lattice(base + piece.bounds[0], tuple(shape), tuple(strides))


@record
class Footprint:
    name: str
    region: int
    memory: int | None  # None if the operator has no such region
    start: int  # in the memory
    stop: int
    lattices: tuple[Lattice, ...]

    @property
    def is_contiguous(self) -> bool:
        return len(self.lattices) == 1 and len(self.lattices[0].shape) == 1

    def views(self, memory: Bytes, origin: int = 0) -> Iterator[Bytes]:
        """Its bytes, in an array that has one element for each address from `origin` on."""
        for start, shape, strides in self.lattices:
            yield np.ndarray(shape, np.uint8, memory.data, start - origin, strides)

    def fill(self, memory: Bytes, value: int, origin: int = 0) -> None:
        for view in self.views(memory, origin):
            view[...] = value

    def overlaps(self, other: "Footprint") -> bool:
        if self.memory != other.memory or max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        if self.is_contiguous and other.is_contiguous:
            return True
        origin = min(self.start, other.start)
        marks = np.zeros(max(self.stop, other.stop) - origin, np.uint8)
        self.fill(marks, 1, origin)
        return any(view.any() for view in other.views(marks, origin))

    @property
    def size_bytes(self) -> int:
        """A byte counts as often as it is touched."""
        return sum(math.prod(lattice.shape) for lattice in self.lattices)

    def overlaps_itself(self) -> bool:
        if self.is_contiguous or self.size_bytes > self.stop - self.start:
            return not self.is_contiguous
        marks = np.zeros(self.stop - self.start, np.uint8)
        self.fill(marks, 1, self.start)
        return bool(np.count_nonzero(marks) < self.size_bytes)

    def __str__(self) -> str:
        return f"{self.name} ({'SHRAM' if self.region == SHRAM else f'region {self.region}'})"


def of_pieces(name: str, region: int, pieces: Iterable[Piece], regions: dict[int, Extent]) -> Footprint:
    extent = regions.get(region)
    lattices = tuple(_lattice(piece, extent.start if extent else 0) for piece in pieces)
    stops = (start + 1 + sum((n - 1) * step for n, step in zip(*axes, strict=True)) for start, *axes in lattices)
    start = min((lattice.start for lattice in lattices), default=0)
    return Footprint(name, region, extent.memory if extent else None, start, max(stops, default=0), lattices)


def of_span(name: str, span: Span, regions: dict[int, Extent]) -> Footprint:
    extent = regions.get(span.region)
    start = span.address + (extent.start if extent else 0)
    lattices = (Lattice(start, (span.size_bytes,), (1,)),)
    return Footprint(name, span.region, extent.memory if extent else None, start, start + span.size_bytes, lattices)


@record
class Accesses:
    """What one operation reads and writes."""

    maps: tuple[Footprint, ...]  # IFM and IFM2
    streams: tuple[Footprint, ...]  # weights, scales, table; or a DMA's source
    written: Footprint
    clobbered: Footprint  # with the spare lanes of the last brick

    @property
    def reads(self) -> tuple[Footprint, ...]:
        return self.maps + self.streams


def accesses_of(operation: Kernel | Dma, regions: dict[int, Extent]) -> Accesses:
    if isinstance(operation, Dma):
        written = of_span("DMA destination", operation.destination, regions)
        return Accesses((), (of_span("DMA source", operation.source, regions),), written, written)

    def of_map(name: str, feature_map: FeatureMap, extra: tuple[Piece, ...] = ()) -> Footprint:
        return of_pieces(name, feature_map.region, feature_map.pieces + extra, regions)

    ofm, written = operation.ofm, of_map("OFM", operation.ofm)
    spans = {"weight stream": operation.weights, "scale stream": operation.scales, "table": operation.activation.table}
    return Accesses(
        tuple(of_map(name, operand) for name, operand in zip(("IFM", "IFM2"), operation.inputs, strict=False)),
        tuple(of_span(name, span, regions) for name, span in spans.items() if span),
        written,
        of_map("OFM", ofm, ofm.spare_lanes) if ofm.spare_lanes else written,
    )


def region_violations(accesses: Accesses, regions: dict[int, Extent]) -> Iterator[tuple[str, str]]:
    """The hardware checks no bounds: a stray access reads or wrecks whatever lies there."""
    for footprint in (*accesses.reads, accesses.clobbered):
        extent = regions.get(footprint.region)
        if extent is None:
            yield "region_bounds", f"the {footprint} is in a region that the operator gives no pointer for"
        elif footprint.start < extent.start or footprint.stop > extent.start + extent.size_bytes:
            span = f"{footprint.start - extent.start:,} to {footprint.stop - extent.start:,}"
            yield "region_bounds", f"the {footprint} spans bytes {span}, and the region has {extent.size_bytes:,}"
        elif footprint is accesses.clobbered and extent.is_constant:
            yield "constant_write", f"the {footprint} is written over constants"
