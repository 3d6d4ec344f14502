"""What the back ends' attention kernels share: the axes, the formulas, and merging the pieces of the keys.

The kernels take the keys a block at a time. For each query they keep the largest score so far, the "peak", and the
"total" of the weights and the weighted sums of the values relative to that. When the peak rises, those are scaled down.
"""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dispatch.core.desc import Shape
from dispatch.core.dtypes import BOOL
from dispatch.impls.ir.expr import Expr, apply, at_least, cast, const, select
from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.epilogue import OpProgram, step_views
from dispatch.impls.lowering.lowered import Lowered, Lowering, Signature, Views, always, memoised
from dispatch.impls.lowering.views import View

#: The last axes of the space. Before them are those of the batch, and then the heads of the keys.
GROUP, QUERY, VALUE, KEY, FEATURE = range(-5, 0)
#: The blocks whose sums are added up in float32 alone. Each addition may lose 2**-24 of the total.
MOST_BLOCKS = 128


class Attention(NamedTuple):
    #: The query heads that share a head of keys are a `GROUP`. `VALUE` counts the features of the values.
    shape: Shape
    #: Those of the result and the post-ops, and of the op's own operands by their names.
    views: Views

    @property
    def heads(self) -> int:
        """Of the keys, in all batches."""
        return math.prod(self.shape[:GROUP])


def of(lowered: Lowered) -> Attention:
    (q, k), result = lowered.descs[:2], lowered.problem.result
    rank = max(result.ndim, 3)
    *batch, heads, queries, width = (1, *result.shape)[-rank:]
    group = heads // (1, *k.shape)[-3]
    shape = (*batch, heads // group, group, queries, width, k.shape[-2], q.shape[-1])

    def placed(view: View, is_shared: bool, *last: int) -> View:
        view, outer = view.broadcast(rank), range(len(batch) + 2 - is_shared)
        return (view if is_shared else view.split(len(batch), group)).placed((*outer, *last), len(shape))

    views = {name: placed(view, False, QUERY, VALUE) for name, view in step_views(lowered, 1).items()}
    axes = {"q": (QUERY, FEATURE), "k": (KEY, FEATURE), "v": (KEY, VALUE), "mask": (QUERY, KEY)}
    for name, index in lowered.step.args:
        view = lowered.operand(index)
        if name in axes:
            views[name] = placed(view, name in ("k", "v"), *axes[name])
        else:
            views[name] = (
                view.placed(range(len(view.strides)), len(shape))
                if any(view.strides)
                else View(index, 0, (0,) * len(shape))
            )
    return Attention(shape, views)


def keys_seen(queries: int, keys: int, rows: int, causal: bool) -> float:
    """By the average block of `rows` queries. With a causal mask, its keys end with those of its last query."""
    return keys - causal * max(min(queries, keys) - rows, 0) / 2


def addend(mask: Expr, dtype: np.dtype) -> Expr:
    """What a mask adds to a score."""
    if mask.dtype == BOOL:
        return select(mask, 0, const(-math.inf, dtype))
    if mask.dtype.itemsize > dtype.itemsize:
        # Only -inf hides a key, so a finite number must not round to it.
        mask = select(mask.eq(-math.inf), mask, at_least(mask, float(np.finfo(dtype).min)))
    return cast(mask, dtype)


def masking(mask: np.dtype, as_written: bool) -> Callable[[Expr, Expr], Expr]:
    """The formula of a score and its addend. A hidden key stays hidden if its score is NaN or infinite."""
    if as_written and mask != BOOL:
        return operator.add
    return lambda score, added: select(added.eq(-math.inf), added, score + added)


def mean(weighted: Expr, total: Expr, as_written: bool) -> Expr:
    """A query with no key gives zeros, where a softmax would give NaN."""
    return weighted * (1 / total if as_written else select(total.eq(0), 0, 1 / total))


@memoised
def _merge_program(signature: Signature) -> Program:
    program = OpProgram(signature)
    program.stores_elements = False
    weighted, total, peak = (program.load(name, program.accumulator) for name in ("weighted", "total", "peak"))
    share = apply("decay", peak - program.stage().fold("peak", peak))
    stage = program.stage()
    sums = stage.fold("sum", weighted * share), stage.fold("sum", total * share)
    return program.finish(mean(*sums, program.step.attr("as_written")))


def in_pieces(lowered: Lowered, space: Attention, pieces: int, statistics: int) -> Views:
    """Add the launch that merges pieces, and give where those go. In these views `KEY` counts the pieces.

    A query's peak and total each have room for `statistics` values: one, or a copy for each feature.
    """
    shape, rank = (*space.shape[:KEY], pieces, 1), len(space.shape)
    order = [*range(rank + VALUE), rank + KEY, rank + VALUE, rank + FEATURE]
    views: Views = {
        name: lowered.scratch((*shape[:VALUE], width, pieces, 1), lowered.step.accumulator, order)
        for name, width in (("weighted", shape[VALUE]), ("total", statistics), ("peak", statistics))
    }
    lowered.launch(_merge_program(lowered.signature), shape, space.views | views, (rank + KEY,))
    return views


LOWERINGS = {"attention": Lowering(None, has_rows=always)}
