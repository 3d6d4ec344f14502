"""NumPy's functions on tensors (NEP 13 and 18). What is made from a tensor on a device is on that device.

A call that one of our ops can do runs there. For any other, NumPy gets a copy on the host, and its result goes back.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dispatch.core.desc import HOST
from dispatch.core.device import Stored
from dispatch.core.op import FUNCTIONS, OPS

#: These are ours for tensors on the host too, so that `array + tensor` is what `tensor + array` is.
OPERATORS = (
    *("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "power", "matmul"),
    *("less", "less_equal", "greater", "greater_equal", "equal", "not_equal"),
)
#: What an op raises, before it writes anything, for arguments that NumPy may still take: complex numbers, for one.
REFUSALS = TypeError, ValueError
_UFUNCS = {"power": "pow", "absolute": "abs", "arctan": "atan", "rint": "round"}
#: NumPy's parameters in their order, up to the first that we lack. A second name is ours, and a * marks a keyword.
_FUNCTIONS = {
    **dict.fromkeys(("sum", "prod", "mean"), "a=x axis dtype out keepdims"),
    **dict.fromkeys(("var", "std"), "a=x axis dtype out ddof keepdims"),
    **dict.fromkeys(("max", "min", "amax", "amin", "any", "all"), "a=x axis out keepdims"),
    **dict.fromkeys(("argmax", "argmin"), "a=x axis out *keepdims"),
    "cumsum": "a=x axis dtype out",
    "clip": "a=x a_min=min a_max=max out *min *max",
    "where": "condition=cond x=a y=b",
    **dict.fromkeys(("concatenate", "stack"), "arrays=tensors axis out *dtype"),
    "take": "a=x indices axis out",
    "take_along_axis": "arr=x indices axis",
    "put_along_axis": "arr=x indices values axis",
    "pad": "array=x pad_width mode *constant_values",
    "reshape": "a=x shape",
    "transpose": "a=x axes",
    "broadcast_to": "array=x shape",
    **dict.fromkeys(("squeeze", "expand_dims"), "a=x axis"),
    "split": "ary=x indices_or_sections axis",
}


def device_of(values: Sequence[Any]) -> str:
    """The device of the first tensor that is on one, in lists too, or the host."""
    for value in values:
        own = (
            device_of(value)
            if isinstance(value, list | tuple)
            else value.desc.device
            if isinstance(value, Stored)
            else HOST
        )
        if own != HOST:
            return own
    return HOST


def our_ufunc(ufunc: np.ufunc, inputs: Sequence[Any]) -> Callable[..., Any] | None:
    name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
    if ufunc is np.rint and np.dtype(getattr(inputs[0], "dtype", int)).kind in "biu":
        return None  # It gives floats.
    # Other libraries' ufuncs may have the same names.
    return FUNCTIONS[name] if name in OPS and getattr(np, ufunc.__name__, None) is ufunc else None


def our_call(function: Any, args: Sequence[Any], options: Mapping[str, Any]) -> partial[Any] | None:
    """The call of our function that means the same, if there is one."""
    name = function.__name__
    if name == "einsum" and isinstance(args[0], str) and options.keys() <= {"out", "dtype", "optimize"}:
        return partial(FUNCTIONS[name], *args, **options)
    if name not in _FUNCTIONS or getattr(np, name) is not function:
        return None
    words = _FUNCTIONS[name].split()
    ours = {word.strip("*").partition("=")[0]: word.strip("*").rpartition("=")[2] for word in words}
    given = dict(zip(ours, args, strict=False)) | dict(options)
    if len(args) > sum("*" not in word for word in words) or not given.keys() <= ours.keys():
        return None
    if name == "pad" and "constant_values" in given and given.get("mode", "constant") != "constant":
        return None
    defaults = {"axis": None} if name == "take" else {}
    own = FUNCTIONS[{"amax": "max", "amin": "min"}.get(name, name)]
    return partial(own, **defaults | {ours[key]: value for key, value in given.items()})


def through_the_host(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any], upload: Callable[[Any], Any]
) -> Any:
    """`upload` takes each array that the function makes."""

    def fetched(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(fetched, value))
        if not isinstance(value, Stored):
            return value
        # A write to the copy would be lost.
        copy = np.asarray(value).view()
        copy.flags.writeable = False
        return copy

    def placed(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(placed, value))
        if hasattr(value, "_make"):
            return value._make(map(placed, value))
        is_new = type(value) is np.ndarray and value.dtype.kind in "biufV" and not value.dtype.names
        return upload(value) if is_new and not any(value is own for own in given) else value

    out = options.get("out")
    given = (*args, *(out if type(out) is tuple else [out]))
    return placed(function(*fetched(tuple(args)), **{name: fetched(value) for name, value in options.items()}))
