"""Schedules as data: they concatenate, they are one native call, and their problems can be small graphs."""

import functools
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.core import arrays
from dispatch.core.op import OPS
from dispatch.core.schedule import Callback, Check, CpuLaunch, DeviceLaunch, Guard, Transfer, concatenated
from dispatch.core.step import STORE, Step
from dispatch.eager.executor import executable
from dispatch.testing import filling, samples

F32 = np.dtype("f4")
X, Y = np.random.default_rng(0).standard_normal((2, 6, 10, 9, 11), np.float32)


def schedule_of(descriptor):
    return descriptor.choice.schedule(descriptor.problem)


def native_calls(function):
    names = []
    sys.setprofile(lambda frame, event, arg: event == "c_call" and names.append(arg.__name__))
    function()
    sys.setprofile(None)
    return names.count("schedule")


@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
def test_no_compiled_implementation_needs_a_callback(family):
    place = "cpu" if family == "numba" else "opencl"
    for op in ("take", "layer_norm", "matmul", "conv2d"):
        for sample in samples.of(op, place):
            steps = schedule_of(dp.describe(sample)).steps
            assert steps and not any(isinstance(step, Callback) for step in steps)
            assert all(step.flagged for step in steps if isinstance(step, Check))


def test_concatenated_schedules_are_one_native_call():
    x, weight, indices = dp.reorder(X, "nhwc"), Y[0, :, :3, :3] * np.ones((10, 1, 1, 1), F32), np.array([3, -1])
    conv = dp.describe("conv2d", x, weight, padding=1, impl="numba:winograd2-parallel")
    norm = dp.describe("softmax", conv.problem.result, impl="numba:serial")
    take = dp.describe("take", norm.problem.result, indices, impl="numba")
    descs = [*conv.problem.tensors, norm.problem.result, *take.problem.tensors[1:]]
    parts = [(schedule_of(conv), (0, 1, 2)), (schedule_of(norm), (2, 3)), (schedule_of(take), (3, 4, 5))]
    whole = concatenated(descs, len(descs), parts)
    assert {type(step) for step in whole.steps} == {CpuLaunch, Guard, Check}
    assert whole.host_scratch_bytes == max(part.host_scratch_bytes for part, _ in parts)

    run, buffers = executable(whole), [x, weight, *map(allocated, descs[2:4]), indices, allocated(descs[5])]
    for pixel in (1, np.inf, 2):  # The second sends it through the guard's direct product.
        x[3, 0, 4, 4] = pixel
        assert native_calls(lambda: run(buffers)) == 1
        with dp.force("reference"):
            np.testing.assert_allclose(
                buffers[5], dp.take(dp.softmax(dp.conv2d(x, weight, padding=1)), indices), atol=1e-4
            )
    indices[0], buffers[5][...] = 6, 7
    with pytest.raises(IndexError, match="indices hold 6"):
        run(buffers)
    assert (buffers[5] == 7).all()


def allocated(desc):
    return arrays.allocator(desc)()


def test_one_schedule_runs_on_the_host_and_a_device_in_turn(device):
    here, there = dp.TensorDesc(X.shape), dp.to_device(X)
    steps = [
        (dp.describe("exp", here, impl="numba"), (0, 4)),
        (dp.describe("negative", there, impl="opencl"), (1, 2)),
        (dp.describe("add", here, there, out=here, impl="opencl"), (4, 2, 0)),
        (dp.describe("square", here, impl="opencl"), (0, 3)),
    ]
    whole = concatenated([here, there.desc, there.desc, here, here], 4, [(schedule_of(d), given) for d, given in steps])
    assert [type(step) for step in whole.steps[:3]] == [CpuLaunch, DeviceLaunch, Transfer]
    buffers = [Y.copy(), there, dp.empty(X.shape), np.empty_like(X)]
    executable(whole)(buffers)
    np.testing.assert_allclose(buffers[3], (np.exp(Y) - X) ** 2, rtol=1e-4, atol=1e-6)


def test_a_constant_is_uploaded_and_packed_once_on_a_device(device):
    x, weight = dp.to_device(dp.reorder(X, "nhwc")), dp.constant(Y[:, :, :3, :3])
    descriptor = dp.describe("conv2d", x, weight, impl="opencl:tile32")
    assert [[type(step) for step in once.schedule.steps] for once in schedule_of(descriptor).once] == [
        [Transfer],
        [DeviceLaunch],
    ]
    assert len(schedule_of(descriptor).steps) == descriptor.choice.work[0].terms["launches"] == 1
    for images in (x, x[:2], x[:3]):
        got = dp.conv2d(images, weight, impl="opencl:tile32")
        np.testing.assert_allclose(got, dp.conv2d(images, weight, impl="reference"), atol=1e-4)
    # Only the packed copy stays on the device, and all three shapes share it.
    assert len(arrays.owner_of(weight.data).copies) == 1


class Negative(dp.Implementation):
    name, ops, post_ops = "mine:negative", ["negative"], ["tanh"]

    def terms(self, problem):
        return {"calls": 1}

    def build(self, problem):
        assert all(step.args == (("x", -1),) for step in problem.post)
        return lambda x, out: np.copyto(out, functools.reduce(lambda y, _: np.tanh(y), problem.post, -x))


def test_the_adapter_converts_a_constant_once():
    weight = dp.constant(dp.reorder(X, "nhwc"))
    with dp.register(Negative()):
        assert len(schedule_of(dp.describe("negative", weight, impl="mine")).once) == 1
        np.testing.assert_array_equal(dp.negative(weight, impl="mine"), -X)


@st.composite
def graphs(draw):
    """Steps that take any earlier values, of which some are stored, and the NumPy values of all outputs."""
    steps, values, outputs = [Step("negative", "elementwise", (("x", 0),), (), F32, F32, True)], [-X], []
    for place in range(1, draw(st.integers(3, 5))):
        op = draw(st.sampled_from(["tanh", "add", "multiply"]))
        args = [(name, draw(st.integers(-place, -1))) for name in OPS[op].operands]
        values.append(getattr(np, op)(*[values[index] for _, index in args]))
        writes = (1 + len(outputs),) * draw(st.booleans())
        steps.append(Step(op, "elementwise", (*args, *[(STORE, n) for n in writes]), (), F32, F32, False, writes))
        outputs += values[-1:] * len(writes)
    return tuple(steps), [*outputs, values[-1]]


@pytest.mark.parametrize("impl", ["reference", "numba", "opencl", "mine"])
@settings(max_examples=5)
@given(graphs(), st.lists(st.sampled_from(["nchw", "nhwc", "nc4hw4"]), min_size=5, max_size=5))
def test_a_problem_can_be_a_graph_with_several_results(impl, request, graph, layouts):
    if impl == "opencl":
        request.getfixturevalue("device")
    steps, expected = graph
    descs = [dp.TensorDesc(X.shape, layout=layout) for layout in layouts[: len(expected)]]
    problem = dp.Problem(steps, (dp.TensorDesc(X.shape), *descs[:-1]), descs[-1], given_out=True)
    outputs = [filling.tensor(np.full(X.shape, np.nan), desc) for desc in descs]
    with dp.register(Negative()):
        dp.Descriptor(problem, impl).create()(X, *outputs[:-1], out=outputs[-1])
    for got, values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, values, rtol=1e-4, atol=1e-6, err_msg=str(problem))
