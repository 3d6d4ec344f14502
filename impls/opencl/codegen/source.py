"""A kernel's source: a skeleton from a .cl file, with one program's tensors and formulas filled in."""

from collections.abc import Iterable, Sequence
from functools import cache, partial
from importlib.resources import files
from string import Template

import numpy as np

from dispatch.core.dtypes import BOOL, F64
from dispatch.impls.ir.expr import Expr, cast, const, walk
from dispatch.impls.ir.program import ATTEMPTS, COMBINE, NO_POSITION, Program, Stage, identity, is_fold
from dispatch.impls.lowering import attention
from dispatch.impls.lowering.products import TERMS_PER_ACCUMULATOR
from dispatch.impls.opencl.codegen.expressions import Block, c_type, literal
from dispatch.impls.opencl.planning.arrange import (
    COUNTING_TEAM,
    DENSE,
    FIXED,
    NUMBER,
    TRANSPOSED,
    Factor,
    Flash,
    Tile,
    Variant,
)
from dispatch.impls.opencl.planning.attention import FlashProgram
from dispatch.impls.opencl.planning.sizes import declarations

FAULT_PARAMETERS = ["global int *faults", "const uint own_fault"]
_WORDS = {1: "uchar", 2: "ushort", 4: "uint", 8: "uint2", 16: "uint4"}


@cache
def _template(name: str) -> str:
    return files("dispatch.impls.opencl").joinpath("kernels", f"{name}.cl").read_text()


def fill(name: str, **parts: object) -> str:
    texts = {key: "\n".join(part) if isinstance(part, list) else part for key, part in parts.items()}
    return Template(_template(name)).substitute(texts)


def _words(itemsize: int, count: int) -> str:
    nbytes = itemsize * count
    return f"{_WORDS[min(nbytes, 16)]}, {max(nbytes // 16, 1)}"


class Writer:
    def __init__(self, program: Program, variant: Variant) -> None:
        self.program, self.variant = program, variant
        self.numbers = {node: place for place, node in enumerate(program.nodes)}
        self.memory = [n for n, slot in enumerate(program.slots) if slot.use != "index" and variant.modes[n] != NUMBER]
        self.kept = [node for node in program.nodes if node.op == "keep" and variant.held]
        #: The slots that stay in registers from an earlier pass.
        self.held: set[int] = set()
        #: The gathers that a map has loaded by now. It does so before any store, so that they are in flight together.
        self.gathered: list[Expr] = []

    def header(self, **more: int) -> str:
        variant = self.variant
        macros = {
            "GROUP": variant.group,
            "GROUP_BITS": variant.group.bit_length() - 1,
            "LANES": variant.lanes,
            "DEPTH": variant.depth,
            "SLOTS": len(self.program.slots),
            "KEPT": variant.kept,
            "REDUCED": variant.reduced,
            "COLUMNS": variant.columns,
            "HELD": variant.held,
            "STORES_ELEMENTS": self.program.stores_elements,
            "ATTEMPTS": ATTEMPTS,
            **({"FP64": 1} if F64 in (*self.program.dtypes, *(slot.dtype for slot in self.program.slots)) else {}),
            **more,
        }
        defines = "".join(f"#define {name} {int(value)}\n" for name, value in macros.items())
        return defines + declarations() + _template("common")

    def frame(self) -> dict[str, object]:
        """What every skeleton has: the kernel's parameters, its first lines, and the members of an Item."""
        # A null pointer stands for the buffer of the first store: see `DeviceLaunch`.
        slots, lanes, base = self.program.slots, self.variant.lanes, self.program.stores[0][0]
        pointers = [
            f"global {'' if slots[n].use == 'store' else 'const '}{c_type(slots[n].dtype)} *p{n}" for n in self.memory
        ]
        shape = "constant Shape *sizes" if self.variant.large else "const Shape shape"
        fault = FAULT_PARAMETERS * ("checked" in self.program.ops)
        members = [
            f"VECTOR({c_type(slots[n].dtype)}, LANES, {_words(slots[n].dtype.itemsize, lanes)}) x{n};"
            for n in self.memory
        ]
        members += [
            f"VECTOR({c_type(node.dtype)}, LANES, {_words(node.dtype.itemsize, lanes)}) g{self.numbers[node]};"
            for node in self.gathered
        ]
        return {
            "parameters": ", ".join([shape, "const Call call", *pointers, *fault]),
            "prologue": ["#define shape (*sizes)"] * self.variant.large
            + [f"if (!p{n}) p{n} = (global {c_type(slots[n].dtype)} *)p{base};" for n in self.memory if n != base]
            + [f"p{n} += call.word[{n}];" for n in self.memory],
            "members": members + [f"{c_type(node.dtype)} kept{self.numbers[node]}[LANES];" for node in self.kept],
        }

    def _leaf(self, item: str, storing: bool, block: Block, node: Expr) -> str | None:
        if node.op in ("fold", "param"):
            return f"row{self.numbers[node]}[ROW]"
        if node.op == "count":
            return "count"
        if node.op == "product":
            return node.value or "sum[i][j * LANES + lane]"
        if storing and node in self.kept:
            return f"{item}.kept{self.numbers[node]}[lane]"
        if node.op == "scan":
            return "scanned"
        if node.op not in ("load", "sample", "index", "gather"):
            return None
        n = node.value[0] if node.op == "sample" else node.value
        is_number = self.variant.modes[n] == NUMBER
        if node.op == "index":
            return f"call.word[{n}]" if is_number else f"call.word[{n}] + ({self._offset(n)})"
        if is_number:
            text = f"as_{c_type(node.dtype)}(({_WORDS[node.dtype.itemsize].replace('uint2', 'ulong')})call.word[{n}])"
        elif node in self.gathered:
            text = f"{item}.g{self.numbers[node]}.lane[lane]"
        elif node.op == "gather":
            text = self._gather(block, node)
        else:
            text = f"{f'sample[{node.value[1]}]' if node.op == 'sample' else item}.x{n}.lane[lane]"
        return f"{text} != 0" if node.dtype == BOOL else text

    def _offset(self, n: int) -> str:
        """Of a lane. What the compiler can see to be the same in all lanes, it computes once."""
        along = {FIXED: "", DENSE: " + lane"}.get(self.variant.modes[n], f" + lane * shape.lane_stride[{n}]")
        return f"place.at[{n}]{along}"

    def _gather(self, block: Block, node: Expr) -> str:
        offset, *valid = map(block, node.args)
        text = f"p{node.value}[{self._offset(node.value)} + {offset}]"
        return f"({valid[0]} ? {text} : 0)" if valid else text

    def gathers(self) -> list[str]:
        modes, lines = self.variant.modes, []
        for node in (node for node in self.program.nodes if node.op == "gather" and modes[node.value] != NUMBER):
            n, block, target = node.value, self.block("item[d]"), f"item[d].g{self.numbers[node]}"
            reads = [arg.value for arg in walk(node.args) if arg.op in ("load", "index", "gather")]
            if self.variant.lanes > 1 and modes[n] == DENSE and {modes[slot] for slot in reads} <= {FIXED, NUMBER}:
                offset, valid = (*map(block, node.args), "1")[:2]
                words = _words(node.dtype.itemsize, self.variant.lanes)
                lines.append(
                    f"{{ const int lane = 0;\n{block}\nGATHER_dense({n}, {target}, {offset}, {valid}, {words}) }}"
                )
            else:
                text = self._gather(block, node)
                lines.append(f"EACH(lane, LANES) {{\n{block}\n{target}.lane[lane] = {text};\n}}")
            self.gathered.append(node)
        return lines

    def block(self, item: str, storing: bool = False) -> Block:
        return Block(partial(self._leaf, item, storing))

    def loaded(self, roots: Iterable[Expr], storing: bool = False) -> list[int]:
        nodes = walk(roots, lambda node: is_fold(node) or (storing and (node in self.kept or node.op == "scan")))
        return sorted({node.value for node in nodes if node.op == "load" and node.value in self.memory})

    def moves(self, verb: str, slots: Iterable[int], item: str, place: str = "place") -> list[str]:
        sizes, modes, lanes = self.program.itemsizes, self.variant.modes, self.variant.lanes
        return [
            f"{verb}_{modes[n]}({n}, {item}, {place}, {_words(sizes[n], lanes)})"
            for n in slots
            if modes[n] != TRANSPOSED
        ]

    def transposed_loads(self) -> list[str]:
        slots = [(n, slot.dtype) for n, slot in enumerate(self.program.slots) if self.variant.modes[n] == TRANSPOSED]
        return [
            f"LOAD_transposed({n}, {c_type(dtype)}, {_words(dtype.itemsize, self.variant.depth)})" for n, dtype in slots
        ]

    def store_pass(self, item: str) -> dict[str, object]:
        """The loads, formulas and stores of the last pass."""
        block, stores = self.block(item, storing=True), self.program.stores
        if "scatter" in self.program.ops:
            ((n, node),), stores = stores, []
            value, offset, valid = map(block, node.args)
            place = f"p{n}[{self._offset(n)} + {offset}]"
            store = f"atomic_{node.value}(&{place}, {value})" if node.value else f"{place} = {value}"
            block.lines.append(f"if ({valid}) {store};")
        block.lines += [f"{item}.x{n}.lane[lane] = {name};" for n, name in [(n, block(value)) for n, value in stores]]
        return {
            "loads": self.moves(
                "LOAD", [n for n in self.loaded(self.program.stored, True) if n not in self.held], item
            ),
            "formulas": block,
            "stores": self.moves("STORE", [n for n, _ in stores], item),
        }

    def _assignments(self, values: dict[Expr, Expr]) -> Block:
        block = self.block("head")
        names = [block(value) for value in values.values()]
        block.lines += [f"row{self.numbers[param]}[lane] = {name};" for param, name in zip(values, names, strict=True)]
        return block

    def stage(self, stage: Stage) -> str:
        folds = [(self.numbers[fold], fold) for fold in stage.folds]
        sums = [n for n, fold in folds if fold.value == "sum" and fold.is_float and not self.variant.held]
        samples = [
            node.value for node in walk(stage.first.values()) if node.op == "sample" and node.value[0] in self.memory
        ]
        terms, again = self.block("item[d]"), self.block("head")
        for n, name in [(n, terms(fold.args[0])) for n, fold in folds]:
            terms.lines.append(f"part{n}[ROW] = combine{n}(part{n}[ROW], {name});")
        terms.lines += [
            f"item[d].kept{self.numbers[node]}[lane] = {terms(node)};" for node in self.kept if node in terms.names
        ]
        if stage.again is not None:
            wanted = again(stage.again)
            again.lines.append(f"if ({wanted} && active && member == 0) atomic_or(&repeat, 1);")
        # A row that is held is loaded for all passes at once, so that they wait for memory only once.
        passes = self.program.stages if self.variant.held else [stage]
        fresh = [n for n in self.loaded([term for own in passes for term in own.terms]) if n not in self.held]
        self.held.update(fresh if self.variant.held else ())
        neutral = {n: literal(identity(fold.value, fold.dtype)) for n, fold in folds}
        return fill(
            "stage",
            samples=max((place + 1 for _, place in samples), default=0),
            sample_loads=self.moves("LOAD", sorted({n for n, _ in samples}), "sample[d]"),
            loads=self.moves("LOAD", fresh, "item[d]"),
            first=self._assignments(stage.first),
            reset=[f"row{n}[lane] = {neutral[n]};" for n, _ in folds] + [f"lost{n}[lane] = 0;" for n in sums],
            clear=[f"part{n}[lane] = {neutral[n]};" for n, _ in folds],
            terms=terms,
            flush=[
                f"ADD_UP({c_type(fold.dtype)}, row{n}[lane], lost{n}[lane], part{n}[lane])"
                if n in sums
                else f"row{n}[lane] = combine{n}(row{n}[lane], part{n}[lane]);"
                for n, fold in folds
            ],
            publish=[f"shared{n}[lane][id] = row{n}[lane];" for n, _ in folds],
            absorb=[f"row{n}[lane] = combine{n}(row{n}[lane], shared{n}[lane][other]);" for n, _ in folds],
            repeats=int(stage.again is not None),
            again=again,
            following=self._assignments(stage.following),
        )

    def _combiner(self, fold: Expr) -> str:
        block, kind = self.block(""), c_type(fold.dtype)
        result = block.of(COMBINE[fold.value], fold.dtype, "a", "b")
        return f"INLINE {kind} combine{self.numbers[fold]}({kind} a, {kind} b) {{\n{block}\nreturn {result};\n}}"

    def fold(self) -> str:
        program = self.program
        folds = [fold for stage in program.stages for fold in stage.folds]
        params = [param for stage in program.stages for param in stage.first]
        for_rows: Sequence[Expr] = [
            *(value for stage in program.stages for value in (*stage.first.values(), *stage.following.values())),
            *(stage.again for stage in program.stages if stage.again is not None),
            *(() if program.stores_elements else program.stored),
        ]
        named = [(self.numbers[node], c_type(node.dtype), is_fold(node)) for node in (*params, *folds)]
        return fill(
            "fold",
            **self.frame(),
            team=_template("team"),
            combiners=[self._combiner(fold) for fold in folds],
            row_values=[f"{kind} row{n}[ROW_LANES], part{n}[ROW_LANES], lost{n}[ROW_LANES];" for n, kind, _ in named]
            + [f"local {kind} shared{n}[ROW_LANES][GROUP];" for n, kind, folded in named if folded],
            head_loads=self.moves("LOAD", self.loaded(for_rows), "head", "origin"),
            stages=[self.stage(stage) for stage in program.stages],
            **self.store_pass("item[d]" if program.stores_elements else "head"),
        )

    def map(self) -> str:
        gathers = self.gathers()
        staying = " || ".join(["0", *(f"(slot) == {n}" for n in self.program.indices)])
        header = f"#define STAYING(slot) ({staying})\n{self.header(STACKED=self.variant.stacked)}"
        return header + fill("map", **self.frame(), **self.store_pass("item[d]"), gathers=gathers)

    def scan(self) -> str:
        (scan,), block = self.program.scans, self.block("item[d]")
        value, early = block(scan.args[0]), self.loaded(scan.args)
        self.held.update(early)
        return self.header(ROUNDS=scan.is_float) + fill(
            "scan",
            **self.frame(),
            **self.store_pass("item[d]"),
            team=_template("team"),
            # Integers wrap, which only the unsigned ones do in C.
            sum=c_type(scan.dtype if scan.is_float else np.dtype(f"u{scan.dtype.itemsize}")),
            term_loads=self.moves("LOAD", early, "item[d]"),
            term=block,
            value=value,
        )

    def select(self) -> str:
        ((target, fold),), block = self.program.stores, self.block("item[d]")
        (key, position), dtype = map(block, fold.args), fold.args[0].dtype
        return self.header(ENTRIES=self.variant.entries, NO_POSITION=NO_POSITION, COUNTING_TEAM=COUNTING_TEAM) + fill(
            "select",
            **self.frame(),
            team=_template("team"),
            loads=self.moves("LOAD", self.loaded(fold.args), "item[d]"),
            formulas=block,
            key=key,
            position=position,
            key_type=c_type(dtype),
            lowest=literal(const(np.iinfo(dtype).min, dtype)),
            highest=literal(const(np.iinfo(dtype).max, dtype)),
            k=self.program.names.index("k"),
            target=target,
        )

    def _operand(self, name: str, n: int, width: int, accumulator: np.dtype) -> str:
        block, dtype = self.block(""), self.program.slots[n].dtype
        value = block.of(lambda x: cast(x, accumulator), dtype, "raw")
        word, words = _words(dtype.itemsize, width).split(", ")
        return fill(
            "operand",
            X=name,
            n=n,
            width=width,
            word=word,
            words=words,
            stored=c_type(dtype),
            conversion=block,
            value=value,
        )

    def _factor(self, name: str, factor: Factor, accumulator: np.dtype) -> str:
        slots, inside = self.program.names, "1"
        if factor.guarded:
            # Each position is followed by the image's size along its axis.
            guards = range(slots.index(("position", 0)), len(slots), 2)
            inside = " && ".join(
                f"(uint)((int)call.word[{m}] + place.at[{m}]) < (uint)call.word[{m + 1}]" for m in guards
            )
        macros = f"#define {name}_ALONG {int(factor.along)}\n#define {name}_INSIDE ({inside})\n"
        return macros + self._operand(name, factor.slot, factor.width, accumulator)

    def attention(self, flash: Flash) -> str:
        program = self.program
        assert isinstance(program, FlashProgram)
        names, dtype, head = program.names, program.accumulator, self.block("head")
        as_written = program.step.attr("as_written")
        operands = zip("QKV", flash.widths, strict=True)
        functions = [self._operand(name, names.index(name.lower()), width, dtype) for name, width in operands]
        if "mask" in names:
            n, block = names.index("mask"), self.block("")
            kind = program.slots[n].dtype
            added = block.of(lambda mask: attention.addend(mask, dtype), kind, "raw")
            value = block.of(attention.masking(kind, as_written), dtype, "score", added)
            functions += [f"INLINE T masked(T score, {c_type(kind)} raw) {{\n{block}\nreturn {value};\n}}"]
            functions += [f"#define MASK_SLOT {n}\n#define MASKED(score, offset) masked(score, p{n}[offset])"]
        else:
            functions += ["#define MASK_SLOT 0\n#define MASKED(score, offset) (score)"]
        sizes = ("down", "across", "own_rows", "own_keys", "chunk", "run", "slices", "causal")
        macros = {name.upper(): getattr(flash, name) for name in sizes}
        hides = flash.causal or ("mask" in names and not as_written)
        return self.header(**macros, HIDES=hides, LONG=flash.is_long) + fill(
            self.variant.skeleton,
            **self.frame(),
            **self.store_pass("item"),
            real=c_type(dtype),
            lowest=literal(identity("peak", dtype)),
            functions=functions,
            head_loads=self.moves("LOAD", self.loaded([program.scale, program.length]), "head"),
            scale=head(program.scale),
            length=head(program.length),
            head=head,
        )

    def tile(self, tile: Tile) -> str:
        accumulator = next(node.dtype for node in self.program.nodes if node.op == "product")
        header = self.header(
            TILE=tile.side,
            ITEM=tile.item,
            STEP=tile.step,
            COLUMN_AXES=tile.column_axes,
            ROW_AXES=tile.row_axes,
            TERMS_PER_ACCUMULATOR=TERMS_PER_ACCUMULATOR,
        )
        types = f"typedef {c_type(accumulator)} T;\ntypedef {c_type(accumulator)}4 T4;"
        factors = [types, self._factor("A", tile.a, accumulator), self._factor("B", tile.b, accumulator)]
        return header + fill("tile", **self.frame(), **self.store_pass("item"), factors=factors)


def divides_exactly(program: Program) -> bool:
    """Whether its kernel is to be built with correctly rounded division and square roots."""
    ops = program.ops
    return "div" in ops or "fmod" in ops or ("sqrt" in ops and not program.stages)


def kernel_source(program: Program, variant: Variant) -> str:
    writer = Writer(program, variant)
    if variant.tile:
        return writer.tile(variant.tile)
    if variant.flash:
        return writer.attention(variant.flash)
    if variant.skeleton == "fold":
        return writer.scan() if program.scans else writer.header() + writer.fold()
    if variant.skeleton in ("map", "select"):
        return writer.select() if program.selects else writer.map()
    return writer.header() + fill(
        variant.skeleton, **writer.frame(), **writer.store_pass("item[d]"), transposed_loads=writer.transposed_loads()
    )
