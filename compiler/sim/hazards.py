"""Races. The NPU compares no addresses, so the stream alone must keep unfinished operations off each other's bytes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from compiler.npu.isa import MAX_KERNEL_OPERATIONS, Op
from compiler.sim.addressing import FeatureMap, Span
from compiler.sim.blocks import first_jobs, last_blocks
from compiler.sim.footprints import Accesses, Footprint, of_pieces, of_span
from compiler.sim.limits import Violations
from compiler.sim.operations import SHRAM, Dma, Kernel, Wait
from compiler.sim.program import Extent
from compiler.target.accelerators import BANK_BYTES, TABLE_BANKS, Accelerator


class Pipeline:
    """Follows which operations may still be unfinished. Give it a stream's operations in order."""

    def __init__(self, accelerator: Accelerator, regions: dict[int, Extent]) -> None:
        self._accelerator, self._regions = accelerator, regions
        self._kernels: list[tuple[Kernel, Accesses]] = []
        self._dmas: list[tuple[Dma, Accesses]] = []
        self._table_banks = of_span(
            "SHRAM use", Span(SHRAM, accelerator.table_address, TABLE_BANKS * BANK_BYTES), regions
        )

    def wait(self, wait: Wait) -> None:
        _keep_last(self._dmas if wait.op is Op.DMA_WAIT else self._kernels, wait.unfinished)

    def start_dma(self, dma: Dma, accesses: Accesses) -> list[tuple[str, str]]:
        _keep_last(self._dmas, self._accelerator.max_dmas - 1)
        found = [*self._unawaited(dma, accesses, self._dmas), *self._unawaited(dma, accesses, self._kernels)]
        if accesses.written.overlaps(accesses.reads[0]):
            found.append(("overlap", "the DMA's source and destination overlap"))
        if dma.destination.region == SHRAM and dma.destination.address < self._accelerator.table_address:
            found.append(("table", "the DMA writes to SHRAM below the tables, where kernel operations work"))
        self._dmas.append((dma, accesses))
        return found

    def start_kernel(self, kernel: Kernel, accesses: Accesses) -> list[tuple[str, str]]:
        _keep_last(self._kernels, MAX_KERNEL_OPERATIONS - 1)
        found = [*self._unawaited(kernel, accesses, self._dmas), *self._inner_overlaps(kernel, accesses)]
        for previous, earlier in self._kernels:
            for stream in accesses.streams:
                if stream.overlaps(earlier.clobbered):
                    found.append(
                        ("missing_wait", f"the previous operation writes the {stream}; KERNEL_WAIT 0 is needed")
                    )
            if kernel.blockdep > (safe := self._safe_blockdep(kernel, accesses, previous, earlier)):
                cause = f"BLOCKDEP is {kernel.blockdep}, and above {safe} it races with the operation"
                found.append(("block_dependency", f"{cause} at 0x{previous.offset:06x}"))
        self._kernels.append((kernel, accesses))
        return found

    def _writes(self, operation: Kernel | Dma, accesses: Accesses) -> list[Footprint]:
        return [accesses.clobbered, *([self._table_banks] if self._takes_table_banks(operation) else [])]

    def _takes_table_banks(self, operation: Kernel | Dma) -> bool:
        return isinstance(operation, Kernel) and self._accelerator.shares_table_banks and not operation.activation.table

    def _unawaited(
        self, operation: Kernel | Dma, accesses: Accesses, pending: Sequence[tuple[Kernel | Dma, Accesses]]
    ) -> Violations:
        writes = self._writes(operation, accesses)
        for later, (other, theirs) in enumerate(pending[::-1]):
            their_writes = self._writes(other, theirs)
            pairs = [(mine, their) for mine in writes for their in (*theirs.reads, *their_writes)]
            pairs += [(mine, their) for mine in accesses.reads for their in their_writes]
            for mine, their in pairs:
                if mine.overlaps(their):
                    cure = f"{'DMA' if isinstance(other, Dma) else 'KERNEL'}_WAIT {later} is needed"
                    yield "missing_wait", f"the {mine} meets the {their.name} of 0x{other.offset:06x}; {cure}"
                    break

    def _safe_blockdep(self, kernel: Kernel, accesses: Accesses, previous: Kernel, earlier: Accesses) -> int:
        """Job i may be fetched while the last BLOCKDEP − i blocks of the previous operation are unwritten."""
        safe = kernel.blockdep
        if previous.activation.table and self._takes_table_banks(kernel):
            return 0
        if not safe or not any(operand.overlaps(earlier.written) for operand in accesses.maps):
            return safe
        ofm = previous.ofm
        blocks = [of_pieces("", ofm.region, ofm.pieces_of(box), self._regions) for box in last_blocks(previous, safe)]
        for i, job in enumerate(first_jobs(kernel, safe)):
            reads = [of_pieces("", operand.region, operand.pieces_of(box), self._regions) for operand, box in job]
            for j, block in enumerate(blocks):
                if i + j < safe and any(read.overlaps(block) for read in reads):
                    safe = i + j
        return safe

    def _inner_overlaps(self, kernel: Kernel, accesses: Accesses) -> Violations:
        """An output may lie over an input only element for element, and only where each depends on that one alone."""
        window = kernel.window
        mixes_channels = kernel.sums_channels and kernel.ifm.shape[2] > 1
        is_pointwise = not (kernel.weights or mixes_channels or window.upscale or window.is_padded)
        is_pointwise = is_pointwise and window.extent == window.stride == (1, 1)
        for i, read in enumerate(accesses.reads):
            in_place = i < len(kernel.inputs) and is_pointwise and self._same_addresses(kernel.inputs[i], kernel.ofm)
            if not in_place and accesses.clobbered.overlaps(read):
                yield "overlap", f"the OFM overlaps the {read}, and not element for element"
        if accesses.written.overlaps_itself():
            yield "overlap", "two elements of the OFM share an address"

    def _same_addresses(self, a: FeatureMap, b: FeatureMap) -> bool:
        first, second = self._regions[a.region], self._regions[b.region]
        if (a.shape, a.dtype.itemsize, first.memory) != (b.shape, b.dtype.itemsize, second.memory):
            return False
        if a.pieces[0].address + first.start != b.pieces[0].address + second.start:
            return False
        if first.start == second.start and a.pieces == b.pieces:
            return True
        return bool(np.array_equal(_addresses(a, first.start), _addresses(b, second.start)))


def _keep_last(pending: list[tuple[Kernel, Accesses]] | list[tuple[Dma, Accesses]], count: int) -> None:
    del pending[: max(0, len(pending) - count)]


def _addresses(operand: FeatureMap, base: int) -> NDArray[np.int64]:
    addresses = np.empty(operand.shape, np.int64)
    for piece in operand.pieces:
        steps = (
            index * stride for index, stride in zip(np.indices(piece.shape, sparse=True), piece.strides, strict=True)
        )
        piece.part_of(addresses)[...] = base + piece.address + sum(steps)
    return addresses
