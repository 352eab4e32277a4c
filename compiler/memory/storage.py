"""Which tensors follow one another in the same bytes, for how long, and which formats their views allow."""

import math
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import cached_property

from compiler.integers import round_up
from compiler.ir.buffer import ALIGNMENT, Bricks
from compiler.ir.feature_map import RowWalk, fits_bricks, stored_bytes
from compiler.ir.graph import Graph
from compiler.ir.operations import Node, Operation
from compiler.ir.tensor import Tensor
from compiler.ir.view import View
from compiler.records import entity

_NARROW = 16  # pixels
Access = tuple[View, bool]  # and whether it is a write


@entity
class Storage:
    tensors: tuple[Tensor, ...]  # all of one size
    first: int  # a position in the graph; −1 for an input
    last: int  # past the last position for what must be kept
    is_visible: bool
    bricks: Bricks | None  # if it can be stored so
    ring_unit: int | None  # if it can roll: the elements that a rolling buffer must hold a multiple of
    traffic_bytes: int  # if each access moved its view once

    @cached_property
    def elements(self) -> int:
        return self.tensors[0].elements

    @cached_property
    def dense_bytes(self) -> int:
        return self.size_bytes()

    def size_bytes(self, elements: int | None = None, bricks: Bricks | None = None) -> int:
        return round_up(stored_bytes(elements or self.elements, self.tensors[0].dtype, bricks), ALIGNMENT)


class StorageFinder:
    """A memo for one graph: ways of cutting it differ in few storages, and often in none."""

    def __init__(self, graph: Graph, preserve_inputs: bool) -> None:
        self._graph, self._kept = graph, {*graph.outputs, *(graph.inputs if preserve_inputs else ())}
        self._accesses: dict[Tensor, list[tuple[int, bool, View]]] = defaultdict(list)
        self._births: list[tuple[int, Tensor, Tensor | None]] = []  # with the input that it may overwrite
        self._known: dict[tuple[Tensor, ...], Storage] = {}
        # Operations that can overwrite an input only once its other readers are done.
        self.contested: set[int] = set()
        born = set(graph.inputs)
        for position, node in enumerate(graph.nodes):
            for tensor in (view.tensor for view in node.writes if view.tensor.in_arena and view.tensor not in born):
                born.add(tensor)
                donors = [each for each in _overwritable(node) if self._last_use(each) == position]
                alone = [each for each in donors if len(graph.readers[each]) == 1]
                self._births.append((position, tensor, next(iter(alone or donors), None)))
                if donors and not alone:
                    self.contested.add(position)
            for views, written in ((node.reads, False), (node.writes, True)):
                for view in views:
                    self._accesses[view.tensor].append((position, written, view))

    def find(self, interleaved: Container[int]) -> dict[Tensor, Storage]:
        """`interleaved` holds the positions whose stripes may alternate with other operations'. There an operation
        may overwrite its input only if it is the input's one reader."""
        head = {tensor: tensor for tensor in self._graph.inputs}  # the first tensor of each one's storage
        for position, tensor, donor in self._births:
            is_barred = position in self.contested and position in interleaved
            head[tensor] = tensor if donor is None or is_barred else head[donor]
        members = defaultdict(list)
        for tensor, first in head.items():
            members[first].append(tensor)
        storage = {}
        for tensors in map(tuple, members.values()):
            if tensors not in self._known:
                self._known[tensors] = self._storage(tensors)
            storage.update(dict.fromkeys(tensors, self._known[tensors]))
        return storage

    def _storage(self, tensors: tuple[Tensor, ...]) -> Storage:
        graph, first = self._graph, tensors[0]
        in_order = sorted((each for tensor in tensors for each in self._accesses[tensor]), key=lambda each: each[:2])
        accesses = [(view, written) for _, written, view in in_order]
        is_visible = not graph.visible.isdisjoint(tensors)
        bricks = None if is_visible else _possible_bricks(first, accesses)
        unit = None if is_visible else _ring_unit(accesses, bricks)
        born = -1 if first in graph.inputs else graph.writers[first][0]
        traffic = sum(view.elements for view, _ in accesses) * first.dtype.itemsize
        return Storage(tensors, born, self._last_use(tensors[-1]), is_visible, bricks, unit, traffic)

    def _last_use(self, tensor: Tensor) -> int:
        uses = (*self._graph.readers.get(tensor, ())[-1:], *self._graph.writers.get(tensor, ())[-1:])
        return len(self._graph.nodes) if tensor in self._kept else max(uses, default=0)


def _overwritable(node: Node) -> Iterator[Tensor]:
    """Inputs whose every element would have exactly the address of its output: the one overlap within an operation
    that is known to be safe."""
    if not isinstance(node, Operation) or not node.is_pointwise or not node.ofm.view.is_whole:
        return
    reads: dict[Tensor, set[View]] = defaultdict(set)
    for view in node.reads:
        reads[view.tensor].add(view)
    output = node.ofm.view
    for tensor, views in reads.items():
        alike = tensor.in_arena and (tensor.dtype, tensor.elements) == (output.dtype, output.elements)
        if alike and views == {View.of(tensor, output.shape)}:
            yield tensor


def _possible_bricks(tensor: Tensor, accesses: list[Access]) -> Bricks | None:
    if tensor.dtype.itemsize > 2:
        return None  # REDUCE_SUM cannot read 32-bit bricks, and such tensors are few
    for shape in ((1, 1, *tensor.shape), accesses[0][0].shape):
        bricks = Bricks(*shape[-2:])
        if all(fits_bricks(view, bricks, written) for view, written in accesses):
            # In bricks a column cannot be walked as a row, which matters where columns are much of the map.
            has_columns = any(view.shape[1] == 1 < view.shape[0] for view, _ in accesses)
            return None if has_columns and bricks.width <= _NARROW else bricks
    return None


def _ring_unit(accesses: list[Access], bricks: Bricks | None) -> int | None:
    """Tiles can wrap between an operand's rows, but not within one."""
    walks = [RowWalk.of(view) for view, _ in accesses]
    unit = math.lcm(bricks.width * bricks.depth if bricks else 1, *(walk.step for walk in walks if walk.step))
    whole_rows = all(walk.first % (walk.step or unit) + walk.span <= (walk.step or unit) for walk in walks)
    return unit if whole_rows else None
