# cython: infer_types=True
"""Cascades: a run of operations that advance together, a few rows each round.

The last operation makes a fixed number of rows a round, and every earlier one makes just what its readers need.
Everything is worked out in elements of tensors, for all rounds at once, so branches, concatenations and layers made of
many operations need no special case. A tensor that lives only inside the cascade rolls through a small buffer. The
cascade's output may lie over its input, since rows that have been read for the last time are free.

Rounds before the first let early operations get ahead a little at a time, so that the first round is no larger than
the rest. A cascade that runs upward is worked out as its mirror image.
"""

from array import array
from collections.abc import Mapping
from operator import attrgetter
from typing import NamedTuple

from compiler.ir.buffer import ALIGNMENT, Bricks
from compiler.ir.feature_map import RowWalk, stored_bytes
from compiler.ir.graph import Graph
from compiler.ir.operations import Node, Operation
from compiler.ir.tensor import Tensor
from compiler.ir.view import View
from compiler.memory.storage import Storage

_WARM_UP_ROUNDS = 12
_NEVER = 1 << 40  # as an element: beyond every tensor
_DENSE_BYTES = attrgetter("dense_bytes")


class Stage(NamedTuple):
    """Positions `first` to `last`, where the last operation makes `rows` rows a round. None for one whole node."""

    first: int
    last: int
    rows: int | None = None

    @property
    def positions(self) -> range:
        return range(self.first, self.last + 1)


class Overlay:
    """For each round, how far the output has been written and from where the input is still to be read."""

    def __init__(self, output: Storage, source: Storage, written: memoryview, needed: memoryview) -> None:
        self.output, self.input, self._written, self._needed = output, source, written, needed

    def lead_bytes(self, output_bricks: Bricks | None, input_bricks: Bricks | None) -> int:
        """How far the output must start ahead of the input, in the direction that the cascade runs."""
        output_unit, output_bytes = _stored_unit(self.output, output_bricks)
        input_unit, input_bytes = _stored_unit(self.input, input_bricks)
        lead = 0
        for turn in range(1, len(self._written)):
            if self._written[turn] > 0 and self._needed[turn] < _NEVER:
                end = _ceil_div(self._written[turn], output_unit) * output_bytes
                lead = max(lead, end - self._needed[turn] // input_unit * input_bytes)
        return _ceil_div(lead, ALIGNMENT) * ALIGNMENT


def _stored_unit(home: Storage, bricks: Bricks | None) -> tuple[int, int]:
    """In elements and in bytes. Bricks interleave the pixels of a row, so there only whole rows count."""
    elements = bricks.width * bricks.depth if bricks else 1
    return elements, stored_bytes(elements, home.tensors[0].dtype, bricks)


def can_cascade(node: Node) -> bool:
    """State is overwritten, so what touches it keeps its place in the order."""
    return isinstance(node, Operation) and not any(view.tensor.is_state for view in (*node.reads, *node.writes))


def is_same_layer(a: Node, b: Node) -> bool:
    """Whether two operations make parts of one tensor for one source operator, as borders and phases do."""
    return (
        isinstance(a, Operation)
        and isinstance(b, Operation)
        and (a.origin, a.ofm.view.tensor) == (b.origin, b.ofm.view.tensor)
    )


def pacemaker_rows(graph: Graph, last: int) -> int:
    """The height of the tallest part of the layer that ends here, which sets a cascade's pace."""
    first = last
    while first and is_same_layer(graph.nodes[first - 1], graph.nodes[last]):
        first -= 1
    parts = graph.nodes[first : last + 1]
    return max([view.shape[0] if view.strides[0] > 0 else 1 for node in parts for view in node.writes])


class _Walk:
    """How an operand's rows go through its tensor, in the direction that the cascade runs: see `RowWalk`."""

    def __init__(self, view: View, home: Storage, upward: bool) -> None:
        walk = RowWalk.of(view)
        self.tensor, self.home, self.rows = view.tensor, home, view.shape[0]
        self.first, self.step, self.span = walk.first, walk.step, walk.span
        if upward:
            self.first = view.tensor.elements - (self.first + (self.rows - 1) * self.step + self.span)


class _Flow:
    """Of rows through one operation."""

    def __init__(self, operation: Operation, storage: Mapping[Tensor, Storage], upward: bool) -> None:
        window, ofm = operation.window, operation.ofm.view
        self.output, self.elements = _Walk(ofm, storage[ofm.tensor], upward), ofm.tensor.elements
        self.inputs = [_Walk(view, storage[view.tensor], upward) for view in operation.reads if view.tensor.in_arena]
        self.stride, self.extent, self.pad = window.stride[0], window.extent(0), window.pad_before[0]
        if upward:
            self.pad = window.reach(0, 0, ofm.shape[0])[1] - operation.ifm.view.shape[0]


class Flows:
    """What cascades need to know of each operation, worked out once for all that hold it."""

    def __init__(self, graph: Graph, storage: Mapping[Tensor, Storage]) -> None:
        self.graph, self.storage = graph, storage
        self._known: dict[tuple[int, bool], _Flow] = {}

    def _at(self, position: int, upward: bool) -> _Flow:
        if (flow := self._known.get((position, upward))) is None:
            operation = self.graph.nodes[position]
            assert isinstance(operation, Operation)
            flow = self._known[position, upward] = _Flow(operation, self.storage, upward)
        return flow


class Cascade:
    """Grows backwards from its last operation. Its arrays have an entry before each round, and one after the last."""

    def __init__(self, flows: Flows, last: int, rows: int, upward: bool) -> None:
        self.first, self.last = last + 1, last
        self.rings: dict[Storage, int] = {}  # elements
        self.ring_bytes = self.unrolled_bytes = 0  # of all rings, and of their tensors if they were whole
        self._flows, self._rows, self._upward = flows, rows, upward
        self._height = pacemaker_rows(flows.graph, last)
        self._length = _WARM_UP_ROUNDS + _ceil_div(self._height, rows) + 1
        self._done: list[memoryview] = []  # rows finished, by position from the last
        self._wanted: dict[Tensor, memoryview] = {}  # elements that later operations need, by each round's end
        self._written: dict[Storage, memoryview] = {}
        self._pending: dict[Storage, list[tuple[int, memoryview]]] = {}  # lowest element yet to be touched

    def extend(self) -> tuple[int, int, int]:
        """Takes in the operation before the first. Gives its position, its tallest stripe and how many it has."""
        self.first -= 1
        flow = self._flows._at(self.first, self._upward)
        walk, ahead, kept = flow.output, self._rows_wanted(flow), self._filled(0)
        self._done.append(kept)
        done, tallest, stripes = kept, 0, 0
        for turn in range(1, self._length):
            done[turn] = max(ahead[turn], 0)
            tallest, stripes = max(tallest, done[turn] - done[turn - 1]), stripes + (done[turn] != done[turn - 1])

        for source in flow.inputs:
            wanted = self._wanted.setdefault(source.tensor, self._filled(-_NEVER))
            for turn in range(self._length):
                if ahead[turn] > 0 or (source.step and walk.step):
                    last_row = min((ahead[turn] - 1) * flow.stride + flow.extent - flow.pad - 1, source.rows - 1)
                    wanted[turn] = max(wanted[turn], source.first + source.span + last_row * source.step)
            self._pend(source, done, walk.rows, flow.stride, flow.pad)

        self._pend(walk, done, walk.rows, 1, 0)
        written = self._written.setdefault(walk.home, self._filled(0))
        for turn in range(self._length):
            if done[turn] > 0:
                written[turn] = max(written[turn], walk.first + walk.span + (done[turn] - 1) * walk.step)
        if walk.home.first == self.first and walk.home.last <= self.last and walk.home.ring_unit:
            self._roll(walk.home, written, walk.home.ring_unit)
        return self.first, tallest, stripes

    def overlay(self) -> Overlay | None:
        """Of the largest output that starts here, on the largest input that ends here."""
        first, last = self.first, self.last
        outputs = [home for home in self._written if home.last > last and home.first >= first]
        inputs = [home for home in self._pending if home.first < first and home.last <= last]
        if not outputs or not inputs:
            return None
        output, source = max(outputs, key=_DENSE_BYTES), max(inputs, key=_DENSE_BYTES)
        needed = self._filled(_NEVER)
        for position, lowest in self._pending[source]:
            # By the time the output is written, those earlier in the order have finished the round.
            lag = 0 if position < output.first else 1
            for turn in range(1, self._length):
                needed[turn] = min(needed[turn], lowest[turn - lag])
        return Overlay(output, source, self._written[output], needed)

    def stripes(self) -> list[tuple[int, int, int]]:
        """In the order of execution: position, first row and number of rows."""
        rounds: list[list[tuple[int, int, int]]] = [[] for _ in range(self._length)]
        for position in range(self.first, self.last + 1):
            done = self._done[self.last - position]
            for turn in range(1, self._length):
                if done[turn] != done[turn - 1]:
                    start = done[self._length - 1] - done[turn] if self._upward else done[turn - 1]
                    rounds[turn].append((position, start, done[turn] - done[turn - 1]))
        return [stripe for stripes in rounds for stripe in stripes]

    def _rows_wanted(self, flow: _Flow) -> memoryview:
        """Negative while it is that many rows too early to start."""
        walk, ahead, is_read = flow.output, self._filled(0), flow.output.tensor in self._wanted
        if is_read:
            wanted = self._wanted[walk.tensor]
        else:  # It keeps pace: so far through its tensor as the last layer is through its own.
            wanted = ahead
            for turn in range(self._length):
                wanted[turn] = self._rows * (turn - _WARM_UP_ROUNDS) * flow.elements // self._height
        for turn in range(self._length):
            if walk.step:
                ahead[turn] = min(_ceil_div(wanted[turn] - walk.first, walk.step), walk.rows)
            else:
                ahead[turn] = walk.rows if wanted[turn] > walk.first else -_NEVER
        ahead[self._length - 1] = walk.rows
        return ahead

    def _pend(self, walk: _Walk, done: memoryview, all_rows: int, stride: int, pad: int) -> None:
        kept = self._filled(_NEVER)
        self._pending.setdefault(walk.home, []).append((self.first, kept))
        lowest = kept
        for turn in range(self._length):
            if done[turn] < all_rows:
                lowest[turn] = walk.first + max(done[turn] * stride - pad, 0) * walk.step

    def _roll(self, home: Storage, written: memoryview, unit: int) -> None:
        ring = -_NEVER
        for _, lowest in self._pending[home]:
            for turn in range(1, self._length):
                ring = max(ring, written[turn] - lowest[turn - 1])
        ring = _ceil_div(ring, unit) * unit
        if ring < home.elements:
            self.rings[home] = ring
            self.ring_bytes += home.size_bytes(ring)
            self.unrolled_bytes += home.dense_bytes

    def _filled(self, value: int) -> memoryview:
        return memoryview(array("q", (value,)) * self._length)


def whole_cascade(flows: Flows, stage: Stage, upward: bool) -> Cascade:
    assert stage.rows
    cascade = Cascade(flows, stage.last, stage.rows, upward)
    for _ in stage.positions:
        cascade.extend()
    return cascade


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
