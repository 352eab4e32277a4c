"""The scale stream: a bias, a multiplier and a shift for each output channel."""

import numpy as np
from numpy.typing import NDArray

RECORD_BYTES = 10
_RECORD = np.dtype([("bias_low", "<u4"), ("bias_high", "i1"), ("multiplier", "<u4"), ("shift", "u1")])
_FIELDS = (("bias", -(2**39), 2**39 - 1), ("multiplier", 0, 2**32 - 1), ("shift", 0, 63))


def scale_records(biases: NDArray[np.int64], multipliers: NDArray[np.int64], shifts: NDArray[np.int64]) -> bytes:
    """One for each bias, with no gaps."""
    columns = np.array([biases, multipliers, shifts])
    for (name, lowest, highest), *ends in zip(_FIELDS, columns.min(1).tolist(), columns.max(1).tolist(), strict=True):
        for value in ends:
            if not lowest <= value <= highest:
                raise ValueError(f"a {name} of {value} is outside {lowest} to {highest}")
    records = np.empty(len(biases), _RECORD)
    records["bias_low"] = biases  # the assignment keeps the low bits
    records["bias_high"] = biases >> 32
    records["multiplier"] = multipliers
    records["shift"] = shifts
    return records.tobytes()


def scale_stream(records: bytes, start: int, count: int) -> bytes:
    """For so many channels from `start`, padded to 16 bytes."""
    return records[start * RECORD_BYTES : (start + count) * RECORD_BYTES] + bytes(-count * RECORD_BYTES % 16)
