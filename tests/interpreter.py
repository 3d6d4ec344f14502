"""Runs what a lowering gives in NumPy, so that lowerings can be tested without a compiler."""

import math
import operator
from functools import partial

import numpy as np
import scipy.special

import dispatch as dp
from dispatch.core import arrays
from dispatch.impls.ir.program import ATTEMPTS, NO_POSITION, TOP, identity
from dispatch.impls.lowering import table

FUNCTIONS = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "eq", "ne", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": np.invert, "shl": np.left_shift, "shr": np.right_shift},
    **{"div": np.divide, "ratio": np.divide, "pow": np.power, "ipow": np.power, "select": np.where},
    **{"decay": np.exp, "decay_m1": np.expm1, "small_log1p": np.log1p},
    **dict.fromkeys(("mad", "fma"), lambda a, b, c: a.astype(np.longdouble) * b + c),
    **dict.fromkeys(("keep", "checked", "convert", "widen", "narrow"), lambda x, *unused: x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "quot": lambda a, b: (a - np.fmod(a, b)) // b,
    "erf": scipy.special.erf,
    "normal_cdf": scipy.special.ndtr,
}
FOLDS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum, "peak": np.fmax}


def offsets_along(axes, slot):
    offsets = np.zeros(1, np.int64)
    for axis in axes:
        offsets = np.add.outer(offsets, np.arange(axis.size) * axis.strides[slot]).ravel()
    return offsets


def scatter(node, elements, places, values, offsets, valid):
    """In order along a row. Between rows a kernel has no order, so there it is backwards."""
    places, values = (places + offsets)[::-1][valid[::-1]], values[::-1][valid[::-1]]
    assert places.min(initial=0) >= 0
    if node.value == "max":
        np.maximum.at(elements, places, values)
    else:
        elements[places] = values


def select(node, elements, places, keys, positions, k):
    best = np.take_along_axis(positions, np.lexsort((positions, ~keys))[:, :k], 1)
    elements[places[:, :1] + np.arange(k)] = np.pad(best, [(0, 0), (0, k - best.shape[1])], constant_values=NO_POSITION)


def run_piece(program, memories, places):
    """`places` has the offsets of each slot, as rows by elements. `memories` has its elements and the first's index."""
    state = {}

    def value(node, known):
        if node not in known:
            args = [] if node.op == "fold" else [value(arg, known) for arg in node.args]
            known[node] = np.asarray(computed(node, args)).astype(node.dtype, copy=False)
        return known[node]

    def computed(node, args):
        if node.op in ("fold", "param"):
            return state[node]
        if node.op in ("load", "gather", "sample"):
            slot, position = node.value if node.op == "sample" else (node.value, None)
            where = places[slot] + (args[0] if args else 0)
            where = where if position is None else where[:, [min(position, where.shape[1] - 1)]]
            elements, first = memories[slot]
            valid = np.broadcast_to(args[1] if args[1:] else True, where.shape)
            assert (where + first)[valid].min(initial=0) >= 0
            found = np.zeros(where.shape, elements.dtype)
            found[valid] = elements[(where + first)[valid]]
            return found
        if node.op == "scan":
            terms = np.broadcast_to(args[0], places[0].shape)
            return np.cumsum(terms, 1, np.float64 if node.is_float else node.dtype)
        if node.op in ("const", "index", "count"):
            return (
                node.value if node.op == "const" else places[node.value] if node.op == "index" else places[0].shape[1]
            )
        return (
            args[0].view(node.dtype)
            if node.op == "bitcast"
            else (FUNCTIONS.get(node.op) or getattr(np, node.op))(*args)
        )

    def of_rows(roots):
        known = {}
        return [np.broadcast_to(value(root, known), places[0].shape)[:, :1] for root in roots]

    slot, root = program.stores[0]
    if root.op == "scatter" or root.value == TOP:
        elements, first = memories[slot]
        store = scatter if root.op == "scatter" else partial(select, k=places[program.names.index("k")][0, 0])
        store(
            root, elements, places[slot] + first, *[np.broadcast_to(value(x, {}), places[0].shape) for x in root.args]
        )
        return
    for stage in program.stages:
        state.update(zip(stage.first, of_rows(stage.first.values()), strict=True))
        for attempt in range(1, ATTEMPTS + 1):
            known = {}
            for fold in stage.folds:
                terms = np.broadcast_to(value(fold.args[0], known), places[0].shape)
                # Kernels take care that their sums do not drift.
                terms = terms.astype(np.float64) if fold.dtype == np.float32 else terms
                start = identity(fold.value, fold.dtype).value
                state[fold] = FOLDS[fold.value].reduce(terms, 1, terms.dtype, keepdims=True, initial=start)
            if stage.again is None or attempt == ATTEMPTS or not of_rows([stage.again])[0].any():
                break
            state.update(zip(stage.following, of_rows(stage.following.values()), strict=True))
    known, stored = {}, slice(None if program.stores_elements else 1)
    for slot, values in [(slot, value(root, known)) for slot, root in program.stores]:
        elements, first = memories[slot]
        assert (places[slot] + first).min() >= 0
        elements[places[slot][:, stored] + first] = np.broadcast_to(values, places[0].shape)[:, stored]


def run(lowered, tensors):
    """An access outside a buffer is an error, and scratch memory starts as NaNs."""
    tensors = list(tensors)
    for source, _, packing in lowered.packings:
        tensors.append(np.empty(packing.size, packing.dtype))
        run(packing.alone(), [tensors[source], tensors[-1]])
    scratch = np.full(lowered.scratch_bytes, 255, np.uint8)

    def memory(buffer, dtype):
        if buffer < 0:
            return scratch.view(dtype), 0
        low, high = lowered.descs[buffer].extent
        return arrays.shifted(tensors[buffer], low, dp.TensorDesc(high - low, tensors[buffer].dtype)).view(dtype), -low

    for launch in lowered.launches:
        program, nest = launch.program, launch.nest
        memories = [memory(buffer, slot.dtype) for buffer, slot in zip(launch.buffers, program.slots, strict=True)]
        rows, elements = ([offsets_along(axes, n) for n in range(len(memories))] for axes in (nest.kept, nest.reduced))
        for piece in range(math.ceil(nest.length / launch.piece)):
            own = slice(piece * launch.piece, (piece + 1) * launch.piece)
            starts = [
                offset + piece * stride for offset, stride in zip(nest.offsets, launch.piece_strides, strict=True)
            ]
            run_piece(
                program, memories, [a + b[:, None] + c[own] for a, b, c in zip(starts, rows, elements, strict=True)]
            )


class Interpreter(dp.Implementation):
    ops, layouts, post_ops = frozenset(op for op, own in table.LOWERINGS.items() if own.lower), None, None
    takes_graphs = absorbs_views = True

    def __init__(self, name, target):
        self.name, self.target = f"interpreter:{name}", target

    def layouts_for(self, problem):
        return table.layouts_for(problem)

    def unsupported(self, problem):
        return table.unsupported(problem, self.target)

    def terms(self, problem):
        return {"calls": 1}

    def build(self, problem):
        lowered = table.lower(problem, self.target)
        return np.errstate(all="ignore")(lambda *tensors: run(lowered, tensors))
