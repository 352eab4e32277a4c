# cython: infer_types=True
"""Where to cut the graph into stages, and how tall their stripes are, for a budget of SRAM.

Every cascade worth having is measured once. For a budget, the fastest chain of those that fit is a shortest path. The
figures here are rough, and only choose what is then planned in full.
"""

import math
from collections import defaultdict
from itertools import accumulate, pairwise

from compiler.integers import ceil_div
from compiler.schedule.prices import CascadePrice, Prices, Striping
from compiler.schedule.stripes import Cascade, Flows, Stage, can_cascade, is_same_layer, pacemaker_rows

_LONGEST_CASCADE = 400  # operations
_MOST_LAYERS = 24
_WORK_LIMIT = 20_000  # operations added to cascades
_WORK_PER_NODE = 2  # a huge graph spends its time elsewhere, so it gets fewer
_QUIET_REACH = 3  # how far a cascade is followed through operations that are already below the floor
_HEIGHTS_TRIED = 2  # for a budget: the tallest stripes that fit, and the next, which leave more room for weights


class _Measured:
    def __init__(self, rows: int, size_bytes: int, stripings: list[Striping]) -> None:
        self.rows, self.size_bytes, self.stripings = rows, size_bytes, stripings
        self.price: CascadePrice | None = None  # most never fit a budget at which they would help


class Cuts:
    def __init__(self, flows: Flows, prices: Prices) -> None:
        graph = flows.graph
        self._graph, self._flows, self._prices, self._storage = graph, flows, prices, flows.storage
        self._can_cascade = [can_cascade(node) for node in graph.nodes]
        # Whether a new layer starts at each position. A cut among the parts of one layer is of no use.
        self._is_boundary = [True, *[not is_same_layer(*pair) for pair in pairwise(graph.nodes)], True]
        self._uncut = [prices.whole(position) for position in range(len(graph.nodes))]
        self._dying: dict[int, int] = defaultdict(int)
        changes = [0] * (len(graph.nodes) + 2)
        for home in set(self._storage.values()):
            self._dying[home.last] += home.dense_bytes
            changes[max(home.first, 0)] += home.dense_bytes
            changes[home.last + 1] -= home.dense_bytes
        self._whole = list(accumulate(changes))[: len(graph.nodes)]  # bytes at each position, with nothing cut
        self.uncut_bytes = max(self._whole, default=0)
        self._floor = self._unavoidable()
        self._cascades: list[dict[int, list[_Measured]]] = [defaultdict(list) for _ in graph.nodes]  # by last, first
        self._measure_all()

    def least_bytes(self) -> int:
        least = [0]
        for last, by_first in enumerate(self._cascades):
            size_bytes = max(least[last], self._whole[last])
            for first, found in by_first.items():
                for each in found:
                    size_bytes = min(size_bytes, max(least[first], each.size_bytes))
            least.append(size_bytes)
        return least[-1]

    def fastest(self, budget: float) -> tuple[Stage, ...]:
        """The budget is at least `least_bytes()`."""
        fewest = [0.0]  # cycles, up to each position
        choices: list[tuple[int, int | None]] = []  # the first position and rows of the stage that ends at each
        cramped = -1  # the last position so far that has no room to stage its weights
        for last, by_first in enumerate(self._cascades):
            uncut = self._uncut[last]
            room = budget - self._whole[last]
            cramped = last if room < uncut.comfort else cramped
            best = fewest[last] + uncut.cycles(room) if room >= 0 else math.inf
            choices.append((last, None))
            for first, found in by_first.items():
                before, tried = fewest[first], 0
                if first > cramped or before >= best:
                    continue
                for each in found:
                    if each.size_bytes <= budget and tried < _HEIGHTS_TRIED:
                        tried += 1
                        if each.price is None:
                            each.price = CascadePrice([self._prices.striped(one) for one in each.stripings])
                        if (cycles := before + each.price.cycles(budget - each.size_bytes)) < best:
                            best, choices[last] = cycles, (first, each.rows)
            fewest.append(best)
        stages, last = [], len(choices) - 1
        while last >= 0:
            first, rows = choices[last]
            stages.append(Stage(first, last, rows))
            last = first - 1
        return tuple(reversed(stages))

    def _unavoidable(self) -> int:
        """The inputs, the outputs, and what any node holds that cannot be cut."""
        homes = set(self._storage.values())
        inputs = sum(home.dense_bytes for home in homes if home.first < 0)
        outputs = sum(home.dense_bytes for home in homes if home.last == len(self._whole))
        rigid = (size for size, can in zip(self._whole, self._can_cascade, strict=True) if not can)
        return max(inputs, outputs, *rigid)

    def _measure_all(self) -> None:
        def pressure(last: int) -> int:
            return max(self._whole[max(last - _QUIET_REACH, 0) : last + 1])

        work = min(_WORK_PER_NODE * len(self._whole), _WORK_LIMIT * 3 // 4)
        for last in sorted(range(len(self._whole)), key=pressure, reverse=True):
            if pressure(last) <= self._floor or work > _WORK_LIMIT:
                break
            if self._can_cascade[last] and self._is_boundary[last + 1]:
                for rows in _stripe_heights(pacemaker_rows(self._graph, last)):
                    found = sum(map(len, self._cascades[last].values()))
                    work += self._measure(last, rows)
                    if 0 < found == sum(map(len, self._cascades[last].values())):
                        break  # thinner stripes have stopped saving anything

    def _measure(self, last: int, rows: int) -> int:
        cascade = Cascade(self._flows, last, rows, False)
        held = uncut = self._whole[last]
        smallest, layers, quiet = self.uncut_bytes, 0, 0
        stripings: list[Striping] = []
        for first in range(last, max(last - _LONGEST_CASCADE, -1), -1):
            if not self._can_cascade[first]:
                break
            stripings.insert(0, cascade.extend())
            held, uncut = held + (self._dying[first] if first < last else 0), max(uncut, self._whole[first])
            if not self._is_boundary[first]:
                continue
            layers, quiet = layers + 1, quiet + 1 if self._whole[first] <= self._floor else 0
            size = held - cascade.unrolled_bytes + cascade.ring_bytes
            if overlay := cascade.overlay():
                output, source = overlay.output.dense_bytes, overlay.input.dense_bytes
                size -= output + source - max(source + min(overlay.lead_bytes(None, None), output), output)
            taller = self._cascades[last][first]
            if size < (taller[-1].size_bytes if taller else uncut):
                taller.append(_Measured(rows, size, stripings.copy()))
            smallest = min(smallest, size)
            if cascade.ring_bytes >= smallest or layers == _MOST_LAYERS or quiet >= _QUIET_REACH:
                break
        return len(stripings)


def _stripe_heights(height: int) -> list[int]:
    """Tallest first."""
    if height == 1:
        return []
    half = ceil_div(height, 2)
    return sorted({half, *(1 << power for power in range(half.bit_length()))}, reverse=True)
