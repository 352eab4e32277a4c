"""Command streams as text. Offsets are bytes into a stream, as the NPU reports them when it stops."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from compiler.npu import isa
from compiler.sim.addressing import FeatureMap, Span
from compiler.sim.commands import signed, unpack_fields
from compiler.sim.operations import SHRAM, Dma, Kernel
from compiler.sim.program import NpuOperator, Program

Label = Callable[[int, int], str | None]
_REGION_NAMES = {0: "constants", 1: "arena", 2: "fast", SHRAM: "shram"}
_INDENT = f"{'':12}; "
_WITH_OPERANDS = (Kernel, Dma)
_type_name = lru_cache(str)  # NumPy is slow to name a type
_OPS = {op.value: op for op in isa.Op}
_MAY_BE_NEGATIVE = ("_ZERO_POINT", "_SCALAR", "ACTIVATION_MIN", "ACTIVATION_MAX")


def printable(text: str) -> str:
    """Users' text on one line, with nothing in it that a terminal would obey."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def disassemble(program: Program, label: Label | None = None) -> str:
    """`label` names a kernel operation, given its NPU operator's ordinal and its own."""
    if program.accelerator is None:
        return "; no NPU operators\n"
    lines = [f"; {program.accelerator.name}. Each operation follows the register writes that prepare it."]
    for npu in program.npu_operators:
        lines += _operator_lines(npu, label)
    return "\n".join(lines) + "\n"


def _operator_lines(npu: NpuOperator, label: Label | None) -> Iterator[str]:
    stream = npu.stream
    yield ""
    yield (
        f"; NPU operator {npu.ordinal} (operator {npu.index} of subgraph {npu.subgraph}): "
        f"{stream.size_bytes:,} bytes, {len(stream.kernels):,} kernel operations"
    )
    for region in sorted(stream.regions_used & npu.regions.keys() - {SHRAM}):
        yield f"; region {region} is {_region_name(region)}: {npu.regions[region].size_bytes:,} bytes"
    operations, kernels = {operation.offset: operation for operation in stream.operations}, iter(stream.kernels)
    defects = defaultdict(list)
    for defect in stream.defects:
        defects[defect.offset].append(defect)
    starts_group = True
    for command in stream.commands:
        if starts_group and (kernel := next(kernels, None)):
            name = label(npu.ordinal, kernel.ordinal) if label else None
            yield ""
            yield f"; kernel operation {kernel.ordinal}" + (f": {printable(name)}" if name else "")
        offset, code, param, payload = command
        operation = operations.get(offset)
        starts_group = isinstance(operation, Kernel)
        text = (
            _operation_text(operation) if isinstance(operation, _WITH_OPERANDS) else _command_text(code, param, payload)
        )
        yield f"0x{offset:06x}  {text}"
        if isinstance(operation, Kernel):
            yield _INDENT + f"\n{_INDENT}".join(_kernel_summary(operation))
        if offset in defects:
            yield from (f"{_INDENT}DEFECT {defect.rule}: {defect.message}" for defect in defects[offset])


def _operation_text(operation: Kernel | Dma) -> str:
    if isinstance(operation, Kernel):
        return f"{operation.op.name} {operation.mode.name}" if operation.mode is not None else operation.op.name
    source, destination = operation.source, operation.destination
    return f"DMA_START  ; {_span(source)} -> {_address(destination.region, destination.address)}"


@lru_cache(maxsize=1 << 14)
def _command_text(code: int, param: int, payload: int | None) -> str:
    if code in _OPS:
        return "STOP" if code == isa.Op.STOP else f"{_OPS[code].name} {param}"
    if register := isa.REGISTERS_BY_CODE.get(code):
        return f"  {register.name:<18} {_value_text(register, param, payload or 0)}"
    return f"UNKNOWN 0x{code:04x} {param}"


def _value_text(register: isa.Register, param: int, payload: int) -> str:
    name = register.name
    if name in isa.FIELDS:
        fields = " ".join(f"{field}={value}" for field, value in unpack_fields(name, param).items() if value)
        return f"0x{param:04x} {fields}".rstrip()
    if "STRIDE" in name:
        return str(signed(payload, 32))
    if register.is_address:
        return str(param << 32 | payload) if name == "DMA0_LEN" else f"0x{param << 32 | payload:x}"
    if register.payload_bits:
        return f"{payload} >> {param}" if register.param_bits else str(payload)
    return str(signed(param, 16) if name.endswith(_MAY_BE_NEGATIVE) and param >> 15 else param)


def _region_name(region: int) -> str:
    return _REGION_NAMES.get(region, f"region{region}")


def _address(region: int, address: int) -> str:
    return f"{_region_name(region)}+0x{address:x}"


def _span(span: Span) -> str:
    return f"{span.size_bytes:,} bytes at {_address(span.region, span.address)}"


@lru_cache(maxsize=1024)
def _by(sizes: tuple[int, ...]) -> str:
    return "x".join(map(str, sizes))


def _feature_map(operand: FeatureMap) -> str:
    (height, width, _), (height0, _, width0) = operand.shape, operand.tile_sizes
    corners: Sequence[int] = operand.bases[:1]
    if height > height0 or width > width0:
        corners = [piece.address for piece in operand.pieces if piece.origin[2] == 0]
    places = ", ".join([_address(operand.region, corner) for corner in corners])
    return f"{_by(operand.shape)} {_type_name(operand.dtype)} {'NHCWB16' if operand.is_bricked else 'NHWC'} at {places}"


def _kernel_summary(kernel: Kernel) -> Iterator[str]:
    yield f"ifm     {_feature_map(kernel.ifm)}"
    if kernel.ifm2 or kernel.scalar is not None:
        operand = _feature_map(kernel.ifm2) if kernel.ifm2 else f"scalar {kernel.scalar}"
        yield f"ifm2    {operand}{', as the first operand' if kernel.swap_operands else ''}"
    yield f"ofm     {_feature_map(kernel.ofm)}"
    if kernel.op is not isa.Op.ELEMENTWISE:
        window = kernel.window
        notes = (
            (window.dilation != (1, 1), f"dilation {_by(window.dilation)}"),
            (window.is_padded, f"padding {_by(window.pad_before)} before and {_by(window.pad_after)} after"),
            (window.upscale, f"upscaled by {'zeros' if window.upscale == isa.Upscale.ZEROS else 'repeating'}"),
            (kernel.part_kernel_first, "part-kernel-first"),
        )
        yield ", ".join([f"kernel  {_by(window.taps)}", f"stride {_by(window.stride)}", *(n for on, n in notes if on)])
    for name, span in (("weights", kernel.weights), ("scales", kernel.scales), ("table", kernel.activation.table)):
        if span:
            yield f"{name:<7} {_span(span)}"
    yield f"block   {_by(kernel.block)}, dependency {kernel.blockdep}"
