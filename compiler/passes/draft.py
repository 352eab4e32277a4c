"""A graph while a pass edits it. Positions stay put, so an edit costs only as much as the nodes that it touches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

from compiler.ir.graph import Graph
from compiler.ir.operations import CpuOperator, Node
from compiler.ir.tensor import Tensor
from compiler.ir.view import View
from compiler.passes.rehome import NpuNode, cost, rehome

Edits = dict[int, list[NpuNode]]  # what is to stand at each position: no node, one, or the parts of one


class Draft:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.nodes: Edits = {}
        self.readers: dict[Tensor, set[int]] = defaultdict(set)  # on the NPU
        self.writers: dict[Tensor, set[int]] = defaultdict(set)
        self.edits = 0
        for position, node in enumerate(graph.nodes):
            if not isinstance(node, CpuOperator):
                self.nodes[position] = [node]
                self.writers[node.writes[0].tensor].add(position)
                for view in node.reads:
                    self.readers[view.tensor].add(position)

    def is_private(self, tensor: Tensor) -> bool:
        """Whether it lives and dies within one NPU operator, so that nobody would miss it."""
        return tensor.in_arena and tensor not in self._graph.visible

    def users(self, tensor: Tensor) -> set[int]:
        return self.readers[tensor] | self.writers[tensor]

    def single_nodes(self) -> Iterator[tuple[int, NpuNode]]:
        """In order, each as it stands when its turn comes."""
        for position in self.nodes:
            if len(self.nodes[position]) == 1:
                yield position, self.nodes[position][0]

    def apply(self, edits: Mapping[int, list[NpuNode]]) -> None:
        self.edits += 1
        for position, nodes in edits.items():
            for change, each in ((set.discard, self.nodes.get(position, [])), (set.add, nodes)):
                for node in each:
                    for users, views in ((self.readers, node.reads), (self.writers, node.writes)):
                        for view in views:
                            change(users[view.tensor], position)
            self.nodes[position] = nodes

    def finished(self) -> Graph:
        if not self.edits:
            return self._graph  # with all that it has worked out about itself
        nodes: list[Node] = []
        for position, node in enumerate(self._graph.nodes):
            nodes.extend(self.nodes.get(position, [node]))
        return replace(self._graph, nodes=tuple(nodes))


def rehome_all(edits: Mapping[int, list[NpuNode]], tensor: Tensor, home: View, allowance: int) -> Edits | None:
    """None if some node cannot follow, or as soon as they have become slower by more than `allowance`."""
    moved: Edits = {}
    for position in sorted(edits):
        moved[position] = []
        for node in edits[position]:
            touches = any(view.tensor is tensor for view in (*node.reads, *node.writes))
            parts = rehome(node, tensor, home) if touches else [node]
            if parts is None or (allowance := allowance + cost([node]) - cost(parts)) < 0:
                return None
            moved[position] += parts
    return moved
