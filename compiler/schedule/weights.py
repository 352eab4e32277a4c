"""The size of weights in depth slices: guessed cheaply for the search, and encoded once when a guess is chosen."""

import numpy as np

from compiler.integers import round_up
from compiler.ir.buffer import ALIGNMENT, BRICK
from compiler.ir.operations import Filters, Operation
from compiler.npu.blocks import Block, weight_order
from compiler.npu.encoded_weights import SCALE_RECORD_BYTES, EncodedWeights
from compiler.npu.weights.encoder import estimate_stream_bytes
from compiler.npu.weights.order import Traversal, WeightOrder, reorder
from compiler.target.accelerators import Accelerator

_SLICE_OVERHEAD_BYTES = 24  # its own palette, end mark and padding
_ZERO_SHARE = 0.05  # what a zero costs, roughly, beside another weight


def depth_slices(depth: int, slice_depth: int) -> list[tuple[int, int]]:
    return [(start, min(slice_depth, depth - start)) for start in range(0, depth, slice_depth)]


class WeightStore:
    """A memo for one compilation."""

    def __init__(self, npu: Accelerator) -> None:
        self._npu = npu
        self._cumulative: dict[tuple[Filters, Traversal], list[float]] = {}
        self._estimates: dict[tuple[Filters, Traversal, int], tuple[int, ...]] = {}
        self._encoded: dict[tuple[Filters, WeightOrder, int], tuple[EncodedWeights, ...]] = {}

    def estimate(self, operation: Operation, traversal: Traversal, slice_depth: int) -> tuple[int, ...]:
        if (filters := operation.filters) is None:
            return (0,)
        if (sizes := self._estimates.get(key := (filters, traversal, slice_depth))) is None:
            before = self._bytes_before(operation, filters, traversal)
            sizes = self._estimates[key] = tuple(
                round_up(int(before[start + count] - before[start]) + _SLICE_OVERHEAD_BYTES, ALIGNMENT)
                for start, count in depth_slices(len(filters.weights), slice_depth)
            )
        return sizes

    def _bytes_before(self, operation: Operation, filters: Filters, traversal: Traversal) -> list[float]:
        """Each channel, and the end."""
        if (filters, traversal) not in self._cumulative:
            order = weight_order(operation, BRICK, traversal, self._npu)
            total = estimate_stream_bytes(reorder(filters.weights, order))
            rows = filters.weights.reshape(len(filters.weights), -1)
            shares = np.count_nonzero(rows, axis=1) + _ZERO_SHARE * rows.shape[1]
            sizes = shares * total / shares.sum() + SCALE_RECORD_BYTES
            self._cumulative[filters, traversal] = [0, *sizes.cumsum().tolist()]
        return self._cumulative[filters, traversal]

    def encode(self, operation: Operation, block: Block, slice_depth: int) -> tuple[EncodedWeights, ...]:
        if (filters := operation.filters) is None:
            return ()
        order = weight_order(operation, block.depth, block.traversal, self._npu)
        if (key := (filters, order, slice_depth)) not in self._encoded:
            slices = depth_slices(len(filters.weights), slice_depth)
            self._encoded[key] = tuple(EncodedWeights.of(filters.channels(*each), order) for each in slices)
        return self._encoded[key]
