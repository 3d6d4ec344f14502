"""Descriptors, primitives, forcing, and users' own implementations."""

import asyncio
import pickle
import threading

import numpy as np
import pytest

import dispatch as dp
from dispatch.heuristics.model import store
from dispatch.heuristics.model.costs import Cost, Hardware, Model

X = np.random.default_rng(0).standard_normal((2, 6, 4, 4), np.float32)
SIX = np.linspace(1, 2, 6, dtype=np.float32)


class Relu(dp.Implementation):
    name, ops, dtypes = "mine:relu", ("relu",), ("float32",)

    def __init__(self):
        self.seen = []

    def unsupported(self, problem):
        return "it takes 1000 elements or fewer" if problem.result.size > 1000 else None

    def terms(self, problem):
        return {"calls": 1}

    def build(self, problem):
        def kernel(x, out):
            self.seen.append((x.dtype, x.flags.c_contiguous, out.dtype, out.flags.c_contiguous))
            np.maximum(x, 0, out=out)

        return kernel


@pytest.fixture
def free():
    """A model by which "mine:relu" costs nothing."""
    facts = dp.core.host.facts()
    store.use(Model({facts.hardware: Hardware(facts, 1, {"mine:relu": Cost(1, {"calls": 1e-12})})}))
    yield
    dp.load_model(None)


def test_the_shipped_model_sends_tiny_problems_to_one_thread_and_large_ones_to_many(threads):
    assert dp.describe("group_norm", dp.TensorDesc((1, 4, 4, 4)), 2).impl == "numba:serial"
    assert dp.describe("group_norm", dp.TensorDesc((2, 320, 64, 64)), 32, post="silu").impl == "numba:parallel"
    assert dp.describe("gelu", dp.TensorDesc((10**6, 10**5))).impl == "numba:parallel"
    dp.set_num_threads(1)
    assert dp.describe("group_norm", dp.TensorDesc((2, 320, 64, 64)), 32, post="silu").impl == "numba:serial"


def test_a_problem_on_a_gpu_stays_there(device, monkeypatch):
    # Whatever the device is, it is priced as the GPU of the shipped model.
    (gpu,) = [e.facts for e in store.shipped().hardware.values() if getattr(e.facts, "kind", "") == "gpu"]
    monkeypatch.setattr(device, "facts", gpu)
    descriptor = dp.describe("group_norm", dp.TensorDesc((2, 320, 64, 64), device=device.name), 32)
    on_host = next(candidate for candidate in descriptor.candidates if candidate.impl == "numba:serial")
    assert [work.cost for work in on_host.work] == ["numba:serial", "transfer", "transfer"]
    assert descriptor.impl.startswith("opencl")


def test_the_table_shows_every_candidate_with_its_terms_or_its_reason():
    descriptor = dp.describe("relu", X.astype(np.uint32))
    assert all((c.seconds is None) != (c.reason is None) for c in descriptor.candidates)
    assert "unimplemented: there is no kernel for operands of dtype uint32" in str(descriptor)
    assert "*  reference:numpy" in str(descriptor)
    assert " calls" in str(descriptor)


def test_a_primitive_keeps_its_scalars_and_takes_the_tensors_in_order():
    options = {"eps": 0.5, "post": [("multiply", 3), ("add", X)]}
    run = dp.describe("group_norm", dp.TensorDesc(X.shape), 2, None, SIX, **options).create()
    expected = dp.group_norm(X, 2, None, SIX, **options)
    np.testing.assert_array_equal(run(X, SIX, X), expected)
    for out in (np.empty_like(X), np.empty((*X.shape, 2), np.float32)[..., 0]):
        assert run(X, dp.constant(SIX), X, out=out) is out
        np.testing.assert_array_equal(out, expected)
    with pytest.raises(TypeError, match=r"takes 3 tensors \(x, bias, b\), got 2"):
        run(X, SIX)
    for wrong in (X[:1], X.astype(np.float64), dp.reorder(X, "nhwc"), dp.reorder(X, "nc4hw4")):
        with pytest.raises(ValueError, match="x does not match"):
            run(wrong, SIX, X)


def test_forcing_never_falls_back():
    with pytest.raises(dp.Unimplemented, match="no kernel for operands of dtype uint32") as caught:
        dp.relu(X.astype(np.uint32), impl="numba")
    assert "numba:serial" in pickle.loads(pickle.dumps(caught.value)).reasons
    with pytest.raises(dp.Unimplemented, match="no kernel for relu"):
        dp.relu(X, impl="numba:tiled-serial")
    with dp.force("numba:tiled-serial"), pytest.raises(dp.Unimplemented, match=r"no kernel for relu.*ops="):
        dp.relu(X)
    with dp.exclude("numba", "reference", "opencl"), pytest.raises(dp.Unimplemented, match="ruled out by exclude"):
        dp.relu(X)


def test_the_nearest_rule_wins():
    def chosen(op="relu", **options):
        return dp.describe(op, X, **options).impl

    with dp.force("reference"):
        assert (chosen(), chosen(impl="numba:parallel")) == ("reference:numpy", "numba:parallel")
        with dp.force("numba:serial", ops=["exp"]):
            assert (chosen(), chosen("exp")) == ("reference:numpy", "numba:serial")
    with dp.exclude("numba"):
        assert (chosen(), chosen(impl="numba")) == ("reference:numpy", "numba:serial")
    with dp.exclude("numba:serial"):
        assert chosen(impl="numba").startswith("numba:parallel")


def test_forcing_by_the_environment(python):
    code = "print(dp.describe('relu', 1.0).impl, dp.describe('relu', 1.0, impl='numba').impl)"
    assert python(code, DISPATCH_IMPL="reference").stdout == "reference:numpy numba:serial\n"
    assert python(code, DISPATCH_EXCLUDE="numba,opencl").stdout == "reference:numpy numba:serial\n"


def test_forcing_stays_within_its_thread_and_task():
    seen = []

    async def task(impl):
        with dp.force(impl):
            await asyncio.sleep(0)
            return dp.describe("relu", X).impl

    async def both():
        return await asyncio.gather(task("reference"), task("numba:parallel"))

    with dp.force("reference"):
        thread = threading.Thread(target=lambda: seen.append(dp.describe("relu", X).impl))
        thread.start()
        thread.join()
    assert [*seen, *asyncio.run(both())] == ["numba:serial", "reference:numpy", "numba:parallel"]


def test_an_implementation_without_a_price_runs_only_when_forced():
    with dp.register(mine := Relu()):
        dp.relu(X)
        assert not mine.seen
        dp.relu(X, impl="mine")
        assert mine.seen
        with pytest.raises(dp.Unimplemented, match="1000 elements or fewer"):
            dp.relu(np.ones(1001, np.float32), impl="mine")
    with pytest.raises(ValueError, match="unknown implementation 'mine'"):
        dp.relu(X, impl="mine")


@pytest.mark.parametrize("place", ["cpu", "opencl"])
def test_the_adapter_makes_up_the_difference(place, request):
    if place == "opencl":
        request.getfixturevalue("device")
    half = X.astype(np.float16)
    with dp.register(mine := Relu()):
        for x in (half, dp.reorder(half, "nhwc"), dp.reorder(half, "nc4hw4"), half[..., ::-1]):
            got = dp.relu(dp.to_device(x, place), post=[("multiply", 4e4), ("divide", np.float32([4e4]))], impl="mine")
            assert got.dtype == np.float16
            np.testing.assert_array_equal(got, np.maximum(np.asarray(x), 0))
        assert set(mine.seen) == {(np.dtype("f4"), True, np.dtype("f4"), True)}
        assert len(dp.describe("relu", half, post="exp", impl="mine").choice.work) == 3


def test_a_failed_build_warns_once_and_the_next_runs_unless_forced(free):
    class Broken(Relu):
        def build(self, problem):
            raise RuntimeError("no compiler")

    with dp.register(Broken()):
        with pytest.warns(dp.FallbackWarning, match="mine:relu failed to build.*no compiler") as caught:
            results = [dp.relu(X) for _ in range(3)]
        assert len(caught) == 1
        np.testing.assert_array_equal(results[-1], np.maximum(X, 0))
        with pytest.raises(RuntimeError, match="no compiler"):
            dp.relu(X, impl="mine")


def test_nothing_is_retried_after_the_first_store(free):
    class Dies(Relu):
        def build(self, problem):
            return lambda x, out: 1 / 0

    with dp.register(Dies()), pytest.raises(ZeroDivisionError):
        dp.relu(X)


def test_check_passes_a_right_kernel_and_names_what_a_wrong_one_does():
    class LosesNan(Relu):
        def build(self, problem):
            return lambda x, out: np.fmax(x, 0, out=out)

    assert dp.testing.check(Relu()) > 10
    with pytest.raises(AssertionError, match="relu loses nan"):
        dp.testing.check(LosesNan())


def test_descriptors_primitives_and_constants_pickle_and_choose_anew():
    weight, channels_last = dp.constant(SIX), dp.constant(dp.reorder(X, "nhwc"))
    assert pickle.loads(pickle.dumps(channels_last)).desc == channels_last.desc
    descriptor = dp.describe("prelu", X, weight, post=("subtract", 2, dp.RESULT))
    stored = pickle.dumps((descriptor, descriptor.create(), weight))
    with dp.force("reference"):
        again, run, weight = pickle.loads(stored)
    assert (descriptor.impl, again.impl, run.impl) == ("numba:serial", "reference:numpy", "reference:numpy")
    np.testing.assert_allclose(run(X, weight), 2 - dp.prelu(X, SIX), atol=1e-6)
