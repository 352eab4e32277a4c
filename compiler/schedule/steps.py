"""A schedule: every operation of the stream in order, with the DMAs that feed it."""

from compiler.ir.operations import CpuOperator, Operation
from compiler.npu.blocks import Block
from compiler.npu.encoded_weights import EncodedWeights
from compiler.records import record


@record
class Transfer:
    """A DMA of weights into SRAM, or of a table into SHRAM."""

    before: int  # it is issued just ahead of this step, which is at the latest the one that needs it
    first_step: int  # the first during which it may be running
    last_step: int  # the last that reads what it brings


@record
class Kernel:
    stage: int
    operation: Operation
    block: Block
    weights: EncodedWeights | None
    staged_at: int | None  # where the weights are read, if in SRAM
    weights_load: Transfer | None  # None if they are still there
    table_address: int | None  # from the start of the table banks
    table_load: Transfer | None  # None if it is still there

    @property
    def origin(self) -> int:
        return self.operation.origin


@record
class CpuStep:
    stage: int
    operator: CpuOperator

    @property
    def origin(self) -> int:
        return self.operator.origin


Step = Kernel | CpuStep
