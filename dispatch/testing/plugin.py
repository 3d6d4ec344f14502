"""A pytest plugin that runs a test on each implementation: `pytest_plugins = ["dispatch.testing.plugin"]`."""

from collections.abc import Generator, Iterator
from typing import Any

import pytest

from dispatch.core.errors import Unimplemented
from dispatch.selection.forcing import force
from dispatch.selection.registry import implementations, matches


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--dispatch-impl",
        action="append",
        metavar="NAME",
        help="run dispatch_impl only on this implementation or family",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "dispatch_ops(*ops): dispatch_impl forces only these ops")


def _marked_ops(node: Any) -> tuple[str, ...] | None:
    marker = node.get_closest_marker("dispatch_ops")
    return marker.args if marker and marker.args else None


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    is_chosen = any(
        "dispatch_impl" in mark.args[0] for mark in metafunc.definition.iter_markers("parametrize") if mark.args
    )
    if "dispatch_impl" in metafunc.fixturenames and not is_chosen:
        wanted, ops = metafunc.config.getoption("--dispatch-impl"), _marked_ops(metafunc.definition) or [None]
        for name in wanted or ():
            if not any(matches(known, [name]) for known in implementations()):
                raise pytest.UsageError(f"--dispatch-impl {name} is none of {', '.join(implementations())}")
        names = [name for name in implementations() if all(name in implementations(op) for op in ops)]
        metafunc.parametrize("dispatch_impl", [n for n in names if not wanted or matches(n, wanted)], indirect=True)


@pytest.fixture
def dispatch_impl(request: pytest.FixtureRequest) -> Iterator[str]:
    """The name of each implementation in turn, which is forced meanwhile. The test is skipped where it cannot run."""
    with force(request.param, _marked_ops(request.node)):
        yield request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, object, object]:
    try:
        return (yield)
    except Unimplemented as error:
        if "dispatch_impl" not in getattr(item, "fixturenames", ()):
            raise
        pytest.skip(str(error))


pytest_runtest_setup = pytest_runtest_call
