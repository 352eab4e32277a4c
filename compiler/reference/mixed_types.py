"""Sums and products in combinations of types that no runtime has a kernel for.

Each is TFLite's arithmetic for the input's type, stored in the output's.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from compiler.reference.elementwise import SUM_HEADROOM_BITS, common_scale, require_below_one
from compiler.reference.fixed_point import Rescale, centred, clamp_range, stored, sums_in_64_bits, weighted_rescale
from compiler.reference.node import Array, Kernel, Node, Refusal, scale_of
from compiler.tflite.schema import PADDING_NAMES


def arithmetic(node: Node) -> Kernel | None:
    """ADD, SUB and MUL. LiteRT would take the bytes of one type for another's."""
    a, b, output = node.input(0), node.input(1), node.output
    if a.type == b.type == output.type:
        return None
    if a.type != b.type or a.type not in SUM_HEADROOM_BITS or output.type not in (*SUM_HEADROOM_BITS, "INT32"):
        raise Refusal(f"it takes {a.type} and {b.type} to {output.type}".lower())
    if node.operator.type == "MUL":
        return _product(node)
    lift, sign, bounds = 2 ** SUM_HEADROOM_BITS[a.type], -1 if node.operator.type == "SUB" else 1, clamp_range(node)
    factor = common_scale(node) / lift / scale_of(output)
    require_below_one(factor)
    from_a, from_b = (Rescale.by(scale_of(operand) / common_scale(node)) for operand in (a, b))
    into_output = Rescale.by(factor)

    def run(inputs: Sequence[Any]) -> list[Any]:
        total = from_a(centred(inputs[0], a) * lift) + sign * from_b(centred(inputs[1], b) * lift)
        return [stored(into_output(total), output, bounds)]

    return run


def _product(node: Node) -> Kernel:
    a, b, output, bounds = node.input(0), node.input(1), node.output, clamp_range(node)
    rescale = Rescale.by(scale_of(a) * scale_of(b) / scale_of(output))
    return lambda inputs: [stored(rescale(centred(inputs[0], a) * centred(inputs[1], b)), output, bounds)]


def convolution(node: Node) -> Kernel | None:
    """With an output of another width, or a bias of a width that the runtimes do not pair with the input's."""
    x, weights, bias, output = node.input(0), node.input(1), node.optional(2), node.output
    is_depthwise = node.operator.type == "DEPTHWISE_CONV_2D"
    odd_bias = "INT64" if x.type != "INT16" else "INT32" if is_depthwise else None
    if not {x.type, output.type} <= SUM_HEADROOM_BITS.keys() or weights.type not in ("INT8", "UINT8"):
        return None
    if not weights.is_dense_constant or (x.type == output.type and not (bias and bias.type == odd_bias)):
        return None
    if not len(x.shape) == len(weights.shape) == len(output.shape) == 4 or not weights.elements:
        raise Refusal("its input, weights and output must have four axes")
    filters = centred(weights.values(), weights).swapaxes(0, 3 * is_depthwise)
    rescale = weighted_rescale(x, weights, scale_of(output), is_dense=False, wide=sums_in_64_bits(node))

    def run(inputs: Sequence[Any]) -> list[Any]:
        sums = _correlate(node, centred(inputs[0], x), filters).astype(np.int64)
        return [stored(rescale(sums + inputs[2].ravel() if bias else sums), output, clamp_range(node))]

    return run


def _correlate(node: Node, image: Array, filters: Array) -> Array:
    """Filters are output × height × width × the input channels of their group."""
    (batch, _, _, depth), (outputs, *taps, group_depth) = image.shape, filters.shape
    counts, groups = node.output.shape[1:3], depth // group_depth
    if not groups or depth % group_depth or outputs % groups or node.output.shape[::3] != (batch, outputs):
        raise Refusal("its weights do not take its input's channels to its output's")
    rows, columns = (_positions(node, axis, image.shape[axis], taps[axis - 1]) for axis in (1, 2))
    image = np.pad(image, [(0, 0), (1, 1), (1, 1), (0, 0)])
    sums = np.zeros((batch, *counts, groups, outputs // groups))
    for y, x in product(*map(range, taps)):
        seen = image[:, rows[y][:, None], columns[x]].reshape(batch, *counts, groups, group_depth)
        sums += np.einsum("byxgi,goi->byxgo", seen, filters[:, y, x].reshape(groups, -1, group_depth))
    return sums.reshape(batch, *counts, outputs)


def _positions(node: Node, axis: int, size: int, taps: int) -> Array:
    """What each tap of each output sees, within a border of one that stands for all padding, however wide."""
    name, count = "HW"[axis - 1], node.output.shape[axis]
    stride, gap = node.option(f"stride{name}"), node.option(f"dilation{name}Factor", 1)
    extent, is_padded = (taps - 1) * gap + 1, PADDING_NAMES.get(node.option("padding")) == "SAME"
    if min(stride, gap) < 1 or count != (size - (1 if is_padded else extent)) // stride + 1:
        raise Refusal("its output's shape does not follow from its input's")
    before = max((count - 1) * stride + extent - size, 0) // 2
    positions: Array = np.add.outer(np.arange(taps) * gap, np.arange(count) * stride) - before
    return (positions + 1).clip(0, size + 1)
