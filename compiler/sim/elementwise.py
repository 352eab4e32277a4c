"""An elementwise operation, as far as its output stage."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import ElementwiseMode, InputScaling
from compiler.sim.arithmetic import scale_each
from compiler.sim.operations import Kernel

Integers = NDArray[np.signedinteger[Any]]
_SCALED_AT_OUTPUT = (ElementwiseMode.MUL, ElementwiseMode.ADD, ElementwiseMode.SUB, ElementwiseMode.ABS)
_SUMS = (ElementwiseMode.ADD, ElementwiseMode.SUB)
_ANY_SIZE = 1 << 62


class Elementwise:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._is_32_bit = kernel, kernel.ifm.dtype.itemsize == 4
        multiplier, shift = kernel.ofm_scale or (1, 0)
        self._scale = 1 if self._is_32_bit else multiplier, shift
        self.output_scale = self._scale if kernel.mode in _SCALED_AT_OUTPUT else (1, 0)
        self._lift = 20 if kernel.ifm.dtype.itemsize == 1 else 15
        a, b = kernel.ifm.reach, kernel.ifm2.reach if kernel.ifm2 else abs(kernel.scalar or 0)
        self.reach = self._reach(*((b, a) if kernel.swap_operands else (a, b)))
        self._dtype = np.int32 if max(self.reach, a, b) < 1 << 31 else np.int64

    def sums(self, ifm: NDArray[Any], ifm2: NDArray[Any] | None, top: int, rows: int) -> Integers:
        """Flat, for these rows of the OFM."""
        kernel = self._kernel
        a = self._centred(ifm[top : top + rows], kernel.ifm.zero_point)
        if kernel.ifm2 and ifm2 is not None:
            b = self._centred(ifm2[top : top + rows] if len(ifm2) > 1 else ifm2, kernel.ifm2.zero_point)
        else:
            b = np.array(kernel.scalar or 0, self._dtype, ndmin=3)
        return (self._combine(b, a) if kernel.swap_operands else self._combine(a, b)).ravel()

    def _centred(self, stored: NDArray[Any], zero_point: int) -> Integers:
        values: Integers = stored.astype(self._dtype, order="C")
        if zero_point:
            values -= zero_point
        return values

    def _reach(self, a: int, b: int) -> int:
        """Bounds the size of the results, given those of the operands."""
        kernel = self._kernel
        if kernel.mode is ElementwiseMode.MUL:
            return a * b
        if kernel.mode in (ElementwiseMode.MIN, ElementwiseMode.MAX, ElementwiseMode.ABS):
            return max(a, b)
        if kernel.mode not in _SUMS:
            return _ANY_SIZE
        multiplier, shift = kernel.opa_scale
        if self._is_32_bit:
            return a + b
        if kernel.input_scaling == InputScaling.BOTH_16_BIT:
            return a * (multiplier & 0xFFFF) + b * kernel.opb_scale
        return (max(a, b) * multiplier >> shift) + 1 + (max(a, b) << self._lift)

    def _combine(self, a: Integers, b: Integers) -> Integers:
        kernel = self._kernel
        match kernel.mode:
            case ElementwiseMode.MUL:
                return a * b
            case ElementwiseMode.ADD | ElementwiseMode.SUB:
                a, b = (a, b) if self._is_32_bit else self._scaled_operands(a, b)
                return a + b if kernel.mode is ElementwiseMode.ADD else a - b
            case ElementwiseMode.MIN:
                return np.minimum(a, b)
            case ElementwiseMode.MAX:
                return np.maximum(a, b)
            case ElementwiseMode.LRELU:
                return np.where(a >= 0, a, _scaled(a, *self._scale, kernel.rounding))
            case ElementwiseMode.ABS:
                return np.abs(a)
            case ElementwiseMode.CLZ:
                bit_lengths: Integers = np.frexp(a & 0xFFFFFFFF)[1]
                return 32 - bit_lengths
            case ElementwiseMode.SHR:
                a, b = np.broadcast_arrays(a, b)
                return _scaled(a, 1, b & 63, kernel.rounding)
            case _:
                return a << (b & 31)

    def _scaled_operands(self, a: Integers, b: Integers) -> tuple[Integers, Integers]:
        kernel, lift = self._kernel, self._lift
        multiplier, shift = kernel.opa_scale
        if kernel.input_scaling == InputScaling.BOTH_16_BIT:
            a *= multiplier & 0xFFFF
            b *= kernel.opb_scale
            return a, b
        if kernel.input_scaling == InputScaling.OPERAND_A_32_BIT:
            return _scaled(a << lift, multiplier, shift + lift, kernel.input_rounding), b << (lift - 1)
        return a << (lift - 1), _scaled(b << lift, multiplier, shift + lift, kernel.input_rounding)


def _scaled(values: Integers, multiplier: int, shifts: Integers | int, rounding: int) -> Integers:
    results = values.astype(np.int64, order="C")
    scale_each(results.ravel().data, multiplier, np.asarray(shifts, np.int64).ravel().data, rounding)
    return results
