"""Which kernel runs an operator: LiteRT's, unless TFLite Micro is known to give something else, neither has one,
or ours is much quicker."""

from collections.abc import Callable

from compiler.reference import convolution, dense, elementwise, exponentials, recurrent
from compiler.reference.extensions import extended_kernel
from compiler.reference.litert import LiteRtKernel
from compiler.reference.node import Kernel, Node, Refusal

# Each gives None for the cases in which LiteRT's kernel stands.
_MENDED: dict[str, Callable[[Node], Kernel | None]] = {
    "ADD": elementwise.add_or_sub,
    "ADD_N": elementwise.add_n,
    "CONV_2D": convolution.convolution,
    "DEPTHWISE_CONV_2D": convolution.convolution,
    "FULLY_CONNECTED": dense.fully_connected,
    "LOGISTIC": exponentials.sigmoid,
    "PRELU": elementwise.prelu,
    "QUANTIZE": elementwise.quantise,
    "SOFTMAX": exponentials.softmax,
    "SQUARED_DIFFERENCE": elementwise.squared_difference,
    "SUB": elementwise.add_or_sub,
    "SVDF": recurrent.svdf,
    "TANH": exponentials.sigmoid,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": recurrent.lstm,
}


def prepare_kernel(node: Node) -> Kernel:
    """Raises `Refusal` if there is none."""
    if node.operator.type == "CUSTOM":
        raise Refusal("it is a custom operator")
    if node.option("offset") and (node.option("beginMask") or node.option("endMask")):
        raise Refusal("it has both an offset and a mask")  # LiteRT's STRIDED_SLICE would crash
    mend = _MENDED.get(node.operator.type)
    return extended_kernel(node, prepare_kernel) or (mend and mend(node)) or LiteRtKernel(node)
