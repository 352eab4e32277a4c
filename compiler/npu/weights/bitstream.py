# cython: wraparound=False, initializedcheck=False
"""Writes slices of weight codes as the bits that the NPU decodes. It makes no choices.

A slice is a header and then rounds. In each round two lanes, one of indices and one of zero runs, give a fixed number
of cells of unary quotient; the remainders of whatever they finished follow a round later.
"""

from typing import NamedTuple

import numpy as np

from compiler.npu.weights.alphabet import ZEROS, Alphabet

MAX_SLICE_WEIGHTS = 32767
SLICE_HEADER_BITS = 23
END_MARK_BITS = 3
NO_RUNS = 6  # a value of `zdiv`
RAW = 7  # a value of `wdiv`
_WORD = 0xFFFFFFFF  # Cython would make a Python int of so large a literal


class Slice(NamedTuple):
    start: int
    stop: int
    alphabet: Alphabet
    zdiv: int  # remainder bits of a run, or NO_RUNS
    wdiv: int  # remainder bits of an index, or RAW
    is_truncated: bool


class StreamWriter:
    def __init__(self, codes: memoryview) -> None:
        self.codes = codes  # int16
        # Raw coding takes 9 bits a weight, so a word each is ample; pages that are never written cost nothing.
        self.words = np.empty(len(codes) + 32, np.uint32).data
        self.word_count = 0
        self.pending = 0
        self.pending_bits = 0
        self.alphabet: Alphabet | None = None
        # One slice's worth, and a last entry for the lanes to look ahead at.
        self.indices = np.zeros(min(len(codes), MAX_SLICE_WEIGHTS) + 2, np.int32).data
        self.runs = np.zeros(len(self.indices), np.int32).data
        self.index_count = 0
        self.run_count = 0

    def write(self, piece: Slice) -> None:
        start, stop, alphabet, zdiv, wdiv, is_truncated = piece
        # Only a slice that restates its alphabet can open with a run.
        restates = alphabet is not self.alphabet or (alphabet.has_runs and self.codes[start] == 0)
        if restates:
            self.alphabet = alphabet
            self.index_of = alphabet.indices
        if alphabet is ZEROS:
            self.indices[0], self.index_count = 0, 1
            self.runs[0], self.runs[1], self.run_count = 0, stop - start - 1, 2
        elif alphabet.has_runs:
            self._gather_with_runs(start, stop, restates)
        else:
            self._gather(start, stop)

        self._put(zdiv, 3)
        self._put(self.index_count - 1, 15)
        self._put(wdiv, 3)
        self._put(is_truncated, 1)
        self._put(restates, 1)
        if restates:
            self._put(alphabet.direct_offset, 5)
            self._put(max(len(alphabet.palette) - 1, 0), 5)
            self._put(alphabet.entry_bits - 2, 3)
            for entry in alphabet.palette:
                self._put(entry, alphabet.entry_bits)
        self._put_rounds(zdiv, alphabet.raw_bits if wdiv == RAW else wdiv, wdiv == RAW, is_truncated)

    def finish(self) -> bytes:
        """Adds the end mark, and ones up to a multiple of 16 bytes."""
        self._put(7, END_MARK_BITS)
        while self.pending_bits or self.word_count % 4:
            self._put(0xFFFFFFFF >> self.pending_bits, 32 - self.pending_bits)
        return np.asarray(self.words)[: self.word_count].astype("<u4", copy=False).tobytes()

    def _gather(self, start: int, stop: int) -> None:
        codes, index_of, indices = self.codes, self.index_of, self.indices
        for position in range(start, stop):
            indices[position - start] = index_of[codes[position]]
        self.index_count, self.run_count = stop - start, 0

    def _gather_with_runs(self, start: int, stop: int, opens_with_run: bool) -> None:
        codes, index_of, indices, runs = self.codes, self.index_of, self.indices, self.runs
        count = run = 0
        if not opens_with_run:
            indices[0], count = index_of[codes[start]], 1
        first = count
        # Stores are unconditional, as zeros come too irregularly for a branch.
        for position in range(start + first, stop):
            code = codes[position]
            indices[count], runs[count - first] = index_of[code], run
            count += code != 0
            run = (run + 1) * (code == 0)
        runs[count - first] = run
        self.index_count, self.run_count = count, count - first + 1

    def _put_rounds(self, zdiv: int, remainder_bits: int, is_raw: bool, is_truncated: bool) -> None:
        indices, runs, index_count, run_count = self.indices, self.runs, self.index_count, self.run_count
        index_cells = 8 if is_raw and remainder_bits > 5 else 12
        run_cells = 8 if zdiv == 3 else 12
        largest_last_cell = 2 if is_truncated else 1
        indices_ended = runs_ended = indices_closed = runs_closed = 0  # closed: the remainder is written too
        index_spent = run_spent = 0  # of the quotients in hand
        while True:
            indices_active = indices_ended < index_count and (run_count == 0 or indices_ended - runs_ended < 8)
            runs_active = runs_ended < run_count and indices_ended >= runs_ended
            indices_due, runs_due = indices_ended, runs_ended

            twos = two_bits = 0
            if indices_active and is_raw:
                indices_ended = min(indices_ended + index_cells, index_count)
            elif indices_active:
                ones = 0
                for cell in range(index_cells):
                    if indices_ended == index_count:
                        break
                    left = (indices[indices_ended] >> remainder_bits) - index_spent
                    ones |= (left > 0) << cell
                    twos |= (left > 1) << two_bits
                    two_bits += left > 0
                    indices_ended += left <= largest_last_cell
                    index_spent = (index_spent + 2) * (left > largest_last_cell)
                self._put(ones, index_cells)
            if runs_active:
                ones = 0
                for cell in range(run_cells):
                    if runs_ended == run_count:
                        break
                    left = (runs[runs_ended] >> zdiv) - run_spent
                    ones |= (left > 0) << cell
                    runs_ended += left == 0
                    run_spent = (run_spent + 1) * (left > 0)
                self._put(ones, run_cells)
            self._put(twos, two_bits)

            for position in range(indices_closed, indices_due):
                self._put(indices[position] & ((1 << remainder_bits) - 1), remainder_bits)
            for position in range(runs_closed, runs_due):
                self._put(runs[position] & ((1 << zdiv) - 1), zdiv)
            indices_closed, runs_closed = indices_due, runs_due
            if not indices_active and not runs_active:
                break

    def _put(self, value: int, bits: int) -> None:
        """Appends up to 32 bits, least significant first."""
        self.pending |= value << self.pending_bits
        self.pending_bits += bits
        if self.pending_bits >= 32:
            self.words[self.word_count] = self.pending & _WORD
            self.word_count += 1
            self.pending >>= 32
            self.pending_bits -= 32
