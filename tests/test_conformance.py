"""Every implementation in the registry against known values and against the reference."""

import itertools

import numpy as np
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st

import dispatch as dp
from dispatch import registry, text
from dispatch.definition import OPS
from dispatch.testing import Forced, cases, comparing, known, with_special_values

IMPLS = [*registry.on_host(dp.get_num_threads()), *registry.on_no_device()]
KNOWN = [(impl.name, case) for op, case in known.CASES for impl in IMPLS if op in impl.ops]


@pytest.mark.parametrize(("impl", "case"), KNOWN, ids=lambda value: getattr(value, "__name__", value))
def test_known_fault(impl, case, request):
    if impl.startswith("opencl"):
        request.getfixturevalue("device")
    try:
        case(Forced(impl))
    except dp.Unimplemented as error:
        # These two are other ways to fold, and have nothing to offer a map.
        assert impl in ("opencl:wide", "opencl:split"), error


def agree(problem, family, fills=(cases.filled, with_special_values)):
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


@pytest.mark.parametrize("kind", strategies.FAMILIES)
@given(data=st.data())
def test_opencl_agrees_with_the_reference(kind, device, data):
    agree(
        data.draw(strategies.problems(kind, "@device", 600 if device.facts.kind == "simulator" else 200_000)), "opencl"
    )


@pytest.mark.parametrize("problem", strategies.EVERY_PATH)
def test_each_path_of_the_cpu_kernels(problem):
    agree(problem, "numba")


def test_each_tile(device):
    agree("matmul a=f32:132x40@device b=f32:40x136@device bias=f32:136@device", "opencl:tile128", [cases.filled])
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
    assert (
        comparing.mismatch(got, expected, tolerance, np.maximum(scale, 1e-30), name not in comparing.ANY_ZERO) is None
    )


@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
def test_every_elementwise_op_is_a_post_op_in_one_launch(family):
    random = np.random.default_rng(0)
    x, other = random.uniform(1, 2, (2, 3, 5, 7)).astype(np.float32)
    for names in np.array_split(strategies.ELEMENTWISE, 8):
        steps = []
        for name in map(str, names):
            extra = [other] * len([operand for operand in OPS[name].operands[1:] if operand != "alpha"])
            steps += [(name, *extra), ("astype", "float32"), ("clip", -5, 5), ("add", x + 6.37)]
        descriptor = dp.describe("abs", x, post=steps)
        assert descriptor.choice.work[0].terms["launches"] == 1
        np.testing.assert_allclose(dp.abs(x, post=steps), dp.abs(x, post=steps, impl="reference"), rtol=2e-4)
