# cython: infer_types=True
"""Packs buffers into one address space by lifetime.

Two buffers that live together forbid a range of distances between their addresses: usually any at which they would
touch, but less where one may lie over the other. Two searches take turns, and both stop at the lower bound or after
counted work, never by the clock. One tries orders in which each buffer takes the lowest place left. The other fixes a
top and goes through time, pushing each buffer against either end of a gap, which is what chains of layers need.
"""

import random
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate

from compiler.integers import round_up
from compiler.ir.buffer import ALIGNMENT, Buffer

# For a pair (a, b): the address of a less that of b must not lie strictly between the two.
Distances = Mapping[tuple[Buffer, Buffer], tuple[int, int]]
_WORK_LIMIT = 40_000  # neighbours looked at, by each search
_BACKTRACKING = 6  # placements tried, for each buffer
_CROWD = 64  # neighbours: where buffers have more, each placement takes longer, so fewer are tried


def live_bytes(buffers: Sequence[Buffer]) -> list[int]:
    """At each time, counting each buffer whole."""
    changes = [0] * (max([buffer.lifetime.last for buffer in buffers], default=0) + 2)
    for buffer in buffers:
        changes[buffer.lifetime.first] += buffer.size_bytes
        changes[buffer.lifetime.last + 1] -= buffer.size_bytes
    return list(accumulate(changes[:-1]))


def least_bytes(buffers: Sequence[Buffer], overlays: Distances) -> list[int]:
    """At each time, with overlays as close as they may be. The largest is a lower bound for any packing."""
    live = live_bytes(buffers)
    for (a, b), (low, high) in overlays.items():
        together = min(max(high + a.size_bytes, b.size_bytes), max(a.size_bytes, b.size_bytes - low))
        live[max(a.lifetime.first, b.lifetime.first)] -= a.size_bytes + b.size_bytes - together
    return live


def allocate(
    buffers: Sequence[Buffer], overlays: Distances, good_enough: int = 0, effort: int = 1, alignment: int = ALIGNMENT
) -> dict[Buffer, int]:
    """All sizes and distances are multiples of `alignment`, and so all addresses are."""
    if not buffers:
        return {}
    live, packer = least_bytes(buffers, overlays), _Packer(buffers, overlays)
    goal, passes = max(*live, good_enough), max(effort * _WORK_LIMIT // packer.work_of_a_pass, 1)
    larger = [-buffer.size_bytes for buffer in buffers]
    longer = [buffer.lifetime.first - buffer.lifetime.last - 1 for buffer in buffers]
    tighter = [-max(live[buffer.lifetime.first : buffer.lifetime.last + 1]) for buffer in buffers]
    bulkier = [-size * span for size, span in zip(larger, longer, strict=True)]
    best = packer.first_fit(_order_by(tighter, larger))
    for key in (larger, bulkier):
        if packer.top(best) > max(live):
            best = min([best, packer.first_fit(_order_by(key))], key=packer.top)
    in_time = _order_by([buffer.lifetime.first for buffer in buffers], longer, larger)
    count, crowding = len(buffers), max(packer.work_of_a_pass, _CROWD * len(buffers))
    tries = max(effort * _BACKTRACKING * count * _CROWD * count // crowding, count)
    failed = goal - alignment
    for attempt in range(min(passes // _BACKTRACKING + 1, 8)):
        if packer.top(best) <= failed + alignment:
            break
        ceiling = round_up((failed + packer.top(best)) // 2 - alignment + 1, alignment) if attempt else goal
        packed = packer.pack_under(ceiling, in_time, tries)
        best, failed = (packed, failed) if packed else (best, ceiling)
    if packer.top(best) > goal:
        best = packer.climb(best, goal, min(passes, 200 * effort))
    return dict(zip(buffers, best, strict=True))


def _order_by(*keys: list[int]) -> list[int]:
    return [entry[-1] for entry in sorted(zip(*keys, range(len(keys[0])), strict=True))]


class _Item:
    """A buffer, and where it lies in the packing that is being tried."""

    def __init__(self, index: int, size_bytes: int) -> None:
        self.index, self.size_bytes, self.address = index, size_bytes, -1
        self.neighbours: list[_Neighbour] = []


class _Neighbour:
    """Another that lives with it, and the distances above that one between which it cannot lie."""

    item: _Item
    low: int
    high: int


def _keep_apart(item: _Item, other: _Item, low: int, high: int) -> None:
    neighbour = _Neighbour.__new__(_Neighbour)
    neighbour.item, neighbour.low, neighbour.high = other, low, high
    item.neighbours.append(neighbour)


class _Packer:
    """Orders are lists of indices, and packings are lists of addresses by index."""

    def __init__(self, buffers: Sequence[Buffer], overlays: Distances) -> None:
        self._items = [_Item(index, buffer.size_bytes) for index, buffer in enumerate(buffers)]
        self._lows, self._highs = memoryview(array("q", [0] * len(buffers))), memoryview(array("q", [0] * len(buffers)))
        self.work_of_a_pass = len(buffers)
        self._find_neighbours(buffers, overlays)

    def _find_neighbours(self, buffers: Sequence[Buffer], overlays: Distances) -> None:
        closer: dict[Buffer, dict[Buffer, tuple[int, int]]] = {}
        for (a, b), (low, high) in overlays.items():
            closer.setdefault(a, {})[b], closer.setdefault(b, {})[a] = (low, high), (-high, -low)
        lasts = [buffer.lifetime.last for buffer in buffers]
        alive: list[_Item] = []
        for index in _order_by([buffer.lifetime.first for buffer in buffers]):
            item, first, own = self._items[index], buffers[index].lifetime.first, closer.get(buffers[index])
            alive = [other for other in alive if lasts[other.index] >= first]
            for other in alive:
                low, high = -item.size_bytes, other.size_bytes
                if own is not None and buffers[other.index] in own:
                    low, high = own[buffers[other.index]]
                _keep_apart(item, other, low, high)
                _keep_apart(other, item, -high, -low)
            self.work_of_a_pass += 2 * len(alive)
            alive.append(item)

    def top(self, addresses: list[int]) -> int:
        return self._score(addresses, 0)[0]

    def first_fit(self, order: list[int]) -> list[int]:
        for item in self._items:
            item.address = -1
        for index in order:
            item, start = self._items[index], 0
            for taken in range(self._find_taken(item)):
                if start <= self._lows[taken]:
                    break
                start = max(start, self._highs[taken])
            item.address = start
        return [item.address for item in self._items]

    def pack_under(self, ceiling: int, order: list[int], tries: int) -> list[int] | None:
        """Depth first. When a buffer finds no place, it goes back to the last one that was in its way."""
        for item in self._items:
            item.address = -1
        rank = {index: depth for depth, index in enumerate(order)}
        untried: list[list[int]] = []
        blamed: list[set[int]] = []
        while len(untried) < len(order):
            item = self._items[order[len(untried)]]
            untried.append(self._gap_ends(item, ceiling - item.size_bytes))
            blamed.append({rank[each.item.index] for each in item.neighbours if each.item.address >= 0})
            while not untried[-1]:
                if not blamed[-1]:
                    return None
                back = max(blamed[-1])
                blamed[back] |= blamed[-1] - {back}
                for undone in order[back : len(untried)]:
                    item = self._items[undone]
                    item.address = -1
                del untried[back + 1 :], blamed[back + 1 :]
            item = self._items[order[len(untried) - 1]]
            item.address = untried[-1].pop()
            tries -= 1
            if tries < 0:
                return None
        return [item.address for item in self._items]

    def climb(self, addresses: list[int], goal: int, tries: int) -> list[int]:
        """From the order of the addresses given."""
        order, best, chance = _order_by(addresses), self._score(addresses, goal), random.Random(0)
        for _ in range(tries):
            if best[0] <= goal:
                break
            # Let a buffer that sticks out, or one that is in its way, go ahead of a neighbour.
            moved = chance.choice([self._items[i] for i in order if self._end(addresses, i) > goal])
            for _ in range(chance.randrange(3)):
                moved = chance.choice(moved.neighbours).item
            changed = order.copy()
            changed.remove(moved.index)
            changed.insert(changed.index(chance.choice(moved.neighbours).item.index), moved.index)
            attempt = self.first_fit(changed)
            if (result := self._score(attempt, goal)) <= best:
                best, order, addresses = result, changed, attempt
        return addresses

    def _end(self, addresses: list[int], index: int) -> int:
        item, address = self._items[index], addresses[index]
        return address + item.size_bytes

    def _score(self, addresses: list[int], goal: int) -> tuple[int, int]:
        """The top, and then all that sticks out, so that partial progress counts too."""
        top = excess = 0
        for index in range(len(addresses)):
            end = self._end(addresses, index)
            top, excess = max(top, end), excess + max(end - goal, 0)
        return top, excess

    def _gap_ends(self, item: _Item, highest: int) -> list[int]:
        """The lowest and highest address of each range that it can take, with those nearest the middle first."""
        ends, start, count = set(), 0, self._find_taken(item)
        for taken in range(count + 1):
            stop = min(self._lows[taken], highest) if taken < count else highest
            if start <= stop:
                ends.add((min(start, highest - start), start))
                ends.add((min(stop, highest - stop), stop))
            if taken < count:
                start = max(start, self._highs[taken])
        return [address for _, address in sorted(ends, reverse=True)]

    def _find_taken(self, item: _Item) -> int:
        """Lists the ranges that its neighbours forbid, in rising order, and gives their number. A Shell sort."""
        count = 0
        for each in item.neighbours:
            if each.item.address >= 0:
                self._lows[count], self._highs[count] = each.item.address + each.low, each.item.address + each.high
                count += 1
        step = count
        while step > 1:
            step = step // 4 | 1
            for last in range(step, count):
                low, high, at = self._lows[last], self._highs[last], last
                while at >= step and self._lows[at - step] > low:
                    self._lows[at], self._highs[at] = self._lows[at - step], self._highs[at - step]
                    at -= step
                self._lows[at], self._highs[at] = low, high
        return count
