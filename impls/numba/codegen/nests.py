"""The loop nests that every memory-bound op runs in. skeletons.py fills in their bodies.

A kernel is a serial function over a range of tasks. A task is a block of rows, or one piece of each of them. A row is
one or more runs of evenly spaced elements, and a pass takes `count` of those, from element `step` of run `run` on.
"""

from typing import Any

from dispatch.impls.ir.program import ATTEMPTS
from dispatch.impls.numba.codegen.hooks import lesser, quotient, reader
from dispatch.impls.numba.codegen.linker import body
from dispatch.impls.numba.planning.arrange import SQUARE, TRANSPOSE_ROWS
from dispatch.impls.numba.tables import KernelTable

#: Additions to one float32 lane before it joins the float64 total.
ROW_STEPS = 32
#: Rows of a tile of columns that are read side by side. Prefetchers follow about this many streams.
COLUMN_STEPS = 8

kernel_table = reader(KernelTable)
begin, finish, seek_task, enter_row, enter_run, enter_column, mark_samples = map(
    body, ("begin", "finish", "seek_task", "enter_row", "enter_run", "enter_column", "mark_samples")
)
task, passes, walk, open_stage, reset_totals, try_again, each = map(
    body, ("task", "passes", "walk", "open_stage", "reset_totals", "try_again", "each")
)
hoist, clear, flush, whole, part, element, transpose = map(
    body, ("hoist", "clear", "flush", "whole", "part", "element", "transpose")
)
# These give constants, so the tests of them cost nothing in a kernel.
vector, unroll, has_one_run, sums_in_parts, at_once, side = map(
    body, ("vector", "unroll", "has_one_run", "sums_in_parts", "at_once", "side")
)


def tasks(frame: Any, address: int, pointers: int, workspace: int, first: int, last: int) -> int:
    begin(frame, address, pointers, workspace)
    table = kernel_table(address)
    pieces, blocks, run_length = table.pieces, table.blocks, table.run
    number = first
    while number < last:
        block = quotient(number, pieces)
        outer, piece = quotient(block, blocks), number - block * pieces
        start, row = piece * table.piece, (block - outer * blocks) * table.block
        count, run = lesser(table.piece, table.length - start), quotient(start, run_length)
        step = start - run * run_length
        seek_task(frame, outer, piece, count)
        mark_samples(frame, step, lesser(run_length, step + count))
        task(frame, row, lesser(row + table.block, table.rows), run, step, count, run_length)
        number += 1
    return finish(frame)


def stage(frame: Any, rows: int, run: int, step: int, count: int, run_length: int) -> int:
    """A pass that folds, repeated while its program asks for that."""
    enter_run(frame, run, 0)
    open_stage(frame, rows)
    attempt = 1
    while True:
        reset_totals(frame, rows)
        walk(frame, rows, run, step, count, run_length)
        if attempt == ATTEMPTS or not try_again(frame, rows):
            return 0
        attempt += 1


# With the lanes of a vector along a row.


def row_by_row(frame: Any, first_row: int, end: int, run: int, step: int, count: int, run_length: int) -> int:
    row = first_row
    while row < end:
        enter_row(frame, row, row - first_row)
        transpose(frame, row - first_row, end - row, step, count)
        passes(frame, 1, run, step, count, run_length)
        row += 1
    return 0


def along_row(frame: Any, rows: int, first_run: int, first_step: int, count: int, run_length: int) -> int:
    narrow, one_run, in_parts = vector(frame), has_one_run(frame), sums_in_parts(frame)
    wide = narrow * unroll(frame)
    run, step, done = first_run, first_step, 0
    hoist(frame)
    while True:
        enter_run(frame, run, done - step)
        end = step + count if one_run else lesser(run_length, step + count - done)
        done += end - step
        while True:
            stop = lesser(end, step + wide * ROW_STEPS) if in_parts else end
            clear(frame)
            while step + wide <= stop:
                whole(frame, step)
                step += wide
            while step < stop:
                part(frame, step, stop - step)
                step += narrow
            flush(frame)
            if not in_parts or step >= end:
                break
        if one_run or done == count:
            return 0
        run, step = run + 1, 0


def transpose_strip(frame: Any, row: int, rows: int, first: int, count: int) -> int:
    """At the first of each `TRANSPOSE_ROWS` rows, transpose them all into their tiles."""
    step = first
    while row % TRANSPOSE_ROWS == 0 and step < first + count:
        place = 0
        while place < lesser(rows, TRANSPOSE_ROWS):
            transpose(frame, place, rows - place, step, first + count - step)
            place += side(frame)
        step += side(frame)
    return 0


# With each lane a row of its own. In memory these are columns, side by side.


def each_column(frame: Any, columns: int) -> int:
    """Run a body on each vector of columns, and give whether any run said yes."""
    column, answer = 0, 0
    while column < columns:
        enter_column(frame, column, columns - column)
        answer |= each(frame)
        column += vector(frame)
    return answer


def down_columns(frame: Any, columns: int, first_run: int, first_step: int, count: int, run_length: int) -> int:
    """A few steps at a time across all columns, so that memory is read in order."""
    run, first, done = first_run, first_step, 0
    most = at_once(frame) if run_length <= at_once(frame) else COLUMN_STEPS
    while done < count:
        enter_run(frame, run, done - first)
        end = lesser(run_length, first + count - done)
        done += end - first
        while first < end:
            stop, column = lesser(end, first + most), 0
            while column < columns:
                enter_column(frame, column, columns - column)
                hoist(frame)
                clear(frame)
                step = first
                while step < stop:
                    element(frame, step)
                    step += 1
                flush(frame)
                column += vector(frame)
            first = stop
        run, first = run + 1, 0
    return 0


def transpose_columns(frame: Any, columns: int, count: int, run_length: int) -> int:
    run = 0
    while run * run_length < count:
        enter_run(frame, run, run * run_length)
        column = 0
        while column < columns:
            enter_column(frame, column, columns - column)
            step = 0
            while step < run_length:
                # The last square ends with the run, and overlaps the one before.
                transpose(frame, lesser(step, run_length - side(frame)))
                step += side(frame)
            column += SQUARE
        run += 1
    return 0
