"""Common subexpressions: a tensor that is computed just as an earlier one was is that tensor.

This is also what gives a tensor one requantisation for each distinct need, however many consumers ask.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from compiler.ir.graph import Graph
from compiler.ir.mirror import Mirror
from compiler.ir.operations import Copy, Filters, Operation
from compiler.ir.tensor import INT8, Tensor
from compiler.ir.view import View
from compiler.passes.draft import Draft
from compiler.passes.rehome import NpuNode

_NOWHERE = View.of(Tensor("nowhere", (), INT8))


def share_subexpressions(graph: Graph) -> Graph:
    draft, recipes = Draft(graph), _Recipes()
    twins: dict[Tensor, list[int]] = defaultdict(list)
    for run in graph.npu_runs():
        made: dict[Hashable, Tensor] = {}  # what crosses a CPU operator would have to appear in the file
        for position in run:
            for node in draft.nodes[position]:
                recipes.note(node)
            tensor = graph.nodes[position].writes[0].tensor
            if not tensor.in_arena or not _is_completed_at(graph, tensor, position, run):
                continue
            first = made.setdefault(recipes.of(tensor), tensor)
            if first is not tensor:
                _share(draft, graph.writers[tensor], tensor, first)
                twins[first] += [] if tensor.source is None else [tensor.source]
    mirrors = {tensor: replace(Mirror.of(tensor), twins=tuple(others)) for tensor, others in twins.items() if others}
    for tensor, mirror in mirrors.items():
        for position in graph.writers[tensor]:
            (node,) = draft.nodes[position]
            if node.mirrors:
                draft.apply({position: [replace(node, mirrors=node.mirrors.within(mirror))]})
    return draft.finished()


def _is_completed_at(graph: Graph, tensor: Tensor, position: int, run: range) -> bool:
    """Whether this is the last of its writers, which lie in this run, and no other node has read it yet."""
    writers = graph.writers[tensor]
    if writers[-1] != position or writers[0] not in run:
        return False
    return set(writers).issuperset(reader for reader in graph.readers.get(tensor, ()) if reader < position)


def _share(draft: Draft, writers: Sequence[int], tensor: Tensor, first: Tensor) -> None:
    origin = draft.nodes[writers[-1]][0].origin
    draft.apply({writer: [] for writer in writers})
    if not draft.is_private(tensor):
        draft.apply({writers[-1]: [Copy(View.of(first, tensor.shape), View.of(tensor), origin)]})
        return

    def renamed(view: View) -> View:
        return view.within(first) if view.tensor is tensor else view

    draft.apply({user: [node.map_views(renamed) for node in draft.nodes[user]] for user in draft.readers[tensor]})


class _Arithmetic:
    """An operation less its views. Few are ever compared, so the work waits until one is."""

    def __init__(self, operation: Operation, content: Callable[[Tensor | Filters], Hashable]) -> None:
        self._operation, self._content = operation, content

    def __hash__(self) -> int:
        operation = self._operation
        return hash((operation.kind, operation.scale, operation.filters and operation.filters.biases.tobytes()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Arithmetic) and self._bare == other._bare

    @cached_property
    def _bare(self) -> Hashable:
        filters, table = self._operation.filters, self._operation.activation.table
        activation = replace(self._operation.activation, table=None)
        bare = replace(self._operation, origin=0, mirrors=None, filters=None, activation=activation)
        return bare.map_views(lambda _: _NOWHERE), filters and self._content(filters), table and self._content(table)


class _Recipes:
    """How each tensor is computed, in a form that compares equal when the results must be equal."""

    def __init__(self) -> None:
        self._steps: dict[Tensor, list[Hashable]] = defaultdict(list)
        self._versions: Counter[Tensor] = Counter()  # of state
        self._constants: dict[Tensor | Filters, Hashable] = {}

    def of(self, tensor: Tensor) -> Hashable:
        return tensor.dtype, tensor.elements, tuple(self._steps.pop(tensor))

    def note(self, node: NpuNode) -> None:
        result = node.writes[0].tensor
        if result.is_state:
            self._versions[result] += 1
            return

        def named(view: View) -> Hashable:
            tensor = view.tensor
            name = None if tensor is result else self._content(tensor) if tensor.is_constant else tensor
            return name, self._versions[tensor], view.shape, view.strides, view.offset

        # Verification may replace a traced tensor's values, so it can only stand for another that is traced alike.
        traced = node.mirrors and (node.mirrors == node.writes[0] or node.mirrors)
        views = tuple(map(named, (*node.reads, *node.writes)))
        self._steps[result].append(
            (views, traced, _Arithmetic(node, self._content) if isinstance(node, Operation) else None)
        )

    def _content(self, constant: Tensor | Filters) -> Hashable:
        if constant not in self._constants:
            arrays = [constant.values] if isinstance(constant, Tensor) else constant.arrays
            digest = hashlib.sha256()
            for array in arrays:
                assert array is not None
                digest.update(f"{array.dtype}{array.size}".encode() + array.tobytes())
            self._constants[constant] = digest.digest()
        return self._constants[constant]
