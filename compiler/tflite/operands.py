"""What TFLite asks of an operator's operands, wherever it runs. Its kernels take much of this on trust, and crash."""

from compiler.tflite.model import NO_TENSOR, NUMPY_TYPES, Operator, Subgraph, Tensor

Fault = tuple[Tensor, str]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These copy or compare elements, so all their outputs have the type of their first input.
_KEEP_THEIR_TYPE = _names("""
    AVERAGE_POOL_2D BATCH_TO_SPACE_ND BROADCAST_TO DEPTH_TO_SPACE EXPAND_DIMS GATHER GATHER_ND L2_POOL_2D MAX_POOL_2D
    MIRROR_PAD PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR REVERSE_V2 SLICE
    SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK
""")
_OF_ONE_TYPE = _names("ADD_N CONCATENATION MAXIMUM MINIMUM PACK")
_COMPARISONS = _names("EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL NOT_EQUAL")
_WEIGHTED = _names("BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED SVDF TRANSPOSE_CONV")
_LSTM = "UNIDIRECTIONAL_SEQUENCE_LSTM"
# These mean nothing on narrow integers with no scale.
_NEED_SCALES = _WEIGHTED | _names("""
    ELU EXP GELU HARD_SWISH L2_NORMALIZATION LEAKY_RELU LOG LOGISTIC LOG_SOFTMAX PRELU RSQRT SOFTMAX SQRT TANH
""")
_NARROW_INTEGERS = ("INT8", "UINT8", "INT16")
_NOT_NUMBERS = ("STRING", "RESOURCE", "VARIANT")


def operand_fault(operator: Operator, graph: Subgraph) -> Fault | None:
    """A tensor, and what is wrong with it as an operand."""
    inputs = [graph.tensors[index] for index in operator.inputs if index >= 0]
    outputs = [graph.tensors[index] for index in operator.outputs]
    for tensor, wanted in _required_types(operator, inputs, outputs):
        if tensor.type != wanted:
            return tensor, f"is {tensor.type}, and must be {wanted}"
    if operator.type in _WEIGHTED or operator.type == _LSTM:
        for position, tensor in enumerate((*inputs, *outputs)):
            may_be_packed = tensor.data and len(tensor.shape) > 1 and position > 0
            if tensor.type in _NOT_NUMBERS or not (tensor.type in NUMPY_TYPES or may_be_packed):
                return tensor, f"is {tensor.type}, and no kernel takes that"
    for tensor in (*inputs, *outputs) if operator.type in _NEED_SCALES else ():
        if tensor.type in _NARROW_INTEGERS and not (tensor.quantisation or "quantisation_details" in tensor.extras):
            return tensor, f"is {tensor.type}, and needs a scale"
    return None


def _required_types(operator: Operator, inputs: list[Tensor], outputs: list[Tensor]) -> list[tuple[Tensor, str]]:
    if not inputs or NO_TENSOR in operator.inputs[:2]:  # lowering names an operand that is missing
        return []
    if operator.type in _COMPARISONS:
        return [(inputs[-1], inputs[0].type), *((tensor, "BOOL") for tensor in outputs)]
    if operator.type in _OF_ONE_TYPE:
        return [(tensor, inputs[0].type) for tensor in (*inputs, *outputs)]
    if operator.type in _KEEP_THEIR_TYPE or operator.type == "SPLIT":
        return [(tensor, inputs[-1 if operator.type == "SPLIT" else 0].type) for tensor in outputs]
    return []
