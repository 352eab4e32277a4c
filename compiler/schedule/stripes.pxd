cimport cython
from libc.stdint cimport int64_t

cdef int64_t _WARM_UP_ROUNDS, _NEVER

@cython.final
cdef class Overlay:
    cdef readonly object output, input
    cdef int64_t[::1] _written, _needed

    @cython.locals(output_unit=int64_t, output_bytes=int64_t, input_unit=int64_t, input_bytes=int64_t)
    cpdef lead_bytes(self, output_bricks, input_bricks)

@cython.final
cdef class _Walk:
    cdef object tensor, home
    cdef int64_t rows, first, step, span

@cython.final
cdef class _Flow:
    cdef _Walk output
    cdef list inputs
    cdef int64_t elements, stride, extent, pad

@cython.final
cdef class Flows:
    cdef readonly object graph, storage
    cdef dict _known

    cdef _Flow _at(self, int64_t position, bint upward)

@cython.final
cdef class Cascade:
    cdef readonly int64_t first, last, ring_bytes, unrolled_bytes
    cdef readonly dict rings
    cdef Flows _flows
    cdef int64_t _rows, _height, _length
    cdef bint _upward
    cdef list _done
    cdef dict _wanted, _written, _pending

    @cython.locals(source=_Walk, kept=object, done=int64_t[::1], wanted=int64_t[::1], written=int64_t[::1])
    cpdef tuple extend(self)

    @cython.locals(first=object, last=object, needed=int64_t[::1], lowest=int64_t[::1], lag=int64_t)
    cpdef Overlay overlay(self)

    @cython.locals(done=int64_t[::1])
    cpdef list stripes(self)

    @cython.locals(ahead=int64_t[::1], wanted=int64_t[::1])
    cdef int64_t[::1] _rows_wanted(self, _Flow flow)

    @cython.locals(lowest=int64_t[::1])
    cdef _pend(self, _Walk walk, int64_t[::1] done, int64_t all_rows, int64_t stride, int64_t pad)

    @cython.locals(lowest=int64_t[::1])
    cdef _roll(self, home, int64_t[::1] written, int64_t unit)

    cdef _filled(self, int64_t value)

cdef int64_t _ceil_div(int64_t value, int64_t divisor) except? -1
