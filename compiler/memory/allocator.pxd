cimport cython
from libc.stdint cimport int64_t

@cython.final
cdef class _Item:
    cdef readonly int64_t index, size_bytes, address
    cdef list neighbours

@cython.final
cdef class _Neighbour:
    cdef readonly _Item item
    cdef int64_t low, high

@cython.locals(neighbour=_Neighbour)
cdef _keep_apart(_Item item, _Item other, int64_t low, int64_t high)

@cython.final
cdef class _Packer:
    cdef list _items
    cdef int64_t[::1] _lows, _highs
    cdef readonly int64_t work_of_a_pass

    @cython.locals(item=_Item, other=_Item, low=int64_t, high=int64_t)
    cdef _find_neighbours(self, buffers, overlays)

    @cython.locals(item=_Item, start=int64_t)
    cpdef list first_fit(self, list order)

    @cython.locals(item=_Item, each=_Neighbour, untried=list, blamed=list)
    cpdef list pack_under(self, int64_t ceiling, list order, int64_t tries)

    @cython.locals(moved=_Item)
    cpdef list climb(self, list addresses, int64_t goal, int64_t tries)

    @cython.locals(item=_Item, address=int64_t)
    cdef int64_t _end(self, list addresses, int64_t index) except -1

    cdef tuple _score(self, list addresses, int64_t goal)
    cdef list _gap_ends(self, _Item item, int64_t highest)

    @cython.locals(each=_Neighbour)
    cdef int64_t _find_taken(self, _Item item) except -1
