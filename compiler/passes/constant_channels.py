"""Which channels of an operation's result hold one value, whatever the input."""

import numpy as np

from compiler.ir.operations import Kind, Operation
from compiler.ir.tensor import limits
from compiler.passes.output_stage import POOLS, Values, activated, is_known, pooled, rescaled

VARIES = 1 << 40  # in place of a channel's value


def varying(depth: int) -> Values:
    return np.full(depth, VARIES, np.int64)


def is_padded(operation: Operation) -> bool:
    return any(operation.window.pad_before + operation.pad_after)


def constant_results(operation: Operation, inputs: Values) -> Values:
    """For each channel its one stored value, or VARIES. `inputs` says the same of the IFM's channels."""
    depth, dtype = operation.ofm.view.shape[2], operation.ofm.view.dtype
    if not is_known(operation) or not (operation.filters or operation.kind in POOLS):
        return varying(depth)
    lowest, highest = limits(operation.ifm.view.dtype)
    low, high = (np.where(inputs == VARIES, end, inputs) for end in (lowest, highest))
    ends = _filtered(operation, low, high) if operation.filters else [pooled(operation, end) for end in (low, high)]
    # Everything up to the clamp only ever rises, so the two ends decide.
    least, most = (end.clip(operation.activation.minimum, operation.activation.maximum) for end in ends)
    return np.where(least == most, activated(least, operation.activation, dtype), VARIES)


def _filtered(operation: Operation, low: Values, high: Values) -> list[Values]:
    """The least and the most that each filter gives, before the clamp."""
    filters = operation.filters
    assert filters is not None
    low, high = low - operation.ifm.zero_point, high - operation.ifm.zero_point
    if is_padded(operation):
        low, high = np.minimum(low, 0), np.maximum(high, 0)
    if operation.kind == Kind.CONV:
        low, high = low.min(), high.max()
    weights = filters.weights.reshape(len(filters.weights), -1)
    gain = np.maximum(weights, 0).sum(1, dtype=np.int64)
    loss = weights.sum(1, dtype=np.int64) - gain
    ends = []
    for extreme in (gain * low + loss * high, gain * high + loss * low):
        sums, multipliers, shifts = extreme + filters.biases, filters.multipliers, filters.shifts
        if np.abs(sums).max() >> 29 or shifts.max() > 61:  # the product or its rounding could pass 63 bits
            sums, multipliers, shifts = (each.astype(object) for each in (sums, multipliers, shifts))
        results = rescaled(sums, multipliers, shifts, operation.rounding).clip(-VARIES, VARIES)
        ends.append(results.astype(np.int64) + operation.ofm.zero_point)
    return ends
