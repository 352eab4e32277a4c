"""Plays a stream's register writes and gives its operations.

Decoding never raises. What cannot be decoded (an unknown code, a reserved value, a register that was never set)
becomes a defect of the stream, so that it can still be listed and timed; the machine refuses to run it.
"""

from collections.abc import Container
from functools import cached_property, lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from compiler.npu import isa
from compiler.npu.isa import ActivationFunction, ClipRange, ElementwiseMode, Op, PoolMode
from compiler.records import record
from compiler.sim.addressing import FeatureMap, Shape, Span
from compiler.sim.commands import Command, read_commands, signed, unpack_fields
from compiler.sim.faults import Finding
from compiler.sim.operations import SHRAM, UNARY_MODES, Activation, Dma, Kernel, Operation, Wait, Window
from compiler.target.accelerators import Accelerator

TABLE_SLOT_BYTES = 256
_PARAMS: dict[int, Container[int]] = {
    Op.STOP: range(1 << 16),
    Op.CONV: (0,),
    Op.DEPTHWISE: (0,),
    Op.POOL: tuple(PoolMode),
    Op.ELEMENTWISE: tuple(ElementwiseMode),
    Op.DMA_START: (0,),
    Op.DMA_WAIT: (0, 1),
    Op.KERNEL_WAIT: range(4),
    Op.PMU_MASK: (0, 1),
}
# Fields and plain registers that have reserved values. Fp16 accumulators and 4×4 sub-kernels exist, but what they
# compute is not documented; the same goes for a second core and strided DMA.
_VALUES: dict[str, Container[int]] = {
    "size_log2": range(3),
    "layout": tuple(isa.Layout),
    "input_scaling": tuple(isa.InputScaling),
    "rounding": tuple(isa.Rounding),
    "stride_x_m1": range(3),
    "stride_y_m1": range(3),
    "small_sub_kernel": (0,),
    "function": (*ActivationFunction, *range(ActivationFunction.TABLE, ActivationFunction.TABLE + 8)),
    "clip_range": tuple(ClipRange),
    "dimensions_m1": (0,),
    "IFM_UPSCALE": tuple(isa.Upscale),
    "ACC_FORMAT": (isa.Accumulator.INT32, isa.Accumulator.INT40),
    "PARALLEL_MODE": (0,),
}
_CLIP_TYPES: dict[int, str] = {ClipRange.UINT8: "u1", ClipRange.INT8: "i1", ClipRange.INT16: "i2"}
_ELEMENT_TYPES = [[np.dtype(f"{kind}{size}") for size in (1, 2, 4)] for kind in "ui"]
_UNSCALED = {
    (Op.POOL, PoolMode.MAX),
    *((Op.ELEMENTWISE, ElementwiseMode[name]) for name in ("MIN", "MAX", "CLZ", "SHR", "SHL")),
}
_OPS = {op.value: op for op in Op}
_KERNEL_OPS = (Op.CONV, Op.DEPTHWISE, Op.POOL, Op.ELEMENTWISE)
_STOP, _NHCWB16 = Op.STOP, isa.Layout.NHCWB16

# Registers that are read together.
_BASES_AND_STRIDES = ("BASE0", "BASE1", "BASE2", "BASE3", "STRIDE_Y", "STRIDE_X", "STRIDE_C")
_MAP_PARTS = (*_BASES_AND_STRIDES, "REGION", "ZERO_POINT", "HEIGHT0_M1", "HEIGHT1_M1", "WIDTH0_M1")
_FEATURE_MAPS = {name: itemgetter(*(f"{name}_{part}" for part in _MAP_PARTS)) for name in ("IFM", "IFM2", "OFM")}
_PADS = ("IFM_PAD_TOP", "IFM_PAD_LEFT", "IFM_PAD_BOTTOM", "IFM_PAD_RIGHT")
_WINDOW = itemgetter("KERNEL_STRIDE", "KERNEL_HEIGHT_M1", "KERNEL_WIDTH_M1", *_PADS, "IFM_UPSCALE")
_OFM_SIZES = itemgetter(*(f"{name}_{axis}_M1" for name in ("OFM", "OFM_BLK") for axis in ("HEIGHT", "WIDTH", "DEPTH")))
_ACTIVATION = itemgetter("ACTIVATION", "ACTIVATION_MIN", "ACTIVATION_MAX")
_WEIGHTS, _SCALES = (itemgetter(f"{name}_REGION", f"{name}_BASE", f"{name}_LENGTH") for name in ("WEIGHT", "SCALE"))
_unpack = lru_cache(maxsize=1024)(unpack_fields)


@record
class Stream:
    size_bytes: int
    commands: tuple[Command, ...]
    operations: tuple[Operation, ...]
    defects: tuple[Finding, ...]

    @cached_property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(operation for operation in self.operations if isinstance(operation, Kernel))

    @cached_property
    def regions_used(self) -> frozenset[int]:
        operands: list[FeatureMap | Span | None] = []
        for op in self.operations:
            if isinstance(op, Kernel):
                operands += op.ifm, op.ifm2, op.ofm, op.weights, op.scales
            elif isinstance(op, Dma):
                operands += op.source, op.destination
        return frozenset(operand.region for operand in operands if operand is not None)


def decode_stream(data: bytes, accelerator: Accelerator, npu_operator: int) -> Stream:
    commands = read_commands(data)
    parser = _Parser(accelerator, npu_operator)
    registers, is_u65 = parser.registers, accelerator.is_u65
    for command in commands:
        offset, code, param, payload = command
        if write := _read_write(code, param, payload, is_u65):
            name, value, complaints = write
            registers[name] = value
            for complaint in complaints:
                parser.offset = offset
                parser.reject("field_range", f"{name}{complaint}")
            continue
        parser.offset = offset
        if code == _STOP:
            if command is not commands[-1]:
                parser.reject("stream_end", "commands follow STOP, and would never run")
            break
        parser.play(code, param)
    else:
        parser.offset = commands[-1].offset if commands else 0
        parser.reject("stream_end", "the stream ends with no STOP")
    return Stream(len(data), commands, tuple(parser.operations), tuple(parser.defects))


@lru_cache(maxsize=1 << 14)
def _read_write(code: int, param: int, payload: int | None, is_u65: bool) -> tuple[str, int, tuple[str, ...]] | None:
    """The register that a command writes, if any, its value, and what is wrong with that."""
    register = isa.REGISTERS_BY_CODE.get(code)
    if not register or (register.u65_only and not is_u65):
        return None
    name, payload, complaints = register.name, payload or 0, []
    if param == 0xFFFF and "_STRIDE_" in name:  # Vela's legacy core extends a negative stride's sign this far
        param = 0xFF
    if param >> register.param_bits or payload >> register.payload_bits:
        complaints.append(f" is given more bits than it has (parameter {param}, payload {payload})")
        param, payload = param % (1 << register.param_bits), payload % (1 << register.payload_bits)
    value = param << 32 | payload if register.payload_bits else param
    if register.is_address:
        return name, value % (1 << _address_bits(is_u65)), tuple(complaints)
    if name in isa.FIELDS and value & ~sum(1 << bit for bits in isa.FIELDS[name].values() for bit in bits):
        complaints.append(f" = 0x{value:04x} sets a reserved bit")
    for field, part in _unpack(name, value).items() if name in isa.FIELDS else ((name, value),):
        if field in _VALUES and part not in _VALUES[field]:
            complaints.append(f": {field} = {part} is reserved, or its effect is not documented")
    return name, value, tuple(complaints)


def _address_bits(is_u65: bool) -> int:
    return 40 if is_u65 else 32


def _element_type(precision: dict[str, int]) -> np.dtype[Any]:
    return _ELEMENT_TYPES[precision["signed"]][min(precision["size_log2"], 2)]


def _value(stored: int, dtype: np.dtype[Any]) -> int:
    return signed(stored, 16) if dtype.kind == "i" else stored


@lru_cache(maxsize=1024)
def _window(
    packed: int, height_m1: int, width_m1: int, top: int, left: int, bottom: int, right: int, upscale: int
) -> Window:
    fields = _unpack("KERNEL_STRIDE", packed)
    stride = (fields["stride_y_m1"] + 1, fields["stride_x_m1"] + 1)
    dilation = (fields["dilation_y_m1"] + 1, fields["dilation_x_m1"] + 1)
    return Window((height_m1 + 1, width_m1 + 1), stride, dilation, (top, left), (bottom, right), upscale)


@lru_cache(maxsize=1024)
def _input_size(window: Window, height: int, width: int) -> tuple[int, int]:
    return len(window.inputs_of(0, range(height), height)), len(window.inputs_of(1, range(width), width))


@lru_cache(maxsize=1024)
def _activation(packed: int, minimum: int, maximum: int, ofm_type: np.dtype[Any], table_address: int) -> Activation:
    fields = _unpack("ACTIVATION", packed)
    function, clip_type, table = fields["function"], np.dtype(_CLIP_TYPES.get(fields["clip_range"], ofm_type)), None
    if function >= ActivationFunction.TABLE:
        address = table_address + TABLE_SLOT_BYTES * (function - ActivationFunction.TABLE)
        table = Span(SHRAM, address, 256 * ofm_type.itemsize if clip_type.itemsize == 1 else 512 * 4)
        function = ActivationFunction.TABLE
    return Activation(function, clip_type, (_value(minimum, clip_type), _value(maximum, clip_type)), table)


class _Registers(dict[str, int]):
    """A scale's shift lies above its 32 bits of multiplier."""

    def __init__(self) -> None:
        self.read_unset: list[str] = []

    def __missing__(self, name: str) -> int:
        self.read_unset.append(name)
        return self.setdefault(name, 0)  # one report is enough


class _Parser:
    def __init__(self, accelerator: Accelerator, npu_operator: int) -> None:
        self.accelerator, self.npu_operator = accelerator, npu_operator
        self.address_bits, self.registers = _address_bits(accelerator.is_u65), _Registers()
        self.operations: list[Operation] = []
        self.defects: list[Finding] = []
        self.offset = self.kernel_count = 0
        self._get = self.registers.__getitem__

    def reject(self, rule: str, message: str) -> None:
        self.defects.append(Finding(rule, self.npu_operator, self.offset, message))

    def play(self, code: int, param: int) -> None:
        """Any command but a register write."""
        op = _OPS.get(code)
        if op is Op.IRQ:
            self.reject("unknown_command", "the driver takes the interrupt of an IRQ command as the end of the job")
        elif op is None or op not in _PARAMS:
            self.reject("unknown_command", f"{self.accelerator.name} has no command 0x{code:04x}")
        elif param not in _PARAMS[op]:
            self.reject("field_range", f"{op.name} has the reserved parameter {param}")
        elif op in _KERNEL_OPS:
            self.operations.append(self._kernel(op, param))
            self.kernel_count += 1
        elif op is Op.DMA_START:
            self.operations.append(self._dma())
        elif op is not Op.PMU_MASK:
            self.operations.append(Wait(self.offset, op, param))
        while self.registers.read_unset:
            name = self.registers.read_unset.pop(0)
            self.reject("unset_register", f"{name} is needed, and holds whatever the previous job left in it")

    def _fields(self, name: str) -> dict[str, int]:
        return _unpack(name, self._get(name))

    def _scale(self, name: str) -> tuple[int, int]:
        return self._get(name) & 0xFFFFFFFF, self._get(name) >> 32

    def _dma(self) -> Dma:
        ends = []
        for region, address in (("DMA0_SRC_REGION", "DMA0_SRC"), ("DMA0_DST_REGION", "DMA0_DST")):
            fields = self._fields(region)
            ends.append(Span(SHRAM if fields["shram"] else fields["region"], self._get(address), self._get("DMA0_LEN")))
            if fields["shram"] and (address == "DMA0_SRC" or not fields["region"] & 1):
                self.reject("field_range", "SHRAM can only be a DMA's destination, with core 0 in the core mask")
        return Dma(self.offset, *ends)

    def _feature_map(
        self, name: str, precision: dict[str, int], shape: Shape, zero_point_type: np.dtype[Any] | None = None
    ) -> FeatureMap:
        values, dtype, bits = _FEATURE_MAPS[name](self.registers), _element_type(precision), self.address_bits
        y, x, c, region, zero_point, height0_m1, height1_m1, width0_m1 = values[4:]
        return FeatureMap(
            region,
            shape,
            dtype,
            _value(zero_point, dtype if zero_point_type is None else zero_point_type),
            precision["layout"] == _NHCWB16,
            values[:4],
            (height0_m1 + 1, height1_m1 + 1, width0_m1 + 1),
            (signed(y, bits), signed(x, bits), signed(c, bits)),
        )

    def _second_operand(self, shape: Shape) -> tuple[FeatureMap | None, int | None, bool]:
        fields = self._fields("IFM2_BROADCAST")
        swap, dtype = bool(fields["swap_operands"]), _element_type(precision := self._fields("IFM2_PRECISION"))
        if dtype.itemsize != _element_type(self._fields("IFM_PRECISION")).itemsize:
            self.reject("field_range", "IFM2's elements differ in size from the IFM's")
        if fields["scalar"]:
            return None, _value(self._get("IFM2_SCALAR"), dtype) - _value(self._get("IFM2_ZERO_POINT"), dtype), swap
        height, width, depth = (1 if fields[axis] else shape[i] for i, axis in enumerate(("height", "width", "depth")))
        return self._feature_map("IFM2", precision, (height, width, depth)), None, swap

    def _kernel(self, op: Op, param: int) -> Kernel:
        registers, is_elementwise, is_pool = self.registers, op is Op.ELEMENTWISE, op is Op.POOL
        mode = PoolMode(param) if is_pool else ElementwiseMode(param) if is_elementwise else None
        window = Window(upscale=registers["IFM_UPSCALE"]) if is_elementwise else _window(*_WINDOW(registers))
        height_m1, width_m1, depth_m1, block_height_m1, block_width_m1, block_depth_m1 = _OFM_SIZES(registers)
        shape = (height_m1 + 1, width_m1 + 1, depth_m1 + 1)
        rows, columns = _input_size(window, shape[0], shape[1])
        ifm_precision, ofm_precision = self._fields("IFM_PRECISION"), self._fields("OFM_PRECISION")
        activation = _activation(*_ACTIVATION(registers), _element_type(ofm_precision), self.accelerator.table_address)
        is_binary = is_elementwise and mode not in UNARY_MODES
        ifm2, scalar, swap = self._second_operand(shape) if is_binary else (None, None, False)

        is_scaled = (op, mode) not in _UNSCALED and not (is_pool and window.is_padded)
        is_global = bool(ofm_precision["global_scale"])
        if is_elementwise and is_scaled and not is_global:
            self.reject("field_range", "an elementwise operation cannot be scaled by channel")
        adds = is_elementwise and mode in (ElementwiseMode.ADD, ElementwiseMode.SUB)
        return Kernel(
            offset=self.offset,
            ordinal=self.kernel_count,
            op=op,
            mode=mode,
            ifm=self._feature_map("IFM", ifm_precision, (rows, columns, self._get("IFM_DEPTH_M1") + 1)),
            ifm2=ifm2,
            scalar=scalar,
            swap_operands=swap,
            ofm=self._feature_map("OFM", ofm_precision, shape, activation.clip_type),
            window=window,
            part_kernel_first=not is_elementwise and bool(self._fields("KERNEL_STRIDE")["part_kernel_first"]),
            weights=Span(*_WEIGHTS(registers)) if mode is None else None,
            scales=Span(*_SCALES(registers)) if is_scaled and not is_global and not is_elementwise else None,
            ofm_scale=self._scale("OFM_SCALE") if is_scaled and is_global else None,
            rounding=ofm_precision["rounding"],
            input_scaling=ifm_precision["input_scaling"],
            input_rounding=ifm_precision["rounding"],
            opa_scale=self._scale("OPA_SCALE") if adds else (1, 0),
            opb_scale=self._get("OPB_SCALE") if adds else 1,
            activation=activation,
            accumulator=self._get("ACC_FORMAT"),
            block=(block_height_m1 + 1, block_width_m1 + 1, block_depth_m1 + 1),
            micro_block=self.accelerator.micro_block,
            input_end=self._get("IFM_IB_END"),
            input2_start=self._get("IFM2_IB_START") if ifm2 else 0,
            accumulator_start=self._get("AB_START"),
            blockdep=self._get("BLOCKDEP"),
        )
