cimport cython
from libc.stdint cimport int64_t

from compiler.npu.shram cimport Shram

cdef int _FIXED_OVERHEAD, _BRICK
cdef double _REFILL_SHARE, _TRAFFIC_WEIGHT

@cython.final
cdef class _Cut:
    cdef int64_t side, blocks, last, side_units, last_units, fetched

@cython.final
cdef class _Shape:
    cdef int height, width, depth
    cdef int64_t passes
    cdef double compute, reads0, reads1, writes, refill

@cython.final
cdef class _Traffic:
    cdef int64_t height, width, depth, port, _element_bytes, _stride, _bus_bytes, _burst_bytes
    cdef bint _in_bricks, _is_dense
    cdef double _bandwidth, _burst_cycles

    @cython.locals(per_pixel=double, runs=double)
    cdef double cycles(self, double pixels, int64_t block_width, int64_t block_depth) noexcept

@cython.final
cdef class BlockCosts:
    cdef readonly object traversal
    cdef bint _mixes_channels
    cdef _Traffic _ofm, _ifm, _ifm2
    cdef int64_t _jobs, _latency, _position_cycles, _least_cycles
    cdef double _output_cycles
    cdef list _shapes

    @cython.locals(rows=_Cut, columns=_Cut, layers=_Cut)
    cdef _cost_all(self, Shram shram, list heights, list widths, list depths)

    @cython.locals(shape=_Shape, best=_Shape)
    cpdef best(self, int slice_depth, int port, double weight_cycles, double flash_cycles)

    @cython.locals(shape=_Shape)
    cdef _Shape _cost(self, _Cut rows, _Cut columns, _Cut layers)

    cdef double _row_of_blocks(self, int64_t height, int64_t units, _Cut columns) noexcept
    cdef double _multiplying(self, int64_t positions) noexcept

@cython.locals(size=int64_t, unit=int64_t, limit=int64_t, count=int64_t, stride=int64_t, extent=int64_t, cut=_Cut)
cdef list _plane_cuts(operation, int axis, npu)

cdef int64_t _ceil_div(int64_t value, int64_t divisor) noexcept
cdef int64_t _round_up(int64_t value, int64_t multiple) noexcept
