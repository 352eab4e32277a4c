"""Time for each source layer, and what bounds it."""

from collections.abc import Iterator

from compiler.report.page.markup import Content, Html, tag, tooltip
from compiler.report.page.parts import chart, legend, meter, name, number, section, shown, swatch, table, ticks
from compiler.report.summary import Report
from compiler.wording import MEMORY_NAMES, duration, percent, shape, time_of

_HEIGHT = 180
_SLOWEST = 8
_LEAST_COLUMNS = 8  # so that a model of one layer does not get one huge bar
_MOST_LABELS = 12
Bounds = dict[str, tuple[str, str]]


def bounds_of(performance: Report) -> Bounds:
    """For each bound, its colour class and its name."""
    bounds = {
        "macs": ("macs", "MACs"),
        "output": ("output", "output stage"),
        "weight_decoding": ("decoding", "weight decoding"),
    }
    for port, traffic in performance["traffic"].items():
        bounds[port] = ("sram" if traffic["memory"] == "Sram" else "flash", MEMORY_NAMES[traffic["memory"]])
    return bounds | dict.fromkeys(("commands", "latency"), ("overhead", "overhead"))


def utilisation(figures: Report) -> str:
    return percent(figures["mac_utilisation"], 1) if figures["macs"] else "–"


def time_section(performance: Report) -> Html:
    layers = [layer for layer in performance["layers"] if layer["cycles"]]
    if not layers:
        return section("time", "Time per layer", "Nothing runs on the NPU, and the time of CPU operators is unknown.")
    bounds, cycles, floor = bounds_of(performance), performance["cycles"], performance["floor"]
    lead = f"An estimated {cycles:,} cycles"
    lead += ", which leaves out the CPU's operators. " if performance["cpu_operators"] else ". "
    if performance["macs"]:
        lead += f"The MAC array is {utilisation(performance)} busy. "
    if floor["cycles"]:
        limit = "the MACs" if floor["mac_cycles"] >= floor["constant_cycles"] else "reading the constants once"
        lead += f"No schedule could beat {time_of(floor['cycles'], performance)}, the time of {limit}."
    key = legend(
        (colour, f"{label} {percent(share, cycles)}") for (colour, label), share in _split(performance, bounds).items()
    )
    return section(
        "time",
        "Time per layer",
        lead,
        _columns(layers, bounds, performance),
        key,
        _slowest(layers, bounds, performance),
    )


def _split(figures: Report, bounds: Bounds) -> dict[tuple[str, str], int]:
    """Cycles by colour and name, which two bounds may share."""
    split: dict[tuple[str, str], int] = {}
    for bound, cycles in figures["cycles_by_bound"].items():
        if cycles:
            split[bounds[bound]] = split.get(bounds[bound], 0) + cycles
    return split


def _columns(layers: list[Report], bounds: Bounds, performance: Report) -> Html:
    top, pitch = 1.05 * max(layer["cycles"] for layer in layers), 1 / max(len(layers), _LEAST_COLUMNS)

    def pieces(layer: Report, x: float, width: float) -> Iterator[Html]:
        reached = 0
        for (colour, _), cycles in _split(layer, bounds).items():
            reached += cycles
            yield tag("rect", x=x, y=1 - reached / top, width=width, height=cycles / top, class_=colour)

    def column(place: int, layer: Report) -> Html:
        notes = tooltip(
            f"{number(layer)} {layer['type']}",
            shown(layer["name"]),
            f"{time_of(layer['cycles'], performance)}, bound by {bounds[layer['bound']][1]}",
            f"MAC array {utilisation(layer)} busy" if layer["macs"] else "",
        )
        return tag("g", notes, pieces(layer, (place + 0.1) * pitch, 0.8 * pitch), class_="column")

    every = -(-len(layers) // _MOST_LABELS)
    across = [((place + 0.5) * pitch, number(layers[place])) for place in range(0, len(layers), every)]
    up = ticks(0, 1000 * top / performance["clock_hz"], duration)
    return chart("Estimated time of each operator", _HEIGHT, across, up, map(column, range(len(layers)), layers))


def _slowest(layers: list[Report], bounds: Bounds, performance: Report) -> Html:
    slowest = sorted(layers, key=lambda layer: -layer["cycles"])[:_SLOWEST]

    def row(layer: Report) -> tuple[Content, ...]:
        colour, bound = bounds[layer["bound"]]
        return (
            (tag("b", f"{number(layer)} {layer['type']}"), name(layer["name"])),
            shape(layer["output_shape"]),
            (swatch(colour), tag("span", bound)),
            utilisation(layer),
            time_of(layer["cycles"], performance),
            (meter(layer["cycles"] / slowest[0]["cycles"], colour), percent(layer["cycles"], performance["cycles"])),
        )

    return table(("Slowest operators", "Output", "Bound by", "MAC use", "Time", "Share"), map(row, slowest), "slowest")
