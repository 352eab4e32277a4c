cimport cython

ctypedef long long wide
ctypedef fused sum_t:
    float
    int
    wide

cdef wide _INT32_END

@cython.locals(floats=cython.float[::1], words=cython.int[::1], longs=cython.longlong[::1])
cpdef void requantise(sums, const wide[::1] terms, int[::1] results, bint is_wide, wide zero, wide low, wide high)

@cython.locals(
    depth=Py_ssize_t, pixel=Py_ssize_t, channel=Py_ssize_t, at=Py_ssize_t, term=Py_ssize_t, value=wide, half=wide
)
cdef void _requantise(
    const sum_t[::1] sums, const wide[::1] terms, int[::1] results, bint is_wide, wide zero, wide low, wide high
)

cdef wide _as_int32(wide value) noexcept

@cython.locals(at=Py_ssize_t)
cpdef void look_up(const unsigned char[::1] indices, const int[::1] table, int[::1] results)

@cython.locals(
    length=Py_ssize_t, last=Py_ssize_t, stretch=Py_ssize_t, corner=Py_ssize_t, to=Py_ssize_t, three=Py_ssize_t,
    a=Py_ssize_t, b=Py_ssize_t, c=Py_ssize_t, weight=Py_ssize_t, i=Py_ssize_t,
)
cpdef void depthwise(
    const short[::1] image, const wide[::1] corners, const wide[::1] taps, const short[::1] filters, int[::1] sums
)
