"""Which lookup table lies in which of SHRAM's eight slots."""

from typing import NamedTuple

from compiler.npu.isa import TABLE_SLOT_BYTES

_SLOTS = 8


class TableUse(NamedTuple):
    address: int
    free_after: int | None  # the step after which it may be loaded; None if it is there already


_THERE = [TableUse(slot * TABLE_SLOT_BYTES, None) for slot in range(_SLOTS)]


class TableSlots:
    def __init__(self) -> None:
        self._held: list[bytes | None] = [None] * _SLOTS  # at the slot where each table starts
        self._last_use = [-1] * _SLOTS

    def spoil(self, step: int) -> None:
        self._held, self._last_use = [None] * _SLOTS, [step] * _SLOTS

    def use(self, table: bytes) -> TableUse:
        held, last_use, count = self._held, self._last_use, len(table) // TABLE_SLOT_BYTES
        if table in held:
            return _THERE[held.index(table)]
        # Larger tables take slot 0 alone: how other slot numbers scale for them is seen in no stream.
        start = last_use.index(min(last_use)) if count == 1 else 0
        if held[0] and start < len(held[0]) // TABLE_SLOT_BYTES:
            held[0] = None
        held[start : start + count] = [table, *[None] * (count - 1)]
        return TableUse(start * TABLE_SLOT_BYTES, max(last_use[start : start + count]))

    def mark(self, table: bytes, use: TableUse, step: int) -> None:
        start, count = use.address // TABLE_SLOT_BYTES, len(table) // TABLE_SLOT_BYTES
        self._last_use[start : start + count] = [step] * count
