"""Advice on layers that suit the NPU badly."""

import math
from collections import defaultdict
from collections.abc import Iterator

from compiler import wording
from compiler.integers import round_up
from compiler.npu.isa import Region
from compiler.report.advice.advice import Advice, Facts
from compiler.report.summary import Report
from compiler.wording import counted, percent, time_of

_FILTERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")
_IN_THE_NPU = ("macs", "weight_decoding", "output")
# The least shares of the time that are worth a line.
_LEAST_PADDING, _LEAST_IDLING = 0.05, 0.2
_LOW_UTILISATION = 0.25
_WHY_IDLE = {
    "macs": "the channels and kernel fill only part of the array",
    "weight_decoding": "each weight is used too few times to hide its decoding",
    "output": "the output stage sets the pace",
    "axi0": "it waits for data",
    "axi1": "it waits for data",
}


def odd_channels(facts: Facts) -> Iterator[Advice]:
    """The NPU makes output channels a group at a time, and a group that is partly full takes as long as a full one."""
    group, performance = facts.config.target.accelerator.micro_block[2], facts.performance

    def last_group_cycles(layer: Report) -> float:
        channels = layer["output_shape"][-1]
        if channels < group or channels % group == 0:
            return 0
        computing = sum(layer["cycles_by_bound"].get(bound, 0) for bound in _IN_THE_NPU)
        return float(computing * group / round_up(channels, group))

    filters = (layer for layer in performance["layers"] if layer["type"] in _FILTERS and layer["cycles"])
    odd = [layer for layer in filters if last_group_cycles(layer)]
    saved = sum(map(last_group_cycles, odd))
    if odd and saved >= _LEAST_PADDING * performance["cycles"]:
        worst = max(odd, key=last_group_cycles)
        channels = worst["output_shape"][-1]
        others = f", and likewise in {counted(len(odd) - 1, 'other layer')}," if odd[1:] else ""
        text = (
            f"The NPU pads channels to a multiple of {group}, so the {channels} of {wording.layer(worst)} "
            f"take as long as {round_up(channels, group)}. Cutting them to {channels - channels % group}"
            f"{others} would save about {time_of(saved, performance)} ({percent(saved, performance['cycles'])})."
        )
        yield Advice("odd_channels", "time", saved / performance["cycles"], text)


def idle_macs(facts: Facts) -> Iterator[Advice]:
    """The type of operator that takes longest while leaving the MAC array mostly idle."""
    target, performance = facts.config.target, facts.performance
    # Smaller layers would not cut the overhead, and waiting for constants has advice of its own.
    bounds = _WHY_IDLE.keys() - {None if target.is_sram(Region.CONSTANTS) else f"axi{target.port(Region.CONSTANTS)}"}
    idle: dict[str, list[Report]] = defaultdict(list)
    for layer in performance["layers"]:
        if layer["cycles"] and layer["bound"] in bounds and layer["mac_utilisation"] < _LOW_UTILISATION:
            idle[layer["type"]].append(layer)
    layers = max(idle.values(), key=lambda layers: sum(layer["cycles"] for layer in layers), default=[])
    cycles, macs = sum(layer["cycles"] for layer in layers), sum(layer["macs"] for layer in layers)
    # In a model of one layer there is nothing to single out.
    if not layers or not _LEAST_IDLING * performance["cycles"] <= cycles < performance["cycles"]:
        return
    worst = max(layers, key=lambda layer: layer["cycles"])
    if not macs:
        state = "and makes no use of the MAC array"
    else:
        is_depthwise = (worst["type"], worst["bound"]) == ("DEPTHWISE_CONV_2D", "macs")
        why = "a depthwise filter can use only an eighth of it" if is_depthwise else _WHY_IDLE[worst["bound"]]
        state = f"with the MAC array {percent(macs, cycles * target.accelerator.macs)} busy, since {why}"
    text = (
        f"{worst['type']} takes {percent(cycles, performance['cycles'])} of the time, in "
        f"{counted(len(layers), 'layer')}, {state}. {_halved(worst)} there would save about "
        f"{time_of(cycles / 2, performance)}; the slowest is {wording.operator(worst)}, "
        f"at {wording.shape(worst['output_shape'])}."
    )
    yield Advice("idle_macs", "time", cycles / 2 / performance["cycles"], text)


def _halved(layer: Report) -> str:
    """What takes half the time. Half the channels need not, since they are padded."""
    if layer["bound"] == "weight_decoding":
        return "Half the weights"
    return "Half the pixels" if math.prod(layer["output_shape"][1:-1]) > 1 else "Half the values"
