cimport cython
from libc.stdint cimport int64_t

cdef double _OVERLAP_SLIP

@cython.final
cdef class _Price:
    cdef readonly double cycles, fetch_cycles, toll, alone
    cdef readonly int64_t room

@cython.final
cdef class Ways:
    cdef list _passing
    cdef _Price _resident
    cdef readonly int64_t comfort, weight_bytes
    cdef readonly double gain

    cpdef double cycles(self, double room) except -1

    @cython.locals(price=_Price)
    cdef _Price _fastest(self, double room)

@cython.final
cdef class CascadePrice:
    cdef list _members

    @cython.locals(ways=Ways, price=_Price)
    cpdef double cycles(self, double room) except -1

cdef double _time(double cycles, double fetch_cycles) noexcept
