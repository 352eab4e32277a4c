cimport cython
from libc.stdint cimport int16_t, int64_t

cdef int64_t _STRETCH, _SAFE_SUM

@cython.final
cdef class FilterRanges:
    cdef const int16_t[:, :] _weights
    cdef const int64_t[:] _biases, _multipliers, _shifts
    cdef bint _rounds_twice
    cdef int64_t _minimum, _maximum

    cpdef dict constants(self, int64_t low, int64_t high)

    @cython.locals(least=int64_t, most=int64_t, weight=int64_t, only_widens=bint, is_due=bint)
    cpdef constant(self, Py_ssize_t channel, int64_t low, int64_t high)

    @cython.locals(multiplier=int64_t, shift=int64_t, nudge=int64_t)
    cdef int64_t _result(self, Py_ssize_t channel, int64_t total) except? -1

@cython.locals(one=int64_t)
cdef int64_t _scaled(int64_t total, int64_t multiplier, int64_t nudge, int64_t shift) noexcept

cdef _scaled_in_full(total, multiplier, nudge, shift)
