cimport cython
from libc.stdint cimport int64_t

from compiler.schedule.prices cimport CascadePrice, Ways

cdef int _HEIGHTS_TRIED

@cython.final
cdef class _Measured:
    cdef readonly int64_t rows, size_bytes
    cdef list stripings
    cdef CascadePrice price

@cython.final
cdef class Cuts:
    cdef object _graph, _flows, _prices, _storage, _dying, _floor
    cdef list _can_cascade, _is_boundary, _uncut, _whole, _cascades
    cdef readonly object uncut_bytes

    @cython.locals(
        each=_Measured, uncut=Ways, room=double, best=double, before=double, cycles=double, first=int64_t, last=int64_t
    )
    cpdef tuple fastest(self, double budget)
