"""Forcing and excluding implementations, for a call, a block or a process."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from dispatch import registry
from dispatch.definition import find_op


class Rule(NamedTuple):
    forces: bool
    names: tuple[str, ...]
    ops: frozenset[str] | None
    #: Where the rule was made, for messages.
    origin: str


def _from_environment() -> tuple[Rule, ...]:
    rules = []
    for variable in ("DISPATCH_EXCLUDE", "DISPATCH_IMPL"):
        if names := tuple(os.environ.get(variable, "").replace(",", " ").split()):
            rules.append(Rule(variable == "DISPATCH_IMPL", names, None, variable))
    return tuple(rules)


#: The rules in force, farthest first.
_scope: ContextVar[tuple[Rule, ...]] = ContextVar("dispatch_scope", default=_from_environment())  # noqa: B039
current_scope = _scope.get


@contextmanager
def _rule(forces: bool, names: tuple[str, ...], ops: str | Iterable[str] | None, origin: str) -> Iterator[None]:
    for name in names:
        registry.check_name(name, origin)
    chosen = None if ops is None else frozenset(find_op(op).name for op in ([ops] if isinstance(ops, str) else ops))
    token = _scope.set((*_scope.get(), Rule(forces, names, chosen, origin)))
    try:
        yield
    finally:
        _scope.reset(token)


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


_FREE = Policy(None, ())


def policy(op: str, impl: str | None) -> Policy:
    """The nearest forcing wins, and is narrowed only by exclusions that are nearer still, or name fewer than it."""
    if impl is None and not current_scope():
        return _FREE
    rules = [rule for rule in current_scope() if rule.ops is None or op in rule.ops]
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
