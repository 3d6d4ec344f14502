"""The two loop nests that every memory-bound op runs in. Each is a serial function over a range of tasks.

A task is a block of rows, or one piece of each of them. A row is one or more runs of evenly spaced elements.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir

from dispatch.impls.numba.arrange import (
    BLOCK,
    BLOCKS,
    EACH_ROW,
    LENGTH,
    MAX_TURNED,
    PIECE,
    PIECES,
    ROWS,
    RUN,
    SQUARE,
    TURN_ROWS,
    TURNED,
    Variant,
)
from dispatch.impls.numba.columns import ColumnEmitter
from dispatch.impls.numba.compiler import WORD, hook, inline
from dispatch.impls.numba.emitter import Emitter
from dispatch.impls.numba.memory import advanced, read
from dispatch.impls.numba.rows import RowEmitter
from dispatch.impls.program import ATTEMPTS, Program, Stage

#: Additions to one float32 lane before it joins the float64 total.
ROW_STEPS = 32
#: Rows of a tile of columns that are read side by side. Prefetchers follow about this many streams.
COLUMN_STEPS = 8

entry = hook(lambda builder, table, index: read(builder, advanced(builder, table, index, 8), WORD))
quotient = hook(lambda builder, a, b: builder.udiv(a, b))
lesser = hook(lambda builder, a, b: builder.select(builder.icmp_signed("<", a, b), a, b))
run_kernel = hook(
    lambda builder, kernel, a, b, c, d, e: builder.call(
        builder.inttoptr(kernel, ir.FunctionType(WORD, [WORD] * 5).as_pointer()), [a, b, c, d, e]
    )
)
nothing = hook(lambda builder, a, b, c, d: None)


def _along_rows(emitter: RowEmitter, stage: Stage | None) -> Any:
    """One pass over `count` elements of the current row, from element `step` of run `run` on."""
    enter_run, whole, part = (
        hook(partial(emit, stage=stage)) for emit in (emitter.enter_run, emitter.whole, emitter.part)
    )
    clear, flush = (hook(partial(emit, stage=stage)) for emit in (emitter.clear, emitter.flush))
    settle_row, narrow = (
        hook(partial(emitter.settle, stage=stage, changes=EACH_ROW)),
        emitter.lanes // emitter.row_lanes,
    )
    wide = narrow * emitter.unroll
    # As constants, these two let the compiler drop the outer loops, which matters to short rows.
    one_run = emitter.variant.one_run
    in_parts = bool(stage and any(fold.value == "sum" for fold in stage.folds)) and not emitter.variant.brief

    def walk(first_run: int, first_step: int, count: int, run_length: int) -> None:
        run, step, done = first_run, first_step, 0
        settle_row()
        while True:
            enter_run(run, done - step)
            end = step + count if one_run else lesser(run_length, step + count - done)
            done += end - step
            while True:
                stop = lesser(end, step + wide * ROW_STEPS) if in_parts else end
                clear()
                while step + wide <= stop:
                    whole(step)
                    step += wide
                while step < stop:
                    part(step, stop - step)
                    step += narrow
                flush()
                if not in_parts or step >= end:
                    break
            if one_run or done == count:
                break
            run, step = run + 1, 0

    return inline(walk)


def _row_stage(emitter: RowEmitter, stage: Stage) -> Any:
    emits = (emitter.open_stage, emitter.reset_totals, emitter.try_again)
    open_stage, reset_totals, try_again = (hook(partial(emit, stage=stage)) for emit in emits)
    walk, seek_run = _along_rows(emitter, stage), hook(emitter.seek_run)

    def fold(run: int, step: int, count: int, run_length: int) -> None:
        seek_run(run)
        open_stage()
        attempt = 1
        while True:
            reset_totals()
            walk(run, step, count, run_length)
            if attempt == ATTEMPTS or not try_again():
                break
            attempt += 1

    return inline(fold)


def _turner(emitter: RowEmitter) -> Any:
    turn, lanes = hook(emitter.turn), min(emitter.variant.lanes, SQUARE)

    def turn_strip(row: int, rows: int, first: int, count: int) -> None:
        step = first
        while row % TURN_ROWS == 0 and step < first + count:
            place = 0
            while place < lesser(rows, TURN_ROWS):
                turn(place, rows - place, step, first + count - step)
                place += lanes
            step += lanes

    return inline(turn_strip) if TURNED in emitter.variant.modes else nothing


def _rows(emitter: RowEmitter) -> Any:
    first_stage, second_stage, *_ = *(_row_stage(emitter, stage) for stage in emitter.program.stages), nothing, nothing
    store_row = hook(lambda builder, a, b, c, d: emitter.store_row(builder))
    store = _along_rows(emitter, None) if emitter.program.sweeps else store_row
    enter_row, turn_strip = hook(emitter.enter_row), _turner(emitter)

    def task(first_row: int, end: int, run: int, step: int, count: int, run_length: int) -> None:
        row = first_row
        while row < end:
            enter_row(row, row - first_row)
            turn_strip(row - first_row, end - row, step, count)
            first_stage(run, step, count, run_length)
            second_stage(run, step, count, run_length)
            store(run, step, count, run_length)
            row += 1

    return inline(task)


def _each_column(emitter: ColumnEmitter, emit: Callable[..., Any]) -> Any:
    """Run a hook on each vector of a tile, and give whether any run said yes."""
    enter_column, body, lanes = hook(emitter.enter_column), hook(emit), emitter.row_lanes

    def each(columns: int) -> int:
        column, answer = 0, 0
        while column < columns:
            enter_column(column, columns - column)
            answer |= body()
            column += lanes
        return answer

    return inline(each)


def _down_columns(emitter: ColumnEmitter, stage: Stage | None) -> Any:
    """One pass over a tile of columns: a few rows at a time across all of it, so that memory is read in order."""
    enter_run, enter_column, lanes = hook(emitter.enter_run), hook(emitter.enter_column), emitter.row_lanes
    settle, element = (hook(partial(emit, stage=stage)) for emit in (emitter.settle, emitter.element))
    clear, flush = (hook(partial(emit, stage=stage)) for emit in (emitter.clear, emitter.flush))

    # Rows that are only a few more are taken in one visit, and so are those of a tile, which lie in the cache.
    at_once = MAX_TURNED if emitter.turned else 2 * COLUMN_STEPS

    def walk(columns: int, first_run: int, first_step: int, count: int, run_length: int) -> None:
        run, first, done = first_run, first_step, 0
        most = at_once if run_length <= at_once else COLUMN_STEPS
        while done < count:
            enter_run(run, done - first)
            end = lesser(run_length, first + count - done)
            done += end - first
            while first < end:
                stop, column = lesser(end, first + most), 0
                while column < columns:
                    enter_column(column, columns - column)
                    settle()
                    clear()
                    step = first
                    while step < stop:
                        element(step)
                        step += 1
                    flush()
                    column += lanes
                first = stop
            run, first = run + 1, 0

    return inline(walk)


def _column_stage(emitter: ColumnEmitter, stage: Stage) -> Any:
    emits = (emitter.open_stage, emitter.reset_totals, emitter.try_again)
    open_stage, reset_totals, try_again = (_each_column(emitter, partial(emit, stage=stage)) for emit in emits)
    walk, enter_run = _down_columns(emitter, stage), hook(emitter.enter_run)

    def fold(columns: int, run: int, step: int, count: int, run_length: int) -> None:
        enter_run(run, 0)
        open_stage(columns)
        attempt = 1
        while True:
            reset_totals(columns)
            walk(columns, run, step, count, run_length)
            if attempt == ATTEMPTS or not try_again(columns):
                break
            attempt += 1

    return inline(fold)


def _column_turner(emitter: ColumnEmitter, use: str) -> Any:
    if not any(emitter.program.slots[slot].use == use for slot in emitter.turned):
        return hook(lambda builder, a, b, c: None)
    enter_run, enter_column, turn = (
        hook(emitter.enter_run),
        hook(emitter.enter_column),
        hook(partial(emitter.turn, use=use)),
    )
    side = emitter.variant.short_run or SQUARE

    def turn_tile(columns: int, count: int, run_length: int) -> None:
        run = 0
        while run * run_length < count:
            enter_run(run, run * run_length)
            column = 0
            while column < columns:
                enter_column(column, columns - column)
                step = 0
                while step < run_length:
                    # The last square ends with the run, and overlaps the one before.
                    turn(lesser(step, run_length - side))
                    step += side
                column += SQUARE
            run += 1

    return inline(turn_tile)


def _columns(emitter: ColumnEmitter) -> Any:
    skip, store_rows = hook(lambda builder, a, b, c, d, e: None), _each_column(emitter, emitter.store_row)
    first_stage, second_stage, *_ = *(_column_stage(emitter, stage) for stage in emitter.program.stages), skip
    store = _down_columns(emitter, None) if emitter.program.sweeps else inline(lambda n, a, b, c, d: store_rows(n))
    seek_row, turn_in, turn_out = (
        hook(emitter.seek_row),
        _column_turner(emitter, "load"),
        _column_turner(emitter, "store"),
    )

    def task(first_row: int, end: int, run: int, step: int, count: int, run_length: int) -> None:
        seek_row(first_row)
        turn_in(end - first_row, count, run_length)
        first_stage(end - first_row, run, step, count, run_length)
        second_stage(end - first_row, run, step, count, run_length)
        store(end - first_row, run, step, count, run_length)
        turn_out(end - first_row, count, run_length)

    return inline(task)


def kernel(program: Program, variant: Variant) -> Callable[..., int]:
    if len(program.stages) > 2:
        raise ValueError(f"the program has {len(program.stages)} stages, and the CPU's loop nests have room for 2")
    emitter: Emitter
    if variant.columns:
        run_task = _columns(emitter := ColumnEmitter(program, variant))
    else:
        run_task = _rows(emitter := RowEmitter(program, variant))
    begin, end, seek_task, mark = map(hook, (emitter.begin, emitter.end, emitter.seek_task, emitter.mark_samples))

    def run_tasks(table: int, pointers: int, workspace: int, first: int, last: int) -> int:
        begin(table, pointers, workspace)
        pieces, blocks, run_length = entry(table, PIECES), entry(table, BLOCKS), entry(table, RUN)
        task = first
        while task < last:
            tile = quotient(task, pieces)
            outer, piece = quotient(tile, blocks), task - tile * pieces
            start, row = piece * entry(table, PIECE), (tile - outer * blocks) * entry(table, BLOCK)
            count, run = lesser(entry(table, PIECE), entry(table, LENGTH) - start), quotient(start, run_length)
            step = start - run * run_length
            seek_task(outer, piece, count)
            mark(step, lesser(run_length, step + count))
            run_task(row, lesser(row + entry(table, BLOCK), entry(table, ROWS)), run, step, count, run_length)
            task += 1
        return end()

    return run_tasks
