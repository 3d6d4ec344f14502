"""Prices and choices, under the shipped models."""

import itertools
from unittest import mock

import pytest

import dispatch as dp
from dispatch.core import host
from dispatch.core.device import Device
from dispatch.heuristics.model import store
from dispatch.heuristics.tuning import workloads
from dispatch.tensor import devices


@pytest.fixture
def gpu(monkeypatch):
    """The GPU of the shipped model, as far as pricing asks."""
    (facts,) = [e.facts for e in store.shipped().hardware.values() if getattr(e.facts, "kind", "") == "gpu"]
    device = mock.Mock(Device, facts=facts, flushes_subnormals=False)
    device.name = "cl9"
    monkeypatch.setattr(devices, "find", lambda wanted=None: device)


@pytest.mark.parametrize(("threads", "place"), [(1, ""), (2, ""), (16, ""), (16, "@device")])
def test_floors_never_hide_the_cheapest_candidate(monkeypatch, gpu, threads, place):
    monkeypatch.setattr(host, "usable_threads", lambda: threads)
    for problem in itertools.islice(workloads.drawn(threads, [place]), 200):
        choice = dp.describe(problem).choice
        allowed = [c for c in dp.describe(problem).candidates if c.reason is None and c.only_if_forced is None]
        assert choice.impl == min(allowed, key=lambda candidate: candidate.seconds).impl, problem


def test_a_hopeless_candidate_is_never_planned():
    descriptor = dp.describe("matmul a=f32:2000x2000 b=f32:2000x2000")
    assert descriptor.impl.startswith("numba:tiled")
    assert not {"reference:numpy", "numba:serial"} & descriptor._considered.keys()


@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_no_floor_is_above_its_price(python, vector_bytes):
    """In a process of its own, as planning remembers what it works out from the vectors' width."""
    python(
        f"""
        import itertools
        from dispatch.impls.numba.planning import arrange
        arrange.vector_bytes = lambda: {vector_bytes}
        from dispatch.heuristics.tuning import workloads
        from dispatch.selection.descriptor import _floors
        for text in itertools.islice(workloads.drawn(3, [""]), 600):
            own = dp.describe(text)
            step, operations = own.problem.steps[0], own.problem.operations
            for fixed, each, _, impl in _floors(step.op, step.accumulator.itemsize, own.pricer, own.policy, False):
                price = operations and "parallel" not in impl.name and own._ask(impl).seconds
                assert not price or fixed + each * operations <= price * 1.000001, (text, impl.name)
        """
    )


def test_the_shipped_models_were_fitted_to_todays_terms_and_price_them_all(python):
    python("import runpy; runpy.run_module('stamp', run_name='__main__')")
