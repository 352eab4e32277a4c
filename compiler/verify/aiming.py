"""Input made to measure for the filters that random values never wake.

Trained networks hold many filters whose bias keeps them under a ReLU's floor on all but a sliver of their inputs. While
a filter gives only what its bias alone would, its weights could be anything. So we note which filters have done more,
and for each of the others plant the patch that moves it most: the top of the range where its weight is positive and
the bottom where it is negative, or the reverse.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, product

import numpy as np

from compiler.reference.fixed_point import clamp_range, stored, sums_in_64_bits, weighted_rescale
from compiler.reference.node import Array, Node, Refusal, scale_of, type_range, zero_point_of
from compiler.tflite.model import Operator, Subgraph
from compiler.tflite.schema import PADDING_NAMES
from compiler.verify.outcome import Filters
from compiler.verify.stimulus import Bounds
from compiler.verify.stirring import STIRRED_TYPES, Stirred

_WEIGHTED = frozenset({"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"})
# A patch can be planted upstream of these: they move values, or map the ends of a range to the ends of another.
_TRANSPARENT = frozenset({"RESHAPE", "SQUEEZE", "EXPAND_DIMS", "PAD", "TRANSPOSE", "QUANTIZE"})
_PADDING = -1
_MAX_PADDING = 1 << 23  # elements
_FIRST_PIXELS = 64


class _Layer:
    """`origin` is the tensor, stirred or a model input, whose values reach the layer by way of `path`."""

    def __init__(self, graph: Subgraph, operator: Operator, origin: int, path: list[Node], bounds: Bounds) -> None:
        self.node = node = Node.of(graph, operator)
        self.output, self.origin = operator.outputs[0], origin
        self._origin_shape, self._path = graph.tensors[origin].shape, path
        x, weights, bias = node.input(0), node.input(1), node.optional(2)
        self._is_depthwise = operator.type == "DEPTHWISE_CONV_2D"
        filters = weights.values().astype(np.int16) - zero_point_of(weights)
        self._filters = filters.transpose(3, 1, 2, 0) if self._is_depthwise else filters
        rescale = weighted_rescale(
            x, weights, scale_of(node.output), operator.type == "FULLY_CONNECTED", sums_in_64_bits(node)
        )
        biases = bias.values().ravel() if bias else np.zeros(len(self._filters), np.int64)

        self._window, self._corners = self._fullest_windows()
        taps = self._filters if self._window.all() else self._filters[:, self._window]
        axes = tuple(range(1, taps.ndim))
        gain = np.maximum(taps, 0).sum(axes, np.int64)
        loss = taps.sum(axes, np.int64) - gain
        low, high = (bound - zero_point_of(x) for bound in bounds)
        sums = np.array([0 * gain, gain * high + loss * low, gain * low + loss * high])
        responses = stored(rescale(biases + sums), node.output, clamp_range(node))
        self._resting = responses[0]
        rise, fall = np.abs(responses[1:].astype(np.int32) - self._resting)
        self._direction = np.where(rise >= fall, 1, -1)
        self.live = np.maximum(rise, fall) > 0
        self.exercised = np.zeros_like(self.live)
        self._asleep = np.flatnonzero(self.live)
        self._aimed_at = np.zeros_like(self.live)

    def observe(self, output: Array) -> None:
        """Most filters wake in the first few pixels, so only the others are followed through the rest."""
        pixels = output.reshape(-1, len(self.live))
        for part in (pixels[:_FIRST_PIXELS], pixels[_FIRST_PIXELS:]):
            if len(asleep := self._asleep):
                self.exercised[asleep] = (part.take(asleep, axis=1) != self._resting[asleep]).any(axis=0)
                self._asleep = asleep[~self.exercised[asleep]]

    @property
    def targets(self) -> Array:
        return self._asleep[~self._aimed_at[self._asleep]] if len(self._asleep) else self._asleep

    def patches(self) -> Iterator[tuple[Array, Array]]:
        """For as many targets as there is room for: flat places in the origin, and whether each goes high or low."""
        places = self._places(np.arange(math.prod(self._origin_shape), dtype=np.int32).reshape(self._origin_shape))
        _, height, width, depth = self._as_kernels().shape
        filters_per_group = len(self.live) * depth // places.shape[3]
        step_y, step_x = self._dilation
        used = [0] * places.shape[3]  # filters of different groups read different channels, and share a corner
        for target in self.targets:
            group = target // filters_per_group
            if used[group] == len(self._corners):
                continue
            batch, y, x = self._corners[used[group]]
            used[group] += 1
            self._aimed_at[target] = True
            window = places[batch, y::step_y, x::step_x, group * depth :][:height, :width, :depth]
            pull = self._as_kernels()[target] * self._direction[target]
            matters = (window != _PADDING) & (pull != 0)
            yield window[matters], pull[matters] > 0

    @property
    def _dilation(self) -> tuple[int, int]:
        return self.node.option("dilationHFactor", 1), self.node.option("dilationWFactor", 1)

    def _as_kernels(self) -> Array:
        return self._filters if self._filters.ndim == 4 else self._filters[:, None, None, :]

    def _places(self, places: Array) -> Array:
        """Marks on the origin's elements, as they arrive in the padded input, in NHWC."""
        for node in self._path:
            if node.operator.type == "PAD":
                places = np.pad(places, node.input(1).values(), constant_values=_PADDING)
            elif node.operator.type == "TRANSPOSE":
                places = places.transpose(node.input(1).values())
            places = places.reshape(node.output.shape)
        if self._filters.ndim == 2:
            return places.reshape(-1, 1, 1, self._filters.shape[1])
        if PADDING_NAMES.get(self.node.option("padding")) == "VALID":
            return places
        pads = [(0, 0)] * 4
        for axis, stride, extent in self._axes():
            total = max((self.node.output.shape[axis] - 1) * stride + extent - places.shape[axis], 0)
            pads[axis] = total // 2, total - total // 2
        shape = [size + sum(pair) for size, pair in zip(places.shape, pads, strict=True)]
        if math.prod(shape[:3]) * self.node.input(0).shape[3] > self.node.input(0).elements + _MAX_PADDING:
            raise Refusal("its dilation makes the padding too large to aim through")
        padded = np.full(shape, _PADDING, places.dtype)
        padded[:, pads[1][0] :, pads[2][0] :][:, : places.shape[1], : places.shape[2]] = places
        return padded

    def _axes(self) -> Iterator[tuple[int, int, int]]:
        for axis, option in ((1, "strideH"), (2, "strideW")):
            extent = (self._as_kernels().shape[axis] - 1) * self._dilation[axis - 1] + 1
            yield axis, self.node.option(option, 1), extent

    def _fullest_windows(self) -> tuple[Array, list[tuple[int, int, int]]]:
        """The taps of the windows that lie least in the padding, and the corners of some that do not overlap."""
        # One channel will do, unless something on the way may mix the axes.
        shape = self._origin_shape if self._path or self._filters.ndim == 2 else (*self._origin_shape[:3], 1)
        real = self._places(np.zeros(shape, np.int8)).max(axis=3) != _PADDING
        taps, starts = [], []
        for axis, stride, extent in self._axes():
            line = real.any(axis=(0, 3 - axis))
            offsets = np.arange(0, extent, self._dilation[axis - 1])
            windows = line[np.arange(0, len(line) - extent + 1, stride)[:, None] + offsets]
            taps.append(windows[windows.sum(axis=1).argmax()])
            alike = np.flatnonzero((windows == taps[-1]).all(axis=1))
            starts.append((alike[:: -(-extent // stride)] * stride).tolist())
        corners = list(islice(product(range(len(real)), starts[0], starts[1]), len(self._filters)))
        window = np.outer(*taps) if self._filters.ndim == 4 else np.ones(self._filters.shape[1], bool)
        return window, corners


class Aim:
    """Follows the filters of every weighted layer whose input can be chosen."""

    def __init__(self, graph: Subgraph, stirred: Mapping[int, Bounds]) -> None:
        self._stirred = stirred if isinstance(stirred, Stirred) else Stirred(stirred)
        self._layers = list(_layers(graph, stirred))

    def observe(self, computed: Mapping[int, Array]) -> None:
        for layer in self._layers:
            layer.observe(computed[layer.output])

    @property
    def has_targets(self) -> bool:
        return any(len(layer.targets) for layer in self._layers)

    def plant(self, tensor: int, values: Array, bounds: tuple[float, float]) -> None:
        """Writes patches into fresh values, then what they must hold. Layers of one origin take turns, a run each."""
        waiting = (layer for layer in self._layers if self._stirred.leader(layer.origin) == tensor)
        layer = next((layer for layer in waiting if len(layer.targets)), None)
        for places, goes_high in layer.patches() if layer else ():
            values.flat[places] = np.where(goes_high, bounds[1], bounds[0])
        self._stirred.constrain(tensor, values)

    def filters(self) -> Filters:
        live = sum(int(layer.live.sum()) for layer in self._layers)
        return Filters(live, sum(int((layer.live & layer.exercised).sum()) for layer in self._layers))


def _layers(graph: Subgraph, stirred: Mapping[int, Bounds]) -> Iterator[_Layer]:
    routes: dict[int, tuple[int, list[Node]]] = {}  # by tensor: its origin, and the steps from there
    for operator in graph.operators:
        node = Node.of(graph, operator)
        if not _has_constant_operands(node):
            continue
        x, (origin, steps) = node.input(0), routes.get(operator.inputs[0], (operator.inputs[0], []))
        if operator.type in _TRANSPARENT and operator.outputs[0] not in stirred:
            routes[operator.outputs[0]] = origin, [*steps, node]
        is_chosen = origin in stirred or (origin in graph.inputs and graph.tensors[origin].type in STIRRED_TYPES)
        if operator.type in _WEIGHTED and is_chosen and x.type in STIRRED_TYPES and node.output.type in STIRRED_TYPES:
            with suppress(Refusal, ValueError, IndexError):  # if it is malformed, running it will say how
                yield _Layer(graph, operator, origin, steps, _reach(graph, origin, stirred, steps))


def _has_constant_operands(node: Node) -> bool:
    """All but the first."""
    is_simple = node.optional(0) is not None and len(node.outputs) == 1
    return is_simple and all(tensor is None or tensor.is_dense_constant for tensor in node.inputs[1:])


def _reach(graph: Subgraph, origin: int, stirred: Mapping[int, Bounds], steps: list[Node]) -> Bounds:
    """The origin's range, as it arrives at the end of the steps."""
    ends = np.array(stirred.get(origin) or type_range(graph.tensors[origin]))
    for step in steps:
        if step.operator.type == "QUANTIZE":
            x = step.input(0)
            ends = stored(np.rint((ends - zero_point_of(x)) * scale_of(x) / scale_of(step.output)), step.output)
            ends = ends.astype(np.int64)
    return int(ends[0]), int(ends[1])
