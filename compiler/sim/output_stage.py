"""From an operation's sums to the values that it stores: scaling, the clamp and the activation function."""

from array import array
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import Accumulator, ActivationFunction, Op
from compiler.sim.addressing import LIMITS
from compiler.sim.arithmetic import Scaler, interpolate, look_up, sigmoid
from compiler.sim.operations import Kernel, Pair
from compiler.sim.weight_decoder import decode_scales

_BUILT_IN = (ActivationFunction.TANH, ActivationFunction.SIGMOID)
_BUILT_IN_DOMAIN = (-(1 << 20), 1 << 20, 0)  # both functions are flat well before this


class OutputStage:
    def __init__(self, kernel: Kernel, scales: bytes, scale: Pair, reach: int, shared: dict[object, Any]) -> None:
        """`scale` is for an operation with no scale stream. No sum is larger in size than `reach`."""
        bits = 64 if kernel.op is Op.ELEMENTWISE else 40 if kernel.accumulator == Accumulator.INT40 else 32
        depth = kernel.ofm.shape[2]
        alike = (scales, depth) if kernel.scales else scale, kernel.rounding, reach, bits
        if (scaler := shared.get(alike)) is None:
            if kernel.scales:
                records = np.column_stack(decode_scales(scales, depth)).ravel().data
            else:
                records = memoryview(array("q", (0, *scale)))
            scaler = shared[alike] = Scaler(records, kernel.rounding, reach, bits)
        self._scaler: Scaler = scaler

        activation, zero_point = kernel.activation, kernel.ofm.zero_point
        (lowest, highest), (low, high) = LIMITS[activation.clip_type], activation.bounds
        self._function, self._dtype = activation.function, kernel.ofm.dtype
        self._index_bytes = activation.clip_type.itemsize
        if self._index_bytes == 4:  # saturates, and ignores the zero point and the bounds
            self._clamp = lowest, highest, 0
        else:
            offset = zero_point - lowest if activation.table else zero_point
            self._clamp = max(low, lowest) - zero_point, min(high, highest) - zero_point, offset

    def __call__(self, sums: NDArray[Any], table: bytes) -> NDArray[np.int32]:
        """Both are flat."""
        results = np.empty(len(sums), np.int32)
        values = results.data
        if self._function in _BUILT_IN:
            self._scaler.run(sums.data, values, *_BUILT_IN_DOMAIN)
            sigmoid(values, self._function == ActivationFunction.TANH, *self._clamp)
            return results
        self._scaler.run(sums.data, values, *self._clamp)
        if table:
            entries = np.frombuffer(table, self._dtype).astype(np.int32).data
            (look_up if self._index_bytes == 1 else interpolate)(values, entries)
        return results
