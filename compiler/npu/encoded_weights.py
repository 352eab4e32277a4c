"""Filters as the NPU reads them."""

from dataclasses import field

from compiler.ir.operations import Filters
from compiler.npu.weights.scales import encode_scales
from compiler.records import record

SCALE_RECORD_BYTES = 10


@record
class EncodedWeights:
    """One depth slice: its scale records and then its weight stream, so that one DMA moves both."""

    data: bytes = field(repr=False)
    scale_bytes: int

    @classmethod
    def of(cls, filters: Filters, stream: bytes) -> "EncodedWeights":
        scales = encode_scales(filters.biases, filters.multipliers, filters.shifts)
        return cls(scales + stream, len(scales))
