"""The size of weights in depth slices: guessed cheaply for the search, and encoded once when a guess is chosen."""

import zlib

import numpy as np
from numpy.typing import NDArray

from compiler.integers import round_up
from compiler.ir.buffer import ALIGNMENT, BRICK
from compiler.ir.operations import Filters, Operation
from compiler.npu.blocks import Block, weight_order
from compiler.npu.encoded_weights import SCALE_RECORD_BYTES, EncodedWeights
from compiler.npu.weights.encoder import encode_stream, estimate_stream_bytes
from compiler.npu.weights.order import Traversal, WeightOrder, reorder
from compiler.target.accelerators import Accelerator

_SLICE_OVERHEAD_BYTES = 24  # its own palette, end mark and padding
_ZERO_SHARE = 0.05  # what a zero costs, roughly, beside another weight


def depth_slices(depth: int, slice_depth: int) -> list[tuple[int, int]]:
    return [(start, min(slice_depth, depth - start)) for start in range(0, depth, slice_depth)]


class WeightStore:
    """A memo for one compilation. Equal weights are one, in whichever operations they appear."""

    def __init__(self, npu: Accelerator) -> None:
        self._npu = npu
        self._of_filters: dict[Filters, _Weights] = {}
        self._by_checksum: dict[tuple[tuple[int, ...], int], list[_Weights]] = {}
        self._estimates: dict[tuple[Filters, Traversal, int], tuple[int, ...]] = {}
        self._encoded: dict[tuple[Filters, WeightOrder, int], tuple[EncodedWeights, ...]] = {}

    def estimate(self, operation: Operation, traversal: Traversal, slice_depth: int) -> tuple[int, ...]:
        if (filters := operation.filters) is None:
            return (0,)
        if (sizes := self._estimates.get(key := (filters, traversal, slice_depth))) is None:
            weights = self._weights(filters)
            before = weights.bytes_before(weight_order(operation, BRICK, traversal, self._npu))
            sizes = self._estimates[key] = tuple(
                round_up(int(before[start + count] - before[start]) + _SLICE_OVERHEAD_BYTES, ALIGNMENT)
                for start, count in depth_slices(len(weights.values), slice_depth)
            )
        return sizes

    def encode(self, operation: Operation, block: Block, slice_depth: int) -> tuple[EncodedWeights, ...]:
        if (filters := operation.filters) is None:
            return ()
        order = weight_order(operation, block.depth, block.traversal, self._npu)
        if (encoded := self._encoded.get(key := (filters, order, slice_depth))) is None:
            weights, slices = self._weights(filters), depth_slices(len(filters.weights), slice_depth)
            encoded = self._encoded[key] = tuple(
                EncodedWeights.of(filters.channels(*each), weights.stream(order, *each)) for each in slices
            )
        return encoded

    def _weights(self, filters: Filters) -> "_Weights":
        if (found := self._of_filters.get(filters)) is None:
            values = filters.weights
            alike = self._by_checksum.setdefault((values.shape, zlib.crc32(np.ascontiguousarray(values).data)), [])
            if (found := next((each for each in alike if np.array_equal(each.values, values)), None)) is None:
                alike.append(found := _Weights(values))
            self._of_filters[filters] = found
        return found


class _Weights:
    def __init__(self, values: NDArray[np.int16]) -> None:
        self.values = values
        self._cumulative: dict[WeightOrder, list[float]] = {}
        self._streams: dict[tuple[WeightOrder, int, int], bytes] = {}

    def bytes_before(self, order: WeightOrder) -> list[float]:
        """Each output channel, and the end."""
        if order not in self._cumulative:
            total = estimate_stream_bytes(reorder(self.values, order))
            rows = self.values.reshape(len(self.values), -1)
            shares = np.count_nonzero(rows, axis=1) + _ZERO_SHARE * rows.shape[1]
            sizes = shares * total / shares.sum() + SCALE_RECORD_BYTES
            self._cumulative[order] = [0, *sizes.cumsum().tolist()]
        return self._cumulative[order]

    def stream(self, order: WeightOrder, start: int, count: int) -> bytes:
        order = order.simplest_for((count, *self.values.shape[1:]))
        if (key := (order, start, count)) not in self._streams:
            self._streams[key] = encode_stream(reorder(self.values[start : start + count], order))
        return self._streams[key]
