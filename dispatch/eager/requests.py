"""The steps of a call as the caller gave them, with `post=` taken apart. Nothing is validated against a shape yet."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from msgspec import Struct

from dispatch.core.names import unknown
from dispatch.core.op import OPS, Op
from dispatch.core.step import PREVIOUS, STORE
from dispatch.tensor.operands import checked_target

#: The most that a caller may write, and the most steps that a compiled function fuses into one problem.
MAX_POST_OPS, MAX_STEPS = 32, 128


class Fused(list[Any]):
    """The post-ops in a problem's text, which may come from a compiled function."""


class Earlier:
    """In a post-op, marks an argument that is the value of an earlier step. Get one from `earlier`."""

    def __init__(self, index: int) -> None:
        #: As in `Step.args`.
        self.index = index

    def __repr__(self) -> str:
        return "dispatch.RESULT" if self.index == PREVIOUS else f"result{self.index}"

    def __reduce__(self) -> tuple[Any, ...]:
        return earlier, (self.index,)


@cache
def earlier(index: int) -> Earlier:
    return Earlier(index)


#: The result so far.
RESULT = earlier(PREVIOUS)


class Request(Struct):
    """One step as the caller gave it, with every argument in its place."""

    op: Op
    operands: Sequence[Any]
    attrs: Sequence[Any]


_bare_steps: dict[str, Request] = {}


def bind_post(op: Op, attrs: Sequence[Any], post: Any) -> list[Request]:
    if not isinstance(post, list):
        post = [post]
    elif len(post) > MAX_POST_OPS and (type(post) is not Fused or len(post) >= MAX_STEPS):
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
        known = [key for key, other in OPS.items() if other.fusable or other.unview]
        raise unknown(f"post-op of {main.name}:", name, known)
    if not (op.fusable or op.unview):
        raise ValueError(f"{main.name}: {name} cannot be a post-op, as it is not elementwise, nor a view")
    keywords = given.pop() if given and type(given[-1]) is dict else None
    if keywords and STORE in keywords and op.fusable:
        own = _bind_step(main, main_attrs, (name, *given, {key: keywords[key] for key in keywords.keys() - {STORE}}))
        where, store = f"{main.name}: post-op {name}: {STORE}", keywords[STORE]
        if type(store) is Earlier:
            raise TypeError(f"{where} must be an array or a tensor, got {store!r}")
        return Request(op, [*own.operands, checked_target(store, where)], own.attrs)
    for value in (*given, *keywords.values()) if keywords else given:
        if type(value) is Earlier:
            break
    else:
        # With its first operand given by name, a step starts a branch that later steps take.
        if given or op.operands[0] not in (keywords or ()):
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
