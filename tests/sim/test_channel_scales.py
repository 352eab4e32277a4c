"""The short way through a convolution's output stage, against the general one."""

from types import SimpleNamespace

import numpy as np
import pytest

from compiler.npu.isa import Rounding
from compiler.sim.arithmetic import ChannelScales, scale


@pytest.mark.parametrize("rounding", Rounding)
@pytest.mark.parametrize("reach", [3, 2**24, 2**39])
def test_every_shift_rounds_as_scale_does(rounding, reach):
    rng, shift = np.random.default_rng(0), np.arange(64)
    kernel = SimpleNamespace(rounding=rounding, ofm=SimpleNamespace(shape=(4, 9, 64)))
    for multiplier in (rng.integers(0, 2**31, 64), 1 << rng.integers(0, 31, 64), np.zeros(64, np.int64)):
        bias, sums = rng.integers(-reach, reach, 64), rng.integers(-reach, reach + 1, (4, 9, 64))
        expected = scale(sums + bias, multiplier, shift, rounding)
        scales = ChannelScales(kernel, bias, multiplier, shift, reach)
        np.testing.assert_array_equal(scales(sums.copy()), expected)
        np.testing.assert_array_equal(scales(sums, is_signed=False).clip(min=0), expected.clip(min=0))
