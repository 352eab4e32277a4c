"""Estimates the cycles of a compiled model: the yardstick for every compiler's output."""

from collections.abc import Hashable
from operator import sub
from typing import NamedTuple

from compiler.errors import ConfigError
from compiler.npu.isa import MAX_KERNEL_OPERATIONS, Op, Region
from compiler.records import record
from compiler.sim.commands import read_payload
from compiler.sim.costs import Cost, bursts_of, cost_of, likeness
from compiler.sim.engines import Channel, Engines, Task
from compiler.sim.operations import SHRAM, Dma, Kernel
from compiler.sim.program import Program
from compiler.sim.stream import Stream, decode_stream
from compiler.target.memories import Target

BOUNDS = ("macs", "weight_decoding", "output", "axi0", "axi1", "commands", "latency")
_FIXED_REFILL_CYCLES = 40  # a guess, not a measurement
_EXPOSED_REFILL = (1.0, 0.5, 0.0, 0.0)  # by BLOCKDEP
_COMMAND_REGION = Region.CONSTANTS


@record
class Traffic:
    """Bytes on AXI0 and AXI1."""

    read: tuple[int, int] = (0, 0)
    written: tuple[int, int] = (0, 0)

    def __add__(self, other: "Traffic") -> "Traffic":
        read = self.read[0] + other.read[0], self.read[1] + other.read[1]
        return Traffic(read, (self.written[0] + other.written[0], self.written[1] + other.written[1]))


@record
class KernelTiming:
    cycles: int  # from the end of the previous kernel operation to the end of this one
    macs: int
    traffic: Traffic  # with the commands and DMAs since the previous kernel operation
    bound: str  # of BOUNDS, the one that most of its cycles were spent on


@record
class Timing:
    cycles: int
    macs: int
    traffic: Traffic
    kernels: tuple[tuple[KernelTiming, ...], ...]  # for each NPU operator


def time_program(program: Program, target: Target) -> Timing:
    """Each NPU operator counts once. CPU operators and the driver count nothing: their time is unknown."""
    if program.accelerator not in (None, target.accelerator):
        assert program.accelerator
        raise ConfigError(
            f"The model was compiled for {program.accelerator.name}, and the config names {target.accelerator.name}. "
            f"Set accelerator to {program.accelerator.name}."
        )
    timer = Timer(target)
    shares = [share for npu in program.npu_operators for share in timer.shares(npu.stream)]
    # What follows a stream's last kernel operation goes to the kernel operation before it, or else to the first.
    entries: list[KernelTiming] = []
    before_any = KernelTiming(0, 0, Traffic(), "commands")
    for entry, is_kernel in shares:
        if is_kernel:
            entries.append(entry if entries else _joined(entry, before_any))
        elif entries:
            entries[-1] = _joined(entries[-1], entry)
        else:
            before_any = _joined(before_any, entry)
    remaining = iter(entries)
    return Timing(
        sum(entry.cycles for entry, _ in shares),
        sum(entry.macs for entry in entries),
        sum((entry.traffic for entry, _ in shares), Traffic()),
        tuple(tuple(next(remaining) for _ in npu.stream.kernels) for npu in program.npu_operators),
    )


def _joined(entry: KernelTiming, extra: KernelTiming) -> KernelTiming:
    bound = entry.bound if entry.cycles >= extra.cycles else extra.bound
    return KernelTiming(entry.cycles + extra.cycles, entry.macs, entry.traffic + extra.traffic, bound)


class _Demand(NamedTuple):
    """Of a kernel operation, on one target."""

    cost: Cost
    refill_cycles: float
    transfers: list[tuple[Channel, int]]  # bytes
    bursts: list[tuple[Channel, int]]


class Timer:
    """Times streams for one target, each from the fetch of its first word until all its work has ended."""

    def __init__(self, target: Target) -> None:
        self._target, self._engines = target, Engines()
        self._channels = [Channel(port, written, target) for written in (False, True) for port in (0, 1)]
        self._reading = [self._channels[target.port(region)] for region in range(SHRAM)]
        self._writing = [self._channels[2 + target.port(region)] for region in range(SHRAM)]
        self._demands: dict[Hashable, _Demand] = {}

    def payload_cycles(self, payload: bytes) -> int:
        """Of one NPU operator."""
        self._run(decode_stream(read_payload(payload)[1], self._target.accelerator, 0))
        return round(self._engines.now)

    def shares(self, stream: Stream) -> list[tuple[KernelTiming, bool]]:
        """One for each kernel operation, and one for what follows the last; and whether each is an operation's."""
        macs, moved = self._run(stream)
        engines, shares = self._engines, []
        marks = [0, *(round(end) for end in (*engines.ends, engines.now))]
        for i, spent in enumerate(engines.spent):
            read0, read1, written0, written1 = map(sub, moved[i + 1], moved[i])
            traffic = Traffic((read0, read1), (written0, written1))
            bound = max(spent, key=spent.__getitem__, default="commands")
            shares.append((KernelTiming(marks[i + 1] - marks[i], macs[i], traffic, bound), i < len(engines.ends)))
        return shares

    def _run(self, stream: Stream) -> tuple[list[int], list[list[int]]]:
        """The MACs of each share, and the bytes that each channel has been given by the start and end of each."""
        engines = self._engines = Engines()
        fetched, macs, moved = 0, [], [self._moved_bytes()]
        for operation in stream.operations:
            self._fetch_commands(fetched, operation.offset + 4)
            fetched = operation.offset + 4
            if isinstance(operation, Kernel):
                macs.append(self._issue_kernel(operation))
                moved.append(self._moved_bytes())
            elif isinstance(operation, Dma):
                self._issue_dma(operation)
            else:
                engines.wait(engines.dmas if operation.op is Op.DMA_WAIT else engines.kernels, operation.unfinished)
        self._fetch_commands(fetched, stream.size_bytes)
        engines.wait(engines.kernels, 0)
        engines.wait(engines.dmas, 0)
        return [*macs, 0], [*moved, self._moved_bytes()]

    def _moved_bytes(self) -> list[int]:
        return [channel.moved_bytes for channel in self._channels]

    def _fetch_commands(self, start: int, stop: int) -> None:
        """The stream is read in order, so only its first word waits for the memory. The parser takes a word a cycle."""
        engines, latency = self._engines, 0 if start else self._target.memory(_COMMAND_REGION).read_latency
        task = Task(latency, (stop - start) / 4, "commands")
        task.move(self._reading[_COMMAND_REGION], stop - start)
        engines.start(engines.fetch, task)
        engines.wait(engines.fetch, 0)

    def _issue_dma(self, dma: Dma) -> None:
        engines, target = self._engines, self._target
        engines.wait(engines.dmas, target.accelerator.max_dmas - 1)
        task = Task(target.memory(dma.source.region).read_latency, 0, "latency")
        for (region, _, size_bytes), channels in ((dma.source, self._reading), (dma.destination, self._writing)):
            if region != SHRAM:
                task.move(channels[region], size_bytes)
                task.wait_for(channels[region], -(-size_bytes // target.memory(region).burst_bytes))
        engines.start(engines.dmas, task)

    def _issue_kernel(self, kernel: Kernel) -> int:
        """Gives its MACs."""
        engines = self._engines
        engines.wait(engines.kernels, MAX_KERNEL_OPERATIONS - 1)
        if (demand := self._demands.get(key := likeness(kernel))) is None:
            demand = self._demands[key] = self._demand(kernel)
        cost, refill, transfers, bursts = demand
        # BLOCKDEP hides the refill behind the previous operation, but only behind as much of it as is left to run.
        delay = refill * (_EXPOSED_REFILL[kernel.blockdep] if engines.kernels else 1)
        task = Task(delay, cost.compute_cycles, cost.compute_bound)
        task.earliest_start = engines.now + refill
        for channel, size_bytes in transfers:
            task.move(channel, size_bytes)
        for channel, count in bursts:
            task.wait_for(channel, count)
        engines.start(engines.kernels, task)
        return cost.macs

    def _demand(self, kernel: Kernel) -> _Demand:
        target, cost, output = self._target, cost_of(kernel, self._target.accelerator), self._writing[kernel.ofm.region]
        refill = (
            target.memory(kernel.ifm.region).read_latency
            + cost.first_job_bytes / self._reading[kernel.ifm.region].bytes_per_cycle
            + cost.drain_cycles
            + target.memory(kernel.ofm.region).write_latency
            + _FIXED_REFILL_CYCLES
        )
        transfers = [*((self._reading[region], size) for region, size in cost.reads), (output, cost.written_bytes)]
        bursts = []
        if any(channel.burst_cycles for channel in self._channels[:2]):
            reads, writes = bursts_of(kernel, target)
            bursts = [*((self._reading[region], count) for region, count in reads), (output, writes)]
        return _Demand(cost, refill, transfers, bursts)
