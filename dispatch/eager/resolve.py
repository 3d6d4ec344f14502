"""From the arguments of a call to a validated problem."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from dispatch.core import dtypes
from dispatch.core.desc import HOST, TensorDesc, contiguous
from dispatch.core.op import OPS, Op
from dispatch.core.problem import Problem
from dispatch.core.rules import Arguments, Outcome, broadcast, check_target
from dispatch.core.step import STORE, Step
from dispatch.eager.requests import Earlier, Request
from dispatch.selection.forcing import current_precision
from dispatch.tensor.operands import checked_target, coerce, desc_of, scalar_desc, usual_desc


def resolve(requests: Sequence[Request], dtype: Any, out: Any) -> Problem:
    """Validate the op and its post-ops. `out` is None, or has been through `checked_out`."""
    op, name = requests[0].op, requests[0].op.name
    operands: list[TensorDesc] = []
    asked = None if dtype is None else dtypes.real_dtype(dtype, f"{name}: dtype")
    step, outcome = _resolve_step(name, requests[0], asked, (), operands)
    steps, shape, like, largest = [step], outcome.shape, outcome.like, outcome.largest
    # The values that the next step can take.
    values: list[TensorDesc] = []
    for request in requests[1:]:
        label = f"{name}: post-op {request.op.name}"
        values.append(contiguous(shape, step.dtype))
        step, after = _resolve_step(label, request, None, values, operands)
        if request.op.unview:
            step, shape, like, values = replace(step, viewed=shape), after.shape, None, []
        elif after.shape != shape and broadcast(shape, after.shape) != shape:
            raise ValueError(f"{label} would enlarge the result from shape {shape} to {after.shape}")
        else:
            largest = 0  # Its values are no longer the op's indices.
        steps.append(step)

    if len(steps) > 1:
        _check_branches_are_taken(name, steps)
    if outcome.largest:
        _check_indices_fit(f"{name}: dtype", outcome.largest, outcome.dtype)
    last = outcome if len(steps) == 1 else Outcome(shape, step.compute, step.dtype, like, largest=largest)
    given = () if out is None else _given_results(op, steps, (last, *outcome.further), out)
    if updates := op.updates and out is None:
        _check_output(f"{name}: {op.operands[0]}", operands[0], last)
        given = operands[:1]
    devices = {desc.device for desc in (*operands, *given, outcome) if desc.device != HOST}
    if len(devices) > 1:
        raise ValueError(f"{name}: the operands are on different devices, {' and '.join(sorted(devices))}")
    device, further = devices.pop() if devices else HOST, len(outcome.further)
    if further:
        indices = tuple(range(len(operands), len(operands) + further))
        args = (*steps[0].args, *zip(op.further_results, indices, strict=True))
        steps[0] = replace(steps[0], args=args, writes=steps[0].writes + indices)
        operands += given[1:] or [_new_result(own, device) for own in outcome.further]
    result = given[0] if given else _new_result(last, device)
    # A view moves the elements that the op leaves alone.
    updates = updates and all([step.viewed is None for step in steps])
    return Problem(tuple(steps), tuple(operands), result, asked, out is not None, current_precision(), further, updates)


def _check_branches_are_taken(name: str, steps: Sequence[Step]) -> None:
    """A post-op that takes no earlier value must not leave the one before it unused."""
    taken = {place + index for place, step in enumerate(steps) for _, index in step.args if index < 0}
    for place, step in enumerate(steps[1:]):
        if min([index for _, index in step.args]) >= 0 and place not in taken and not steps[place].writes:
            raise TypeError(
                f"{name}: post-op {step.op}: dispatch.RESULT must stand for one of {', '.join(OPS[step.op].operands)}"
            )


def _new_result(wanted: Outcome, device: str) -> TensorDesc:
    like, shape, dtype = wanted.like, wanted.shape, wanted.dtype
    return contiguous(shape, dtype, device) if like is None else like.like(shape, dtype, device)


def checked_out(op: Op, out: Any) -> Any:
    """`out` as an array or tensor that shares its memory. For an op with several results, a tuple of those."""
    if not op.further_results:
        return checked_target(out, f"{op.name}: out")
    count = 1 + len(op.further_results)
    if not isinstance(out, tuple | list) or isinstance(out, TensorDesc) or len(out) != count:
        raise TypeError(f"{op.name}: out must be a tuple with an array or tensor for each of the {count} results")
    return tuple([checked_target(target, f"{op.name}: out[{n}]") for n, target in enumerate(out)])


def _given_results(op: Op, steps: Sequence[Step], wanted: Sequence[Outcome], out: Any) -> list[TensorDesc]:
    """`wanted` has the outcome of each result."""
    targets = checked_out(op, out) if op.further_results else (out,)
    # As with NumPy's ufuncs, the operands of an elementwise op broadcast to `out`.
    spreads = len(wanted) == 1 and all([step.family == "elementwise" and not step.writes for step in steps])
    descs = []
    for number, (result, target) in enumerate(zip(wanted, targets, strict=True)):
        where = f"{op.name}: out[{number}]" if op.further_results else f"{op.name}: out"
        descs.append(desc := desc_of(target, where))
        _check_output(where, desc, result, spreads)
        if result.largest:
            _check_indices_fit(where, result.largest, desc.dtype)
    return descs


def _check_output(where: str, desc: TensorDesc, value: Outcome, spreads: bool = False) -> None:
    check_target(where, desc, value.dtype)
    if desc.shape != value.shape and not (spreads and broadcast(desc.shape, value.shape) == desc.shape):
        raise ValueError(f"{where} has shape {desc.shape}, but the result has shape {value.shape}")


def _check_indices_fit(where: str, largest: int, dtype: np.dtype) -> None:
    if largest > dtypes.largest_count(dtype):
        raise TypeError(
            f'{where} is {dtype}, which cannot hold every index up to {largest}; post=("astype", "{dtype}") converts '
            "them all the same"
        )


def _resolve_step(
    label: str, request: Request, dtype: np.dtype | None, values: Sequence[TensorDesc], operands: list[TensorDesc]
) -> tuple[Step, Outcome]:
    """Apply the op's rule, and add the step's operands to `operands`. `values` are those of earlier steps."""
    op, given = request.op, request.operands
    tensors: dict[str, TensorDesc] = {}
    args, previous = [], None
    for name, value in zip(op.operand_names(len(given)), given, strict=True):
        if value is None:
            if op.defaults.get(name, 0) is not None:
                raise TypeError(f"{label}: {name} must be a tensor or a number, got None")
        elif type(value) is Earlier:
            if not values:
                raise TypeError(f"{label}: {name} is {value!r}, which only a post-op can take")
            if -value.index > len(values):
                raise ValueError(f"{label}: {name} is {value!r}, which lies before the op or before a view")
            tensors[name], previous = values[value.index], previous or name
            args.append((name, value.index))
        else:
            desc = tensors[name] = usual_desc(value) or desc_of(coerce(value, f"{label}: {name}"), f"{label}: {name}")
            args.append((name, len(operands)))
            operands.append(desc)
    if values and previous is None and op.unview:
        raise TypeError(f"{label}: dispatch.RESULT must stand for one of {', '.join(op.operands)}")
    writes: tuple[int, ...] = ()
    for name, role in op.roles.items():
        if name in tensors:
            if role.is_number and tensors[name].shape:
                raise TypeError(f"{label}: {name} must be a number, got a tensor of shape {tensors[name].shape}")
            writes += (dict(args)[name],) if role.is_output else ()
    attrs = dict(zip(op.attrs, request.attrs, strict=True)) if op.attrs else {}
    store = tensors.pop(STORE, None)
    outcome = op.rule(Arguments(label, tensors, attrs, dtype, previous, op.roles))
    if store is not None:
        _check_output(f"{label}: {STORE}", store, outcome)
        writes += (args[-1][1],)
    for name, index in args:
        if index >= 0 and (kind := operands[index].scalar):
            if (own := op.role(name).own_dtype) is None:
                own = outcome.compute if outcome.exact else dtypes.carrier(outcome.compute)
            operands[index] = scalar_desc(kind, own)
    step = Step(op.name, op.family, tuple(args), outcome.attrs, outcome.compute, outcome.dtype, outcome.exact, writes)
    return step, outcome
