"""The feature maps of one way of cutting the graph into stages: their buffers, formats and addresses."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache, cached_property, partial

from compiler.integers import round_up
from compiler.ir.buffer import Buffer, Lifetime, Purpose
from compiler.ir.feature_map import stored_bytes
from compiler.ir.graph import Graph
from compiler.ir.tensor import Tensor
from compiler.memory.allocator import Distances, allocate, least_bytes
from compiler.memory.cache import cached, fill_cache
from compiler.memory.state import StatePlan, place_state
from compiler.memory.storage import Storage, StorageFinder
from compiler.npu.isa import Region
from compiler.records import entity
from compiler.schedule.stripes import Flows, Overlay, Stage, whole_cascade

_MAX_BRICK_GROWTH = 2
_PADDING_HEADROOM = 0.9  # of the peak: right at it, padding would leave the allocator no slack


@entity
class Arena:
    stages: tuple[Stage, ...]
    stripes: tuple[Sequence[tuple[int, int, int]], ...]  # of each cascade, as it must run for these addresses
    buffers: Mapping[Tensor, Buffer]
    addresses: Mapping[Buffer, int]
    overlays: Mapping[Buffer, Buffer]  # an output, and the input that it partly lies over
    live_bytes: Sequence[int]  # in each stage: what no packing could get below
    state: StatePlan

    def size_bytes(self, region: Region = Region.ARENA) -> int:
        return self._tops.get(region, 0)

    @cached_property
    def _tops(self) -> dict[Region, int]:
        tops: dict[Region, int] = {}
        for buffer, address in self.addresses.items():
            tops[buffer.region] = max(tops.get(buffer.region, 0), address + buffer.size_bytes)
        return tops

    def address(self, tensor: Tensor) -> int:
        return self.addresses[self.buffers[tensor]]


class _BothWays:
    """Which way a cascade runs is left to the allocator: away from the side on which its output comes to lie."""

    def __init__(self, flows: Flows, stage: Stage) -> None:
        down, up = whole_cascade(flows, stage, upward=False), whole_cascade(flows, stage, upward=True)
        self.rings = {home: max(size, up.rings[home]) for home, size in down.rings.items() if home in up.rings}
        below, above = down.overlay(), up.overlay()
        self.overlays = (below, above) if below and above else None
        self.stripes = cache(lambda upward: (up if upward else down).stripes())


class ArenaPlanner:
    """A memo for one graph: its ways of cutting have most cascades in common."""

    def __init__(self, graph: Graph, preserve_inputs: bool, alignment: int) -> None:
        self._alignment = alignment
        self._finder, self._state = StorageFinder(graph, preserve_inputs), place_state(graph)
        self._flows = cache(lambda interleaved: Flows(graph, self._finder.find(interleaved)))
        self._cascade, self._sizes = cache(_BothWays), cache(partial(_sizes, alignment))
        self.all_interleaved: Flows = self._flows(frozenset(self._finder.contested))

    def plan(self, stages: Sequence[Stage], cache_bytes: int, effort: int) -> Arena:
        """`cache_bytes` is how much of a fast scratch the feature maps may take."""
        interleaved = {position for stage in stages if stage.first < stage.last for position in stage.positions}
        flows = self._flows(frozenset(interleaved & self._finder.contested))
        cascades = {index: self._cascade(flows, stage) for index, stage in enumerate(stages) if stage.rows}
        rings = {home: size for cascade in cascades.values() for home, size in cascade.rings.items()}
        overlays = {index: cascade.overlays for index, cascade in cascades.items() if cascade.overlays}
        buffers = self._buffers(dict.fromkeys(flows.storage.values()), stages, rings, overlays)
        distances = _distances(overlays, buffers, self._alignment)
        addresses = {}
        if cache_bytes:
            traffic = {buffer: home.traffic_bytes for home, buffer in buffers.items() if not home.is_visible}
            moved = {each: (cached(each), at) for each, at in fill_cache(traffic, distances, cache_bytes).items()}
            buffers = {home: moved[buffer][0] if buffer in moved else buffer for home, buffer in buffers.items()}
            addresses, distances = dict(moved.values()), _distances(overlays, buffers, self._alignment)
        in_arena = [buffer for buffer in buffers.values() if buffer.region == Region.ARENA]
        arena_distances = {pair: span for pair, span in distances.items() if pair[0].region == Region.ARENA}
        addresses |= allocate(in_arena, arena_distances, effort=effort, alignment=self._alignment)

        stripes: list[Sequence[tuple[int, int, int]]] = [()] * len(stages)
        overlaid = {}
        for index, cascade in cascades.items():
            upward = False
            if index in overlays:
                output, source = buffers[overlays[index][0].output], buffers[overlays[index][0].input]
                distance = addresses[source] - addresses[output]
                if (source, output) in distances and -source.size_bytes < distance < output.size_bytes:
                    overlaid[output], upward = source, distance < distances[source, output][1]
            stripes[index] = cascade.stripes(upward)
        by_tensor = {tensor: buffers[home] for tensor, home in flows.storage.items()}
        least = (least_bytes(in_arena, arena_distances) + [0] * len(stages))[: len(stages)]
        return Arena(tuple(stages), tuple(stripes), by_tensor, addresses, overlaid, least, self._state)

    def _buffers(
        self,
        homes: Iterable[Storage],
        stages: Sequence[Stage],
        rings: Mapping[Storage, int],
        overlays: Mapping[int, tuple[Overlay, Overlay]],
    ) -> dict[Storage, Buffer]:
        """The NPU reads and writes bricks in longer bursts, so a tensor gets them unless their padding counts."""
        stage_of = [index for index, stage in enumerate(stages) for _ in stage.positions] or [0]
        stage_of.append(stage_of[-1])

        def make_buffer(home: Storage, lifetime: Lifetime, in_bricks: bool) -> Buffer:
            ring, name = rings.get(home), home.tensors[-1].name
            used, dense, bricked = self._sizes(home, ring)
            size, bricks = (bricked, home.bricks) if in_bricks else (dense, None)
            return Buffer(name, Purpose.FEATURE_MAP, Region.ARENA, size, lifetime, bricks, ring, size - used)

        buffers = {
            home: make_buffer(home, Lifetime(stage_of[max(home.first, 0)], stage_of[home.last]), False)
            for home in homes
        }
        live = least_bytes(list(buffers.values()), _distances(overlays, buffers, self._alignment))
        peak = max(live)
        for home, buffer in buffers.items():
            _, dense, bricked = self._sizes(home, buffer.ring_elements)
            if padding := bricked - dense:
                during = slice(buffer.lifetime.first, buffer.lifetime.last + 1)
                if bricked > _MAX_BRICK_GROWTH * dense or max(live[during]) + padding > _PADDING_HEADROOM * peak:
                    continue
                live[during] = [size + padding for size in live[during]]
            if home.bricks:
                buffers[home] = make_buffer(home, buffer.lifetime, True)
        return buffers


def _sizes(alignment: int, home: Storage, ring: int | None) -> tuple[int, int, int]:
    """The bytes of its elements, of a dense buffer and of one in bricks."""
    used = (ring or home.elements) * home.tensors[-1].dtype.itemsize
    return used, round_up(home.size_bytes(ring), alignment), round_up(home.size_bytes(ring, home.bricks), alignment)


def _distances(
    overlays: Mapping[int, tuple[Overlay, Overlay]], buffers: Mapping[Storage, Buffer], alignment: int
) -> Distances:
    distances = {}
    for down, up in overlays.values():
        output, source = buffers[down.output], buffers[down.input]
        if output.region != source.region:
            continue
        below, above = (each.lead_bytes(output.bricks, source.bricks) for each in (down, up))
        # Running upward, the lead is between the ends of the two tensors, which need not be aligned.
        output_end = stored_bytes(down.output.elements, down.output.tensors[0].dtype, output.bricks)
        input_end = stored_bytes(down.input.elements, down.input.tensors[0].dtype, source.bricks)
        low = (output_end - input_end - above) // alignment * alignment
        distances[source, output] = (max(low, -source.size_bytes), min(round_up(below, alignment), output.size_bytes))
    return distances
