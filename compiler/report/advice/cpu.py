"""Advice on what stays on the CPU. Its time is unknown, so none is promised."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

from compiler import wording
from compiler.npu.isa import Region
from compiler.report.advice.advice import Advice, Facts
from compiler.report.summary import Report, cpu_reasons, place_of
from compiler.tflite.quantised_io import drop_float_io
from compiler.wording import counted, percent, settings, shortened, size

_LEAST_SHARE = 0.02  # of the work, for any cure but the first
_MOST_KINDS = 3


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
        f"Float inputs and outputs take {size(sum(tensor.size_bytes or 0 for tensor in floats))}, and converting "
        f"their {counted(values, 'value')} takes {counted(len(conversions), 'CPU operator')}. "
        f"With {settings(config)} the application passes integers instead"
    )
    least, most = _freed_bytes(facts, conversions, {tensor.name for tensor in floats})
    if not most:
        yield Advice("float_interface", "cpu_time", _share_of_work(conversions, facts), f"{text}.", config)
        return
    amount = f"between {size(least)} and {size(most)}" if 0 < least < 0.9 * most else f"up to {size(most)}"
    gain = (least + most) / 2 / facts.summary["sram_bytes"]
    yield Advice("float_interface", "sram", gain, f"{text}, which frees {amount} of SRAM.", config)


def cpu_operators(facts: Facts) -> Iterator[Advice]:
    """Operators with one cure make one piece of advice."""
    reasons = cpu_reasons(facts.performance)
    advised = set(map(place_of, _conversions(facts)))
    by_cure: dict[str, list[Report]] = defaultdict(list)
    for layer in facts.performance["layers"]:
        if layer["runs_on"] == "cpu" and place_of(layer) not in advised:
            by_cure[reasons[place_of(layer)].rpartition(": ")[2]].append(layer)
    for rank, layers in enumerate(sorted(by_cure.values(), key=lambda layers: -sum(map(_work, layers)))):
        share = _share_of_work(layers, facts)
        if rank and share < _LEAST_SHARE:
            return
        heaviest = max(layers, key=_work)
        named, reason = wording.layer(heaviest), shortened(reasons[place_of(heaviest)])
        if len(layers) == 1:
            text = f"The CPU runs {named}, with {_amount(layers, facts)}, since {reason}."
        else:
            text = f"The CPU runs {_kinds(layers)}, with {_amount(layers, facts)}. For {named}, {reason}."
        yield Advice("cpu_operators", "cpu_time", share, text)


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


def _freed_bytes(facts: Facts, conversions: list[Report], float_names: set[str]) -> tuple[int, int]:
    """At least, by how much this plan's peak falls without the floats; at most, all that they take at the peak.

    The two can be far apart, since a search has no reason to shrink layers that lie below a float's peak.
    """
    allocation, dropped = facts.allocation, set(map(place_of, conversions))
    if not facts.config.target.is_sram(Region.ARENA):
        return 0, 0
    floats = [each for each in allocation["buffers"] if each["region"] == "arena" and each["name"] in float_names]

    def floats_at(step: int) -> int:
        return sum(
            each["size_bytes"] for each in floats if each["lifetime"]["first"] <= step <= each["lifetime"]["last"]
        )

    steps = enumerate(zip(allocation["step_subgraphs"], allocation["steps"], strict=True))
    left = (allocation["live_bytes"][step] - floats_at(step) for step, place in steps if place not in dropped)
    peak = allocation["peak"]
    most = min(floats_at(peak["step"]), peak["live_bytes"])
    return min(peak["live_bytes"] - max(left, default=0), most), most


def _work(layer: Report) -> int:
    """For the ranking alone, a cycle for each MAC and each output value."""
    return int(layer["source_macs"] + math.prod(layer["output_shape"]))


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
