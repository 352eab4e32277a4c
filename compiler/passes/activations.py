"""Moves a function of one element into the output stage of the operations that produce its input.

The producer's own clamp or table and the function are composed over every value of the type. If the result only
shifts and clamps, it becomes the producer's zero point and bounds, and else a table. So chains of any length, and
requantisations, end in one operation, and every rounding stays where it was.
"""

from dataclasses import replace

import numpy as np

from compiler.ir.graph import Graph
from compiler.ir.operations import Activation, Kind, Operation
from compiler.ir.tensor import INT16, DType, Tensor, every_value, limits
from compiler.passes.draft import Draft, Edits, rehome_all
from compiler.passes.output_stage import Values, activated, converting, is_known, is_unary, pooled
from compiler.passes.rehome import NpuNode, cost, in_order

_WORTH_A_TABLE = 1024  # elements: for fewer, an operation of their own is done before a table could be loaded


def fuse_activations(graph: Graph) -> Graph:
    draft = Draft(graph)
    for position, node in draft.single_nodes():
        if isinstance(node, Operation) and is_unary(node) and (edits := _fusion(draft, position, node)):
            draft.apply({**edits, position: []})
    return draft.finished()


def _fusion(draft: Draft, position: int, consumer: Operation) -> Edits | None:
    tensor = consumer.ifm.view.tensor
    if not draft.is_private(tensor) or draft.readers[tensor] != {position} or position in draft.writers[tensor]:
        return None
    views = in_order(consumer.ifm.view, consumer.ofm.view, *filter(None, [consumer.mirrors]))
    if views is None or consumer.ofm.view.tensor.is_state:
        return None
    fused: Edits = {writer: [] for writer in draft.writers[tensor]}
    for writer, operations in fused.items():
        for producer in draft.nodes[writer]:
            if not isinstance(producer, Operation) or (operation := _fused(producer, consumer)) is None:
                return None
            operations.append(replace(operation, mirrors=producer.ofm.view))  # to be cut along with the rest
    if (edits := rehome_all(fused, tensor, views[1], cost([consumer]))) is None:
        return None

    def mirrored(node: NpuNode) -> NpuNode:
        return replace(node, mirrors=consumer.mirrors and node.mirrors and node.mirrors.through(views[2]))

    return {writer: list(map(mirrored, nodes)) for writer, nodes in edits.items()}


def _changes_nothing_yet(pool: Operation) -> bool:
    """Whether its activation sees its input as it is stored."""
    values = every_value(pool.ifm.view.dtype)
    return pool.ifm.view.dtype == pool.ofm.view.dtype and np.array_equal(pooled(pool, values), values)


def _fused(producer: Operation, consumer: Operation) -> Operation | None:
    """One operation that gives what the two do, but still has the producer's views."""
    dtype, first = producer.ofm.view.dtype, producer.activation
    is_plain = first == Activation(*limits(dtype))
    if is_plain and is_unary(producer) and _changes_nothing_yet(producer):
        ifm, ofm = replace(consumer.ifm, view=producer.ifm.view), replace(consumer.ofm, view=producer.ofm.view)
        return replace(consumer, ifm=ifm, ofm=ofm)
    if not is_known(consumer):
        # A built-in function reads its argument before it is saturated, so it would see more in the producer.
        is_table = consumer.activation.table and dtype == INT16 and _changes_nothing_yet(consumer)
        fits = is_table and is_plain and producer.kind != Kind.REDUCE_SUM
        return replace(producer, activation=consumer.activation) if fits else None
    if first.table and dtype.itemsize > 1:
        return None
    result_type = consumer.ofm.view.dtype
    results = activated(pooled(consumer, activated(every_value(dtype), first, dtype)), consumer.activation, result_type)
    return _as_clamp(producer, results, result_type) or _as_table(producer, consumer, results)


def _shifted(producer: Operation, shift: int, dtype: DType) -> Operation | None:
    """With `shift` added to its results, which are to be of this type."""
    converts = dtype != producer.ofm.view.dtype
    if not shift and not converts:
        return producer
    operation, zero_point = converting(producer) if converts else producer, producer.ofm.zero_point + shift
    if operation is None or operation.kind in (Kind.MIN, Kind.MAX) or operation.activation.function:
        return None
    lowest, highest = limits(dtype)
    fits = lowest <= zero_point <= highest
    return replace(operation, ofm=replace(operation.ofm, zero_point=zero_point)) if fits else None


def _as_clamp(producer: Operation, results: Values, dtype: DType) -> Operation | None:
    values, low, high = every_value(producer.ofm.view.dtype), int(results[0]), int(results[-1])
    rise = int((results > low).argmax())
    shift = int(results[rise] - values[rise]) if rise else 0
    if low > high or not np.array_equal(results, (values + shift).clip(low, high)):
        return None
    operation = _shifted(producer, shift, dtype)
    return operation and replace(operation, activation=Activation(low, high, function=producer.activation.function))


def _as_table(producer: Operation, consumer: Operation, results: Values) -> Operation | None:
    """Clamps go into the table: how the hardware combines narrower bounds with one is not known for certain."""
    source, dtype = consumer.ifm.view.tensor, consumer.ofm.view.dtype
    named = consumer.activation.table or producer.activation.table
    if source.dtype.itemsize > 1 or dtype.itemsize > 1 or producer.kind == Kind.REDUCE_SUM:
        return None
    if named is None and source.elements < _WORTH_A_TABLE:
        return None
    # A table is indexed by its own type, so across a change of signedness the index moves by 128.
    operation = _shifted(producer, limits(dtype)[0] - limits(source.dtype)[0], dtype)
    table = Tensor.constant(named.name if named else f"{source.name} (table)", results.astype(dtype))
    return operation and replace(operation, activation=Activation(*limits(dtype), table))
