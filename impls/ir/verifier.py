"""The rules that a program has to keep. A back end would turn a breach into a wrong kernel, or an obscure error."""

from collections.abc import Iterable, Iterator

from dispatch.core.dtypes import BOOL, F32, I32, I64, is_half
from dispatch.impls.ir.expr import Expr, walk
from dispatch.impls.ir.program import COMBINE, TOP, Program, is_fold


def _arities(*groups: str) -> dict[str, int]:
    return {op: count for count, names in enumerate(groups, 1) for op in names.split()}


# The number of arguments of each operation whose arguments and result have one type, by the types that it takes.
_ON_FLOATS = _arities(
    "sqrt rsqrt floor ceil trunc rint exp expm1 log log1p sin cos tan atan tanh erf "
    "decay decay_m1 small_log1p normal_cdf",
    "div ratio copysign pow fmod",
    "mad fma",
)
_ON_INTEGERS = _arities("not", "and or xor shl shr quot ipow")
_ON_ALL = _arities("neg abs keep fold scan", "add sub mul")
#: Those that read a slot, and the use that the slot needs.
_READS = {"load": "load", "sample": "load", "index": "index", "gather": "gather"}


class InvalidProgram(RuntimeError):
    """A lowering made a mistake."""


def _has_right_types(node: Expr) -> bool:
    op, dtype, given = node.op, node.dtype, [arg.dtype for arg in node.args]
    if op in ("const", "load", "sample", "index", "count", "param", "product"):
        return not given
    if op == "gather":
        return given[0] in (I32, I64) and given[1:] in ([], [BOOL])
    if op == "scatter":
        return given in ([dtype, I32, BOOL], [dtype, I64, BOOL]) and (not node.value or dtype == I32)
    if op == "fold" and node.value == TOP:
        return given in ([I32, I32], [I64, I32])
    if op == "bitcast":
        return [kind.itemsize for kind in given] == [dtype.itemsize]
    if op == "widen":
        return len(given) == 1 and is_half(given[0]) and dtype == F32
    if op == "narrow":
        return given == [F32] and is_half(dtype)
    if any(map(is_half, (dtype, *given))):
        return False  # The half types are only storage.
    if op == "convert":
        return len(given) == 1 and dtype not in (BOOL, given[0])
    if op in ("lt", "le", "eq", "ne"):
        return len(given) == 2 and given[0] == given[1] and dtype == BOOL
    if op in ("select", "checked"):
        return given == ([dtype, BOOL] if op == "checked" else [BOOL, dtype, dtype])
    arities = _ON_ALL | (_ON_FLOATS if node.is_float else _ON_INTEGERS)
    return op in arities and given == [dtype] * arities[op]


def _early(roots: Iterable[Expr], known: set[Expr], where: str) -> Iterator[str]:
    for node in walk(roots, is_fold):
        if node.op in ("fold", "param") and node not in known:
            yield f"{where} uses a {node.op} that has no value yet"


def _breaches(program: Program) -> Iterator[str]:
    slots = dict(enumerate(program.slots))
    for node in program.nodes:
        if not _has_right_types(node):
            yield f"there is no {node.op} from ({', '.join(str(arg.dtype) for arg in node.args)}) to {node.dtype}"
        elif node.op in _READS:
            slot = slots.get(node.value[0] if node.op == "sample" else node.value)
            if slot is None or (slot.use, slot.dtype) != (_READS[node.op], node.dtype):
                yield f"a {node.op} of {node.dtype} does not match its slot, {slot}"
        elif is_fold(node) and node.value not in (*COMBINE, TOP):
            yield f"there is no fold {node.value!r}"

    known: set[Expr] = set()
    for number, stage in enumerate(program.stages):
        yield from _early(stage.first.values(), known, f"the start of stage {number}")
        known.update(stage.first)
        yield from _early(stage.terms, known, f"a term of stage {number}")
        known.update(stage.folds)
        ending = [*stage.following.values(), *([] if stage.again is None else [stage.again])]
        yield from _early(ending, known, f"the end of stage {number}")
        if not stage.folds or not stage.following.keys() <= stage.first.keys():
            yield f"stage {number} folds nothing, or changes a parameter that is not its own"
    yield from _early(program.stored, known, "a stored value")

    written = sorted(slot for slot, _ in program.stores)
    if not written or written != [number for number, slot in slots.items() if slot.use == "store"]:
        yield "it has to store, and to each of its output slots once"
    if program.scans and (len(program.scans) > 1 or program.stages or not program.stores_elements):
        yield "a scan shares its kernel with no other scan and no stage"
    if "scatter" in program.ops and [node for node in program.nodes if node.op == "scatter"] != program.stored:
        yield "a scatter has no value, and has to be the only store"
    if not program.stages and not program.stores_elements:
        yield "it stores once for each row, and folds no row"


def verified(program: Program) -> Program:
    if breaches := list(_breaches(program)):
        raise InvalidProgram("; ".join(dict.fromkeys(breaches)))
    return program
