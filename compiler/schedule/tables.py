"""Which lookup table lies in which of SHRAM's eight slots."""

from compiler.ir.tensor import Tensor
from compiler.npu.isa import TABLE_SLOT_BYTES
from compiler.records import record

_SLOTS = 8


@record
class TableUse:
    address: int
    free_after: int | None  # the step after which it may be loaded; None if it is there already


class TableSlots:
    def __init__(self) -> None:
        self._held: list[tuple[bytes, int] | None] = [None] * _SLOTS  # the table, and the slot where it starts
        self._last_use = [-1] * _SLOTS

    def spoil(self, step: int) -> None:
        self._held, self._last_use = [None] * _SLOTS, [step] * _SLOTS

    def use(self, table: Tensor) -> TableUse:
        assert table.values is not None
        data = table.values.tobytes()
        count = len(data) // TABLE_SLOT_BYTES
        # Larger tables take slot 0 alone: how other slot numbers scale for them is seen in no stream.
        starts = range(_SLOTS) if count == 1 else range(1)
        for start in starts:
            if self._held[start] == (data, start) and self._held[start : start + count].count((data, start)) == count:
                return TableUse(start * TABLE_SLOT_BYTES, None)
        free_after, start = min((max(self._last_use[start : start + count]), start) for start in starts)
        self._held[start : start + count] = [(data, start)] * count
        return TableUse(start * TABLE_SLOT_BYTES, free_after)

    def mark(self, table: Tensor, use: TableUse, step: int) -> None:
        start, count = use.address // TABLE_SLOT_BYTES, table.size_bytes // TABLE_SLOT_BYTES
        self._last_use[start : start + count] = [step] * count
