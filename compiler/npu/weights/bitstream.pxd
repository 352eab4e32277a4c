cimport cython
from libc.stdint cimport int16_t, int32_t, int64_t, uint32_t, uint64_t

cdef uint64_t _WORD

@cython.final
cdef class StreamWriter:
    cdef const int16_t[::1] codes, index_of
    cdef uint32_t[::1] words
    cdef int32_t[::1] indices, runs
    cdef uint64_t pending
    cdef int64_t word_count, pending_bits, index_count, run_count
    cdef object alphabet

    @cython.locals(start=int64_t, stop=int64_t, zdiv=int64_t, wdiv=int64_t, is_truncated=bint, restates=bint)
    cpdef write(self, piece)

    @cython.locals(codes="const int16_t[::1]", index_of="const int16_t[::1]", indices=int32_t[::1], position=int64_t)
    cdef int _gather(self, int64_t start, int64_t stop) except -1

    @cython.locals(
        codes="const int16_t[::1]", index_of="const int16_t[::1]", indices=int32_t[::1], runs=int32_t[::1],
        count=int64_t, run=int64_t, first=int64_t, position=int64_t, code=int64_t,
    )
    cdef int _gather_with_runs(self, int64_t start, int64_t stop, bint opens_with_run) except -1

    @cython.locals(
        indices=int32_t[::1], runs=int32_t[::1], index_count=int64_t, run_count=int64_t, index_cells=int64_t,
        run_cells=int64_t, largest_last_cell=int64_t, indices_ended=int64_t, runs_ended=int64_t,
        indices_closed=int64_t, runs_closed=int64_t, index_spent=int64_t, run_spent=int64_t, indices_active=bint,
        runs_active=bint, indices_due=int64_t, runs_due=int64_t, ones=int64_t, twos=int64_t, two_bits=int64_t,
        cell=int64_t, left=int64_t, position=int64_t,
    )
    cdef int _put_rounds(self, int64_t zdiv, int64_t remainder_bits, bint is_raw, bint is_truncated) except -1

    cdef inline int _put(self, uint64_t value, int64_t bits) except -1
