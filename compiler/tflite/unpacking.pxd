cimport cython
from libc.stdint cimport int64_t

cdef dict _SCALARS, _ELEMENTS, _DEFAULTS


@cython.final
cdef class Unpacker:
    cdef bytes _data
    cdef int64_t _bytes_left, _tables_left, _numbers_left
    cdef tuple _limits
    cdef dict _layouts, _cuts

    @cython.locals(start=int64_t, back=int64_t, at=int64_t, offset=int64_t, first=int64_t, stop=int64_t, kind=str, table=dict)
    cpdef dict table(self, str name, int64_t pointer)
    cdef bytes _copy(self, int64_t start, int64_t stop)
    cdef list _layout(self, str name, vtable)
    @cython.locals(size=int64_t, first=int64_t, stop=int64_t, count=int64_t)
    cdef tuple _numbers(self, str kind, int64_t pointer)
    @cython.locals(start=int64_t, stop=int64_t)
    cdef (int64_t, int64_t) _vector(self, int64_t pointer, int64_t element_bytes) except *
    @cython.locals(word=int64_t, place=int64_t, byte=cython.uchar)
    cdef int64_t _word(self, int64_t at) except -1
    cdef _scalar(self, str kind, int64_t at)
    cdef int _spend(self, int64_t size_bytes, int64_t tables, int64_t numbers) except -1
