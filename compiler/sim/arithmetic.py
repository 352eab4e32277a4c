"""The output stage: scaling with its three roundings, the clamp, tables, and the built-in tanh and sigmoid."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import ActivationFunction, Rounding
from compiler.sim.addressing import Bytes
from compiler.sim.operations import Kernel

Wide = NDArray[np.int64]

_LIMITS = {np.dtype(name): (np.iinfo(name).min, np.iinfo(name).max) for name in ("i1", "u1", "i2", "u2", "i4", "u4")}

# The logistic function at steps of 1/24, in units of 2^-16. TFLite's int16 kernels, which the hardware is taken to
# match, interpolate in a table that is off the rounded function in places.
_SIGMOID = np.array([
    32768, 33451, 34133, 34813, 35493, 36169, 36843, 37513, 38180, 38841, 39498, 40149, 40794, 41432, 42064, 42688,
    43304, 43912, 44511, 45102, 45683, 46255, 46817, 47369, 47911, 48443, 48964, 49475, 49975, 50464, 50942, 51409,
    51865, 52311, 52745, 53169, 53581, 53983, 54374, 54755, 55125, 55485, 55834, 56174, 56503, 56823, 57133, 57433,
    57724, 58007, 58280, 58544, 58800, 59048, 59288, 59519, 59743, 59959, 60168, 60370, 60565, 60753, 60935, 61110,
    61279, 61441, 61599, 61750, 61896, 62036, 62172, 62302, 62428, 62549, 62666, 62778, 62886, 62990, 63090, 63186,
    63279, 63368, 63454, 63536, 63615, 63691, 63765, 63835, 63903, 63968, 64030, 64090, 64148, 64204, 64257, 64308,
    64357, 64405, 64450, 64494, 64536, 64576, 64614, 64652, 64687, 64721, 64754, 64786, 64816, 64845, 64873, 64900,
    64926, 64950, 64974, 64997, 65019, 65039, 65060, 65079, 65097, 65115, 65132, 65149, 65164, 65179, 65194, 65208,
    65221, 65234, 65246, 65258, 65269, 65280, 65291, 65301, 65310, 65319, 65328, 65337, 65345, 65352, 65360, 65367,
    65374, 65381, 65387, 65393, 65399, 65404, 65410, 65415, 65420, 65425, 65429, 65433, 65438, 65442, 65445, 65449,
    65453, 65456, 65459, 65462, 65465, 65468, 65471, 65474, 65476, 65479, 65481, 65483, 65485, 65488, 65489, 65491,
    65493, 65495, 65497, 65498, 65500, 65501, 65503, 65504, 65505, 65507, 65508, 65509, 65510, 65511, 65512, 65513,
    65514, 65515, 65516, 65517, 65517, 65518, 65519, 65520, 65520, 65521, 65522, 65522, 65523, 65523, 65524, 65524,
    65525, 65525, 65526, 65526, 65526, 65527, 65527, 65528, 65528, 65528, 65529, 65529, 65529, 65529, 65530, 65530,
    65530, 65530, 65531, 65531, 65531, 65531, 65531, 65532, 65532, 65532, 65532, 65532, 65532, 65533, 65533, 65533,
    65533, 65533, 65533, 65533, 65533, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65534, 65535,
])  # fmt: skip


def _largest(numbers: int | Wide) -> int:
    return numbers if isinstance(numbers, int) else int(np.max(numbers))


def scale(values: Wide, multiplier: int | Wide, shift: int | Wide, rounding: int) -> Wide:
    """values · multiplier / 2^shift, rounded. The product is exact, as it is in the hardware."""
    if not values.size:
        return values
    if isinstance(shift, int) and isinstance(multiplier, int) and (multiplier, shift) == (1, 0):
        return values
    peak = max(int(values.max()), -int(values.min())) * _largest(multiplier)
    exact: Any = values
    if needs_bignums := not _fits(peak, _largest(shift)):
        exact, multiplier, shift = (np.asarray(part).astype(object) for part in (values, multiplier, shift))
    product = exact * multiplier
    if rounding == Rounding.TRUNCATE:
        product = np.sign(product) * (abs(product) >> shift)
    else:
        nudge, drop = _nudges(shift, rounding)
        product += nudge
        if _largest(drop):
            product -= (exact >> 63) & drop
        product >>= shift
    result: Wide = np.clip(product, -(1 << 62), 1 << 62).astype(np.int64) if needs_bignums else product
    return result


def _fits(peak: int, shift: int) -> bool:
    """Whether products up to this size can be rounded in 64 bits."""
    return peak + (1 << shift >> 1) + (1 << 30) < 1 << 63


def _nudges(shift: Any, rounding: int) -> tuple[Any, Any]:
    """What is added to a product before it is shifted, and how much less if it is negative."""
    half = (shift > 0) * (1 << (shift - (shift > 0)))
    twice = (shift > 31) * (rounding == Rounding.DOUBLE)
    return half + twice * (1 << 30), twice * (1 << 31)


class ChannelScales:
    """Adds each channel's bias and scales by its record, as `scale` would."""

    def __init__(self, kernel: Kernel, bias: Wide, multiplier: Wide, shift: Wide, reach: int | None) -> None:
        """`reach` bounds the size of the sums, where that is known."""
        self._records, self._rounding = (bias, multiplier, shift), kernel.rounding
        self._terms: Wide | None = None
        if reach is None or kernel.rounding == Rounding.TRUNCATE:
            return
        if _fits((reach + _largest(np.abs(bias))) * _largest(multiplier), _largest(shift)):
            # Over a whole row, as NumPy is slow along short axes.
            terms = np.empty((5, *kernel.ofm.shape[1:]), np.int64)
            terms[...] = np.array([multiplier, bias * multiplier, *_nudges(shift, kernel.rounding), shift])[:, None]
            self._terms = terms

    def __call__(self, sums: Wide, is_signed: bool = True) -> Wide:
        """It may overwrite the sums. Unless `is_signed`, negative results may be one too high, but never above 0."""
        if self._terms is None:
            bias, multiplier, shift = self._records
            return scale(sums + bias, multiplier, shift, self._rounding)
        multiplier, bias, nudge, drop, shift = self._terms
        sums *= multiplier
        sums += bias
        if self._rounding == Rounding.DOUBLE and is_signed:
            signs = sums >> 63
            signs &= drop
            sums -= signs
        sums += nudge
        sums >>= shift
        return sums


def keeps_negatives(kernel: Kernel) -> bool:
    """False if the clamp gives every negative result the value that it gives 0, as a ReLU does."""
    activation = kernel.activation
    if activation.clip_type.itemsize == 4 or activation.function in (
        ActivationFunction.TANH,
        ActivationFunction.SIGMOID,
    ):
        return True
    return max(activation.bounds[0], _LIMITS[activation.clip_type][0]) < kernel.ofm.zero_point


def activate(kernel: Kernel, scaled: Wide, table: Bytes | None, ofm: NDArray[Any]) -> None:
    """From scaled results to the values that are stored, in `ofm`."""
    activation = kernel.activation
    lowest, highest = _LIMITS[activation.clip_type]
    if activation.clip_type.itemsize == 4:  # saturates, and ignores the zero point and the bounds
        ofm[...] = _clamped(scaled, lowest, highest)
        return
    if activation.function == ActivationFunction.TANH:
        level = _sigmoid_level(np.abs(scaled), 8, 65535) - (1 << 23)
        scaled = np.where(scaled >= 0, level + 128, 127 - level) >> 8
    elif activation.function == ActivationFunction.SIGMOID:
        level = _sigmoid_level(np.abs(scaled), 9, 65534)
        scaled = np.where(scaled >= 0, level + 512, (1 << 25) - level + 511) >> 10
    zero_point, (low, high) = kernel.ofm.zero_point, activation.bounds
    clamped = _clamped(scaled, max(low, lowest) - zero_point, min(high, highest) - zero_point)
    if table is None:
        ofm[...] = clamped
        ofm += np.array(zero_point).astype(ofm.dtype)  # cheapest in the narrow type, where it wraps back into range
        return
    clamped += zero_point - lowest
    if activation.clip_type.itemsize == 1:
        ofm[...] = table.view(ofm.dtype).take(clamped)
        return
    base, slope = table.view(np.int16).reshape(-1, 2).T
    segment = clamped >> 7
    ofm[...] = _clamped(base[segment] + ((slope[segment] * (clamped & 127) + 64) >> 7), lowest, highest)


def _clamped(values: Wide, low: int, high: int) -> Wide:
    return values.clip(np.int64(low), np.int64(high))  # NumPy takes longer over Python's own integers


def _sigmoid_level(magnitude: Wide, fraction_bits: int, top: int) -> Wide:
    step = np.minimum(magnitude >> fraction_bits, 254)
    rise = (magnitude & ((1 << fraction_bits) - 1)) * (_SIGMOID[step + 1] - _SIGMOID[step])
    return np.where(magnitude >> fraction_bits >= 255, top << fraction_bits, (_SIGMOID[step] << fraction_bits) + rise)
