cimport cython
from libc.stdint cimport int16_t, int64_t, uint8_t

from compiler.npu.weights.alphabet cimport Alphabet, AlphabetSearch
from compiler.npu.weights.survey cimport Section

# As C variables the constants cost no look-up in the loops.
cdef int64_t _SLICE_BITS, _TRUNCATED_MODE, _RAW_MODE, _MAX_QUOTIENT, _FILLER_BITS, _NEVER, _ZERO_SLICE_BITS
cdef int16_t _ILLEGAL
cdef int64_t _VALUES_PER_SPARSE_GRANULE

@cython.final
cdef class SliceSearch:
    cdef Section _section
    cdef AlphabetSearch _alphabet_search
    cdef list _alphabets
    cdef int64_t _alphabet_count, _first, _last, _cheapest, _run_length
    cdef int64_t[9] _run_cells
    cdef int64_t[4] _has_runs, _header_bits, _cheapest_in, _opening_bits
    cdef int16_t[16384] _prices
    cdef int16_t[4096] _rice_prices
    cdef int16_t[8] _step_prices, _fresh
    cdef int16_t[128] _paths, _starts
    cdef int64_t[::1] _before

    @cython.locals(run=int64_t, zdiv=int64_t, ends_cell=int64_t, index=int64_t, mode=int64_t, quotient=int64_t)
    cdef void _tabulate(self) noexcept

    cpdef int64_t plan(self, int64_t first, int64_t last) except -1

    @cython.locals(first=int64_t, has_palette=bint, number=int64_t)
    cdef int _add_alphabets(self, bint has_runs) except -1

    @cython.locals(
        raw_limit=int64_t, truncated_bits=int64_t, code=int64_t, index=int64_t, row=int64_t,
        mode=int64_t, quotient=int64_t,
    )
    cdef void _price(self, int64_t number, Alphabet alphabet) noexcept

    @cython.locals(zero_path=int64_t, granule=int64_t, span=int64_t, weights=int64_t, end=int64_t, opening=int64_t)
    cdef void _run(self) noexcept

    @cython.locals(cheapest=int64_t, run_prices=int64_t, number=int64_t, lag=int64_t)
    cdef inline int64_t _advance_all(self, int64_t granule, int64_t span, int64_t weights) noexcept

    @cython.locals(prices=int64_t, run=int64_t, position=int64_t)
    cdef int64_t _run_prices(self, int64_t granule, int64_t span, int64_t weights) noexcept

    @cython.locals(sums=int16_t[8], each=int64_t, row=int64_t, place=int64_t, mode=int64_t)
    cdef inline void _price_granules(self, int64_t first_row, int64_t granule, int64_t span) noexcept

    @cython.locals(mode=int64_t)
    cdef inline void _price_zeros(self, int64_t first_row, int64_t span) noexcept

    @cython.locals(
        has_runs=int64_t, before=int64_t, bits=int64_t, rise=int64_t, best=int64_t, zdiv=int64_t, least=int64_t,
        state=int64_t, start=int64_t,
    )
    cdef inline int64_t _advance(self, int64_t granule, int64_t number, int64_t run_prices, int64_t weights) noexcept

    @cython.locals(least=int16_t, mode=int64_t, staying=int16_t, opening=int16_t, start=int16_t, path=int16_t)
    cdef inline int16_t _step(self, int64_t row, int16_t granule, int16_t rise, int16_t run_price) noexcept

    @cython.locals(
        codes=int16_t[::1], path=int64_t, stop=int64_t, granule=int64_t, number=int64_t, zdiv=int64_t, mode=int64_t,
        alphabet=Alphabet, start=int64_t, first_weight=int64_t, is_truncated=bint, wdiv=int64_t,
    )
    cpdef list slices(self)

@cython.locals(bits=int64_t)
cdef int64_t _truncated_remainder_bits(Alphabet alphabet) noexcept
