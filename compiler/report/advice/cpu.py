"""Advice on what stays on the CPU. Its time is unknown, so none is promised."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from compiler.npu.isa import Region
from compiler.report import wording
from compiler.report.advice.advice import Advice, Facts
from compiler.report.summary import Report
from compiler.report.wording import counted, percent, settings, size
from compiler.tflite.quantised_io import drop_float_io

_CPU_MACS_PER_CYCLE = 8  # a Cortex-M55's peak for int8. Only the ranking uses it.
_MOST_CURES = 2
_MOST_KINDS = 3
_LONGEST_REASON = 300


def float_interface(facts: Facts) -> Iterator[Advice]:
    if not (conversions := _conversions(facts)):
        return
    config = {"quantised_io": True}
    operators = [facts.source.subgraphs[layer["subgraph"]].operators[layer["index"]] for layer in conversions]
    floats = [
        facts.source.subgraphs[layer["subgraph"]].tensors[index]
        for layer, operator in zip(conversions, operators, strict=True)
        for index in (operator.inputs if operator.type == "QUANTIZE" else operator.outputs)
    ]
    values = sum(tensor.elements for tensor in floats)
    text = (
        f"The float inputs and outputs take {size(sum(tensor.size_bytes or 0 for tensor in floats))}, and "
        f"{counted(len(conversions), 'CPU operator')} to convert their {counted(values, 'value')}. "
        f"{settings(config)} drops both"
    )
    sram, freed = facts.summary["sram_bytes"], _freed_bytes(facts, conversions, {tensor.name for tensor in floats})
    ending = ", and the application then passes integers."
    if freed:
        text += f", which frees about {size(freed)} of SRAM ({percent(freed, sram)}) at this speed"
        yield Advice("float_interface", "sram", freed / sram, text + ending, config)
    else:
        yield Advice("float_interface", "cpu_time", _share_of_work(conversions, facts), text + ending, config)


def cpu_operators(facts: Facts) -> Iterator[Advice]:
    """Operators with one cure make one piece of advice."""
    if facts.config.cpu_operators == "all":
        return
    reasons = {_place(each): each["reason"] for each in facts.performance["cpu_operators"]}
    advised = set(map(_place, _conversions(facts)))
    by_cure: dict[str, list[Report]] = defaultdict(list)
    for layer in facts.performance["layers"]:
        if layer["runs_on"] == "cpu" and _place(layer) not in advised:
            by_cure[reasons[_place(layer)].rpartition(": ")[2]].append(layer)
    for layers in sorted(by_cure.values(), key=lambda layers: -sum(map(_work, layers)))[:_MOST_CURES]:
        heaviest = max(layers, key=_work)
        named = f"{wording.operator(heaviest)} ({wording.kind(heaviest['type'])})"
        reason = reasons[_place(heaviest)]
        reason = reason if len(reason) <= _LONGEST_REASON else f"{reason[:60]}…{reason[60 - _LONGEST_REASON :]}"
        if len(layers) == 1:
            text = f"The CPU runs {named}, with {_amount(layers, facts)}, since {reason}."
        else:
            text = f"The CPU runs {_kinds(layers)}, with {_amount(layers, facts)}. For {named}, {reason}."
        yield Advice("cpu_operators", "cpu_time", _share_of_work(layers, facts), text)


def _place(layer: Report) -> tuple[int, int]:
    return layer["subgraph"], layer["index"]


def _conversions(facts: Facts) -> list[Report]:
    """The CPU's layers that `quantised_io` would drop."""
    layers = (layer for layer in facts.performance["layers"] if layer["runs_on"] == "cpu")
    suspects = [layer for layer in layers if layer["type"] in ("QUANTIZE", "DEQUANTIZE")]
    if not suspects or facts.config.quantised_io:
        return []
    kept = [{operator.outputs for operator in graph.operators} for graph in drop_float_io(facts.source).subgraphs]
    graphs = facts.source.subgraphs
    return [
        layer
        for layer in suspects
        if graphs[layer["subgraph"]].operators[layer["index"]].outputs not in kept[layer["subgraph"]]
    ]


def _freed_bytes(facts: Facts, conversions: list[Report], float_names: set[str]) -> int:
    """By how much the peak falls without the conversions' steps and the floats' buffers."""
    if not facts.config.target.is_sram(Region.ARENA):
        return 0
    allocation, dropped = facts.allocation, set(map(_place, conversions))
    live = list(allocation["live_bytes"])
    for buffer in allocation["buffers"]:
        if buffer["region"] == "arena" and buffer["name"] in float_names:
            for step in range(buffer["lifetime"]["first"], min(buffer["lifetime"]["last"] + 1, len(live))):
                live[step] -= buffer["size_bytes"]
    places = zip(allocation["step_subgraphs"], allocation["steps"], strict=True)
    left = max((alive for alive, place in zip(live, places, strict=True) if place not in dropped), default=0)
    return int(allocation["peak"]["live_bytes"] - max(left, 0))


def _work(layer: Report) -> float:
    """A floor under its CPU cycles."""
    return float(layer["source_macs"] / _CPU_MACS_PER_CYCLE + math.prod(layer["output_shape"]))


def _share_of_work(layers: list[Report], facts: Facts) -> float:
    on_cpu = sum(_work(layer) for layer in facts.performance["layers"] if layer["runs_on"] == "cpu")
    return float(sum(map(_work, layers)) / max(on_cpu + facts.summary["cycles"], 1))


def _amount(layers: list[Report], facts: Facts) -> str:
    if macs := sum(layer["source_macs"] for layer in layers):
        return f"{percent(macs, facts.summary['npu_macs'] + facts.summary['cpu_macs'])} of the model's MACs"
    return counted(sum(math.prod(layer["output_shape"]) for layer in layers), "output value")


def _kinds(layers: list[Report]) -> str:
    counts = Counter(layer["type"] for layer in layers)
    named = ", ".join(wording.kind(label) for label, _ in counts.most_common(_MOST_KINDS))
    return f"{counted(len(layers), 'operator')} ({named}{', …' * (len(counts) > _MOST_KINDS)})"
