"""What narrows or widens the choice for a call, a block or a process: forcing, excluding, and precision."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from dispatch.core.op import op_behind
from dispatch.selection import registry


class Rule(NamedTuple):
    forces: bool
    names: tuple[str, ...]
    ops: frozenset[str] | None
    #: Where the rule was made, for messages.
    origin: str


PRECISIONS = ("strict", "fast")

#: The precision, the rules in force, farthest first, and whether calls are being traced. It is part of every call's
#: key, so a traced call never finds a primitive to run.
Scope = tuple[str, tuple[Rule, ...], bool]


def checked_precision(name: object, where: str) -> str:
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"{where} must be 'strict' or 'fast', got {name!r:.40}")
    return name


def _from_environment() -> Scope:
    rules = []
    for variable in ("DISPATCH_EXCLUDE", "DISPATCH_IMPL"):
        if names := tuple(os.environ.get(variable, "").replace(",", " ").split()):
            rules.append(Rule(variable == "DISPATCH_IMPL", names, None, variable))
    name = checked_precision(os.environ.get("DISPATCH_PRECISION") or "strict", "DISPATCH_PRECISION")
    return name, tuple(rules), False


_scope: ContextVar[Scope] = ContextVar("dispatch_scope", default=_from_environment())  # noqa: B039
current_scope = _scope.get


def current_precision() -> str:
    return _scope.get()[0]


@contextmanager
def within(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


@contextmanager
def _within(name: str | None, *rules: Rule) -> Iterator[None]:
    outer, others, is_tracing = _scope.get()
    with within((name or outer, (*others, *rules), is_tracing)):
        yield


def precision(name: str) -> AbstractContextManager[None]:
    """Within the block, in this thread or task, keep to the usual errors ("strict"), or allow larger ones ("fast").

    docs/numerics.md says what "fast" lets in, and how large each error is.
    """
    return _within(checked_precision(name, "precision"))


def _rule(
    forces: bool, names: tuple[str, ...], ops: str | Iterable[str] | None, origin: str
) -> AbstractContextManager[None]:
    for name in names:
        registry.check_name(name, origin)
    chosen = None if ops is None else frozenset(op_behind(op).name for op in ([ops] if isinstance(ops, str) else ops))
    return _within(None, Rule(forces, names, chosen, origin))


def force(impl: str, ops: str | Iterable[str] | None = None) -> AbstractContextManager[None]:
    """Within the block, in this thread or task, run `ops` (default: all) on `impl` or raise `Unimplemented`."""
    return _rule(True, (impl,), ops, "force")


def exclude(*impls: str, ops: str | Iterable[str] | None = None) -> AbstractContextManager[None]:
    """Within the block, in this thread or task, rule out the named implementations or families."""
    return _rule(False, impls, ops, "exclude")


class Policy(NamedTuple):
    """What the rules come to for one call."""

    forced: Rule | None
    excluded: tuple[Rule, ...]

    def objection(self, name: str) -> str | None:
        for rule in self.excluded:
            if registry.matches(name, rule.names):
                return f"ruled out by {rule.origin}"
        return None

    def wants(self, name: str) -> bool:
        return self.forced is None or registry.matches(name, self.forced.names)


FREE = Policy(None, ())


def on_the_host(own: Policy) -> Policy:
    """With all that runs on a device ruled out, unless it is forced."""
    names = tuple([impl.name for impl in registry.on_no_device()])
    return own if own.forced else Policy(None, (*own.excluded, Rule(False, names, None, 'device="cpu"')))


def policy(op: str, impl: str | None) -> Policy:
    """The nearest forcing wins, and is narrowed only by exclusions that are nearer still, or name fewer than it."""
    in_force = current_scope()[1]
    if impl is None and not in_force:
        return FREE
    rules = [rule for rule in in_force if rule.ops is None or op in rule.ops]
    if impl is not None:
        rules.append(Rule(True, (impl,), None, f"{op}: impl"))
    forced, excluded = None, []
    for rule in reversed(rules):
        for name in rule.names:
            registry.check_name(name, rule.origin)
        if rule.forces:
            forced = forced or rule
        elif forced is None:
            excluded.append(rule)
        else:
            narrower = tuple(name for name in rule.names if ":" in name and name not in forced.names)
            excluded.append(
                rule._replace(names=tuple(name for name in narrower if registry.matches(name, forced.names)))
            )
    return Policy(forced, tuple(excluded))
