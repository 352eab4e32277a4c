"""The kernels that TFLite Micro comes with, as of October 2026."""

from compiler.tflite.model import NPU_OPERATOR, Operator, Subgraph

BUILTIN_KERNELS = frozenset(
    """
    ABS ADD ADD_N ARG_MAX ARG_MIN ASSIGN_VARIABLE AVERAGE_POOL_2D BATCH_MATMUL BATCH_TO_SPACE_ND BROADCAST_ARGS
    BROADCAST_TO CALL_ONCE CAST CEIL CONCATENATION CONV_2D COS CUMSUM DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE DIV
    DYNAMIC_UPDATE_SLICE ELU EMBEDDING_LOOKUP EQUAL EXP EXPAND_DIMS FILL FLOOR FLOOR_DIV FLOOR_MOD FULLY_CONNECTED
    GATHER GATHER_ND GREATER GREATER_EQUAL HARD_SWISH IF L2_NORMALIZATION L2_POOL_2D LEAKY_RELU LESS LESS_EQUAL LOG
    LOGICAL_AND LOGICAL_NOT LOGICAL_OR LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL NEG
    NOT_EQUAL PACK PAD PADV2 PRELU QUANTIZE READ_VARIABLE REDUCE_ALL REDUCE_MAX REDUCE_MIN RELU RELU6 RESHAPE
    RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 ROUND RSQRT SELECT_V2 SHAPE SIN SLICE SOFTMAX SPACE_TO_BATCH_ND
    SPACE_TO_DEPTH SPLIT SPLIT_V SQRT SQUARE SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM SVDF TANH TRANSPOSE
    TRANSPOSE_CONV UNIDIRECTIONAL_SEQUENCE_LSTM UNPACK VAR_HANDLE WHILE ZEROS_LIKE
    """.split()  # noqa: SIM905
)
_SIGNAL_KERNELS = (
    *("Delay", "Energy", "FftAutoScale", "FilterBank", "FilterBankLog", "FilterBankSpectralSubtraction"),
    *("FilterBankSquareRoot", "Framer", "Irfft", "OverlapAdd", "PCAN", "Rfft", "Stacker", "Window"),
)
CUSTOM_KERNELS = frozenset(
    {NPU_OPERATOR, "CIRCULAR_BUFFER", "TFLite_Detection_PostProcess", "TFLM_DECODE"}
    | {f"Signal{name}" for name in _SIGNAL_KERNELS}
)
# The common ones among the many that it has for int8 and not for uint8.
WITHOUT_UINT8 = frozenset(
    {"ABS", "ADD", "AVERAGE_POOL_2D", "CONCATENATION", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "LOGISTIC"}
    | {"MAX_POOL_2D", "MEAN", "MUL", "PAD", "RELU", "RELU6", "SOFTMAX", "SUB", "TANH", "TRANSPOSE"}
)
_WITHOUT_INT16 = frozenset({"ARG_MAX", "ARG_MIN", "HARD_SWISH"})
_KEEP_THEIR_WIDTH = frozenset({"CONV_2D", "FULLY_CONNECTED"})
# It does not refuse another type of output, but takes the bytes of one type for the other's.
_OF_ONE_TYPE = frozenset({"ADD", "DEPTHWISE_CONV_2D", "MUL", "SUB"})
# Float activations with quantised weights.
_WITHOUT_HYBRID = _KEEP_THEIR_WIDTH | {"BATCH_MATMUL", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"}


def missing_kernel(operator: Operator, graph: Subgraph) -> str | None:
    """What to call the kernel that the operator needs, if TFLite Micro is known to lack it."""
    if operator.label not in (CUSTOM_KERNELS if operator.type == "CUSTOM" else BUILTIN_KERNELS):
        return operator.label
    if operator.type in WITHOUT_UINT8 and any(graph.tensors[index].type == "UINT8" for index in operator.outputs):
        return f"uint8 {operator.type}"
    types = [graph.tensors[index].type for index in (*operator.inputs[:1], *operator.outputs[:1])]
    if operator.type in _WITHOUT_INT16 and "INT16" in types:
        return f"int16 {operator.type}"
    if operator.type in _KEEP_THEIR_WIDTH and types == ["INT8", "INT16"]:
        return f"widening {operator.type}"
    if operator.type in _OF_ONE_TYPE and len(set(types)) > 1:
        return f"mixed-type {operator.type}"
    weights = [graph.tensors[index].type for index in operator.inputs[1:2] if index >= 0]
    if operator.type in _WITHOUT_HYBRID and types[-1:] == ["FLOAT32"] and weights not in ([], ["FLOAT32"]):
        return f"hybrid {operator.type}"
    return None
