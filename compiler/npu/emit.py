"""Commands to the driver payload of one `ethos-u` operator."""

import struct
from collections.abc import Sequence
from functools import cache

from compiler.errors import ModelError
from compiler.ir.feature_map import FeatureMap
from compiler.ir.operations import Kind, Operation, Pair, Scalar
from compiler.ir.tensor import INT16, INT32, DType, limits
from compiler.npu import isa
from compiler.npu.blocks import has_wide_accumulators
from compiler.npu.commands import Command, DmaCommand, KernelCommand
from compiler.npu.hazards import Hazards
from compiler.npu.isa import ActivationFunction, ClipRange, DriverAction, ElementwiseMode, InputScaling, Op, PoolMode
from compiler.npu.registers import RegisterWriter, packed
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
_LOWEST, _HIGHEST = limits(INT16)  # of the clamp; a 32-bit output ignores it
# Looking a member up in its enum is slow.
_START_DMA, _NOT_UPSCALED = (Op.DMA_START, 0), isa.Upscale.NONE
_ACCUMULATORS = (isa.Accumulator.INT32, isa.Accumulator.INT40)

# Registers that are written together.
_DMA = ("DMA0_SRC_REGION", "DMA0_SRC", "DMA0_DST_REGION", "DMA0_DST", "DMA0_LEN")
_MAP_PARTS = ("REGION", "BASE0", "BASE1", "BASE2", "BASE3", "WIDTH0_M1", "HEIGHT0_M1", "HEIGHT1_M1")
_IFM, _IFM2, _OFM = (
    tuple(f"{name}_{part}" for part in (*_MAP_PARTS, "STRIDE_Y", "STRIDE_X", "STRIDE_C", "ZERO_POINT"))
    for name in ("IFM", "IFM2", "OFM")
)
_OFM_SIZES = tuple(f"{name}_{axis}_M1" for axis in ("HEIGHT", "WIDTH", "DEPTH") for name in ("OFM", "OFM_BLK"))
_PADS = ("IFM_PAD_TOP", "IFM_PAD_LEFT", "IFM_PAD_BOTTOM", "IFM_PAD_RIGHT")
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
            source, target, start = command.source, command.target, _START_DMA
            out.set_each(_DMA, (source.region, source.address, target.region, target.address, source.length))
        else:
            _set_kernel(out, command, npu)
            out.set("BLOCKDEP", hazards.block_dependency)
            start = _OPCODES[command.operation.kind]
        for wait in waits:
            out.operation(*wait)
        out.operation(*start)
    out.operation(Op.STOP, 0xFFFF)
    return out.to_bytes()


def _set_kernel(out: RegisterWriter, command: KernelCommand, npu: Accelerator) -> None:
    operation, block, ifm, ofm = command.operation, command.block, command.ifm, command.ofm
    _set_feature_map(out, _IFM, ifm, operation.ifm.zero_point)
    out.set("IFM_PRECISION", _ifm_precision(ifm.dtype, ifm.layout, operation.input_scaling))
    out.set("IFM_DEPTH_M1", ifm.shape[2])
    out.set("IFM_UPSCALE", _NOT_UPSCALED)
    global_scale = operation.filters is None and operation.kind not in _UNSCALED
    _set_feature_map(out, _OFM, ofm, operation.ofm.zero_point)
    out.set("OFM_PRECISION", _ofm_precision(ofm.dtype, ofm.layout, global_scale, operation.rounding))
    (height, width, depth), shram = ofm.shape, Shram(operation, block.traversal, npu)
    out.set_each(_OFM_SIZES, (height, block.height, width, block.width, depth, block.depth))
    out.set("IFM_IB_END", shram.input_end(block.height, block.width, block.depth))
    out.set("AB_START", shram.accumulator_start(block.height, block.width, block.depth))
    out.set("ACC_FORMAT", _ACCUMULATORS[has_wide_accumulators(operation)])
    _set_activation(out, command, npu)

    if not operation.kind.is_elementwise:
        _set_window(out, operation, block.traversal)
    if weights := command.weights:
        out.set_each(_WEIGHTS, (weights.region, weights.address, weights.length))
    if scales := command.scales:
        out.set_each(_SCALES, (scales.region, scales.address, scales.length))
    if operation.filters is None:
        out.set("OFM_SCALE", operation.scale.multiplier, operation.scale.shift)
    if operation.kind in _ADDING:
        out.set("OPA_SCALE", operation.input_scale.multiplier, operation.input_scale.shift)
        both = operation.input_scaling == InputScaling.BOTH_16_BIT
        out.set("OPB_SCALE", (operation.b_multiplier or operation.input_scale.multiplier) if both else 0)
    if isinstance(operation.ifm2, Scalar):
        out.set("IFM2_BROADCAST", _broadcast(False, False, False, True, operation.swapped))
        out.set("IFM2_SCALAR", operation.ifm2.value)
        out.set("IFM2_ZERO_POINT", operation.ifm2.zero_point)
        out.set("IFM2_PRECISION", _precision("IFM2_PRECISION", ifm.dtype, isa.Layout.NHWC))
    elif operation.ifm2 and (ifm2 := command.ifm2):
        rows, columns, channels = ifm2.shape
        spread = _broadcast(rows != height, columns != width, channels != depth, False, operation.swapped)
        out.set("IFM2_BROADCAST", spread)
        _set_feature_map(out, _IFM2, ifm2, operation.ifm2.zero_point)
        out.set("IFM2_PRECISION", _precision("IFM2_PRECISION", ifm2.dtype, ifm2.layout))
        out.set("IFM2_IB_START", shram.ifm2_start(block.height, block.width, block.depth))


def _set_feature_map(out: RegisterWriter, names: tuple[str, ...], place: FeatureMap, zero_point: int) -> None:
    region, base0, base1, base2, base3, width0, height0, height1 = names[:8]
    out.set(region, place.region)
    out.set(base0, place.base)
    if not out.knows(base1):  # an unused tile's base is never read, but one stream checker wants it written once
        out.set_each((base1, base2, base3), (0, 0, 0))
    # The first tile holds everything as long as it is no smaller, so its size seldom needs writing.
    out.set_at_least(width0, place.shape[1])
    if place.wrap:
        row, base = place.wrap
        out.set_each((base2, height0, height1), (base, row, row))
    else:
        out.set_at_least(height0, place.shape[0])
        out.set_at_least(height1, place.shape[0])
    out.set_each(names[8:], (place.stride_y, place.stride_x, place.stride_c, zero_point))


def _set_window(out: RegisterWriter, operation: Operation, traversal: Traversal) -> None:
    window = operation.window
    out.set_each(_PADS, window.pad_before + operation.pad_after)
    out.set("KERNEL_HEIGHT_M1", window.extent(0))
    out.set("KERNEL_WIDTH_M1", window.extent(1))
    out.set("KERNEL_STRIDE", _kernel_stride(window.stride, window.dilation, traversal))


def _set_activation(out: RegisterWriter, command: KernelCommand, npu: Accelerator) -> None:
    activation = command.operation.activation
    if command.table:
        slot = (command.table.address - npu.table_address) // isa.TABLE_SLOT_BYTES
        out.set("ACTIVATION", _activation(ActivationFunction.TABLE + slot, command.ofm.dtype == INT32))
    else:
        out.set("ACTIVATION", _activation(activation.function, False))
    out.set("ACTIVATION_MIN", activation.minimum if activation.minimum > _LOWEST else _LOWEST)
    out.set("ACTIVATION_MAX", activation.maximum if activation.maximum < _HIGHEST else _HIGHEST)


@cache
def _precision(name: str, dtype: DType, layout: isa.Layout) -> int:
    return packed(name, signed=dtype.kind == "i", size_log2=dtype.itemsize.bit_length() - 1, layout=layout)


@cache
def _ifm_precision(dtype: DType, layout: isa.Layout, input_scaling: InputScaling) -> int:
    return _precision("IFM_PRECISION", dtype, layout) | packed("IFM_PRECISION", input_scaling=input_scaling)


@cache
def _ofm_precision(dtype: DType, layout: isa.Layout, global_scale: bool, rounding: isa.Rounding) -> int:
    scaling = packed("OFM_PRECISION", global_scale=global_scale, rounding=rounding)
    return _precision("OFM_PRECISION", dtype, layout) | scaling


@cache
def _broadcast(height: bool, width: bool, depth: bool, scalar: bool, swapped: bool) -> int:
    return packed("IFM2_BROADCAST", height=height, width=width, depth=depth, scalar=scalar, swap_operands=swapped)


@cache
def _kernel_stride(stride: Pair, dilation: Pair, traversal: Traversal) -> int:
    return packed(
        "KERNEL_STRIDE",
        stride_y_m1=stride[0] - 1,
        stride_x_m1=stride[1] - 1,
        dilation_y_m1=dilation[0] - 1,
        dilation_x_m1=dilation[1] - 1,
        part_kernel_first=traversal == Traversal.PART_KERNEL_FIRST,
    )


@cache
def _activation(function: int, is_indexed_by_int8: bool) -> int:
    return packed(
        "ACTIVATION", function=function, clip_range=ClipRange.INT8 if is_indexed_by_int8 else ClipRange.OFM_TYPE
    )
