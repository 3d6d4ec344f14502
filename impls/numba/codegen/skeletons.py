"""The two skeletons: which loop nests a program's kernel has, and which of the emitter's methods are their bodies."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from llvmlite import ir

from dispatch.impls.ir.program import Program, Stage
from dispatch.impls.numba.codegen import nests
from dispatch.impls.numba.codegen.columns import ColumnEmitter
from dispatch.impls.numba.codegen.emitter import Emitter
from dispatch.impls.numba.codegen.hooks import WORD, Emit
from dispatch.impls.numba.codegen.rows import RowEmitter
from dispatch.impls.numba.codegen.selecting import Inserting, Sorting
from dispatch.impls.numba.planning.arrange import EACH_ROW, MAX_TRANSPOSED, SQUARE, TRANSPOSED, Variant


def _constant(value: int) -> Emit:
    return lambda builder, *unused: WORD(int(value))


def _ignoring_arguments(emit: Emit) -> Emit:
    return lambda builder, *unused: emit(builder)


def _in_turn(emits: Sequence[Emit]) -> Emit:
    def emit_all(builder: ir.IRBuilder, *args: ir.Value) -> None:
        for emit in emits:
            emit(builder, *args)

    return emit_all


def _passes(emitter: Emitter, walk: Callable[[Stage | None], Emit], for_each_row: Callable[[Emit], Emit]) -> Emit:
    """The program's stages, and then its stores."""
    program = emitter.program
    stages = [
        emitter.linker.nest(
            nests.stage,
            enter_run=emitter.seek_run,
            open_stage=for_each_row(partial(emitter.open_stage, stage=stage)),
            reset_totals=for_each_row(partial(emitter.reset_totals, stage=stage)),
            walk=walk(stage),
            try_again=_constant(0) if stage.again is None else for_each_row(partial(emitter.try_again, stage=stage)),
        )
        for stage in program.stages
    ]
    if program.scans:
        reset = for_each_row(partial(emitter.reset_totals, stage=None))
        stages.append(lambda builder, rows, *unused: reset(builder, rows))
    if program.stores_elements:
        return _in_turn([*stages, walk(None)])
    store = for_each_row(emitter.store_row)
    return _in_turn([*stages, lambda builder, rows, *unused: store(builder, rows)])


def _row_task(emitter: RowEmitter) -> Emit:
    nest, variant = emitter.linker.nest, emitter.variant

    def walk(stage: Stage | None) -> Emit:
        sums = any(fold.value == "sum" for fold in stage.folds) if stage else bool(emitter.program.scans)
        return nest(
            nests.along_row,
            vector=_constant(emitter.lanes // emitter.row_lanes),
            unroll=_constant(emitter.unroll),
            has_one_run=_constant(variant.one_run),
            sums_in_parts=_constant(sums and not variant.brief),
            hoist=partial(emitter.hoist, stage=stage, changes=EACH_ROW),
            enter_run=partial(emitter.enter_run, stage=stage),
            clear=partial(emitter.clear, stage=stage),
            whole=partial(emitter.whole, stage=stage),
            part=partial(emitter.part, stage=stage),
            flush=partial(emitter.flush, stage=stage),
        )

    transpose = _constant(0)
    if TRANSPOSED in variant.modes:
        transpose = nest(nests.transpose_strip, transpose=emitter.transpose, side=_constant(min(variant.lanes, SQUARE)))
    passes = _passes(emitter, walk, _ignoring_arguments)
    return nest(nests.row_by_row, enter_row=emitter.enter_row, transpose=transpose, passes=passes)


def _column_task(emitter: ColumnEmitter) -> Emit:
    nest, vector = emitter.linker.nest, _constant(emitter.row_lanes)

    def walk(stage: Stage | None) -> Emit:
        return nest(
            nests.down_columns,
            vector=vector,
            # Steps that are only a few more are taken in one visit, and so are those of a tile, which lie in the cache.
            at_once=_constant(MAX_TRANSPOSED if emitter.transposed else 2 * nests.COLUMN_STEPS),
            enter_run=emitter.seek_run,
            enter_column=emitter.enter_column,
            hoist=partial(emitter.hoist, stage=stage),
            clear=partial(emitter.clear, stage=stage),
            element=partial(emitter.element, stage=stage),
            flush=partial(emitter.flush, stage=stage),
        )

    def for_each_row(emit: Emit) -> Emit:
        return nest(nests.each_column, vector=vector, enter_column=emitter.enter_column, each=emit)

    def transposing(use: str) -> Emit:
        if not any(emitter.program.slots[slot].use == use for slot in emitter.transposed):
            return _constant(0)
        return nest(
            nests.transpose_columns,
            side=_constant(emitter.variant.short_run or SQUARE),
            enter_run=emitter.seek_run,
            enter_column=emitter.enter_column,
            transpose=partial(emitter.transpose, use=use),
        )

    into_tiles, passes, out_of_tiles = transposing("load"), _passes(emitter, walk, for_each_row), transposing("store")

    def task(builder: ir.IRBuilder, first_row: ir.Value, end: ir.Value, *row: ir.Value) -> None:
        columns, (_, _, count, run_length) = builder.sub(end, first_row), row
        emitter.seek_row(builder, first_row)
        into_tiles(builder, columns, count, run_length)
        passes(builder, columns, *row)
        out_of_tiles(builder, columns, count, run_length)

    return task


def _row_emitter(program: Program, variant: Variant) -> RowEmitter:
    if not program.selects:
        return RowEmitter(program, variant)
    return (Inserting if variant.places else Sorting)(program, variant)


def kernel(program: Program, variant: Variant) -> Any:
    """The kernel's LLVM module."""
    emitter: Emitter
    if variant.columns:
        task = _column_task(emitter := ColumnEmitter(program, variant))
    else:
        task = _row_task(emitter := _row_emitter(program, variant))
    return emitter.linker.module(
        nests.tasks,
        begin=emitter.begin,
        seek_task=emitter.seek_task,
        mark_samples=emitter.mark_samples,
        task=task,
        finish=emitter.end,
    )
