# cython: infer_types=True, wraparound=False, initializedcheck=False, binding=False
"""Packs buffers into one address space by lifetime.

Two buffers that live together forbid a range of distances between their addresses: usually any at which they would
touch, but less where one may lie over the other. Two searches take turns, and both stop at the lower bound or after
counted work, never by the clock. One tries orders in which each buffer takes the lowest place left. The other fixes a
top and goes through time, pushing each buffer against either end of a gap, which is what chains of layers need.
"""

from collections.abc import Callable
from operator import attrgetter
from random import Random

_WORK_LIMIT = 40_000  # neighbours looked at, by each search
_BACKTRACKING = 6  # placements tried, for each buffer
_CROWD = 64  # neighbours: where buffers have more, each placement takes longer, so fewer are tried
_CEILINGS_TRIED = 8
_MOST_CLIMBS = 200
_KEY = attrgetter("key")


class Slot:
    """Bytes that are needed from one time to another, both inclusive."""

    def __init__(self, size_bytes: int, first: int, last: int) -> None:
        self.size_bytes, self.first, self.last, self.address = size_bytes, first, last, -1
        # If it may lie over another slot, that one's address less its own must not be strictly between the two bounds.
        self.source: Slot | None = None
        self.low = self.high = 0
        # Notes of the search.
        self.neighbours: list[Slot]
        self.key: object
        self.rank = self.best_address = 0


class Load:
    """The bytes in use at each time, with overlays as close as they may be. No packing gets below its peak."""

    def __init__(self, slots: list[Slot], times: int) -> None:
        self._live = _integers(times + 1)
        self._count(slots, times)

    def _count(self, slots: list[Slot], times: int) -> None:
        for slot in slots:
            self._live[slot.first] += slot.size_bytes
            self._live[slot.last + 1] -= slot.size_bytes
            if (source := slot.source) is not None:
                above = max(slot.high + source.size_bytes, slot.size_bytes)
                below = max(source.size_bytes, slot.size_bytes - slot.low)
                shared, time = source.size_bytes + slot.size_bytes - min(above, below), max(source.first, slot.first)
                self._live[time] -= shared
                self._live[time + 1] += shared
        self.peak_bytes = self._live[0]
        for time in range(1, times):
            self._live[time] += self._live[time - 1]
            self.peak_bytes = max(self.peak_bytes, self._live[time])

    def at(self, time: int) -> int:
        return self._live[time]

    def add_within(self, slot: Slot, size_bytes: int, limit: float) -> bool:
        """Adds so many bytes for the slot's lifetime, unless that would pass the limit."""
        if self._most(slot) + size_bytes > limit:
            return False
        for time in range(slot.first, slot.last + 1):
            self._live[time] += size_bytes
            self.peak_bytes = max(self.peak_bytes, self._live[time])
        return True

    def _most(self, slot: Slot) -> int:
        most = self._live[slot.first]
        for time in range(slot.first, slot.last + 1):
            most = max(most, self._live[time])
        return most


def allocate(slots: list[Slot], load: Load, alignment: int, good_enough: int = 0, effort: int = 1) -> int:
    """Gives each slot its address, and returns the top. All sizes and distances are multiples of `alignment`."""
    packer = _Packer(slots)
    if slots:
        packer.search(load, alignment, max(load.peak_bytes, good_enough), effort)
    return packer.finish()


class _Packer:
    """A slot's `address` is that of the packing being tried, and its `best_address` that of the best so far."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots, self._best_top, self._work_of_a_pass = slots, 0, len(slots)
        self._lows, self._highs = _integers(len(slots)), _integers(len(slots))
        self._find_neighbours()

    def _find_neighbours(self) -> None:
        for slot in self._slots:
            slot.key, slot.neighbours = slot.first, []
        alive: list[Slot] = []
        for slot in self._by_key():
            for other in alive:
                if other.last >= slot.first:
                    slot.neighbours.append(other)
                    other.neighbours.append(slot)
            self._work_of_a_pass += 2 * len(slot.neighbours)
            alive = [*slot.neighbours, slot]

    def search(self, load: Load, alignment: int, goal: int, effort: int) -> None:
        for slot in self._slots:  # the tightest first
            slot.key = (-load._most(slot), -slot.size_bytes)
        self._first_fit(self._by_key())
        self._keep()
        for by_bulk in range(2):  # the largest first, and then the bulkiest in space and time
            if self._best_top > load.peak_bytes:
                for slot in self._slots:
                    slot.key = -slot.size_bytes * (slot.last - slot.first + 1 if by_bulk else 1)
                self._first_fit(self._by_key())
                if self._top() < self._best_top:
                    self._keep()
        passes = max(effort * _WORK_LIMIT // self._work_of_a_pass, 1)
        if self._best_top > goal:
            self._lower_ceilings(goal, alignment, min(passes // _BACKTRACKING + 1, _CEILINGS_TRIED), effort)
        if self._best_top > goal:
            self._climb(goal, min(passes, _MOST_CLIMBS * effort))

    def finish(self) -> int:
        for slot in self._slots:
            slot.address, slot.key = slot.best_address, None
            slot.neighbours.clear()
        return self._best_top

    def _by_key(self) -> list[Slot]:
        return sorted(self._slots, key=_KEY)

    def _keep(self) -> None:
        self._best_top = self._top()
        for slot in self._slots:
            slot.best_address = slot.address

    def _top(self) -> int:
        top = 0
        for slot in self._slots:
            top = max(top, slot.address + slot.size_bytes)
        return top

    def _first_fit(self, order: list[Slot]) -> None:
        for slot in order:
            slot.address = -1
        for slot in order:
            start = 0
            for taken in range(self._find_taken(slot)):
                if start <= self._lows[taken]:
                    break
                start = max(start, self._highs[taken])
            slot.address = start

    def _lower_ceilings(self, goal: int, alignment: int, attempts: int, effort: int) -> None:
        """The goal first, and then by halving."""
        for slot in self._slots:
            slot.key = (slot.first, -slot.last, -slot.size_bytes)
        in_time, count, failed = self._by_key(), len(self._slots), goal - alignment
        for rank, slot in enumerate(in_time):
            slot.rank = rank
        tries = max(effort * _BACKTRACKING * count * _CROWD * count // max(self._work_of_a_pass, _CROWD * count), count)
        for attempt in range(attempts):
            if self._best_top <= failed + alignment:
                break
            ceiling = (failed + self._best_top) // 2 // alignment * alignment if attempt else goal
            if self._pack_under(ceiling, in_time, tries):
                self._keep()
            else:
                failed = ceiling

    def _pack_under(self, ceiling: int, order: list[Slot], tries: int) -> bool:
        """Depth first. When a slot finds no place, it goes back to the last one that was in its way."""
        for slot in order:
            slot.address = -1
        untried: list[list[int]] = []
        blamed: dict[int, set[int]] = {}  # by those that came back to each depth
        depth = 0
        while depth < len(order):
            slot = order[depth]
            untried.append(ends := self._gap_ends(slot, ceiling - slot.size_bytes))
            blamed.pop(depth, None)
            while not ends:
                culprits = blamed.get(depth) or set()
                for other in slot.neighbours:
                    if other.rank < depth:
                        culprits.add(other.rank)
                if not culprits:
                    return False
                culprits.remove(back := max(culprits))
                culprits.update(blamed.get(back, ()))
                blamed[back] = culprits
                while depth > back:
                    untried.pop()
                    depth -= 1
                    slot, ends = order[depth], untried[depth]
                    slot.address = -1
            end = ends.pop()
            slot.address = ceiling - slot.size_bytes - (end >> 1) if end & 1 else end >> 1
            depth, tries = depth + 1, tries - 1
            if tries < 0:
                return False
        return True

    def _gap_ends(self, slot: Slot, highest: int) -> list[int]:
        """The lowest and highest address of each range that it can take, with those nearest the middle first.
        Each is twice its distance from 0, or one more than twice its distance from `highest` if that is nearer."""
        ends, start, latest, count = [], 0, -1, self._find_taken(slot)
        for taken in range(count + 1):
            stop = min(self._lows[taken], highest) if taken < count else highest
            for side in range(2 if start <= stop else 0):
                if (address := stop if side else start) > latest:
                    ends.append(min(2 * address, 2 * (highest - address) + 1))
                    latest = address
            if taken < count:
                start = max(start, self._highs[taken])
        ends.sort()
        ends.reverse()
        return ends

    def _climb(self, goal: int, tries: int) -> None:
        """From the order of the best addresses."""
        for slot in self._slots:
            slot.key = slot.address = slot.best_address
        order, least_excess, bits = self._by_key(), self._excess(goal), Random(0).getrandbits
        while tries and self._best_top > goal:
            # Let a slot that sticks out, or one that is in its way, go ahead of a neighbour.
            sticking = [slot for slot in order if slot.best_address + slot.size_bytes > goal]
            moved = sticking[_below(bits, len(sticking))]
            for _ in range(_below(bits, 3)):
                moved = moved.neighbours[_below(bits, len(moved.neighbours))]
            ahead_of, changed = moved.neighbours[_below(bits, len(moved.neighbours))], []
            for slot in order:
                if slot is ahead_of:
                    changed.append(moved)
                if slot is not moved:
                    changed.append(slot)
            self._first_fit(changed)
            top, excess, tries = self._top(), self._excess(goal), tries - 1
            if top < self._best_top or (top == self._best_top and excess <= least_excess):
                order, least_excess = changed, excess
                self._keep()

    def _excess(self, goal: int) -> int:
        """All that sticks out, so that partial progress counts too."""
        excess = 0
        for slot in self._slots:
            excess += max(slot.address + slot.size_bytes - goal, 0)
        return excess

    def _find_taken(self, slot: Slot) -> int:
        """Lists the open ranges of addresses that its neighbours forbid, in rising order, and gives their number."""
        count = 0
        for other in slot.neighbours:
            if other.address < 0:
                continue
            low, high = other.address - slot.size_bytes, other.address + other.size_bytes
            if other.source is slot:
                low, high = other.address + other.low, other.address + other.high
            elif slot.source is other:
                low, high = other.address - slot.high, other.address - slot.low
            # In a crowd most lie next to the one before, so joining them leaves few to sort.
            while count and low < self._highs[count - 1] and self._lows[count - 1] < high:
                count -= 1
                low, high = min(low, self._lows[count]), max(high, self._highs[count])
            self._lows[count], self._highs[count] = low, high
            count += 1
        return self._sorted(count)

    def _sorted(self, count: int) -> int:
        """A Shell sort."""
        step = count
        while step > 1:
            step = step >> 2 | 1
            for last in range(step, count):
                low, high, at = self._lows[last], self._highs[last], last
                while at >= step and self._lows[at - step] > low:
                    self._lows[at], self._highs[at] = self._lows[at - step], self._highs[at - step]
                    at -= step
                self._lows[at], self._highs[at] = low, high
        return count


def _below(bits: Callable[[int], int], count: int) -> int:
    """A random number."""
    width = 1
    while count >> width:
        width += 1
    while (number := bits(width)) >= count:
        pass
    return number


def _integers(count: int) -> memoryview:
    return memoryview(bytearray(8 * count + 8)).cast("q")
