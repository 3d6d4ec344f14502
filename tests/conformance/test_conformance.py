"""Every implementation in the registry against known values and against the reference."""

import itertools
import random

import numpy as np
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

import dispatch as dp
from dispatch.core import host
from dispatch.core.op import OPS, drawn_for
from dispatch.eager import text
from dispatch.eager.executor import executable
from dispatch.impls.ir.program import Program
from dispatch.impls.ir.verifier import verified
from dispatch.impls.lowering.lowered import Launches
from dispatch.impls.numba import scheduling
from dispatch.selection import registry
from dispatch.tensor.operands import desc_of
from dispatch.testing import comparing, filling, samples, with_special_values

IMPLS = [*registry.on_host(dp.get_num_threads()), *registry.on_no_device()]
#: Ops whose kernels take longest to compile have a test each, so that the tests share out evenly.
GROUPS = {
    **{f"elementwise {n}": strategies.ELEMENTWISE[n::4] for n in range(4)},
    **{name: [name] for name, op in OPS.items() if name == op.name and name not in strategies.ELEMENTWISE},
}
#: Ops and kinds of problem that PoCL takes longest over, and whose kernels quicker tests run too.
SLOW_OPS = {name for name, op in OPS.items() if op.family in ("attention", "conv", "matmul", "norm", "reduction")}
SLOW_OPS |= {"topk", "log_softmax"}
SLOW_KINDS = {"attention", "axis_norm", "conv", "order", "product"}


def case(*values, is_slow):
    return pytest.param(*values, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize("name", sorted(name for name, op in OPS.items() if name == op.name))
def test_every_op_has_samples_that_are_not_degenerate(name):
    assert samples.of(name)
    for sample in samples.of(name):
        call = text.parse(sample)
        problem = call.describe().problem
        largest = max(problem.tensors, key=lambda desc: desc.size)
        assert problem.op == name
        assert largest.size >= 4096 and min(largest.shape) > 1 and problem.result.size >= 24
    # At least one gives results that a kernel could not guess.
    calls = map(text.parse, samples.of(name))
    assert any(len(np.unique(call.bound(filling.filled(call), "reference")())) > 1 for call in calls)
    assert drawn_for(name, random.Random(0), 500).startswith(name)


@pytest.mark.parametrize(
    ("family", "group"),
    [
        case(family, group, is_slow=family == "opencl" and group in SLOW_OPS)
        for family, group in itertools.product(["reference", "numba", "opencl"], GROUPS)
    ],
)
def test_every_implementation_passes_check(family, group, request):
    places = ["cpu", request.getfixturevalue("device").name] if family == "opencl" else ["cpu"]
    check_all(family, GROUPS[group], places)


@pytest.mark.parametrize("family", ["reference", "numba"])
def test_host_implementations_pass_check_on_device_tensors(family, device):
    check_all(family, [op for ops in GROUPS.values() for op in ops], [device.name])


def check_all(family, ops, places):
    for op, place in itertools.product(ops, places):
        described = [dp.describe(sample, impl=family) for sample in samples.of(op, place)]
        # The family's general implementation takes every sample, and each of the others whichever it supports.
        general = {"reference": "reference:numpy", "numba": "numba:serial", "opencl": "opencl:direct"}[family]
        supported = [{c.impl for c in descriptor._wanted() if c.reason is None} for descriptor in described]
        assert all(general in names for names in supported), op
        for impl in sorted(set().union(*supported)):
            count = dp.testing.check(impl, [op], device=place, drawn=False)
            assert count >= 2 * sum(impl in names for names in supported)


def test_no_implementation_goes_without_a_sample(device):
    taken = {c.impl for op in OPS for s in samples.of(op) for c in dp.describe(s).candidates if c.reason is None}
    too_large = {"opencl:wide"} if device.facts.max_group <= 256 else set()
    assert {impl.name for impl in IMPLS} - too_large == taken


def test_check_with_its_draws_passes_one_of_ours():
    assert dp.testing.check("numba:serial", ["negative"]) > 50


def test_check_does_not_take_a_crash_for_a_refusal():
    class Crashes(dp.Implementation):
        name, ops = "mine:crashes", ["sqrt"]

        def unsupported(self, problem):
            return None if problem.result.ndim != 2 else len(None)

        def terms(self, problem):
            return {"calls": 1}

        def build(self, problem):
            return lambda x, out: np.sqrt(x, out=out)

    with pytest.raises(TypeError, match="has no len"), np.errstate(invalid="ignore"):
        dp.testing.check(Crashes())


def test_the_cpu_runs_every_stage_of_a_long_program():
    f32, program = np.dtype("f4"), Program()
    x = program.load(0, f32)
    for _ in range(3):
        x = x * 2 - program.stage().fold("max", x)
    program.store(1, x)
    for order in "CF":
        given = np.random.default_rng(0).standard_normal((70, 90), np.float32).copy(order)
        launches, got = Launches([desc_of(given, "")] * 2), np.empty_like(given)
        launches.launch(verified(program), given.shape, {n: launches.operand(n) for n in range(2)}, [1])
        executable(scheduling.schedule_of(launches, 1))([given, got])
        for _ in range(3):
            given = given * 2 - given.max(1, keepdims=True)
        np.testing.assert_array_equal(got, given)


def agree(problem, family, fills=(filling.filled, with_special_values)):
    call = text.parse(problem)
    impls = [c.impl for c in call.describe().candidates if c.reason is None and c.impl.startswith(family)]
    # The widest tile is slow to build and to simulate, and has cases of its own.
    impls = [impl for impl in impls if impl != "opencl:tile128" or family == impl]
    assert impls, call.describe()
    for fill in fills:
        assert comparing.compare(call, impls, fill) == {}, problem


@pytest.mark.parametrize("kind", strategies.FAMILIES)
@given(data=st.data())
def test_numba_agrees_with_the_reference(kind, data):
    agree(data.draw(strategies.problems(kind)), "numba")


@pytest.mark.parametrize("kind", [case(kind, is_slow=kind in SLOW_KINDS) for kind in strategies.FAMILIES])
@given(data=st.data())
def test_opencl_agrees_with_the_reference(kind, device, data):
    agree(
        data.draw(strategies.problems(kind, "@device", 600 if device.facts.kind == "simulator" else 200_000)), "opencl"
    )


@pytest.mark.parametrize("problem", strategies.EVERY_PATH)
def test_each_path_of_the_cpu_kernels(problem):
    agree(problem, "numba")


def test_winograd_on_images_that_outgrow_the_cache(monkeypatch):
    facts = replace(host.facts(), l3_bytes=1 << 16)
    monkeypatch.setattr(host, "facts", lambda: facts)
    agree("conv2d x=f32:3x16x11x75:nhwc weight=f32:24x16x3x3:const padding=1 precision=fast", "numba:winograd")


@pytest.mark.slow
def test_each_tile(device):
    agree("matmul a=f32:132x40@device b=f32:40x136@device bias=f32:136@device", "opencl:tile128", [filling.filled])
    agree("conv2d x=f16:1x3x7x5@device weight=f16:9x3x3x3@device padding=1", "opencl:tile128")
    agree("matmul a=f64:20x12@device b=f64:12x16@device", "opencl:tile")


FLOATS = np.array([np.nan, np.inf, -np.inf, 0.0, -0.0, 1, -1, 2, -3, 0.5, -2.5, 1e-42, 7.25, -100, 3e38], np.float32)
INTEGERS = np.array([0, 1, -1, 2, -3, 7, 31, -(2**31), 2**31 - 1], np.int32)


@pytest.mark.parametrize("values", [FLOATS, INTEGERS], ids=["float32", "int32"])
@pytest.mark.parametrize("name", strategies.ELEMENTWISE)
@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
def test_special_values_in_every_combination(family, name, values):
    count = len([operand for operand in OPS[name].operands if operand != "alpha"])
    operands = list(np.array(list(itertools.product(values, repeat=count)) * (5 if count == 1 else 1)).T.copy())
    if name == "pow" and values is INTEGERS:
        operands[1] = operands[1] & 0x7FFFFFFF
    if name in ("sin", "cos") and values is INTEGERS:
        operands[0] = operands[0] % 1000
    got, expected = (getattr(dp, name)(*operands, impl=impl) for impl in (family, "reference"))
    scale, exact = np.abs(expected.astype(float)), dp.describe(name, *operands).problem.steps[0].exact
    tolerance = 0 if exact else 1e-12 if got.dtype == np.float64 else 1e-5
    assert comparing.mismatch(got, expected, tolerance, np.maximum(scale, 1e-30), OPS[name].cases.signed_zeros) is None


@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
def test_every_elementwise_op_is_a_post_op_in_one_launch(family):
    x, other = np.random.default_rng(0).uniform(1, 2, (2, 3, 5, 7)).astype(np.float32)
    for names in np.array_split(strategies.ELEMENTWISE, 8):
        steps = []
        for name in map(str, names):
            extra = [other] * len([operand for operand in OPS[name].operands[1:] if operand != "alpha"])
            steps += [(name, *extra), ("astype", "float32"), ("clip", -5, 5), ("add", x + 6.37)]
        descriptor = dp.describe("abs", x, post=steps)
        assert descriptor.choice.work[0].terms["launches"] == 1
        np.testing.assert_allclose(dp.abs(x, post=steps), dp.abs(x, post=steps, impl="reference"), rtol=2e-4)
