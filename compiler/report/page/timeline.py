"""The time axis of the memory maps."""

from collections.abc import Iterator
from itertools import accumulate, groupby

from compiler.report.page.parts import Ticks, number, ticks
from compiler.report.summary import Report, place_of
from compiler.wording import duration, shortened

_CPU_SHARE, _CPU_STEP_SHARE = 0.4, 0.04  # of the width, at most: for all CPU steps, and for one


class Timeline:
    """Where each step begins, from 0 to 1. NPU steps are as wide as they are long. CPU steps' length is unknown."""

    def __init__(self, allocation: Report, performance: Report) -> None:
        self._performance, self._steps = performance, performance["step_cycles"] or [None]
        layers = {place_of(layer): layer for layer in performance["layers"]}
        places = zip(allocation["step_subgraphs"], allocation["steps"], strict=True)
        self.layers = [layers[place] for place in places]
        self._names = [f"{number(layer)} {shortened(layer['type'])}" for layer in self.layers]
        total, on_cpu = performance["cycles"], self._steps.count(None)
        cpu_share = min(_CPU_SHARE, _CPU_STEP_SHARE * on_cpu) if total else 1
        widths = (
            cpu_share / on_cpu if cycles is None else (1 - cpu_share) * cycles / max(total, 1) for cycles in self._steps
        )
        self._edges = list(accumulate(widths, initial=0.0))

    def span(self, first: int, last: int) -> tuple[float, float]:
        """Its start and its width. A last subgraph with no operators has buffers beyond the last step."""
        start, stop = (self._edges[min(step, len(self._steps))] for step in (first, last + 1))
        return start, stop - start

    def operators(self, first: int, last: int) -> str:
        """Those that run at two steps."""
        names = self._names[first : last + 1 : last - first or 1]
        return " to ".join(names if len(set(names)) > 1 else names[:1])

    def cpu_runs(self) -> Iterator[tuple[int, int]]:
        for on_cpu, run in groupby(range(len(self.layers)), lambda step: self._steps[step] is None):
            if on_cpu:
                steps = list(run)
                yield steps[0], steps[-1]

    def ticks(self) -> Ticks:
        """Of the NPU's time, which stands still during a CPU step."""
        marks = list(ticks(0, self._performance["inference_ms"], duration))
        elapsed, placed = 0, []
        for step, cycles in enumerate(self._steps):
            while cycles and marks and (due := marks[0][0] * self._performance["cycles"] - elapsed) <= cycles:
                start, width = self.span(step, step)
                placed.append((start + width * due / cycles, marks.pop(0)[1]))
            elapsed += cycles or 0
        return placed
