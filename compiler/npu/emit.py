"""Commands to the driver payload of one `ethos-u` operator."""

import struct
from collections.abc import Sequence

from compiler.errors import ModelError
from compiler.ir.feature_map import FeatureMap
from compiler.ir.operations import Kind, Operand, Operation, Scalar
from compiler.ir.tensor import INT16, INT32, limits
from compiler.npu import isa
from compiler.npu.blocks import has_wide_accumulators
from compiler.npu.commands import Command, DmaCommand, KernelCommand
from compiler.npu.hazards import Hazards
from compiler.npu.isa import ActivationFunction, ClipRange, DriverAction, ElementwiseMode, InputScaling, Op, PoolMode
from compiler.npu.registers import RegisterWriter
from compiler.npu.shram import Shram
from compiler.npu.weights.order import Traversal
from compiler.target.accelerators import Accelerator

_OPCODES: dict[Kind, tuple[Op, int]] = {
    Kind.CONV: (Op.CONV, 0),
    Kind.DEPTHWISE: (Op.DEPTHWISE, 0),
    Kind.MAX_POOL: (Op.POOL, PoolMode.MAX),
    Kind.SUM_POOL: (Op.POOL, PoolMode.AVERAGE),
    Kind.REDUCE_SUM: (Op.POOL, PoolMode.REDUCE_SUM),
} | {kind: (Op.ELEMENTWISE, ElementwiseMode[kind.name]) for kind in Kind if kind.is_elementwise}
HEADER_BYTES = 32  # of the payload, before the stream
_UNSCALED = (Kind.MIN, Kind.MAX, Kind.CLZ, Kind.SHR, Kind.SHL)
_ADDING = (Kind.ADD, Kind.SUB)
_OPTIMISER_VERSION = 0x10  # the driver only logs it

# Names of registers, put together once.
_MAP_PARTS = ("REGION", "BASE0", "BASE1", "BASE2", "BASE3", "WIDTH0_M1", "HEIGHT0_M1", "HEIGHT1_M1")
_IFM, _IFM2, _OFM = (
    tuple(f"{name}_{part}" for part in (*_MAP_PARTS, "STRIDE_Y", "STRIDE_X", "STRIDE_C", "ZERO_POINT"))
    for name in ("IFM", "IFM2", "OFM")
)
_OFM_SIZES = [(f"OFM_{axis}_M1", f"OFM_BLK_{axis}_M1") for axis in ("HEIGHT", "WIDTH", "DEPTH")]
_WEIGHTS, _SCALES = ((f"{name}_REGION", f"{name}_BASE", f"{name}_LENGTH") for name in ("WEIGHT", "SCALE"))


def emit_payload(commands: Sequence[Command], npu: Accelerator) -> bytes:
    stream = _emit_stream(commands, npu)
    if len(stream) >= isa.MAX_STREAM_BYTES:
        message = f"The model needs {len(stream):,} bytes of commands and the NPU takes 16 MiB. Use a smaller batch."
        raise ModelError(message, code="model_too_large")
    words = len(stream) // 4
    header = (
        isa.PAYLOAD_MAGIC,
        DriverAction.CONFIG | _OPTIMISER_VERSION << 16,
        npu.config_word,
        isa.ARCHITECTURE_ID,
        *[DriverAction.NOP] * 3,  # so that the stream starts on a 16-byte boundary
        DriverAction.STREAM | words >> 16 << 8 | (words & 0xFFFF) << 16,
    )
    return struct.pack("<8I", *header) + stream


def _emit_stream(commands: Sequence[Command], npu: Accelerator) -> bytes:
    out, hazards = RegisterWriter(), Hazards(npu)
    if npu.is_u65:
        out.set("PARALLEL_MODE", 0)
    for command in commands:
        waits = hazards.issue(command)
        if isinstance(command, DmaCommand):
            _set_dma(out, command)
            start = (Op.DMA_START, 0)
        else:
            _set_kernel(out, command, npu)
            out.set("BLOCKDEP", hazards.block_dependency)
            start = _OPCODES[command.operation.kind]
        for op, param in (*waits, start):
            out.operation(op, param)
    out.operation(Op.STOP, 0xFFFF)
    return out.to_bytes()


def _set_dma(out: RegisterWriter, dma: DmaCommand) -> None:
    out.set("DMA0_SRC_REGION", dma.source.region)
    out.set("DMA0_SRC", dma.source.address)
    out.set("DMA0_DST_REGION", dma.target.region)
    out.set("DMA0_DST", dma.target.address)
    out.set("DMA0_LEN", dma.source.length)


def _set_kernel(out: RegisterWriter, command: KernelCommand, npu: Accelerator) -> None:
    operation, block, kind = command.operation, command.block, command.operation.kind
    _set_feature_map(out, _IFM, command.ifm, operation.ifm)
    _set_precision(out, "IFM_PRECISION", command.ifm, input_scaling=operation.input_scaling)
    out.set("IFM_DEPTH_M1", command.ifm.shape[2])
    out.set("IFM_UPSCALE", isa.Upscale.NONE)
    global_scale = operation.filters is None and kind not in _UNSCALED
    _set_feature_map(out, _OFM, command.ofm, operation.ofm)
    _set_precision(out, "OFM_PRECISION", command.ofm, global_scale=global_scale, rounding=operation.rounding)
    sides = (block.height, block.width, block.depth)
    for axis, (size_name, side_name) in enumerate(_OFM_SIZES):
        out.set(size_name, command.ofm.shape[axis])
        out.set(side_name, sides[axis])
    shram = Shram(operation, block.traversal, npu)
    out.set("IFM_IB_END", shram.input_end(*sides))
    out.set("AB_START", shram.accumulator_start(*sides))
    out.set("ACC_FORMAT", isa.Accumulator.INT40 if has_wide_accumulators(operation) else isa.Accumulator.INT32)
    _set_activation(out, command, npu)

    if not kind.is_elementwise:
        _set_window(out, operation, block.traversal)
    for (region, base, length), span in ((_WEIGHTS, command.weights), (_SCALES, command.scales)):
        if span:
            out.set(region, span.region)
            out.set(base, span.address)
            out.set(length, span.length)
    if operation.filters is None:
        out.set("OFM_SCALE", operation.scale.multiplier, operation.scale.shift)
    if kind in _ADDING:
        out.set("OPA_SCALE", operation.input_scale.multiplier, operation.input_scale.shift)
        both = operation.input_scaling == InputScaling.BOTH_16_BIT
        out.set("OPB_SCALE", (operation.b_multiplier or operation.input_scale.multiplier) if both else 0)
    if isinstance(operation.ifm2, Scalar):
        out.set_fields("IFM2_BROADCAST", scalar=1, swap_operands=operation.swapped)
        out.set("IFM2_SCALAR", operation.ifm2.value)
        out.set("IFM2_ZERO_POINT", operation.ifm2.zero_point)
        out.set_fields("IFM2_PRECISION", **_element_fields(command.ifm))
    elif operation.ifm2 and command.ifm2:
        height, width, depth = (own != full for own, full in zip(command.ifm2.shape, command.ofm.shape, strict=True))
        out.set_fields("IFM2_BROADCAST", height=height, width=width, depth=depth, swap_operands=operation.swapped)
        _set_feature_map(out, _IFM2, command.ifm2, operation.ifm2)
        _set_precision(out, "IFM2_PRECISION", command.ifm2)
        out.set("IFM2_IB_START", shram.ifm2_start(*sides))


def _element_fields(feature_map: FeatureMap) -> dict[str, int]:
    return {"signed": feature_map.dtype.kind == "i", "size_log2": feature_map.dtype.itemsize.bit_length() - 1}


def _set_precision(out: RegisterWriter, name: str, place: FeatureMap, **others: int) -> None:
    out.set_fields(name, layout=place.layout, **_element_fields(place), **others)


def _set_feature_map(out: RegisterWriter, names: tuple[str, ...], place: FeatureMap, operand: Operand) -> None:
    region, base0, base1, base2, base3, width0, height0, height1, stride_y, stride_x, stride_c, zero_point = names
    out.set(region, place.region)
    out.set(base0, place.base)
    # An unused tile's base is never read, but one stream checker wants it written once.
    for base in (base1, base2, base3):
        out.set_at_least(base, 0)
    # The first tile holds everything as long as it is no smaller, so its size seldom needs writing.
    out.set_at_least(width0, place.shape[1])
    if place.wrap:
        out.set(base2, place.wrap[1])
        out.set(height0, place.wrap[0])
        out.set(height1, place.wrap[0])
    else:
        out.set_at_least(height0, place.shape[0])
        out.set_at_least(height1, place.shape[0])
    out.set(stride_y, place.stride_y)
    out.set(stride_x, place.stride_x)
    out.set(stride_c, place.stride_c)
    out.set(zero_point, operand.zero_point)


def _set_window(out: RegisterWriter, operation: Operation, traversal: Traversal) -> None:
    window = operation.window
    (top, left), (bottom, right) = window.pad_before, operation.pad_after
    out.set("IFM_PAD_TOP", top)
    out.set("IFM_PAD_LEFT", left)
    out.set("IFM_PAD_BOTTOM", bottom)
    out.set("IFM_PAD_RIGHT", right)
    out.set("KERNEL_HEIGHT_M1", window.extent(0))
    out.set("KERNEL_WIDTH_M1", window.extent(1))
    out.set_fields(
        "KERNEL_STRIDE",
        stride_y_m1=window.stride[0] - 1,
        stride_x_m1=window.stride[1] - 1,
        dilation_y_m1=window.dilation[0] - 1,
        dilation_x_m1=window.dilation[1] - 1,
        part_kernel_first=traversal == Traversal.PART_KERNEL_FIRST,
    )


def _set_activation(out: RegisterWriter, command: KernelCommand, npu: Accelerator) -> None:
    activation = command.operation.activation
    function, clip_range = int(activation.function), ClipRange.OFM_TYPE
    if command.table:
        function = ActivationFunction.TABLE + (command.table.address - npu.table_address) // isa.TABLE_SLOT_BYTES
        clip_range = ClipRange.INT8 if command.ofm.dtype == INT32 else clip_range
    out.set_fields("ACTIVATION", function=function, clip_range=clip_range)
    lowest, highest = limits(INT16)  # a 32-bit output ignores the bounds
    out.set("ACTIVATION_MIN", max(activation.minimum, lowest))
    out.set("ACTIVATION_MAX", min(activation.maximum, highest))
