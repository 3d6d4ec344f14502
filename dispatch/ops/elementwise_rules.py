"""What the definitions of the elementwise ops share: rules for shapes and types, and cases."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.cases import EACH, FLOATS, IMAGE, INTEGERS, Cases, Draw
from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.op import Op, define
from dispatch.core.rules import BOUND, CHANNELS, CONDITION, NUMBER, Arguments, Outcome, Range, broadcast
from dispatch.core.step import Step

#: From the arguments and the promoted dtype of the operands, the types to compute in and to give.
Typing = Callable[[Arguments, np.dtype], tuple[np.dtype, np.dtype]]

#: Elementwise ops use these names for these purposes.
_ROLES = {"alpha": NUMBER, "cond": CONDITION, "min": BOUND, "max": BOUND}


def same(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    return call.types(given)


def numeric(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    """NumPy has no bool loop for these, and takes its int8 one."""
    if call.dtype is not None and call.dtype == dtypes.BOOL:
        raise TypeError(f"{call.op}: dtype must be a number type, got bool")
    return call.types(dtypes.I8 if given == dtypes.BOOL else given)


def signed(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    if call.types(given)[0] == dtypes.BOOL:
        raise TypeError(f"{call.op}: not defined for dtype bool; use logical_xor or logical_not, or pass dtype=")
    return call.types(given)


def floating(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    return call.float_types(given, dtypes.promote((given, dtypes.F16)))


def quotient(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    return call.float_types(given)


def comparison(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    kinds = [tensor.dtype.kind for tensor in call.tensors.values() if not tensor.scalar]
    if given.kind in "iu" and given != dtypes.U64 and len(kinds) < len(call.tensors):
        given = dtypes.I64  # NumPy compares with a Python integer that the tensor's own type could not hold.
    elif set(kinds) == {"i", "u"} and given == dtypes.F64:
        given = dtypes.WHOLE  # int64 with uint64, which NumPy compares exactly.
    elif call.previous and dtypes.is_float(given):
        given = dtypes.promote((given, *(tensor.dtype for tensor in call.tensors.values() if not tensor.scalar)))
    return given, dtypes.BOOL if call.dtype is None else call.dtype


def logical(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    return dtypes.BOOL, dtypes.BOOL if call.dtype is None else call.dtype


def predicate(call: Arguments, given: np.dtype) -> tuple[np.dtype, np.dtype]:
    return given, dtypes.BOOL if call.dtype is None else call.dtype


def _broadcast_all(call: Arguments) -> tuple[Shape, TensorDesc | None]:
    shape: Shape | None = None
    for tensor in call.tensors.values():
        shape = tensor.shape if shape is None else broadcast(shape, tensor.shape)
        if shape is None:
            shapes = " and ".join(f"{name} of shape {tensor.shape}" for name, tensor in call.tensors.items())
            raise ValueError(f"{call.op}: cannot broadcast {shapes}")
    assert shape is not None
    return shape, next((tensor for tensor in call.tensors.values() if tensor.shape == shape), None)


def elementwise(
    name: str,
    operands: str,
    typing: Typing,
    *,
    exact: bool = False,
    defaults: Mapping[str, Any] = {},
    words: Mapping[str, tuple[str, ...]] = {},
    ranges: Callable[[Step, Sequence[TensorDesc]], Mapping[str, Range]] | None = None,
    samples: Sequence[str] = (),
    **cases: Any,
) -> Op:
    """`words` has the choices of each attribute, its default first. `samples` add to the usual ones."""
    names = tuple(operands.split())
    roles = {operand: _ROLES[operand] for operand in names if operand in _ROLES}
    tensors = [operand for operand in names if roles.get(operand) is not NUMBER]
    data = [operand for operand in tensors if roles.get(operand) is not CONDITION]

    def rule(call: Arguments) -> Outcome:
        shape, like = _broadcast_all(call)
        compute, dtype = typing(call, call.promoted(data))
        if exact and typing not in (comparison, logical, predicate):
            compute = dtype
        for attr, word in call.attrs.items():
            if not isinstance(word, str) or word not in words[attr]:
                raise ValueError(f"{call.op}: {attr} must be {' or '.join(map(repr, words[attr]))}, got {word!r}")
        return Outcome(shape, compute, dtype, like, tuple(call.attrs.items()), exact)

    def draw(parts: Draw) -> str:
        x = parts.tensor(parts.matrix())
        return " ".join([name, *(f"{operand}={'float' if operand in defaults else x}" for operand in tensors)])

    usual = [" ".join([name, *(f"{operand}={x}" for operand in tensors)]) for x in (FLOATS, INTEGERS)]
    return define(
        Op(
            name,
            "elementwise",
            names,
            tuple(words),
            rule,
            Cases([*usual, *samples], **{"draw": draw, "signed_zeros": True, **cases}),
            defaults={**defaults, **{attr: choices[0] for attr, choices in words.items()}},
            roles=roles,
            in_place=names,
            ranges=ranges,
            fusable=True,
            compiled=tuple(words),
            implied=tuple(words),
            compares=typing is comparison,
        )
    )


def per_channel(name: str, weight: str, typing: Typing, layout: str, *, one_for_all: bool = False) -> Op:
    """`layout` is that of its sample."""

    def rule(call: Arguments) -> Outcome:
        x, axis = call.tensors["x"], call.channel_axis(least_rank=1)
        if not (one_for_all and call.tensors[weight].shape in ((), (1,))):
            call.expect([weight], (x.shape[axis],))
        return Outcome(x.shape, *typing(call, call.promoted(["x"], [weight])), x, (("channel_axis", axis),))

    def draw(parts: Draw) -> str:
        shape, layout = parts.image()
        return f"{name} x={parts.tensor(shape, layout)} {weight}={parts.tensor(shape[1:2])}"

    attrs = ("channel_axis",)
    return define(
        Op(
            name,
            "channel",
            ("x", weight),
            attrs,
            rule,
            Cases([f"{name} x=f32:{IMAGE}:{layout} {weight}={EACH}"], draw, "unary", signed_zeros=True),
            defaults={"channel_axis": 1},
            roles={weight: CHANNELS},
            in_place=("x",),
            fusable=True,
            inherited=attrs,
            implied=attrs,
        )
    )
