"""What one kernel operation costs in each stage of the NPU, with the NPU to itself. All cycles are estimates."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from itertools import product
from operator import attrgetter

from compiler.npu.isa import Accumulator, ElementwiseMode, InputScaling, Op, PoolMode
from compiler.records import record
from compiler.sim.addressing import FeatureMap, Shape
from compiler.sim.operations import UNARY_MODES, Kernel, Window
from compiler.sim.weight_decoder import SUB_KERNEL, round_up
from compiler.target.accelerators import Accelerator
from compiler.target.memories import Target

Sizes = tuple[tuple[int, int], ...]  # each size, and how many have it
RowMeasure = Callable[[FeatureMap, int, int], int]  # bytes or bursts in one row of so many columns and channels
_BRICK = 16
_MAP_LIKENESS = attrgetter("region", "shape", "dtype", "is_bricked")
_KERNEL_LIKENESS = attrgetter("op", "mode", "part_kernel_first", "input_scaling", "accumulator", "window", "block")
# Cycles of the output stage for each element, with 32, 64, 128 and 256 MACs. The rates are those of Vela's models.
_OUTPUT_CYCLES = {
    "default": (2, 1, 0.5, 0.25),
    "max pool": (1, 0.5, 0.25, 0.125),
    "wide multiply": (3, 1.5, 0.75, 0.375),
    "multiply to 32 bits": (3, 1.5, 0.75, 0.5),
    "add": (4, 2, 1, 0.5),
    "add with a 32-bit scale": (6, 3, 1.5, 0.75),
    "unary on 32 bits": (2, 1, 0.75, 0.625),
    "binary on 32 bits": (3, 1.5, 1.25, 1.125),
}


@record
class Cost:
    macs: int
    compute_cycles: float
    compute_bound: str  # the stage that sets most of them
    drain_cycles: float  # the last block's quicker stage, which has nothing to overlap with
    first_job_bytes: int
    reads: tuple[tuple[int, int], ...]  # region and bytes
    written_bytes: int


def _ceil(value: int, step: int) -> int:
    return -(-value // step)


def _cuts(length: int, step: int) -> list[range]:
    return [range(start, min(length, start + step)) for start in range(0, length, step)]


@lru_cache(maxsize=4096)
def _cut_sizes(length: int, step: int, most: int | None = None) -> Sizes:
    """Each size that the cuts have, up to `most`, and how many have it. The last cut's comes last."""
    whole, rest = divmod(length, step)
    return tuple((min(size, most or size), count) for size, count in ((step, whole), (rest, 1)) if size and count)


@lru_cache(maxsize=4096)
def _window_sizes(window: Window, axis: int, length: int, step: int) -> tuple[int, Sizes]:
    """Along one axis, the input that the first block's first sub-kernel reads, and the sizes of all such reads."""
    parts, sizes = _cuts(window.extent[axis], SUB_KERNEL), Counter[int]()

    def size(block: int, part: range) -> int:
        return len(window.inputs_of(axis, range(block * step, min(length, (block + 1) * step)), length, part))

    for part in parts:
        for alike in filter(None, _blocks_alike(window, axis, length, step, part)):
            sizes[size(alike[0], part)] += len(alike)
    return size(0, parts[0]), tuple(sizes.items())


def _blocks_alike(window: Window, axis: int, length: int, step: int, part: range) -> list[range]:
    """Groups of blocks that read equally much through a sub-kernel. Only the few at the input's edges stand alone, so
    the work does not grow with a length that a damaged stream may claim."""
    whole, stride, end = length // step, window.stride[axis], window.real_extent(axis, length)
    if end <= 0:
        return [range(_ceil(length, step))]
    origin, reach = part.start - window.pad_before[axis], (step - 1) * stride + len(part)

    def first_from(start: int) -> int:
        return min(max(_ceil(start - origin, step * stride), 0), whole)

    a, b, c, d = sorted(map(first_from, (1 - reach, 0, end - reach + 1, end)))
    # Upscaling halves a position, so within the input odd and even blocks may differ.
    middle = [range(b, c, 2), range(b + 1, c, 2)] if end >= reach else [range(k, k + 1) for k in range(b, c)]
    edges = (*range(a, b), *range(c, d), *range(whole, _ceil(length, step)))
    return [range(a), *middle, range(d, whole), *(range(block, block + 1) for block in edges)]


def likeness(kernel: Kernel) -> Hashable:
    """All that its cost depends on. The stripes and phases of a layer are mostly alike."""
    maps = [_MAP_LIKENESS(each) + each.strides[1:2] for each in (kernel.ofm, kernel.ifm, kernel.ifm2) if each]
    streams = [(span.region, span.size_bytes) for span in (kernel.weights, kernel.scales) if span]
    return *maps, *streams, _KERNEL_LIKENESS(kernel), kernel.has_function


def cost_of(kernel: Kernel, accelerator: Accelerator) -> Cost:
    sizes = [_cut_sizes(length, step) for length, step in zip(kernel.ofm.shape, kernel.block, strict=True)]
    per_element, micro_depth = _output_cycles(kernel, accelerator), accelerator.micro_block[2]
    stages = dict.fromkeys(("macs", "weight_decoding", "output"), 0.0)
    drain_cycles = 0.0
    for (height, down), (width, across), (depth, deep) in product(*sizes):
        mac_cycles, stage = _mac_cycles(kernel, (height, width, depth), accelerator)
        output_cycles = height * width * round_up(depth, micro_depth) * per_element
        stages[stage if mac_cycles >= output_cycles else "output"] += (
            down * across * deep * max(mac_cycles, output_cycles)
        )
        drain_cycles = min(mac_cycles, output_cycles)

    row_bytes = partial(_row_bytes, accelerator.bus_bytes)
    reads = _feature_map_reads(kernel, row_bytes)
    reads += [(span.region, span.size_bytes * _positions(kernel)) for span in (kernel.weights, kernel.scales) if span]
    return Cost(
        _macs(kernel),
        sum(stages.values()),
        max(stages, key=lambda name: stages[name]),
        drain_cycles,
        _first_job_bytes(kernel, row_bytes),
        tuple(reads),
        _by_block(kernel, kernel.ofm, row_bytes),
    )


def bursts_of(kernel: Kernel, target: Target) -> tuple[list[tuple[int, int]], int]:
    """How many bursts it reads from each region, and how many it writes."""

    def row_bursts(operand: FeatureMap, columns: int, channels: int) -> int:
        burst, size = target.memory(operand.region).burst_bytes, operand.dtype.itemsize
        if operand.is_bricked:
            return _ceil(channels, _BRICK) * _ceil(columns * _BRICK * size, burst)
        if _is_one_run(operand, channels):
            return _ceil(columns * channels * size, burst)
        return columns * _ceil(channels * size, burst)

    reads = _feature_map_reads(kernel, row_bursts)
    for span in filter(None, (kernel.weights, kernel.scales)):
        reads.append((span.region, _ceil(span.size_bytes, target.memory(span.region).burst_bytes) * _positions(kernel)))
    return reads, _by_block(kernel, kernel.ofm, row_bursts)


def _positions(kernel: Kernel) -> int:
    return _ceil(kernel.ofm.shape[0], kernel.block[0]) * _ceil(kernel.ofm.shape[1], kernel.block[1])


def _feature_map_reads(kernel: Kernel, row: RowMeasure) -> list[tuple[int, int]]:
    second = [(kernel.ifm2.region, _by_block(kernel, kernel.ifm2, row))] if kernel.ifm2 else []
    return [(kernel.ifm.region, _by_window(kernel, row)), *second]


def _macs(kernel: Kernel) -> int:
    if not kernel.weights:
        return 0
    (height, width, depth), (rows, columns) = kernel.ofm.shape, kernel.window.taps
    return height * width * depth * rows * columns * (kernel.ifm.shape[2] if kernel.op is Op.CONV else 1)


def _mac_cycles(kernel: Kernel, block: Shape, accelerator: Accelerator) -> tuple[int, str]:
    if kernel.op is Op.ELEMENTWISE:
        return 0, "macs"
    window, (micro_height, micro_width, micro_depth) = kernel.window, accelerator.micro_block
    is_one_row = kernel.ofm.shape[0] == window.extent[0] == 1 and kernel.ofm.shape[1] % 2 == 0
    if micro_height == 2 and kernel.op is Op.CONV and is_one_row:
        micro_height, micro_width = 1, 4
    positions = _ceil(block[0], micro_height) * _ceil(block[1], micro_width)
    groups, channels, size = _ceil(block[2], micro_depth), kernel.ifm.shape[2], kernel.ifm.dtype.itemsize
    if kernel.mode is PoolMode.REDUCE_SUM:
        return _ceil(channels * size, 32) * groups * 4 * positions, "macs"

    down, across = (_cut_sizes(window.taps[axis], SUB_KERNEL // window.dilation[axis]) for axis in (0, 1))
    sub_kernels = [(rows * columns, m * n) for (rows, m), (columns, n) in product(down, across)]
    if kernel.op is Op.POOL:
        slots = sum(max(4, taps) * count for taps, count in sub_kernels)
        return slots * positions * groups * (size if accelerator.macs > 32 else 1), "macs"
    multiplying, loading = 4 * positions, 4 * micro_depth  # cycles of one step, and of decoding its weights
    if kernel.op is Op.DEPTHWISE:
        steps, multiplying = sum(_ceil(taps, 4) * count for taps, count in sub_kernels), multiplying * size
    elif kernel.part_kernel_first:
        steps = sum(_ceil(taps * size, 4) * count for taps, count in sub_kernels) * _ceil(channels, 8)
    else:
        steps = window.taps[0] * window.taps[1] * _ceil(channels * size, 32)
    return steps * groups * max(multiplying, loading), "weight_decoding" if loading > multiplying else "macs"


def _output_cycles(kernel: Kernel, accelerator: Accelerator) -> float:
    mode = kernel.mode
    if kernel.op is not Op.ELEMENTWISE:
        is_wide = kernel.accumulator == Accumulator.INT40
        case = "max pool" if mode is PoolMode.MAX else "wide multiply" if is_wide else "default"
    elif kernel.ifm.dtype.itemsize == 4:
        case = "unary on 32 bits" if mode in UNARY_MODES else "binary on 32 bits"
    elif mode is ElementwiseMode.MUL:
        case = "multiply to 32 bits" if kernel.ofm.dtype.itemsize == 4 else "wide multiply"
    elif mode is ElementwiseMode.ADD or mode is ElementwiseMode.SUB:
        case = "add" if kernel.input_scaling == InputScaling.BOTH_16_BIT else "add with a 32-bit scale"
    else:
        case = "default"
    cycles = _OUTPUT_CYCLES[case][(32, 64, 128, 256).index(accelerator.macs)]
    return max(cycles, 1) if kernel.has_function else cycles


def _is_one_run(operand: FeatureMap, channels: int) -> bool:
    is_dense = not operand.is_bricked and operand.strides[1] == channels * operand.dtype.itemsize
    return is_dense and channels == operand.shape[2]


def _row_bytes(bus: int, operand: FeatureMap, columns: int, channels: int) -> int:
    """One row of a block. Each contiguous run is rounded up to the bus width."""
    pixel = channels * operand.dtype.itemsize
    if _is_one_run(operand, channels):
        return round_up(columns * pixel, bus)
    return columns * round_up(pixel, bus)


def _by_block(kernel: Kernel, operand: FeatureMap, row: RowMeasure) -> int:
    """An operand that every block reads or writes its own part of. A broadcast axis has length 1 in each."""
    rows, columns, channels = map(_cut_sizes, kernel.ofm.shape, kernel.block, operand.shape)
    return _total(operand, row, rows, columns, channels)


def _by_window(kernel: Kernel, row: RowMeasure) -> int:
    """Every block fetches a window for each sub-kernel. Padding is not fetched."""
    (_, rows), (_, columns) = _windows(kernel)
    depths = _cut_sizes(kernel.ofm.shape[2], kernel.block[2])
    if kernel.sums_channels:
        depths = ((kernel.ifm.shape[2], _ceil(kernel.ofm.shape[2], kernel.block[2])),)
    return _total(kernel.ifm, row, rows, columns, depths)


def _total(operand: FeatureMap, row: RowMeasure, rows: Sizes, columns: Sizes, depths: Sizes) -> int:
    per_row = sum([row(operand, w, d) * m * n for w, m in columns for d, n in depths])
    return sum([size * count for size, count in rows]) * per_row


def _windows(kernel: Kernel) -> list[tuple[int, Sizes]]:
    return [_window_sizes(kernel.window, axis, kernel.ofm.shape[axis], kernel.block[axis]) for axis in (0, 1)]


def _first_job_bytes(kernel: Kernel, row: RowMeasure) -> int:
    (rows, _), (columns, _) = _windows(kernel)
    channels = min(kernel.ifm.shape[2], kernel.job_depth if kernel.sums_channels else kernel.block[2])
    return rows * row(kernel.ifm, columns, channels)
