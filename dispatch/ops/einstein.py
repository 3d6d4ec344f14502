"""`einsum`. A problem has one or two operands, and more are contracted pair by pair."""

import math
import re
import string
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.cases import ROWS, Cases, Draw, finite_magnitudes
from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.op import Op, define
from dispatch.core.rules import LIST, Arguments, Outcome
from dispatch.core.step import Step
from dispatch.eager.calls import Describing, call
from dispatch.ops.arguments import Operand, Post
from dispatch.tensor.operands import coerce, desc_of

__all__ = ["einsum"]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(term: str, rank: int, where: str) -> list[str | int]:
    """One for each axis. Those of an ellipsis are numbered from the end, as they broadcast."""
    if not (found := _TERM.fullmatch(term)):
        raise ValueError(f"einsum: subscripts has {term!r} for {where}, which must be letters with at most one '...'")
    return [*found[1], *range(len(found[1] + found[3]) - rank if found[2] else 0, 0), *found[3]]


@lru_cache(maxsize=1024)
def _explicit(subscripts: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    """The letters of each operand and of the result, renamed in the order of their first use, and their sizes."""
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    if len(terms := inputs.split(",")) != len(shapes):
        raise ValueError(f"einsum: subscripts {subscripts!r} has {len(terms)} operands, but {len(shapes)} were given")
    labelled, sizes = [], dict[str | int, int]()
    for number, (term, shape) in enumerate(zip(terms, shapes, strict=True)):
        labelled.append(labels := _labels(term, len(shape), f"operand {number}"))
        if len(labels) != len(shape):
            raise ValueError(f"einsum: subscripts has {term!r} for operand {number}, which has shape {shape}")
        for label, size in zip(labels, shape, strict=True):
            known = sizes.get(label, 1)
            if size != shape[labels.index(label)] or (size != known and 1 not in (size, known)):
                name = repr(label) if isinstance(label, str) else "an axis of '...'"
                raise ValueError(f"einsum: {name} has the sizes {known} and {size} in operands of shapes {shapes}")
            sizes[label] = known if size == 1 else size
    dots = sorted(label for label in sizes if isinstance(label, int))
    once = sorted(label for label, count in Counter(inputs).items() if count == 1 and label.isalpha())
    result: list[str | int] = _labels(output, len(output) - 3 + len(dots), "the result") if arrow else [*dots, *once]
    if len(set(result)) < len(result) or not set(dots) <= set(result) <= sizes.keys():
        raise ValueError(
            f"einsum: the result's subscripts {output!r} must be different letters of the operands, and '...' if those "
            "have such axes"
        )
    if len(sizes) > len(string.ascii_lowercase):
        raise ValueError(f"einsum: subscripts stands for {len(sizes)} different axes; the limit is 26")
    letters = dict(zip(sizes, string.ascii_lowercase, strict=False))
    *renamed, last = ["".join([letters[label] for label in labels]) for labels in (*labelled, result)]
    return renamed, last, {letters[label]: size for label, size in sizes.items()}


def _checked(subscripts: Any) -> str:
    if not isinstance(subscripts, str):
        raise TypeError(f"einsum: subscripts must be a string such as 'ij,jk->ik', got {type(subscripts).__name__}")
    return subscripts


def _rule(args: Arguments) -> Outcome:
    shapes = tuple([tensor.shape for tensor in args.tensors.values()])
    terms, result, sizes = _explicit(_checked(args.attrs["subscripts"]), shapes)
    attrs = (("subscripts", f"{','.join(terms)}->{result}"),)
    return Outcome(tuple([sizes[label] for label in result]), *args.types(args.promoted(args.tensors)), None, attrs)


def _operations(step: Step, operands: Sequence[TensorDesc], result: TensorDesc) -> int:
    shapes = tuple([operands[index].shape for _, index in step.args])
    return math.prod(_explicit(step.attr("subscripts"), shapes)[2].values()) * (len(shapes) - 1)


def _scale(attrs: Mapping[str, Any], arguments: Mapping[str, Any]) -> float:
    factors = map(finite_magnitudes, arguments["operands"])
    return float(np.einsum(arguments["subscripts"], *factors).max(initial=0))


def _draw(parts: Draw) -> str:
    side = max(1, round((4 * parts.size) ** (1 / 3)))
    heads = f"operands={parts.tensor([side, 4, parts.round(side)])}"
    return f"einsum {heads} {heads} subscripts=qhd,khd=hqk"


_EINSUM = define(
    Op(
        "einsum",
        "matmul",
        ("operands",),
        ("subscripts",),
        _rule,
        Cases(
            [
                f"einsum operands={ROWS} subscripts=ij=j",
                "einsum operands=f32:37x3x45 operands=f32:70x3x45 subscripts=qhd,khd=hqk",
            ],
            _draw,
            "matmul",
            scale=_scale,
        ),
        roles={"operands": LIST},
        operations=_operations,
        by_keywords=lambda operands, subscripts, **others: einsum(subscripts, *operands, **others),
    )
)


@lru_cache(maxsize=1024)
def _pairs(subscripts: str, shapes: tuple[Shape, ...]) -> list[tuple[int, int, str]]:
    """Two places in the list of operands and their subscripts, for each product. Its result goes to the list's end."""
    (*terms,), result, _ = _explicit(subscripts, shapes)
    stand_ins = [np.broadcast_to(np.empty((), bool), shape) for shape in shapes]
    path = np.einsum_path(f"{','.join(terms)}->{result}", *stand_ins, optimize=("greedy", 2**62))[0][1:]
    steps = []
    while len(terms) > 1:
        # NumPy leaves what it finds no gain in as one last step.
        first, second = sorted(path.pop(0)) if len(path[0]) == 2 else (0, 1)
        b, a = terms.pop(second), terms.pop(first)
        needed = "".join([label for label in dict.fromkeys(a + b) if label in "".join([result, *terms])])
        terms.append(needed if terms else result)
        steps.append((first, second, f"{a},{b}->{terms[-1]}"))
    return steps


def einsum(
    subscripts: str,
    *operands: Operand,
    optimize: Any = None,
    post: Post = None,
    dtype: Any = None,
    out: Any = None,
    impl: str | None = None,
) -> Any:
    """A sum of products in Einstein's notation, as in NumPy. It is never a view, and `optimize` changes nothing."""
    if len(operands) > 2:
        if type(impl) is Describing:
            raise TypeError(
                f"einsum: {len(operands)} operands are several problems, one for each pair; describe two at a time"
            )
        values = [coerce(value, f"einsum: operands[{n}]") for n, value in enumerate(operands)]
        descs = {f"operands[{n}]": desc_of(value, f"einsum: operands[{n}]") for n, value in enumerate(values)}
        asked = None if dtype is None else dtypes.real_dtype(dtype, "einsum: dtype")
        whole = _rule(Arguments("einsum", descs, {"subscripts": subscripts}, asked, None, {}))
        *earlier, last = _pairs(subscripts, tuple([desc.shape for desc in descs.values()]))
        for first, second, own in earlier:
            b, a = values.pop(second), values.pop(first)
            values.append(call(_EINSUM, (a, b), (own,), None, dtypes.carrier(whole.compute), None, impl))
        subscripts, operands, dtype = last[2], tuple(values), whole.dtype
    elif not operands:
        raise ValueError("einsum: there are no operands")
    return call(_EINSUM, operands, (subscripts,), post, dtype, out, impl)
