"""A model's main subgraph as a list of nodes in execution order.

Several nodes may write parts of one tensor, but each element is written once, and before it is read; only state
is exempt. Each run of nodes between CPU operators becomes one `ethos-u` operator.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import groupby

from compiler.ir.operations import CpuOperator, Node
from compiler.ir.tensor import Tensor
from compiler.records import record


@record
class Graph:
    nodes: tuple[Node, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]

    @cached_property
    def readers(self) -> dict[Tensor, list[int]]:
        return self._positions("reads")

    @cached_property
    def writers(self) -> dict[Tensor, list[int]]:
        return self._positions("writes")

    def npu_runs(self) -> Iterator[range]:
        """The positions of each NPU operator's nodes."""
        for on_cpu, run in groupby(range(len(self.nodes)), lambda i: isinstance(self.nodes[i], CpuOperator)):
            if not on_cpu:
                positions = list(run)
                yield range(positions[0], positions[-1] + 1)

    @cached_property
    def visible(self) -> frozenset[Tensor]:
        """The tensors that appear in the output file, and so stay whole and dense: all but those that live and die
        within one NPU operator, constants and state."""
        run_of = {position: run for run in self.npu_runs() for position in run}
        visible = {*self.inputs, *self.outputs}
        for tensor, writers in self.writers.items():
            runs = {run_of.get(position) for position in (*writers, *self.readers.get(tensor, ()))}
            if tensor.in_arena and (len(runs) > 1 or None in runs):
                visible.add(tensor)
        return frozenset(visible)

    def _positions(self, access: str) -> dict[Tensor, list[int]]:
        positions: dict[Tensor, list[int]] = defaultdict(list)
        for position, node in enumerate(self.nodes):
            for view in getattr(node, access):
                if not (found := positions[view.tensor]) or found[-1] != position:
                    found.append(position)
        return dict(positions)
