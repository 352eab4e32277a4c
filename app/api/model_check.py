"""Turns away what is plainly no whole model, in a number of steps that the file cannot choose.

A full read belongs in a worker, under its caps: tables may share their data, so a small file can unpack to any size.
"""

import struct
from collections.abc import Iterator
from typing import Any

from compiler.errors import ModelError
from compiler.tflite.reader import read_model
from compiler.tflite.schema import FILE_IDENTIFIER, generated
from worker.settings import MAX_OPERATORS, MAX_TENSORS, Limits

_MAX_SUBGRAPHS = 4096  # counting visits each one
_DEFAULT_LIMITS = Limits()


def check_model(data: bytes, limits: Limits = _DEFAULT_LIMITS) -> None:
    if data[4:8] != FILE_IDENTIFIER:
        read_model(data)  # fails at once, and says what the file is instead
    try:
        _read_ends(data)
        _check_counts(data, limits)
    except (struct.error, IndexError, OverflowError, TypeError, ValueError) as error:
        cause = f"it points outside its {len(data):,} bytes"
        message = f"The TFLite file is truncated or damaged: {cause}. Copy or export it again."
        raise ModelError(message, code="damaged_model") from error


def _check_counts(data: bytes, limits: Limits) -> None:
    root = generated.Model.GetRootAs(data)
    _check_count(root.SubgraphsLength(), "subgraphs", _MAX_SUBGRAPHS)
    graphs = [root.Subgraphs(index) for index in range(root.SubgraphsLength())]
    _check_count(sum(graph.OperatorsLength() for graph in graphs), "operators", limits.operators, MAX_OPERATORS)
    _check_count(sum(graph.TensorsLength() for graph in graphs), "tensors", limits.tensors, MAX_TENSORS)


def _check_count(count: int, noun: str, limit: int, variable: str | None = None) -> None:
    if count > limit:
        cure = f"Use `microkiln compile`{f', or raise {variable} on the server' if variable else ''}."
        message = f"The model has {count:,} {noun}, and this server's limit is {limit:,}. {cure}"
        raise ModelError(message, code=f"too_many_{noun}", limit=limit)


def _read_ends(data: bytes) -> None:
    """Writers lay a list out in order, so a truncated file has nearly always lost an end of one of its lists."""
    root = generated.Model.GetRootAs(data)
    root.Description()
    for code in _ends(root, "OperatorCodes"):
        generated.OperatorCodeT.InitFromObj(code)
    for entry in _ends(root, "Metadata"):
        generated.MetadataT.InitFromObj(entry)
    # More of these, as the first few are often empty, and so are the last few before the metadata's.
    for buffer in _ends(root, "Buffers", 1000):
        buffer.DataAsNumpy()
        if buffer.Offset() > 1 and buffer.Offset() + buffer.Size() > len(data):
            raise IndexError
    for graph in _ends(root, "Subgraphs"):
        graph.InputsAsNumpy()
        graph.OutputsAsNumpy()
        for tensor in _ends(graph, "Tensors"):
            tensor.ShapeAsNumpy()
            tensor.Name()
            generated.QuantizationParametersT.InitFromObj(tensor.Quantization())
        for operator in _ends(graph, "Operators"):
            generated.OperatorT.InitFromObj(operator)


def _ends(table: Any, field: str, count: int = 1) -> Iterator[Any]:
    indices = range(getattr(table, f"{field}Length")())
    return map(getattr(table, field), {*indices[:count], *indices[-count:]})
