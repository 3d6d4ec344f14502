"""The shape and dtype rules of the elementwise ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dispatch.core import dtypes
from dispatch.core.desc import Shape, TensorDesc
from dispatch.core.problem import Step
from dispatch.definition import Arguments, Op, Outcome, ValueCheck, define
from dispatch.resolve import broadcast

#: From the arguments and the promoted dtype of the operands, the types to compute in and to give.
Typing = Callable[[Arguments, np.dtype], tuple[np.dtype, np.dtype]]

#: These arguments take no part in promotion.
_PARAMETERS = ("alpha", "cond")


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


def _broadcast_all(call: Arguments) -> tuple[Shape, TensorDesc | None]:
    shape: Shape | None = None
    for tensor in call.tensors.values():
        shape = tensor.shape if shape is None else broadcast(shape, tensor.shape)
        if shape is None:
            shapes = " and ".join(f"{name} of shape {tensor.shape}" for name, tensor in call.tensors.items())
            raise ValueError(f"{call.op}: cannot broadcast {shapes}")
    assert shape is not None
    return shape, next((tensor for tensor in call.tensors.values() if tensor.shape == shape), None)


def _gelu_attrs(call: Arguments) -> tuple[tuple[str, Any], ...]:
    approximate = call.attrs["approximate"]
    if not isinstance(approximate, str) or approximate not in ("none", "tanh"):
        raise ValueError(f"{call.op}: approximate must be 'none' or 'tanh', got {approximate!r}")
    return (("approximate", approximate),)


def elementwise(
    name: str, operands: str, typing: Typing, *, exact: bool = False, checks: Any = None, **defaults: Any
) -> Op:
    names = tuple(operands.split())
    data = [operand for operand in names if operand not in _PARAMETERS]

    def rule(call: Arguments) -> Outcome:
        call.expect_number("alpha")
        shape, like = _broadcast_all(call)
        compute, dtype = typing(call, call.promoted(data))
        if exact and typing is not comparison and typing is not logical:
            compute = dtype
        return Outcome(shape, compute, dtype, like, _gelu_attrs(call) if call.attrs else (), exact)

    attrs = tuple(key for key in defaults if key not in names)
    return define(Op(name, "elementwise", names, attrs, rule, defaults, True, names, checks, typing is comparison))


def whole_powers(step: Step, operands: Sequence[TensorDesc]) -> Mapping[str, ValueCheck]:
    def check(exponent: Any) -> None:
        # A narrower `dtype=` can make a negative number of a large one.
        exponent = exponent.astype(step.compute, copy=False) if isinstance(exponent, np.ndarray) else exponent
        if np.any(np.less(exponent, 0)):
            raise ValueError(
                f"pow: b holds {np.min(exponent)}, but integers take no negative power; pass a float dtype="
            )

    return {} if dtypes.is_float(step.compute) else {"b": check}


def per_channel(name: str, weight: str, typing: Typing) -> Op:
    def rule(call: Arguments) -> Outcome:
        x, axis = call.tensors["x"], call.channel_axis(least_rank=1)
        if weight == "bias" or call.tensors[weight].shape not in ((), (1,)):
            call.expect([weight], (x.shape[axis],))
        return Outcome(x.shape, *typing(call, call.promoted(["x"], [weight])), x, (("channel_axis", axis),))

    return define(Op(name, "channel", ("x", weight), ("channel_axis",), rule, {"channel_axis": 1}, True, ("x",)))
