"""What a compiled function promises its caller."""

import collections
import copy
import gc
import json
import pickle
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import functions
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.graph import planning, plans, tracer

RANDOM = np.random.default_rng(0)
seeds = st.integers(0, 10**6)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def fused(function, *args):
    return [" ".join(step.fused) for step in dp.compile(function, device="cpu").describe(*args).steps]


@given(seeds, st.sampled_from([("float32",), ("float32", "float16", "float64")]))
def test_random_functions(seed, dtypes):
    functions.check(functions.Function(seed, 14, dtypes), tolerance=2e-4 if len(dtypes) == 1 else 2e-2)


@settings(max_examples=max(settings().max_examples // 2, 1))
@given(seed=seeds, by_hand=st.booleans())
def test_random_functions_on_a_device(device, seed, by_hand):
    function = functions.Function(seed, 7)
    if by_hand:
        plan = functions.check(function, device="opencl")
        assert all(step.place != "cpu" for step in plan.steps if step.impl != "transfer" and step.problem.result.shape)
    else:
        with dp.force("opencl"):
            functions.check(function, dp.to_device)


def test_it_is_traced_once_for_each_signature():
    traced = []

    @dp.compile
    def scaled(x, factor=1.0):
        traced.append(factor)
        return x * factor

    x = normal(5)
    for factor in (1.0, 1.0, 1, 0.0, -0.0, np.nan, np.nan, np.float32(2), np.float32(2)):
        assert scaled(x, factor).tobytes() == (x * factor).tobytes()
    scaled(normal(5), 1.0), scaled(normal(6), 1.0), scaled(x[::-1], 1.0)
    assert len(traced) == 8


def test_arguments_and_results_nest():
    Pair = collections.namedtuple("Pair", "first second")

    @dp.compile
    def function(pair, *, table):
        return {"sum": [pair.first + table["a"][0], 3], "pair": Pair(None, -pair.second)}

    x, y = normal(4), normal(4)
    result = function(Pair(x, y), table={"a": (y, "word")})
    assert result["sum"][1] == 3 and result["pair"].first is None
    np.testing.assert_array_equal([result["sum"][0], result["pair"].second], [x + y, -y])


@pytest.mark.parametrize(
    "asking", [bool, float, np.asarray, np.sort, lambda x: x.tolist(), lambda x: range(x.argmax())]
)
def test_asking_for_a_value_names_the_line(asking):
    def function(x):
        return asking(x.sum())

    with pytest.raises(TypeError, match=r"test_compile.py, line \d+ .*(asking|lambda).*traced tensor"):
        dp.compile(function)(normal(3))


def test_what_a_plan_cannot_repeat_is_refused(monkeypatch):
    x, kept = normal(3), []
    dp.compile(lambda x: kept.append(x) or x + 1)(x)
    primitive = dp.describe("relu", x).create()
    for use in (dp.relu, primitive, np.asarray, dp.compile(dp.relu), lambda own: dp.compile(lambda x: x + own)(x)):
        dp.relu(x)
        with pytest.raises(TypeError, match="traced tensor"):
            use(kept[0])
    with pytest.raises(TypeError, match="changed a list or dict"):
        dp.compile(lambda state: state.update(x=state["x"] + 1))({"x": x})
    with pytest.raises(TypeError, match="returned a set"):
        dp.compile(lambda x: {1})(x)
    with pytest.raises(TypeError, match="a set has none"):
        dp.compile(lambda x, y: x)(x, {1})
    with pytest.raises(ValueError, match="read-only"):
        dp.compile(lambda x: dp.relu(x, out=x))(np.frombuffer(bytes(12), np.float32))
    monkeypatch.setattr(tracer, "MOST_NODES", 10)
    with pytest.raises(ValueError, match="over 10 calls"):
        dp.compile(lambda x: [-x for _ in range(11)])(x)


def test_a_captured_array_is_read_in_every_call_and_a_result_is_the_callers_own():
    weights, total, primitive = normal(6), np.zeros(6, np.float32), dp.describe("negative", normal(6)).create()

    @dp.compile
    def function(x):
        dp.add(total, x, out=total)
        return primitive(weights), total, x, dp.zeros(6), dp.relu(x), dp.relu(x)

    x = normal(6)
    first = function(x)
    copies = [own.copy() for own in first]
    weights *= 2
    second = function(x)
    np.testing.assert_array_equal(first, copies)
    np.testing.assert_array_equal(second[:2], [-weights, 2 * x])
    arrays = [*first, *second, x, total]
    assert not any(np.shares_memory(a, b) for n, a in enumerate(arrays) for b in arrays[:n])


def test_an_array_that_the_function_makes_is_new_in_every_call():
    @dp.compile
    def function(x):
        total, halves = np.ones(4, np.float32), dp.empty((2, 4), device="cpu")
        dp.add(total[:2], x[:2], out=total[:2])
        halves[0], halves[1] = total, x * np.arange(4, dtype=np.float32)
        return halves

    for x in normal(3, 4):
        np.testing.assert_array_equal(
            function(x), [1 + x * np.float32([1, 1, 0, 0]), x * np.arange(4, dtype=np.float32)]
        )


def test_arguments_may_share_memory_in_one_call_and_not_in_the_next():
    def function(x, y):
        before = y * 2
        x += 1
        return before + y

    compiled = dp.compile(function)
    for cut in (np.s_[8:], np.s_[:8], np.s_[4:12], np.s_[8:]):
        ours, theirs = np.arange(16.0), np.arange(16.0)
        np.testing.assert_array_equal(compiled(ours[:8], ours[cut]), function(theirs[:8], theirs[cut]))
        np.testing.assert_array_equal(ours, theirs)


def test_unusual_tensors(torch):
    x, weight = normal(2, 6, 3, 3), dp.constant(normal(5, 3))
    function = dp.compile(lambda x, weight: (dp.relu(x) + 1, dp.linear(x, weight)))
    for own in (x.astype(">f4"), dp.reorder(x, "nc4hw4"), torch.from_numpy(x), dp.astype(x, "bfloat16"), x[:0]):
        for matrix in (weight, dp.constant(normal(5, 3))):
            for got, expected in zip(function(own, matrix), function.__wrapped__(own, matrix), strict=True):
                assert type(got) is type(expected)
                np.testing.assert_allclose(*[np.asarray(y, float) for y in (got, expected)], atol=1e-5)


def test_a_bad_index_raises_between_the_writes_around_it(family):
    @dp.compile
    def function(log, table, indices):
        log += 1
        taken = dp.take(dp.exp(table), indices)
        log += 10
        return taken * 1

    log = np.zeros(1, np.float32)
    with pytest.raises(IndexError, match="7"):
        function(log, normal(3), np.array([0, 7]))
    assert log[0] == 1 and function(log, np.zeros(3, np.float32), np.array([0, 2])).tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:invalid")
def test_fusing_rounds_half_values_as_memory_would():
    def function(x):
        return dp.floor((x + 1000) - 1000), dp.isnan(dp.exp(x * 9) - dp.exp(x * 9))

    x = np.linspace(0, 2, 999, dtype=np.float16)
    assert len(fused(function, x)) == 1
    np.testing.assert_array_equal(dp.compile(function)(x), function(x))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: (dp.exp(x) * dp.tanh(x), x + 1, -x), ["tanh exp multiply add negative"]),
        (lambda x: dp.gelu(x @ x.T).reshape(-1) + 1, ["matmul gelu add"]),
        (lambda x: dp.sum(dp.relu(x) * x, axis=1), ["relu multiply sum"]),
        (lambda x: dp.layer_norm(x * x[0]) + x, ["multiply layer_norm add"]),
        (lambda x: dp.concatenate([dp.softmax(x), dp.exp(x)], 1), ["softmax", "exp"]),
        (lambda x: (total := x + x[::-1], dp.rms_norm(total)), ["add rms_norm"]),
        (lambda x: (total := x + x[::-1], dp.rms_norm(total, total[0])), ["add", "rms_norm"]),
        (lambda x: (dp.exp(x), dp.sin(x) + dp.sin(x))[1], ["sin add"]),
    ],
)
def test_what_is_fused(function, expected):
    x = normal(48, 64)
    assert fused(function, x) == expected
    for got, wanted in zip(dp.compile(function)(x), function(x), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


def test_a_product_of_one_row_computes_the_norm_before_it(family):
    gain, weight = normal(200), dp.constant(normal(30, 200))
    text = "rms_norm x=f32:1x200{0} out=f32:1x200{0} into=x linear x=f32:1x200{0} weight=f32:30x200{0}"
    described = dp.describe(text.format("@device" * (family == "opencl")))
    if family == "reference":
        assert "cannot compute an operand as it loads it" in described.candidates[0].reason
        return
    x, weight = (dp.to_device(own, described.problem.result.device) for own in (gain[None] * 1e25, np.array(weight)))
    np.testing.assert_allclose(described.create()(x, weight, x), dp.linear(dp.rms_norm(x), weight), atol=1e-4)


def test_forcing_and_users_implementations():
    class Mine(dp.Implementation):
        name, ops, calls = "mine:negative", ("negative",), 0

        def terms(self, problem):
            return {"calls": 1}

        def build(self, problem):
            return lambda x, out: setattr(self, "calls", self.calls + 1) or np.negative(x, out=out)

    x, function = normal(8, 9), dp.compile(lambda x: dp.exp(-dp.relu(x.T, impl="reference")))
    with dp.register(mine := Mine()), dp.force("mine", ops=["negative"]), dp.exclude("numba:serial", "opencl"):
        np.testing.assert_allclose(function(x), np.exp(-np.maximum(x.T, 0)), rtol=1e-6)
        impls = [step.impl for step in function.describe(x).steps]
    assert impls[:2] == ["reference:numpy", "mine:negative"] and impls[2] != "numba:serial" and mine.calls == 1
    assert len(function.describe(x).steps) == 2
    with dp.force("numba:tiled-serial"), pytest.raises(dp.Unimplemented, match="no kernel for negative"):
        function(x)


def test_a_perf_log_has_the_steps(tmp_path, data_folder):
    weight, log = dp.constant(normal(64, 64)), tmp_path / "log"
    function, x = dp.compile(lambda x: dp.relu(dp.gelu(x @ weight) + x[::-1]).sum(0) + (x * x).sum(0)), normal(16, 64)
    function(x)
    with dp.perf_log(log):
        for _ in range(3):
            function(x)
    steps = function.describe(x).steps
    assert [json.loads(line)["problem"] for line in log.read_text().splitlines()] == [str(s.problem) for s in steps] * 3
    assert len(dp.report(log).rows) == dp.fit(log).verdicts[0].problems == len(steps)
    assert "into=" in log.read_text() and not dp.warm(log).skipped


def test_the_plan_prints_and_takes_descriptions():
    plan = dp.compile(lambda x: dp.softmax(x @ x) + x, device="cpu").describe(dp.TensorDesc((64, 64)))
    head, names, first, second = str(plan).splitlines()
    assert head.endswith("16.0 KiB for intermediates") and "softmax + add" in second and plan.steps[0].impl in first
    assert names.split() == ["step", "ops", "result", "layout", "place", "implementation", "predicted", "alive"]
    for step in plan.steps:
        assert step.seconds == min(own.seconds for own in step.candidates if own.impl.startswith("numba"))


def test_threads_and_nesting():
    inner = dp.compile(lambda x: dp.softmax(x @ x))
    outer, inputs = dp.compile(lambda x: inner(inner(x) * 9) + x), normal(64, 40, 40)
    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(outer, inputs))
    np.testing.assert_allclose(got, [inner(inner(x) * 9) + x for x in inputs], atol=1e-5)
    assert len(outer.describe(inputs[0]).steps) == 4


class Layer:
    def __init__(self):
        self.weight = normal(3)

    @dp.compile
    def __call__(self, x):
        return x * self.weight

    @classmethod
    @dp.compile
    def doubled(cls, x):
        return x * 2


def test_a_method_has_plans_for_each_object_which_go_with_it():
    first, x = Layer(), normal(3)
    np.testing.assert_array_equal(Layer.doubled(first(x)), 2 * x * first.weight)
    for other in (Layer(), copy.copy(first), copy.deepcopy(first), pickle.loads(pickle.dumps(first))):
        other.weight = normal(3)
        np.testing.assert_array_equal([first(x), other(x)], [x * first.weight, x * other.weight])
    weight = weakref.ref(first.weight)
    del first, other
    gc.collect()
    assert weight() is None


def test_plans_are_kept_within_a_bound_and_share_their_folded_constants(monkeypatch):
    monkeypatch.setattr(plans, "CAPACITY_BYTES", 200_000)
    weight = dp.constant(normal(8, 8))
    function = dp.compile(lambda x: x @ dp.tanh(weight))
    steps = [function.describe(normal(rows, 8)).steps for rows in range(1, 40)]
    assert 150_000 < plans.nbytes() <= 200_000
    assert len({own[0].refs[1].buffer.value.ctypes.data for own in steps}) == 1
    dp.cache_clear()
    assert plans.nbytes() == 0


def test_folding_keeps_only_what_plans_read_and_that_counts(monkeypatch):
    weight, x = dp.constant(normal(500, 500)), normal(500)

    @dp.compile(device="cpu")
    def function(x, factor):
        scaled = weight
        for _ in range(10):
            scaled = scaled * factor
        return x * scaled

    function(x, 0.5)
    monkeypatch.setattr(plans, "CAPACITY_BYTES", 3 * weight.nbytes)
    tracemalloc.start()
    for factor in range(1, 9):
        np.testing.assert_allclose(function(x, factor), x * np.array(weight) * float(factor) ** 10, rtol=1e-5)
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < 6 * weight.nbytes


def test_numpy_and_the_arrays_that_a_function_writes():
    def summing(x):
        total = np.zeros(3, np.float32)
        for row in x:
            total += row
        return total / 2

    def changing(x):
        index = np.zeros(1, int)
        first = dp.take(x, index)
        index[0] = 1
        return first

    compiled = dp.compile(summing)
    for x in normal(2, 4, 3):
        np.testing.assert_allclose(compiled(x), summing(x), rtol=1e-6)
    with pytest.raises(TypeError, match="NumPy changed an array"):
        dp.compile(changing)(x)
    swapped, adding = np.zeros(3, ">f4"), dp.compile(lambda a, b: (dp.add(a, 1, out=a), b * 1))
    assert adding(swapped, swapped[:])[1].tolist() == [1] * 3 and adding(swapped, x)[0] is swapped and swapped[0] == 2


def test_places_and_implementations_that_differ(device):
    x = normal(40, 50)
    for forced, place, own in (("numba", None, dp.to_device(x)), ("opencl", "cpu", x), ("numba", device.name, x)):
        with dp.force(forced):
            np.testing.assert_allclose(dp.compile(lambda x: dp.sum(x * x), device=place)(own), (x * x).sum(), rtol=1e-5)
    for source, target in (("cpu", device.name), (device.name, "cpu")):
        function = dp.compile(lambda x, target=target: dp.to_device(dp.to_device(x, target) * 2, target))
        assert function(dp.to_device(x, source)).device == target


def test_a_function_that_finds_no_room_on_the_device_it_chose_runs_on_the_host(device, monkeypatch):
    def refuse():
        raise dp.AllocationError("it is full")

    monkeypatch.setattr(planning.Planner, "_tempting_device", lambda self, steps: device)
    monkeypatch.setattr(planning.Planner, "_offer_places", _everything_on(device))
    monkeypatch.setattr(device, "allocator", lambda nbytes: refuse)
    x, function = normal(9), dp.compile(lambda x: dp.exp(x))
    with pytest.warns(dp.FallbackWarning, match="it is full"):
        np.testing.assert_allclose(function(x), np.exp(x), rtol=1e-6)
    assert [step.place for step in function.describe(x).steps] == ["cpu"]


def _everything_on(device):
    def offer(planner, may_move):
        for unit in planner.units:
            unit.places = (unit.ways[0][0].origin.place or (device.name if planner.prices.device else "cpu"),)

    return offer
