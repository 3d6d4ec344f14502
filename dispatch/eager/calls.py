"""The path of every call: a key, a look-up in the primitive cache, and on a miss, a descriptor."""

from collections.abc import Sequence
from typing import Any

from numpy import ndarray

from dispatch.core.desc import TensorDesc
from dispatch.core.device import Stored
from dispatch.core.dlpack import Bfloat16Array
from dispatch.core.op import Op
from dispatch.eager import cache, observers
from dispatch.eager.primitive import Descriptor, Primitive
from dispatch.eager.resolve import RESULT, Request, bind_post, resolve
from dispatch.eager.values import checked_numbers
from dispatch.selection.forcing import current_scope
from dispatch.tensor import Tensor
from dispatch.tensor.operands import checked_target, coerce

_look_up = cache.primitives.get
_watchers = observers.active


class Describing:
    """Passed as `impl`, it makes a public function return its descriptor. It is never equal to a cached key."""

    def __init__(self, impl: str | None) -> None:
        self.impl = impl


def call(op: Op, operands: Sequence[Any], attrs: Sequence[Any], post: Any, dtype: Any, out: Any, impl: Any) -> Any:
    key = [op.name, impl, dtype, current_scope()]
    values: list[Any] = []
    _scan(op, operands, attrs, key, values)
    steps: Sequence[Request] = ()
    if post is not None:
        steps = bind_post(op, attrs, post)
        for step in steps:
            key.append(step[0].name)
            _scan(*step, key, values)
    target = out
    if out is not None:
        if type(out) is not ndarray:
            target = checked_target(out, f"{op.name}: out")
        key.append((target.shape, target.strides, target.dtype) if type(target) is ndarray else _token(target))
    try:
        primitive = _look_up(tuple(key))
    except TypeError:  # An argument has no hash: the miss path says what is wrong with it.
        primitive = None
    if primitive is None:
        problem_of = [Request(op, operands, attrs), *steps]
        if type(impl) is Describing:
            problem = resolve(problem_of, dtype, target)
            return Descriptor(problem, impl.impl, checked_numbers(problem, problem_of))
        primitive = _miss(problem_of, dtype, target, impl, key, values)
        result = primitive.observed(values, target)
    else:
        result = primitive.observed(values, target) if _watchers else primitive.run(values, target)
    return result if out is None else out


def _scan(op: Op, operands: Sequence[Any], attrs: Sequence[Any], key: list[Any], values: list[Any]) -> None:
    """Add one step to the key, and the values of its operands to `values`."""
    for value in operands:
        kind = type(value)
        if kind is ndarray:
            key += (value.shape, value.strides, value.dtype)
        elif kind is Tensor:
            key.append(value.desc)
        elif value is None or value is RESULT:
            key.append(value)
            continue
        elif kind is float or kind is int:
            key.append(kind.__name__)
        elif kind is Bfloat16Array:
            value = value.view(ndarray)
            key += (value.shape, value.strides, value.dtype)
        else:
            place = [other is value for other in operands].index(True)
            value = coerce(value, f"{op.name}: {op.operand_names(len(operands))[place]}")
            key += (value.shape, value.strides, value.dtype) if type(value) is ndarray else (_token(value),)
        values.append(value)
    for value in attrs:
        kind = type(value)
        key.append(value if kind is int or value is None or kind is str else _token(value))


def _token(value: Any) -> Any:
    """A part of a key that tells apart what Python holds equal, such as 1, 1.0 and True."""
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple([item if type(item) is int else _token(item) for item in value])
    if isinstance(value, Stored):
        return value.desc
    return _token(value.tolist()) if kind is ndarray else (kind, value)


def _miss(requests: list[Request], dtype: Any, out: Any, impl: Any, key: list[Any], values: list[Any]) -> Primitive:
    if any([type(value) is TensorDesc for value in (*values, out)]):
        raise TypeError(f"{requests[0].op.name}: a TensorDesc has no values, so only describe takes one")
    generation = cache.generation
    primitive = Primitive(Descriptor(resolve(requests, dtype, out), impl), values, out)
    cache.store(tuple(key), primitive, generation)
    return primitive
