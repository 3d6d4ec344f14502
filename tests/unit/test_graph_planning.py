"""Choosing for a graph, on the prices that were recorded on a machine with a GPU. No kernel is compiled."""

import itertools
import math
import random
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.core import changes, host
from dispatch.core.device import Device, DeviceFacts
from dispatch.core.strides import followed
from dispatch.graph import memory, solver
from dispatch.graph.capture import capture
from dispatch.graph.nodes import live
from dispatch.graph.planning import Planner
from dispatch.graph.pricing import seconds_of
from dispatch.heuristics.model import store
from dispatch.impls.opencl.backend import OpenClBackend
from dispatch.tensor import devices


@Device.register
class Recorded(SimpleNamespace):
    __hash__ = object.__hash__


@pytest.fixture
def gpu(monkeypatch):
    entries = store.shipped().hardware.values()
    (own,) = [entry for entry in entries if type(entry.facts) is DeviceFacts and entry.facts.kind == "gpu"]
    (cpu,) = [entry for entry in entries if entry.origin == own.origin and entry is not own]
    device = Recorded(name="gpu0", facts=own.facts, flushes_subnormals=False)
    with monkeypatch.context() as patch:
        patch.setattr(OpenClBackend, "find_device", lambda self, wanted: device)
        patch.setattr(devices, "_known", {})
        patch.setattr(host, "facts", lambda: cpu.facts)
        patch.setattr(host, "usable_threads", lambda: cpu.threads)
        changes.announce()
        yield device
    changes.announce()


def planner_of(function, *shapes):
    tensors = [dp.TensorDesc(shape) for shape in shapes]
    graph = capture(function, (tensors, {}), tensors, None).graph
    graph.nodes = live(graph.nodes)
    return Planner(graph, "cpu")


def small_network(seed):
    source = random.Random(seed)
    channels, side = source.choice([4, 32, 128]), source.choice([8, 40, 120])
    weight, choices = dp.constant(np.zeros((channels, channels, 3, 3), "f4")), source.choices(range(6), k=3)

    layers = [
        lambda x, earlier: dp.relu(dp.conv2d(x, weight, padding=1)),
        lambda x, earlier: dp.conv2d(x, weight, padding=1) + earlier,
        lambda x, earlier: dp.softmax(x * 2, axis=1),
        lambda x, earlier: dp.group_norm(x, 2) * earlier,
        lambda x, earlier: dp.max_pool2d(x, 3, stride=1, padding=1),
        lambda x, earlier: x - x.mean(3, keepdims=True),
    ]

    def function(x):
        earlier = x
        for kind in choices:
            earlier, x = x, layers[kind](x, earlier)
        return x

    return function, (1, channels, side, side)


@pytest.mark.parametrize("seed", range(12))
def test_the_plan_is_the_best_of_all_and_no_slower_than_op_by_op(seed, gpu):
    planner = planner_of(*small_network(seed))
    planner.prices.device = gpu
    own = planner.assignment(may_move=True)
    regions = [*own.place_of.values(), *own.layout_of.values()]

    def seconds(choice):
        """Of the steps themselves, with just the transfers that these places need."""
        values = dict(zip(regions, choice, strict=True))
        place = {unit: unit.places[values[n]] for unit, n in own.place_of.items()}
        for buffer, n in own.state_of.items():
            home = next((place[unit] for unit in own.units if buffer in unit.writes), "cpu")
            needed = {place[unit] for unit in own.units if buffer in unit.buffers} | {own.wanted.get(buffer, home)}
            values[n] = own.options[n].index((home, needed != {home}))
        return seconds_of(own.steps([values[n] for n in range(len(own.options))]))

    best = min(map(seconds, itertools.product(*[range(len(own.options[n])) for n in regions])))
    assert planner_of(*small_network(seed)).plan("").seconds == pytest.approx(best)
    alone = [planner.prices.steps(node, "cpu", lambda ref: ref) for node in planner.graph.nodes]
    assert best <= sum(map(seconds_of, alone)) * (1 + 1e-9)


def test_a_function_moves_to_the_gpu_where_the_whole_of_it_pays(gpu):
    def places(depth, size):
        def function(x):
            for _ in range(depth):
                x = dp.softmax(x)
            return x

        return [step.place for step in planner_of(function, (size, size)).plan("").steps]

    assert places(1, 2048) == ["cpu"] and places(40, 8) == ["cpu"] * 40
    assert places(40, 2048) == ["gpu0"] * 41 + ["cpu"]


@settings(max_examples=60)
@given(st.integers(0, 10**6))
def test_the_solver_finds_the_least_sum(seed):
    values = np.random.default_rng(seed)
    sizes = values.integers(2, 4, 7).tolist()
    scopes = [values.permutation(7)[: values.integers(1, 4)].tolist() for _ in range(10)]
    costs = [solver.Cost(scope, values.random([sizes[n] for n in scope])) for scope in scopes]

    def total(choice):
        return sum(cost.at(choice) for cost in costs)

    assert total(solver.least(sizes, costs)) == pytest.approx(min(map(total, itertools.product(*map(range, sizes)))))


def test_the_solver_ends_on_a_dense_problem_with_no_worse_than_zeros():
    values = np.random.default_rng(0)
    costs = [solver.Cost(pair, values.random((2, 2))) for pair in itertools.combinations(range(40), 2)]
    found = solver.least([2] * 40, costs)
    assert sum(cost.at(found) for cost in costs) < sum(cost.at([0] * 40) for cost in costs)


@settings(max_examples=60)
@given(st.integers(0, 10**6), st.sampled_from([2**62, 1 << 15]))
def test_an_arena_keeps_apart_what_is_alive_together(seed, capacity):
    source, blocks = random.Random(seed), {}
    for step in range(source.randrange(1, 120)):
        last = min(step + 1 + int(source.expovariate(0.3)), 120)
        blocks[step, "cpu"] = memory.Block(source.choice([1, 2, 3, 4, 8]) * source.choice([1000, 1024]), step, last)
    arenas = memory.arenas_of(blocks, 121, lambda place: capacity)
    for (a, first), (b, second) in itertools.combinations(blocks.items(), 2):
        (arena, start), (other, other_start) = arenas.homes[a], arenas.homes[b]
        is_apart = arena != other or start + first.nbytes <= other_start or other_start + second.nbytes <= start
        assert is_apart or first.last < second.first
    assert max(arenas.sizes.values()) <= capacity
    assert capacity < 2**62 or sum(arenas.sizes.values()) <= 1.2 * max(arenas.alive)


@settings(max_examples=300)
@given(st.integers(0, 10**6))
def test_a_view_that_is_followed_has_the_same_elements(seed):
    source = random.Random(seed)
    shape = tuple(source.choices([1, 2, 3, 4, 6], k=source.randrange(1, 5)))
    logical = np.arange(math.prod(shape)).reshape(shape)
    old, new = (
        np.ascontiguousarray(logical.transpose(order)).transpose(np.argsort(order))
        for order in (source.sample(range(len(shape)), len(shape)) for _ in range(2))
    )
    view = old
    for _ in range(3):
        view = view.T if source.random() < 0.3 else view[..., source.choice([np.s_[::-1], np.s_[-2:], np.s_[::2]])]
        flat = view.reshape(view.shape[0], -1)
        view = flat if source.random() < 0.3 and np.shares_memory(flat, old) else view
    strides = [tuple(stride // 8 for stride in own.strides) for own in (view, old, new)]
    found = followed(view.shape, strides[0], (view.ctypes.data - old.ctypes.data) // 8, shape, *strides[1:])
    assert found or strides[1] != strides[2]
    if found:
        places = found[1] + np.tensordot(found[0], np.indices(view.shape), 1)
        np.testing.assert_array_equal(new.ravel("K")[places], view)
