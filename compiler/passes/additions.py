"""An ADD or SUB of 8-bit tensors runs half again as fast if both operands take plain 16-bit multipliers.

The reference scales one operand by 32 bits. But a ratio of two 16-bit numbers is as good as a 32-bit fraction, and
there are only 65,536 pairs of inputs, so a candidate is simply tried on all of them.
"""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction

import numpy as np

from compiler.ir.graph import Graph
from compiler.ir.operations import Kind, Node, Operand, Operation, Scale
from compiler.lower.scaling import apply_scale, quantise_factor
from compiler.npu.isa import InputScaling, Rounding
from compiler.passes.output_stage import every_value

_HEADROOM = 20
_LARGEST_MULTIPLIER = 1 << 15  # the largest that Vela's streams hold
_WORTH_TRYING = 512  # elements


def simplify_additions(graph: Graph) -> Graph:
    return replace(graph, nodes=tuple(map(_simplified, graph.nodes)))


def _simplified(node: Node) -> Node:
    if not isinstance(node, Operation) or not isinstance(node.ifm2, Operand) or node.swapped:
        return node
    is_scaled = node.input_scaling != InputScaling.BOTH_16_BIT and node.rounding == Rounding.DOUBLE
    is_narrow = node.ifm.view.dtype.itemsize == node.ofm.view.dtype.itemsize == 1
    if not is_scaled or not is_narrow or node.ofm.view.elements < _WORTH_TRYING:
        return node
    a, b = (every_value(operand.view.dtype) - operand.zero_point for operand in (node.ifm, node.ifm2))
    b = -b if node.kind == Kind.SUB else b
    bounds = node.activation.minimum - node.ofm.zero_point, node.activation.maximum - node.ofm.zero_point
    finer = Scale(node.input_scale.multiplier, node.input_scale.shift + _HEADROOM)
    a_is_finer = node.input_scaling == InputScaling.OPERAND_A_32_BIT
    first, second = (
        apply_scale(values << _HEADROOM, finer) if is_finer else values << _HEADROOM - 1
        for values, is_finer in ((a, a_is_finer), (b, not a_is_finer))
    )
    wanted = apply_scale(first[:, None] + second, node.scale).clip(*bounds)
    hard = np.empty((2, 0), np.intp)  # pairs that an earlier candidate got wrong: they refute most others quickly
    for fine, coarse, scale in _candidates(finer, node.scale):
        by_a, by_b = (fine, coarse) if a_is_finer else (coarse, fine)
        left, right = by_a * scale.multiplier * a + (1 << scale.shift - 1), by_b * scale.multiplier * b
        if ((left[hard[0]] + right[hard[1]] >> scale.shift).clip(*bounds) != wanted[*hard]).any():
            continue
        wrong = (left[:, None] + right >> scale.shift).clip(*bounds) != wanted
        if not wrong.any():
            plain = replace(node, input_scaling=InputScaling.BOTH_16_BIT, input_scale=Scale(by_a), b_multiplier=by_b)
            return replace(plain, scale=scale, rounding=Rounding.NATURAL)
        hard = np.hstack([hard, np.divmod(np.flatnonzero(wrong), len(b))])
    return node


def _candidates(finer: Scale, result: Scale) -> Iterator[tuple[int, int, Scale]]:
    """Multipliers for the finer and the coarser operand, and the output's scale. The reference's own roundings push
    near-ties away from zero, so slightly larger scales are tried too."""
    ratio = Fraction(2 * finer.multiplier, 1 << finer.shift)
    factor = result.multiplier / 2**result.shift * 2 ** (_HEADROOM - 1)
    for nudge in (0, 1, -1, 3, -3):
        near = (ratio * (1 + Fraction(nudge, 1 << 27))).limit_denominator(_LARGEST_MULTIPLIER)
        scale = quantise_factor(factor / near.denominator)
        for extra in (0, 4, 16, 64):
            if 0 < scale.multiplier + extra < 1 << 31 and scale.shift > 0:
                yield near.numerator, near.denominator, Scale(scale.multiplier + extra, scale.shift)
