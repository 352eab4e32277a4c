"""The final plan: a schedule with an address for every byte, and the payload of each NPU operator."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, repeat
from typing import NamedTuple

from compiler.integers import round_up
from compiler.ir.buffer import ALIGNMENT, Buffer, Lifetime, Purpose
from compiler.ir.feature_map import FeatureMap
from compiler.ir.operations import Operation
from compiler.ir.tensor import Tensor
from compiler.ir.view import View
from compiler.memory.allocator import live_bytes
from compiler.memory.arena import Arena
from compiler.npu.blocks import is_single_row
from compiler.npu.commands import Command, DmaCommand, KernelCommand, Span
from compiler.npu.emit import HEADER_BYTES, emit_payload
from compiler.npu.isa import SHRAM_DMA_REGION, Region
from compiler.records import record
from compiler.schedule.options import staging_region
from compiler.schedule.steps import CpuStep, Kernel, Step
from compiler.target.memories import MemoryKind, Target


@record
class NpuOperator:
    operations: tuple[Operation, ...]
    payload: bytes


class Point(NamedTuple):
    """Of the front."""

    sram_bytes: int
    cycles: int
    is_simulated: bool  # otherwise the cycles are the search's own estimate


@record
class Plan:
    target: Target
    steps: tuple[Step, ...]
    operators: tuple[NpuOperator | CpuStep, ...]  # of the output file, in order
    arena: Arena
    addresses: Mapping[Buffer, int]  # every buffer, with its lifetime counted in steps
    overlays: Mapping[Buffer, Buffer]  # an output, and the input whose bytes it takes over stripe by stripe
    constants: bytes
    tradeoff: tuple[Point, ...] = ()

    def size_bytes(self, region: Region) -> int:
        ends = (address + buffer.size_bytes for buffer, address in self.addresses.items() if buffer.region == region)
        return max(ends, default=0)

    @property
    def live_bytes(self) -> list[int]:
        """In the arena at each step. No packing of this schedule could take less than the largest."""
        staged = [each for each in self.addresses if (each.purpose, each.region) == (Purpose.WEIGHTS, Region.ARENA)]
        weights = chain(live_bytes(staged), repeat(0))
        return [self.arena.live_bytes[step.stage] + size for step, size in zip(self.steps, weights, strict=False)]

    @property
    def command_bytes(self) -> int:
        return sum(len(each.payload) - HEADER_BYTES for each in self.operators if isinstance(each, NpuOperator))

    @property
    def bytes_by_memory(self) -> Counter[MemoryKind]:
        """The commands lie with the constants, and the state with the arena."""
        use = Counter({self.target.memory(Region.CONSTANTS).kind: self.command_bytes})
        for region in Region:
            use[self.target.memory(region).kind] += self.size_bytes(region)
        use[self.target.memory(Region.ARENA).kind] += self.arena.state.size_bytes
        return use

    @cached_property
    def sram_bytes(self) -> int:
        return self.bytes_by_memory[MemoryKind.SRAM]


def make_plan(steps: Sequence[Step], arena: Arena, target: Target) -> Plan:
    planner = _Planner(steps, arena, target)
    issued_before: dict[int, list[Command]] = defaultdict(list)
    kernels = {}
    for index, step in enumerate(steps):
        if isinstance(step, Kernel):
            kernels[index] = planner.place(index, step, issued_before)
    operators: list[NpuOperator | CpuStep] = []
    for on_npu, indices in groupby(range(len(steps)), kernels.__contains__):
        run = list(indices)
        if on_npu:
            commands = [command for i in run for command in (*issued_before[i], kernels[i])]
            operations = tuple(kernels[i].operation for i in run)
            operators.append(NpuOperator(operations, emit_payload(commands, target.accelerator)))
        else:
            operators.extend(step for i in run if isinstance(step := steps[i], CpuStep))
    return Plan(
        target, tuple(steps), tuple(operators), arena, planner.addresses, planner.overlays, bytes(planner.constants)
    )


class _Planner:
    def __init__(self, steps: Sequence[Step], arena: Arena, target: Target) -> None:
        self._arena, self._target = arena, target
        self._staging_region = staging_region(target)
        self._always = Lifetime(0, max(len(steps) - 1, 0))
        self._stored: dict[bytes, Span] = {}
        self.constants = bytearray()
        first_step = {step.stage: index for index, step in reversed(list(enumerate(steps)))}
        last_step = {step.stage: index for index, step in enumerate(steps)}
        in_steps = {}
        for buffer in arena.addresses:
            first = first_step.get(buffer.lifetime.first, 0)
            last = last_step.get(buffer.lifetime.last, self._always.last)
            in_steps[buffer] = replace(buffer, lifetime=Lifetime(first, last))
        self.addresses = {in_steps[buffer]: address for buffer, address in arena.addresses.items()}
        self.overlays = {in_steps[output]: in_steps[source] for output, source in arena.overlays.items()}

    def place(self, index: int, kernel: Kernel, issued_before: Mapping[int, list[Command]]) -> KernelCommand:
        operation, table, scales, weights = kernel.operation, None, None, None
        if operation.activation.table and kernel.table_address is not None:
            source = self._store_tensor(operation.activation.table, Purpose.TABLE)
            table = Span(SHRAM_DMA_REGION, self._target.accelerator.table_address + kernel.table_address, source.length)
            if kernel.table_load:
                issued_before[kernel.table_load.before].append(DmaCommand(source, table))
        if kernel.weights:
            name = f"{(operation.mirrors or operation.ofm.view).tensor.name} (weights)"
            span = self._store(name, kernel.weights.data, Purpose.WEIGHTS)
            if kernel.staged_at is not None and (region := self._staging_region) is not None:
                source, span = span, Span(region, kernel.staged_at, span.length)
                if load := kernel.weights_load:
                    lifetime = Lifetime(load.first_step, load.last_step)
                    self.addresses[Buffer(name, Purpose.WEIGHTS, region, span.length, lifetime)] = span.address
                    issued_before[load.before].append(DmaCommand(source, span))
            scales = Span(span.region, span.address, kernel.weights.scale_bytes)
            weights = Span(span.region, span.address + scales.length, span.length - scales.length)
        ifm, *second = map(self._locate, operation.reads)
        ofm = self._locate(operation.ofm.view)
        block = kernel.block
        if is_single_row(operation, self._target.accelerator):  # Arm describes this case for the least block only
            block = replace(block, height=min(block.height, 2))
        return KernelCommand(operation, block, ifm, next(iter(second), None), ofm, scales, weights, table)

    def _locate(self, view: View) -> FeatureMap:
        if view.tensor.is_constant:
            address = self._store_tensor(view.tensor, Purpose.CONSTANT).address
            return FeatureMap.locate(view, None, Region.CONSTANTS, address)
        if view.tensor.is_state:
            return FeatureMap.locate(view, None, *self._arena.state.places[view.tensor])
        buffer = self._arena.buffers[view.tensor]
        place = (view, buffer.bricks, buffer.region, self._arena.addresses[buffer])
        return FeatureMap.in_ring(*place, buffer.ring_elements) if buffer.ring_elements else FeatureMap.locate(*place)

    def _store_tensor(self, tensor: Tensor, purpose: Purpose) -> Span:
        assert tensor.values is not None
        return self._store(tensor.name, tensor.values.tobytes(), purpose)

    def _store(self, name: str, data: bytes, purpose: Purpose) -> Span:
        """Equal bytes are stored once."""
        if data not in self._stored:
            size = round_up(len(data), ALIGNMENT)
            buffer = Buffer(name, purpose, Region.CONSTANTS, size, self._always, padding_bytes=size - len(data))
            self.addresses[buffer] = len(self.constants)
            self._stored[data] = Span(Region.CONSTANTS, len(self.constants), size)
            self.constants += data.ljust(size, b"\0")
        return self._stored[data]
