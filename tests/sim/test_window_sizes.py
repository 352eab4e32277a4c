"""The timing model counts the reads of blocks in groups. Here they are counted one by one."""

import random
from collections import Counter

from compiler.sim.costs import SUB_KERNEL, _blocks_alike, _cuts, _window_sizes
from compiler.sim.operations import Window


def window(extent, stride=1, before=0, after=0, upscale=0):
    return Window((extent, 1), (stride, 1), (1, 1), (before, 0), (after, 0), upscale)


def test_groups_give_what_each_block_reads():
    rng = random.Random(0)
    for _ in range(3000):
        pads = (rng.choice((0, 1, rng.randrange(60))) for _ in range(2))
        drawn = window(rng.randint(1, 30), rng.randint(1, 4), *pads, rng.randrange(2))
        length, step = rng.randint(1, 50), rng.randint(1, 9)
        parts = _cuts(drawn.extent[0], SUB_KERNEL)
        sizes = [len(drawn.inputs_of(0, outputs, length, part)) for outputs in _cuts(length, step) for part in parts]
        first, counts = _window_sizes(drawn, 0, length, step)
        assert (first, dict(counts)) == (sizes[0], Counter(sizes)), (drawn, length, step)


def test_the_groups_are_few_however_long_the_axis():
    for before, after in ((2, 1), (40_000, 0), (0, 60_000), (65_535, 65_535)):
        assert len(_blocks_alike(window(8193, 1, before, after), 0, 65_536, 1, range(4096, 4104))) < 25
