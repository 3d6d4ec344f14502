"""The path of every call: a key, a look-up in the primitive cache, and on a miss, a descriptor."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from numpy import ndarray

from dispatch.core import tracing
from dispatch.core.desc import TensorDesc
from dispatch.core.device import Stored
from dispatch.core.dlpack import Bfloat16Array
from dispatch.core.op import Op
from dispatch.eager import cache, observers
from dispatch.eager.primitive import Descriptor, Primitive
from dispatch.eager.requests import Earlier, Request, bind_post
from dispatch.eager.resolve import checked_out, resolve
from dispatch.eager.values import checked_numbers
from dispatch.selection.forcing import current_scope
from dispatch.tensor import Tensor
from dispatch.tensor.operands import coerce

_primitives = cache.primitives
_watchers = observers.active
# Not the types themselves: NumPy holds `float` equal to float64.
_NUMBERS = {float: "float", int: "int"}


class Describing:
    """Passed as `impl`, it makes a public function return its descriptor. It is never equal to a cached key."""

    def __init__(self, impl: str | None) -> None:
        self.impl = impl


def call(op: Op, operands: Sequence[Any], attrs: Sequence[Any], post: Any, dtype: Any, out: Any, impl: Any) -> Any:
    key = [op, impl, dtype, current_scope()]
    values: list[Any] = []
    # Every bytecode here shows in the time of a small call, so the op and its post-ops share one loop and no helper.
    posts = () if post is None else bind_post(op, attrs, post)
    own, given, others, done = op, operands, attrs, 0
    while True:
        for value in given:
            kind = type(value)
            if kind is ndarray:
                key += (value.shape, value.strides, value.dtype)
            elif kind is Tensor:
                key.append(value.desc)
            elif value is None or kind is Earlier:
                key.append(value)
                continue
            elif kind is float or kind is int:
                key.append(_NUMBERS[kind])
            else:
                value = _unusual(own, given, value, key)
            values.append(value)
        if others:
            for value in others:
                key.append(value if type(value) is int or value is None or type(value) is str else _token(value))
        if post is None or done == len(posts):
            break
        step, done = posts[done], done + 1
        own, given, others = step.op, step.operands, step.attrs
        key.append(own)
    target = out
    if out is not None:
        if type(out) is ndarray:
            key.append((out.shape, out.strides, out.dtype))
        else:
            target = checked_out(op, out)
            key.append((_target_token(target),))  # In a tuple, or it could pass for the last step's `store`.
    try:
        primitive = _primitives[tuple(key)]
    except (KeyError, TypeError):  # With an argument that has no hash, the miss path says what is wrong with it.
        pass
    else:
        result = primitive.observed(values, target) if _watchers else primitive.run(values, target)
        return result if out is None else out
    requests = [Request(op, operands, attrs), *posts]
    if type(impl) is Describing:
        problem = resolve(requests, dtype, target)
        return Descriptor(problem, impl.impl, checked_numbers(problem, requests))
    describe = partial(_described, requests, dtype, values, target, impl)
    if (recorder := tracing.recorder.get()) is not None:
        return recorder.record(tuple(key), describe, values, target)
    result = _miss(op, describe, key, values, target).observed(values, target)
    return result if out is None else out


def _unusual(op: Op, operands: Sequence[Any], value: Any, key: list[Any]) -> Any:
    """Add an operand of another type to the key, and give it as an array, a tensor or a number."""
    if isinstance(value, Stored):
        key.append((type(value), value.desc))
        return value
    if type(value) is Bfloat16Array:
        value = value.view(ndarray)
    else:
        place = [other is value for other in operands].index(True)
        value = coerce(value, f"{op.name}: {op.operand_names(len(operands))[place]}")
    key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (_token(value),)
    return value


def _target_token(target: Any) -> Any:
    if type(target) is tuple:
        return tuple(map(_target_token, target))
    return (target.shape, target.strides, target.dtype) if type(target) is ndarray else _token(target)


def _token(value: Any) -> Any:
    """A part of a key that tells apart what Python holds equal, such as 1, 1.0 and True."""
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([item if type(item) is int else _token(item) for item in value])
    if isinstance(value, Stored):
        return value.desc if kind is Tensor else (kind, value.desc)
    return _token(value.tolist()) if kind is ndarray else (kind, value)


def _tensors(values: list[Any], out: Any) -> tuple[Any, ...]:
    return *values, *(out if type(out) is tuple else [out])


def _described(requests: list[Request], dtype: Any, values: list[Any], out: Any, impl: Any) -> Descriptor:
    if TensorDesc in map(type, _tensors(values, out)):
        raise TypeError(f"{requests[0].op.name}: a TensorDesc has no values, so only describe takes one")
    return Descriptor(resolve(requests, dtype, out), impl)


def _miss(op: Op, describe: Callable[[], Descriptor], key: list[Any], values: list[Any], out: Any) -> Primitive:
    for value in _tensors(values, out):
        tracing.refuse_traced(value, op.name)
    generation = cache.generation
    primitive = Primitive(describe(), values, out)
    cache.store(tuple(key), primitive, generation)
    return primitive
