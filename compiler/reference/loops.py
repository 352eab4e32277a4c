# cython: boundscheck=False, wraparound=False
"""The reference's loops over whole tensors. The simulator has its own, on purpose.

Plain Python that Cython compiles, with its C types in the `.pxd`. No index is checked as it is used, so each function
checks its lengths first.
"""

from typing import Any

MOST_EXPONENT, MOST_BIAS = 14, 1 << 46  # within these, no product outgrows 64 bits
_INT32_END = 1 << 31


def requantise(
    sums: Any, terms: memoryview, results: memoryview, is_wide: bool, zero: int, low: int, high: int
) -> None:
    """`Rescale`, then the zero point and the clamp. `sums` is a memoryview of float32, int32 or int64.

    Each channel has five terms: its bias, 2^(left shift), its mantissa, half of 2^(right shift), and its right shift.
    """
    if sums.format == "f":
        floats = sums
        _requantise(floats, terms, results, is_wide, zero, low, high)
    elif sums.itemsize == 4:
        words = sums
        _requantise(words, terms, results, is_wide, zero, low, high)
    else:
        longs = sums
        _requantise(longs, terms, results, is_wide, zero, low, high)


def _requantise(
    sums: memoryview, terms: memoryview, results: memoryview, is_wide: bool, zero: int, low: int, high: int
) -> None:
    depth = len(terms) // 5
    if len(sums) != len(results) or len(sums) % depth:
        raise IndexError("the sums do not fit the channels")
    for pixel in range(len(sums) // depth):
        for channel in range(depth):
            at, term = pixel * depth + channel, 5 * channel
            value = int(sums[at])
            value += terms[term]
            if is_wide:
                value = _as_int32((value * terms[term + 2] + terms[term + 3]) >> terms[term + 4])
            else:
                value = (_as_int32(value * terms[term + 1]) * terms[term + 2] + (1 << 30)) >> 31
                half = terms[term + 3]
                value = (value + half + ((value & -half) >> 63)) >> terms[term + 4]  # halves go away from zero
            results[at] = min(max(value + zero, low), high)


def _as_int32(value: int) -> int:
    if -_INT32_END <= value < _INT32_END:
        return value
    return (value + _INT32_END) % (2 * _INT32_END) - _INT32_END


def look_up(indices: memoryview, table: memoryview, results: memoryview) -> None:
    """The indices are bytes."""
    if len(table) != 256 or len(indices) != len(results):
        raise IndexError("the indices do not fit the table or the results")
    for at in range(len(indices)):
        results[at] = table[indices[at]]


def depthwise(image: memoryview, corners: memoryview, taps: memoryview, filters: memoryview, sums: memoryview) -> None:
    """Adds a stretch of products to the sums for each corner. Corners and taps are places in the flat image.

    The taps come in threes, to spare loads and stores, and each has a stretch of the filters.
    """
    length = len(filters) // len(taps)
    if len(taps) % 3 or len(sums) != length * len(corners):
        raise IndexError("the sums do not fit the filters")
    last = len(image) - length
    for stretch in range(len(corners)):
        corner, to = corners[stretch], stretch * length
        for three in range(len(taps) // 3):
            a, b, c = corner + taps[3 * three], corner + taps[3 * three + 1], corner + taps[3 * three + 2]
            if min(a, b, c) < 0 or max(a, b, c) > last:
                raise IndexError("a tap lies outside the image")
            weight = 3 * three * length
            for i in range(length):
                sums[to + i] += (
                    image[a + i] * filters[weight + i]
                    + image[b + i] * filters[weight + length + i]
                    + image[c + i] * filters[weight + 2 * length + i]
                )
