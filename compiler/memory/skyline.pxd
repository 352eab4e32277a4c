cimport cython
from libc.stdint cimport int64_t

cdef int64_t _IN_USE

@cython.final
cdef class Skyline:
    cdef int64_t[::1] _starts, _steps
    cdef int64_t _count
    cdef readonly int64_t found_at, found_free_after

    cpdef clear(self, int64_t size_bytes)
    cpdef copy(self, Skyline other)
    cpdef use(self, int64_t start, int64_t size_bytes, int64_t until)
    cpdef settle(self, int64_t step)
    cpdef bint find(self, int64_t size_bytes, int64_t settled) except -1
    cdef int64_t _count_below(self, int64_t address) except -1
    cdef _reserve(self, int64_t count)
