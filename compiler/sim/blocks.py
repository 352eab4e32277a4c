"""Legal block shapes, the SHRAM layout that they need, and the order in which blocks are worked on."""

from collections.abc import Iterator
from itertools import islice, product

from compiler.npu.isa import Accumulator, Op, Upscale
from compiler.sim.addressing import BRICK, Box, FeatureMap
from compiler.sim.limits import Violations
from compiler.sim.operations import Kernel
from compiler.sim.reach import Reach
from compiler.sim.weight_decoder import SUB_KERNEL, round_up
from compiler.target.accelerators import BANK_BYTES, OUTPUT_BANKS, TABLE_BANKS, Accelerator

# Vela's legacy core lets a kernel's first jobs read only this much of its window, in every softmax over
# 1,000 classes. We infer that the hardware takes a larger kernel as several jobs.
_LARGEST_JOB_WINDOW = (32, 64)


def block_violations(kernel: Kernel, accelerator: Accelerator) -> Violations:
    shape = "×".join(map(str, kernel.block))
    if any(size % micro for size, micro in zip(kernel.block, accelerator.micro_block, strict=True)):
        yield "block_shape", f"the block {shape} is no multiple of {'×'.join(map(str, accelerator.micro_block))}"
    if kernel.block[2] < kernel.ofm.shape[2] and kernel.block[2] % BRICK:
        yield "block_shape", f"the block {shape} splits the depth, so its own must be a multiple of 16"

    input_banks, top = _input_banks(kernel, accelerator), _top(kernel, accelerator)
    if kernel.op is Op.ELEMENTWISE:
        areas = [("IFM", input_banks, OUTPUT_BANKS, kernel.input2_start if kernel.ifm2 else kernel.input_end)]
        if kernel.ifm2:
            areas.append(("IFM2", input_banks, kernel.input2_start, kernel.input_end))
        if kernel.input_end > top:
            yield "shram_layout", f"the input buffer ends at bank {kernel.input_end}, and {top} is the limit"
    else:
        areas = [
            ("IFM", input_banks, OUTPUT_BANKS, kernel.input_end),
            ("accumulators", _accumulator_banks(kernel, accelerator), kernel.accumulator_start, top),
        ]
    if kernel.input_end > kernel.accumulator_start:
        yield "shram_layout", f"the input buffer ends at bank {kernel.input_end}, past {kernel.accumulator_start}"
    for name, banks, start, stop in areas:
        if start + banks > stop:
            yield "shram_layout", f"the block {shape} needs {banks} banks for its {name}, and has {start} up to {stop}"


def _top(kernel: Kernel, accelerator: Accelerator) -> int:
    may_use_table_banks = accelerator.shares_table_banks and not kernel.activation.table
    return accelerator.shram_banks - (0 if may_use_table_banks else TABLE_BANKS)


def _double_buffer_banks(size_bytes: int, granule: int) -> int:
    return round_up(2 * -(-size_bytes // BANK_BYTES), granule)


def _input_banks(kernel: Kernel, accelerator: Accelerator) -> int:
    window, size, pixels = kernel.window, kernel.ifm.dtype.itemsize, 1
    for axis in (0, 1):
        span = (kernel.block[axis] - 1) * window.stride[axis] + min(window.extent[axis], SUB_KERNEL)
        if window.upscale:
            span = -(-(span + (window.upscale == Upscale.NEAREST)) // 2)
        pixels *= round_up(span, accelerator.micro_block[axis])
    depth = kernel.block[2]
    if kernel.sums_channels:
        depth = round_up(min(kernel.ifm.shape[2], kernel.job_depth), 4 if size == 2 else 8)
    granule = accelerator.input32_granule if size == 4 else accelerator.input_granule
    return _double_buffer_banks(pixels * round_up(depth * size, 8), granule)


def _accumulator_banks(kernel: Kernel, accelerator: Accelerator) -> int:
    height, width, depth = kernel.block
    if accelerator.micro_block[0] == 2 and kernel.ofm.shape[0] == kernel.window.extent[0] == 1:
        height = 1
    is_wide = kernel.accumulator == Accumulator.INT40
    granule = accelerator.acc40_granule if is_wide else accelerator.acc32_granule
    return _double_buffer_banks(height * width * round_up(depth, 8) * (5 if is_wide else 4), granule)


def _blocks(kernel: Kernel, count: int, backwards: bool = False) -> Iterator[Box]:
    """The first or last few OFM blocks. Depth varies fastest, then columns, then rows."""
    cuts = []
    for length, step in zip(kernel.ofm.shape, kernel.block, strict=True):
        starts = range(0, length, step)[:: -1 if backwards else 1][:count]
        cuts.append([range(start, min(length, start + step)) for start in starts])
    return islice(product(cuts[0], cuts[1], cuts[2]), count)


def last_blocks(kernel: Kernel, count: int) -> list[Box]:
    """The very last comes first."""
    return list(_blocks(kernel, count, backwards=True))


def first_jobs(kernel: Kernel, count: int) -> list[list[tuple[FeatureMap, Box]]]:
    """What each of the first jobs reads. A job is one block with one slice of the input's depth."""
    jobs, depth = [], kernel.ifm.shape[2]
    for block in _blocks(kernel, count):
        rows, columns = (_read_by(kernel, axis, block[axis]) for axis in (0, 1))
        starts = range(0, depth, kernel.job_depth)[:count]
        slices = [range(c, min(depth, c + kernel.job_depth)) for c in starts] if kernel.sums_channels else [block[2]]
        for channels in slices:
            jobs.append([(kernel.ifm, (rows, columns, channels))])
            if kernel.ifm2:
                y, x, c = (range(1) if size == 1 else cut for size, cut in zip(kernel.ifm2.shape, block, strict=True))
                jobs[-1].append((kernel.ifm2, (y, x, c)))
    return jobs[:count]


def _read_by(kernel: Kernel, axis: int, outputs: range) -> range:
    taps = min(kernel.window.extent[axis], _LARGEST_JOB_WINDOW[axis])
    start, count = Reach(kernel.window, axis, kernel.ofm.shape[axis]).inputs(outputs.start, len(outputs), 0, taps)
    return range(start, start + count)
