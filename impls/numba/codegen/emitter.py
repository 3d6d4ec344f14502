"""The bodies of the skeletons' loops, written for one program as LLVM vector code.

Values pass from one body to another through the linker's variables.
"""

import operator
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from llvmlite import ir

from dispatch.core.dtypes import F32, F64
from dispatch.core.table import WORD_BYTES, words
from dispatch.impls.ir.expr import Expr, cast, walk
from dispatch.impls.ir.program import COMBINE, Program, Stage, identity, is_fold
from dispatch.impls.numba.codegen import indirect, memory
from dispatch.impls.numba.codegen.hooks import WORD, counting
from dispatch.impls.numba.codegen.linker import Linker
from dispatch.impls.numba.codegen.memory import Access, advanced, read, write
from dispatch.impls.numba.codegen.vectors import BIT, Evaluator, any_lane, element_type, in_step, shuffle, splat
from dispatch.impls.numba.planning.arrange import DENSE, EACH_ELEMENT, EACH_ROW, EACH_RUN, FIXED, Variant
from dispatch.impls.numba.tables import KernelTable, SlotTable

KERNEL, SLOT = KernelTable.offsets(), SlotTable.offsets()


def _table_of(slot: int) -> int:
    return KernelTable.nbytes() + slot * SlotTable.nbytes()


def _kind(fold: Expr) -> str:
    return fold.value if is_fold(fold) else "sum"


class Emitter:
    """What both skeletons share. `stage` is None for the pass that stores."""

    #: The lanes of a vector of elements, and of a value that belongs to a whole row.
    lanes: int
    row_lanes: int
    #: The vectors that one trip of the innermost loop takes.
    unroll = 1

    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant = program, variant
        #: Only the first tap of a window has pointers of its own. The others lie at a distance from those.
        self.leaders = program.leaders
        self.slots = sorted(set(self.leaders))
        self.linker = Linker()
        #: How often each node changes.
        self._changes: dict[Expr, int] = {}
        for node in program.nodes:
            own = variant.changes[node.value] if node.op in ("load", "index", "gather") else EACH_ROW
            own = EACH_ELEMENT if node.op in ("scan", "scatter") else own
            self._changes[node] = max([own, *(self._changes[arg] for arg in node.args if not is_fold(node))])
        self._varying = {node for node, changes in self._changes.items() if changes == EACH_ELEMENT}
        #: The nodes that may differ from lane to lane.
        self._uneven: set[Expr] = set()
        for node in program.nodes:
            if not variant.columns:
                own = node in self._varying or (variant.period > 1 and node.op != "const")
            elif node.op in ("load", "index", "gather"):
                own = variant.modes[node.value] != FIXED
            else:
                own = node.op in ("fold", "param", "sample", "scan")
            if own or (variant.columns and not self._uneven.isdisjoint(node.args)):
                self._uneven.add(node)
        self._stashed = {node for node in program.nodes if node.op == "keep" and variant.stashes}

    def total_dtype(self, fold: Expr) -> np.dtype:
        """Short float32 sums are added up in float64, so that a long one does not drift."""
        return F64 if _kind(fold) == "sum" and fold.dtype == F32 and not self.variant.brief else fold.dtype

    def get(self, builder: ir.IRBuilder, *name: Hashable, kind: ir.Type = WORD) -> ir.Value:
        return builder.load(self.linker.variable(builder, name, kind))

    def put(self, builder: ir.IRBuilder, value: ir.Value, *name: Hashable) -> None:
        builder.store(value, self.linker.variable(builder, name, value.type))

    def field(self, builder: ir.IRBuilder, slot: int, field: int) -> ir.Value:
        """A word of the slot's table, by its offset there."""
        return self.get(builder, "field", self.leaders[slot], field)

    def in_table(self, builder: ir.IRBuilder, offset: int) -> ir.Value:
        return read(builder, builder.add(self.get(builder, "table"), WORD(offset)), WORD)

    def pointer(self, builder: ir.IRBuilder, base: str, slot: int) -> ir.Value:
        address = self.get(builder, base, self.leaders[slot])
        if self.leaders[slot] == slot:
            return address
        return builder.add(address, self.in_table(builder, _table_of(slot) + SLOT.offset))

    def roots(self, stage: Stage | None) -> Sequence[Expr]:
        return self.program.stored if stage is None else stage.terms

    def folds(self, stage: Stage | None) -> Sequence[Expr]:
        """A scan keeps a total and partial sums, as a fold does."""
        return self.program.scans if stage is None else stage.folds

    def begin(self, builder: ir.IRBuilder, table: ir.Value, pointers: ir.Value, workspace: ir.Value) -> None:
        self.put(builder, table, "table")
        self.put(builder, workspace, "workspace")
        starts = {}
        for slot in self.slots:
            fields = {field: self.in_table(builder, _table_of(slot) + field) for field in words(SLOT)}
            if self.program.slots[slot].use != "index":
                buffer = read(builder, advanced(builder, pointers, slot, WORD_BYTES), WORD)
                starts[slot] = fields[SLOT.offset] = builder.add(fields[SLOT.offset], buffer)
            if self.variant.modes[slot] == DENSE:
                size = self.program.itemsizes[slot]
                along = SLOT.row_stride if self.variant.columns else SLOT.stride
                fields[along], fields[SLOT.lane_stride] = WORD(size * self.variant.period), WORD(size)
            for field, value in fields.items():
                self.put(builder, value, "field", slot, field)
        streams = builder.icmp_unsigned("!=", self.in_table(builder, KERNEL.streams), WORD(0))
        result = self.leaders[self.program.stores[-1][0]]
        for slot in starts.keys() - {result}:
            # In place, the lines are in the cache already. And a load whose address ends like that of a recent
            # streaming store waits for it, which was seen to triple the time.
            lead = builder.sub(starts[result], starts[slot])
            clashes = builder.icmp_unsigned("<", builder.and_(builder.sub(lead, WORD(1)), WORD(4095)), WORD(512))
            clashes = builder.or_(clashes, builder.icmp_unsigned("==", lead, WORD(0)))
            if self.variant.modes[slot] == DENSE and self.program.itemsizes[slot] == self.program.itemsizes[result]:
                streams = builder.and_(streams, builder.not_(clashes))
        self.put(builder, streams, "streams")

    def end(self, builder: ir.IRBuilder) -> None:
        with builder.if_then(self.get(builder, "streams", kind=BIT), likely=False):
            builder.fence("seq_cst")

    def _seek(self, builder: ir.IRBuilder, index: ir.Value, reduced: bool, source: str, target: str) -> None:
        """Add the offsets of position `index` among the outer kept or reduced axes."""
        table, width = self.get(builder, "table"), 8 * (1 + len(self.leaders))
        ranks = [self.in_table(builder, offset) for offset in (KERNEL.kept_rank, KERNEL.reduced_rank)]
        axes = builder.add(table, WORD(_table_of(len(self.leaders))))
        axes = advanced(builder, axes, ranks[0], width) if reduced else axes
        for slot in self.slots:
            self.put(builder, self.get(builder, source, slot), target, slot)
        self.put(builder, index, "left")
        with counting(builder, ranks[reduced]) as index:
            axis, left = advanced(builder, axes, index, width), self.get(builder, "left")
            size = read(builder, axis, WORD)
            self.put(builder, left, "position")
            self.put(builder, WORD(0), "left")
            with builder.if_then(builder.icmp_unsigned(">=", left, size)):
                self.put(builder, builder.urem(left, size), "position")
                self.put(builder, builder.udiv(left, size), "left")
            position = self.get(builder, "position")
            for slot in self.slots:
                stride = read(builder, advanced(builder, axis, 1 + slot, 8), WORD)
                self.put(builder, advanced(builder, self.get(builder, target, slot), position, stride), target, slot)

    def seek_task(self, builder: ir.IRBuilder, outer: ir.Value, piece: ir.Value, count: ir.Value) -> None:
        self.put(builder, count, "count")
        for slot in self.slots:
            start, stride = (self.field(builder, slot, field) for field in (SLOT.offset, SLOT.piece_stride))
            self.put(builder, advanced(builder, start, piece, stride), "piece", slot)
        self._seek(builder, outer, False, "piece", "task")

    def seek_row(self, builder: ir.IRBuilder, row: ir.Value) -> None:
        for slot in self.slots:
            stride = self.field(builder, slot, SLOT.row_stride)
            self.put(builder, advanced(builder, self.get(builder, "task", slot), row, stride), "row", slot)

    def seek_run(self, builder: ir.IRBuilder, run: ir.Value, shift: ir.Value) -> None:
        """`shift` takes a step of this run to its place among all the row's elements."""
        self.put(builder, shift, "shift")
        if not self.variant.one_run:
            self._seek(builder, run, True, "row", "run")
            return
        for slot in self.slots:
            self.put(builder, self.get(builder, "row", slot), "run", slot)

    def access(
        self, builder: ir.IRBuilder, slot: int, base: str, step: ir.Value | None, lanes: int, count: ir.Value
    ) -> Access:
        """The slot at element `step` of the "row" or "run", or with None at whatever does not change along it."""
        raise NotImplementedError

    def row_value(self, builder: ir.IRBuilder, node: Expr, dtype: np.dtype) -> ir.Value:
        """The pointer to a fold's total or a parameter."""
        raise NotImplementedError

    def stash(self, builder: ir.IRBuilder, node: Expr, step: ir.Value) -> ir.Value:
        raise NotImplementedError

    def evaluator(
        self,
        builder: ir.IRBuilder,
        base: str,
        lanes: int | None = None,
        step: ir.Value | None = None,
        count: ir.Value | None = None,
        stage: Stage | None = None,
        hoisted: Collection[Expr] = (),
    ) -> Evaluator:
        """For the elements from `step` on, or with None for what does not change along a run."""
        width = lanes or self.row_lanes
        hoisted = self._invariants(stage, EACH_RUN) if step is not None else hoisted

        def leaf(evaluate: Evaluator, node: Expr) -> ir.Value | None:
            kind = ir.VectorType(element_type(node.dtype), self.row_lanes)
            if node in hoisted:
                return splat(builder, self.get(builder, "hoisted", node, kind=kind), width)
            if step is not None and stage is None and node in self._stashed and node in self._varying:
                return read(builder, self.stash(builder, node, step), evaluate.type_of(node.dtype))
            if node.op == "param":
                return builder.load(self.row_value(builder, node, node.dtype), align=1)
            if node.op == "fold":
                return self._total(evaluate, node)
            if node.op == "count":
                return splat(builder, builder.sitofp(self.get(builder, "count"), kind.element), width)
            if node.op == "sample":
                slot, place = node.value
                position = builder.add(self.get(builder, "first step"), WORD(place))
                last = self.get(builder, "last step")
                position = builder.select(builder.icmp_signed("<", position, last), position, last)
                return self.access(builder, slot, "run", position, width, None).load()
            if node.op in ("load", "index", "gather"):
                access = self.access(builder, node.value, base, step, width, count)
                return access.load() if node.op == "load" else self._addressed(evaluate, node, access)
            return None

        return Evaluator(builder, width, leaf)

    def _addressed(self, evaluate: Evaluator, node: Expr, access: Access) -> ir.Value:
        """An index, which is an address itself, or a gather."""
        builder = access.builder
        if node.op == "index":
            kind, lanes = element_type(node.dtype), range(evaluate.lanes)
            start, stride, lane_stride = (
                splat(builder, builder.trunc(value, kind), evaluate.lanes)
                for value in (access.address, access.stride, access.lane_stride)
            )
            groups = memory.constant(kind, [lane // access.period for lane in lanes])
            if access.count is not None and "gather" in self.program.ops:
                # A lane that does not exist has to gather from the same place as the one that it stands on.
                last = splat(builder, builder.trunc(builder.sub(access.count, WORD(1)), kind), evaluate.lanes)
                groups = builder.select(builder.icmp_signed("<", groups, last), groups, last)
            places = memory.constant(kind, [lane % access.period for lane in lanes])
            return builder.add(start, builder.add(builder.mul(groups, stride), builder.mul(places, lane_stride)))
        offset, *valid = node.args
        access, offsets = self._displaced(evaluate, access, offset)
        if self.variant.columns and not self.program.has_rows and offsets is not None and not valid:
            return indirect.gather_near(access, offsets)
        return indirect.gather(access, offsets, evaluate(valid[0]) if valid else None)

    def _displaced(self, evaluate: Evaluator, access: Access, offset: Expr) -> tuple[Access, ir.Value | None]:
        """The access, moved by the addends of `offset` that all lanes share, and the sum of any others."""
        if offset not in self._uneven:
            return indirect.moved(access, evaluate(offset)), None
        if offset.op == "add" and offset in self._varying:
            for shared, other in (offset.args, offset.args[::-1]):
                if shared not in self._uneven:
                    return self._displaced(evaluate, indirect.moved(access, evaluate(shared)), other)
        return access, evaluate(offset)

    def _invariants(self, stage: Stage | None, changes: int) -> list[Expr]:
        """The largest expressions of a pass that change no more often than `changes` says."""

        def stops(node: Expr) -> bool:
            return self._changes[node] <= changes or (stage is None and node in self._stashed)

        return [
            node for node in walk(self.roots(stage), stops) if self._changes[node] <= changes and node.op != "const"
        ]

    def hoist(
        self, builder: ir.IRBuilder, *, stage: Stage | None, changes: int = EACH_RUN, after_row: bool = False
    ) -> None:
        """Compute those ahead of the loop. `after_row` says that it was done for the row already."""
        known = self._invariants(stage, EACH_ROW) if after_row else ()
        evaluate = self.evaluator(builder, "row" if changes == EACH_ROW else "run", hoisted=known)
        for node in self._invariants(stage, changes):
            self.put(builder, evaluate(node), "hoisted", node)

    def mark_samples(self, builder: ir.IRBuilder, first: ir.Value, end: ir.Value) -> None:
        self.put(builder, first, "first step")
        self.put(builder, builder.sub(end, WORD(1)), "last step")

    def _assign(self, builder: ir.IRBuilder, values: dict[Expr, Expr], base: str) -> None:
        evaluate = self.evaluator(builder, base)
        for param, value in [(param, evaluate(value)) for param, value in values.items()]:
            builder.store(value, self.row_value(builder, param, param.dtype), align=1)

    def open_stage(self, builder: ir.IRBuilder, *, stage: Stage) -> None:
        self._assign(builder, stage.first, "run")

    def reset_totals(self, builder: ir.IRBuilder, *, stage: Stage | None) -> None:
        evaluate = self.evaluator(builder, "row")
        for fold in self.folds(stage):
            dtype = self.total_dtype(fold)
            builder.store(evaluate(identity(_kind(fold), dtype)), self.row_value(builder, fold, dtype), align=1)

    def try_again(self, builder: ir.IRBuilder, *, stage: Stage) -> ir.Value:
        """Whether any row needs another pass. The parameters of those that do not stay as they are."""
        assert stage.again is not None
        again = any_lane(builder, self.existing(builder, self.evaluator(builder, "row")(stage.again)))
        with builder.if_then(again, likely=False):
            self._assign(builder, stage.following, "row")
        return again

    def existing(self, builder: ir.IRBuilder, mask: ir.Value) -> ir.Value:
        return mask

    def clear(self, builder: ir.IRBuilder, *, stage: Stage | None) -> None:
        evaluate = self.evaluator(builder, "run", self.lanes)
        for fold in self.folds(stage):
            for part in range(self.unroll):
                self.put(builder, evaluate(identity(_kind(fold), fold.dtype)), "partial", fold, part)
        for scan in self.program.scans:
            self.put(builder, splat(builder, self._total(self.evaluator(builder, "run"), scan), self.lanes), "base")

    def _total(self, evaluate: Evaluator, fold: Expr) -> ir.Value:
        total = evaluate.builder.load(self.row_value(evaluate.builder, fold, self.total_dtype(fold)), align=1)
        return evaluate.of(lambda value: cast(value, fold.dtype), self.total_dtype(fold), total)

    def _scan(self, builder: ir.IRBuilder, evaluators: Sequence[Evaluator], scan: Expr) -> None:
        """Give each evaluator the scan's value. Every lane of the first partial sum has the sum since the flush."""
        lanes, period = self.lanes, self.row_lanes
        for evaluate, sums in zip(evaluators, in_step(evaluators, scan.args[0]), strict=True):
            zeros, reach = ir.Constant(sums.type, None), period
            sums = sums if evaluate.live is None else builder.select(evaluate.live, sums, zeros)
            while reach < lanes:
                earlier = shuffle(builder, zeros, range(lanes - reach, 2 * lanes - reach), sums)
                sums, reach = evaluate.of(operator.add, scan.dtype, sums, earlier), 2 * reach
            partial = self.get(builder, "partial", scan, 0, kind=sums.type)
            last = shuffle(builder, sums, [lanes - period + lane % period for lane in range(lanes)])
            self.put(builder, evaluate.of(operator.add, scan.dtype, partial, last), "partial", scan, 0)
            base = self.get(builder, "base", kind=sums.type)
            evaluate.values[scan] = evaluate.of(lambda a, b, c: a + (b + c), scan.dtype, base, partial, sums)

    def _scatter(self, evaluate: Evaluator, access: Access, node: Expr) -> None:
        value, offset, valid = node.args
        displaced, offsets = self._displaced(evaluate, access, offset)
        if offsets is None and valid in self._uneven:
            displaced, offsets = access, evaluate(offset)
        indirect.scatter(displaced, evaluate(value), offsets, evaluate(valid))

    def elements(
        self, builder: ir.IRBuilder, steps: Sequence[ir.Value], count: ir.Value | None, stage: Stage | None
    ) -> None:
        """The vectors of a pass that start at `steps`. All loads come before the stores, which may be in place."""
        lanes, period = self.lanes, self.variant.period
        evaluators = [self.evaluator(builder, "run", lanes, step, count, stage) for step in steps]
        if count is not None:
            evaluators[0].live = memory.first_lanes(builder, count, lanes // period, period)
        for scan in self.program.scans:
            self._scan(builder, evaluators, scan)
        if "scatter" in self.program.ops:
            ((slot, node),) = self.program.stores
            for step, evaluate in zip(steps, evaluators, strict=True):
                self._scatter(evaluate, self.access(builder, slot, "run", step, lanes, count), node)
            return
        results = [in_step(evaluators, root) for root in self.roots(stage)]
        if stage is None:
            for (slot, _), values in zip(self.program.stores, results, strict=True):
                accesses = [self.access(builder, slot, "run", step, lanes, count) for step in steps]
                streams = self.get(builder, "streams", kind=BIT) if len(results) <= 2 else None
                memory.store_all(accesses, values, streams if self.variant.modes[slot] == DENSE else None)
            return
        for part, (step, evaluate) in enumerate(zip(steps, evaluators, strict=True)):
            for node in self._stashed & self._varying & evaluate.values.keys():
                write(builder, self.stash(builder, node, step), evaluate.values[node])
            for fold, values in zip(stage.folds, results, strict=True):
                value = values[part]
                if count is not None:
                    value = builder.select(evaluate.live, value, evaluate(identity(fold.value, fold.dtype)))
                partial = self.get(builder, "partial", fold, part, kind=value.type)
                self.put(builder, evaluate.of(COMBINE[fold.value], fold.dtype, partial, value), "partial", fold, part)

    def flush(self, builder: ir.IRBuilder, *, stage: Stage | None) -> None:
        """Add the partial values to the totals."""
        for fold in self.folds(stage):

            def combined(a: ir.Value, b: ir.Value, dtype: np.dtype = fold.dtype, kind: str = _kind(fold)) -> ir.Value:
                return self.evaluator(builder, "run", a.type.count).of(COMBINE[kind], dtype, a, b)

            kind = ir.VectorType(element_type(fold.dtype), self.lanes)
            parts = [self.get(builder, "partial", fold, part, kind=kind) for part in range(self.unroll)]
            if stage is None:
                parts = [shuffle(builder, parts[0], range(self.row_lanes))]
            while len(parts) > 1:
                parts = [combined(a, b) for a, b in zip(parts[::2], parts[1::2], strict=True)]
            value, dtype = parts[0], self.total_dtype(fold)
            while (size := value.type.count) > self.row_lanes:
                value = combined(
                    shuffle(builder, value, range(size // 2)), shuffle(builder, value, range(size // 2, size))
                )
            value = self.evaluator(builder, "run").of(lambda x, dtype=dtype: cast(x, dtype), fold.dtype, value)
            total = self.row_value(builder, fold, dtype)
            builder.store(combined(builder.load(total, align=1), value, dtype), total, align=1)

    def store_row(self, builder: ir.IRBuilder) -> None:
        evaluate = self.evaluator(builder, "row")
        for slot, value in [(slot, evaluate(value)) for slot, value in self.program.stores]:
            self.access(builder, slot, "row", None, self.row_lanes, None).store(value)
