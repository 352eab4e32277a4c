"""How compile time and memory grow with ten times the layers, or the weights: `python -m benchmarks.growth`."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # before NumPy loads

from benchmarks.compilers import Settings, compile_with_microkiln
from benchmarks.markdown import table
from benchmarks.options import parse_options, settings_of
from benchmarks.processes import Cost
from benchmarks.publishing import publish
from benchmarks.targets import verdict
from examples.builder import ModelBuilder

_MOST_TIME, _MOST_MEMORY = 13, 10  # for ten times the size
_WEIGHTED_LAYERS = 12


def chain(layers: int) -> bytes:
    """Inverted bottlenecks, four layers each, of several widths."""
    builder = ModelBuilder()
    x = builder.input((1, 24, 24, 16))
    for block in range(layers // 4):
        wide = builder.conv(x, 32 + 16 * (block % 5), (1, 1), activation="RELU6")
        narrow = builder.conv(builder.depthwise(wide, activation="RELU6"), 16, (1, 1))
        x = builder.binary("ADD", x, narrow, out=builder.scaling(x))
    return builder.build(x)


def branches(layers: int) -> bytes:
    """Branches of two layers from one input. All their results are outputs, and so alive together."""
    builder = ModelBuilder()
    x = builder.input((1, 12, 12, 16))
    stems = (builder.conv(x, 16 + 8 * (branch % 5), activation="RELU") for branch in range(layers // 2))
    return builder.build(*[builder.conv(stem, 8, (1, 1)) for stem in stems])


def weights(megabytes: int) -> bytes:
    """The same number of layers, as wide as it takes."""
    builder, depth = ModelBuilder(), round((megabytes * 1e6 / _WEIGHTED_LAYERS / 9) ** 0.5)
    x = builder.input((1, 6, 6, depth))
    for _ in range(_WEIGHTED_LAYERS):
        x = builder.conv(x, depth, activation="RELU")
    return builder.build(x)


@dataclass(frozen=True)
class Family:
    make: Callable[[int], bytes]
    small: int
    unit: str


FAMILIES = (Family(chain, 100, "layers"), Family(branches, 100, "layers"), Family(weights, 3, "MB"))


def _cost(model: bytes, settings: Settings, repeats: int) -> Cost:
    with tempfile.TemporaryDirectory(prefix="microkiln-bench-") as folder:
        (source := Path(folder) / "source.tflite").write_bytes(model)
        costs = [compile_with_microkiln(source, settings, Path(folder)).cost for _ in range(repeats)]
    return min(costs, key=lambda cost: cost.seconds)


def cells(name: str, start_up: Cost, small: Cost, large: Cost) -> list[str]:
    """Start-up would hide the growth in time, so the verdict leaves it out."""
    growth, memory = large.seconds / small.seconds, large.peak_bytes / small.peak_bytes
    own_seconds = small.seconds - start_up.seconds
    net = (large.seconds - start_up.seconds) / own_seconds if own_seconds > 0 else float("inf")
    return [
        name,
        f"{small.seconds:.2f} → {large.seconds:.2f} ({growth:.1f}×)",
        f"{net:.1f}×",
        f"{small.peak_bytes / 2**20:.0f} → {large.peak_bytes / 2**20:.0f} ({memory:.1f}×)",
        verdict(net <= _MOST_TIME and memory <= _MOST_MEMORY),
    ]


def run_growth(families: Sequence[Family], settings: Settings, repeats: int) -> str:
    start_up, rows = _cost(branches(2), settings, repeats + 1), []  # the first run also fills the caches
    for family in families:
        sizes = family.small, 10 * family.small
        name = f"{family.make.__name__}, {sizes[0]:,} → {sizes[1]:,} {family.unit}"
        print(name, file=sys.stderr, flush=True)
        rows.append(cells(name, start_up, *(_cost(family.make(size), settings, repeats) for size in sizes)))
    introduction = (
        f"For `{settings.accelerator}`, `{settings.memory_mode}`, optimised for {settings.optimise}. Start-up, as in "
        f"compiling two layers, is {start_up.seconds:.2f} s. The targets are {_MOST_TIME}× the time without it, and "
        f"{_MOST_MEMORY}× the memory."
    )
    header = ["Network", "Whole process, s", "Without start-up", "Peak memory, MiB", "Verdict"]
    return f"{introduction}\n\n{table(header, rows)}"


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(argparse.ArgumentParser("python -m benchmarks.growth", description=__doc__), arguments)
    chosen = [each for each in FAMILIES if not options.filters or any(t in each.make.__name__ for t in options.filters)]
    if not chosen:  # `make bench` was asked for some of the suite's models
        print(f"No growth is measured: the networks are {', '.join(each.make.__name__ for each in FAMILIES)}.")
        return 0
    return publish(
        "growth", lambda: (run_growth(chosen, settings_of(options), options.repeats), True), write=options.write
    )


if __name__ == "__main__":
    sys.exit(main())
