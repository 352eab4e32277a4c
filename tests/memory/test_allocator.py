from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from compiler.ir.buffer import Buffer, Lifetime, Purpose
from compiler.memory.allocator import allocate, least_bytes, live_bytes
from compiler.memory.skyline import IN_USE, Skyline
from compiler.npu.isa import Region


def buffer(size, first, last):
    return Buffer("", Purpose.FEATURE_MAP, Region.ARENA, 16 * size, Lifetime(first, last))


def top(addresses):
    return max(address + each.size_bytes for each, address in addresses.items())


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(0, 20), st.integers(0, 6)), min_size=1, max_size=30))
def test_live_buffers_never_share_bytes(specs):
    addresses = allocate([buffer(size, first, first + span) for size, first, span in specs], {})
    for (a, start), (b, other) in combinations(addresses.items(), 2):
        together = a.lifetime.first <= b.lifetime.last and b.lifetime.first <= a.lifetime.last
        assert not together or start + a.size_bytes <= other or other + b.size_bytes <= start


@given(st.lists(st.integers(1, 200), min_size=2, max_size=40))
def test_a_chain_takes_only_its_largest_pair(sizes):
    chain = [buffer(size, position, position + 1) for position, size in enumerate(sizes)]
    assert top(allocate(chain, {})) == max(live_bytes(chain))


@given(st.lists(st.tuples(st.integers(1, 200), st.integers(0, 20)), min_size=2, max_size=30))
def test_a_chain_of_overlays_keeps_its_distances_and_meets_its_bound(specs):
    chain = [buffer(size, position, position + 1) for position, (size, _) in enumerate(specs)]
    overlays = {}
    for (source, output), (_, slack) in zip(pairwise(chain), specs, strict=False):
        lead = min(max(output.size_bytes - source.size_bytes, 0) + 16 * slack, output.size_bytes)
        overlays[source, output] = (output.size_bytes - source.size_bytes - lead, lead)
    addresses = allocate(chain, overlays)
    assert not any(low < addresses[a] - addresses[b] < high for (a, b), (low, high) in overlays.items())
    assert top(addresses) == max(least_bytes(chain, overlays))


@given(
    st.lists(st.tuples(st.integers(0, 39), st.integers(1, 15), st.sampled_from([*range(8), IN_USE])), max_size=12),
    st.integers(1, 30),
)
def test_the_skyline_finds_the_place_that_is_free_soonest(uses, size):
    skyline, busy = Skyline(40), [-1] * 40
    for start, length, until in uses:
        length = min(length, 40 - start)
        skyline.use(start, length, until)
        busy[start : start + length] = [until] * length
    best = min((max(busy[start : start + size]), start) for start in range(41 - size))
    found = (skyline.found_free_after, skyline.found_at) if skyline.find(size, -1) else None
    assert found == (best if best[0] < IN_USE else None)
