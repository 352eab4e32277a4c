"""Real factors as multipliers and shifts, rounded as the reference kernels round them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from compiler.ir.operations import Activation, Scale
from compiler.ir.tensor import Tensor, limits
from compiler.lower.site import Site
from compiler.tflite.schema import ACTIVATION_NAMES

MAX_FACTOR = 2.0**30  # beyond it the shift would be to the left
UNIT = Scale(1 << 30, 30)  # a factor of 1, as `quantise_factor` gives it
_REAL_RANGES = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


def round_half_away(values: ArrayLike) -> NDArray[np.float64]:
    """C's `round`. NumPy's own sends halves to the even neighbour."""
    reals = np.asarray(values, np.float64)
    whole = np.trunc(reals)
    rounded: NDArray[np.float64] = whole + np.trunc(2 * (reals - whole))
    return rounded


def quantise_factors(factors: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """31-bit multipliers and right shifts. A factor below 2^-32 becomes zero, as in the reference."""
    fractions, exponents = np.frexp(np.asarray(factors, np.float64))
    multipliers = round_half_away(fractions * 2.0**31).astype(np.int64)
    carried = multipliers == 1 << 31
    multipliers, shifts = multipliers >> carried, 31 - exponents.astype(np.int64) - carried
    vanishes = shifts > 62
    return np.where(vanishes, 0, multipliers), np.where(vanishes, 31, shifts)


def quantise_factor(factor: float) -> Scale:
    """As `quantise_factors`, for one finite factor."""
    fraction, exponent = math.frexp(factor)
    multiplier = int(math.copysign(int(abs(fraction) * 2**31 + 0.5), fraction))
    carried = multiplier == 1 << 31
    shift = 31 - exponent - carried
    return Scale(0, 31) if shift > 62 else Scale(multiplier >> carried, shift)


def apply_scale(values: NDArray[np.int64], scale: Scale) -> NDArray[np.int64]:
    """The NPU's double rounding, for values below 2^31."""
    product = values * scale.multiplier
    if scale.shift > 31:
        product = product + np.where(values < 0, -(1 << 30), 1 << 30)
    return (product + (1 << scale.shift >> 1)) >> scale.shift


def stored_values(tensor: Tensor) -> NDArray[np.int64]:
    """Every value of an 8-bit tensor's type, in the order of a table's entries."""
    lowest, highest = limits(tensor.dtype)
    return np.arange(lowest, highest + 1, dtype=np.int64)


def saturate(values: NDArray[Any], tensor: Tensor) -> NDArray[Any]:
    return np.asarray(values.clip(*limits(tensor.dtype)), tensor.dtype)


def clamp(site: Site, name: str | None = None) -> Activation:
    """The stored range of the output under a RELU: the one named, or else the operator's fused activation."""
    lowest, highest = limits(site.output.dtype)
    name = name or ACTIVATION_NAMES[site.option("fusedActivationFunction")]
    if name == "NONE":
        return Activation(lowest, highest)
    with np.errstate(over="ignore"):
        steps = np.array(_REAL_RANGES[name], np.float32) / np.float32(site.scale(site.output))
    bounds = round_half_away(np.clip(steps, -(2.0**20), 2.0**20)) + site.zero_point(site.output)
    return Activation(max(lowest, int(bounds[0])), min(highest, int(bounds[1])))


def factor_fault(factor: float, limit: float = MAX_FACTOR) -> str | None:
    if factor < limit:
        return None
    return f"it rescales by {factor:.3g} and the limit is {limit:.3g}: calibrate the output's range again"
