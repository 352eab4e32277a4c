cimport cython
from libc.stdint cimport int64_t

from compiler.memory.skyline cimport Skyline

cdef double _PORT_WEIGHT, _CLOSE_CALL, _NO_ROOM, _CYCLES_PER_BYTE
cdef int64_t _KERNEL_BYTES, _SLICE_BYTES, _DMA_BYTES, _IN_USE

@cython.final
cdef class _Work:
    cdef int64_t position, tallest, depth, resident_at
    cdef object options, table, free_after
    cdef readonly object chosen

@cython.final
cdef class _Stage:
    cdef readonly dict works
    cdef object stripes
    cdef readonly list would_stay, born, dying, overlays

@cython.final
cdef class Timeline:
    cdef object _options, _tables
    cdef list _stages, _runs, _stagings
    cdef bint _spoils_tables, _is_real
    cdef double _bandwidth, _latency, _port_free_at
    cdef int64_t _steps, _staging_top, _first_step, _port_before
    cdef double[::1] _ends
    cdef Skyline _skyline, _trial_skyline

    @cython.locals(stage=_Stage)
    cdef _play(self, int64_t budget, bint is_real)

    cdef double _now(self) except -1
    cdef _end_step(self, double end)
    cdef _hold(self, list places, int64_t until)

    @cython.locals(work=_Work)
    cdef _run_stage(self, index, _Stage stage)

    cdef _run(self, stage, _Work work, int64_t start, int64_t rows)

    @cython.locals(cycles=double)
    cdef _run_resident(self, _Work work, option, double share, double ready)

    @cython.locals(score=double)
    cdef _choose(self, _Work work, double share, double ready)

    cdef double _try(self, int64_t depth, option, double share, double ready) except -1

    @cython.locals(cycles=double, slice_depth=int64_t, staged=bint, passes=int64_t, size=int64_t)
    cdef double _run_slices(self, int64_t depth, option, double share, double ready, bint is_chosen) except -1

    cdef _note_staging(self, int64_t address, int64_t size_bytes, load)
    cdef int64_t _settled(self) except -2
    cdef _transfer(self, int64_t size_bytes, int64_t free_after, bint describe)

@cython.locals(stage=_Stage)
cdef list _prepare(graph, options, prices, arena, region)
