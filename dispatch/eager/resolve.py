"""From the arguments of a call to a validated problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct

from dispatch.core import dtypes
from dispatch.core.desc import HOST, Shape, TensorDesc, contiguous
from dispatch.core.names import unknown
from dispatch.core.op import OPS, Op
from dispatch.core.problem import Problem
from dispatch.core.rules import Arguments, Outcome, broadcast, check_target
from dispatch.core.step import PREVIOUS, Step
from dispatch.selection.forcing import current_precision
from dispatch.tensor.operands import coerce, desc_of, scalar_desc, usual_desc

MAX_POST_OPS = 32


class _Result:
    """In a post-op, marks the argument that is the result so far."""

    def __repr__(self) -> str:
        return "dispatch.RESULT"

    def __reduce__(self) -> str:
        return "RESULT"


RESULT = _Result()


class Request(Struct):
    """One step as the caller gave it, with every argument in its place."""

    op: Op
    operands: Sequence[Any]
    attrs: Sequence[Any]


_bare_steps: dict[str, Request] = {}


def bind_post(op: Op, attrs: Sequence[Any], post: Any) -> list[Request]:
    if type(post) is not list:
        post = [post]
    elif len(post) > MAX_POST_OPS:
        raise ValueError(f"{op.name}: post has {len(post)} steps; the limit is {MAX_POST_OPS}")
    return [(type(step) is str and _bare_steps.get(step)) or _bind_step(op, attrs, step) for step in post]


def _is_step(value: Any) -> bool:
    name = value[0] if type(value) is tuple and value else value
    return type(name) is str and name in OPS


def _bind_step(main: Op, main_attrs: Sequence[Any], step: Any) -> Request:
    if isinstance(step, str):
        return _bare_steps.setdefault(step, _bind_step(main, main_attrs, (step,)))
    if type(step) is not tuple or not step or not isinstance(step[0], str):
        raise TypeError(
            f"{main.name}: a step of post must be a name, or a tuple that starts with one; got {step!r:.80}"
        )
    name, *given = step
    if (op := OPS.get(name)) is None:
        raise unknown(f"post-op of {main.name}:", name, [key for key, other in OPS.items() if other.fusable])
    if not op.fusable:
        raise ValueError(f"{main.name}: {name} cannot be a post-op, as it is not elementwise")
    keywords = given.pop() if given and type(given[-1]) is dict else None
    for value in (*given, *keywords.values()) if keywords else given:
        if value is RESULT:
            break
    else:
        given.insert(0, RESULT)
    count = len(op.operands)
    if len(given) == count and not op.attrs and not keywords:
        return Request(op, given, ())
    names = op.operands + op.attrs
    bound = dict(op.defaults)
    bound |= {attr: main_attrs[main.attrs.index(attr)] for attr in op.inherited if attr in main.attrs}
    bound.update(zip(names, given, strict=False), **keywords or {})
    if len(given) > len(names) or bound.keys() != set(names):
        hint = f"""A step with its arguments is a tuple, as in post=({", ".join([f'"{name}"', *names[1:]])})"""
        hint = "Several steps go in a list, not a tuple" if any(_is_step(value) for value in given) else hint
        raise TypeError(
            f"{main.name}: post-op {name} takes the arguments ({', '.join(names)}), one of them the result; got "
            f"{len(given)}{f' and {list(keywords)}' if keywords else ''}. {hint}"
        )
    values = [bound[name] for name in names]
    return Request(op, values[:count], values[count:])


def resolve(requests: Sequence[Request], dtype: Any, out: Any) -> Problem:
    """Validate the op and its post-ops. `out` is None or has been through `coerce`."""
    name = requests[0].op.name
    operands: list[TensorDesc] = []
    asked = None if dtype is None else dtypes.real_dtype(dtype, f"{name}: dtype")
    step, outcome = _resolve_step(name, requests[0], asked, None, operands)
    steps, shape = [step], outcome.shape
    for request in requests[1:]:
        label = f"{name}: post-op {request.op.name}"
        step, after = _resolve_step(label, request, None, contiguous(shape, step.dtype), operands)
        if after.shape != shape:
            raise ValueError(f"{label} would enlarge the result from shape {shape} to {after.shape}")
        steps.append(step)

    target = None if out is None else _checked_out(name, steps, shape, out)
    if outcome.largest:
        _check_indices_fit(f"{name}: dtype", outcome.largest, outcome.dtype)
        if target is not None and len(steps) == 1:
            _check_indices_fit(f"{name}: out", outcome.largest, target.dtype)
    devices = {desc.device for desc in (operands if target is None else (*operands, target)) if desc.device != HOST}
    if len(devices) > 1:
        raise ValueError(f"{name}: the operands are on different devices, {' and '.join(sorted(devices))}")
    if target is None:
        device = devices.pop() if devices else HOST
        like = outcome.like
        target = contiguous(shape, step.dtype, device) if like is None else like.like(shape, step.dtype, device)
    return Problem(tuple(steps), tuple(operands), target, asked, out is not None, current_precision())


def _check_indices_fit(where: str, largest: int, dtype: np.dtype) -> None:
    if largest > dtypes.largest_count(dtype):
        raise TypeError(
            f'{where} is {dtype}, which cannot hold every index up to {largest}; post=("astype", "{dtype}") converts '
            "them all the same"
        )


def _resolve_step(
    label: str, request: Request, dtype: np.dtype | None, so_far: TensorDesc | None, operands: list[TensorDesc]
) -> tuple[Step, Outcome]:
    """Apply the op's rule, and add the step's operands to `operands`."""
    op, given = request.op, request.operands
    tensors: dict[str, TensorDesc] = {}
    args, previous = [], None
    for name, value in zip(op.operand_names(len(given)), given, strict=True):
        if value is None:
            if op.defaults.get(name, 0) is not None:
                raise TypeError(f"{label}: {name} must be a tensor or a number, got None")
        elif value is RESULT:
            if so_far is None:
                raise TypeError(f"{label}: {name} is dispatch.RESULT, which only a post-op can take")
            tensors[name], previous = so_far, previous or name
            args.append((name, PREVIOUS))
        else:
            desc = tensors[name] = usual_desc(value) or desc_of(coerce(value, f"{label}: {name}"), f"{label}: {name}")
            args.append((name, len(operands)))
            operands.append(desc)
    if so_far is not None and previous is None:
        raise TypeError(f"{label}: dispatch.RESULT must stand for one of {', '.join(op.operands)}")
    writes: tuple[int, ...] = ()
    for name, role in op.roles.items():
        if name in tensors:
            if role.is_number and tensors[name].shape:
                raise TypeError(f"{label}: {name} must be a number, got a tensor of shape {tensors[name].shape}")
            writes += (dict(args)[name],) if role.is_output else ()
    attrs = dict(zip(op.attrs, request.attrs, strict=True)) if op.attrs else {}
    outcome = op.rule(Arguments(label, tensors, attrs, dtype, previous, op.roles))
    for name, index in args:
        if index >= 0 and (kind := operands[index].scalar):
            if (own := op.role(name).own_dtype) is None:
                own = outcome.compute if outcome.exact else dtypes.carrier(outcome.compute)
            operands[index] = scalar_desc(kind, own)
    step = Step(op.name, op.family, tuple(args), outcome.attrs, outcome.compute, outcome.dtype, outcome.exact, writes)
    return step, outcome


def _checked_out(name: str, steps: Sequence[Step], shape: Shape, out: Any) -> TensorDesc:
    desc = desc_of(out, f"{name}: out")
    check_target(f"{name}: out", desc, steps[-1].dtype)
    # As with NumPy's ufuncs, the operands of an elementwise op broadcast to `out`.
    spreads = all(step.family == "elementwise" for step in steps)
    if desc.shape != shape and not (spreads and broadcast(desc.shape, shape) == desc.shape):
        raise ValueError(f"{name}: out has shape {desc.shape}, but the result has shape {shape}")
    return desc
