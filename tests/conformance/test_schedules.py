"""Schedules as data: they concatenate, and they are one native call."""

import sys

import numpy as np
import pytest

import dispatch as dp
from dispatch.core import arrays
from dispatch.core.schedule import Callback, Check, CpuLaunch, DeviceLaunch, Guard, Transfer, concatenated
from dispatch.eager.executor import executable
from dispatch.testing import samples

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
    name, ops = "mine:negative", ["negative"]

    def terms(self, problem):
        return {"calls": 1}

    def build(self, problem):
        return lambda x, out: np.negative(x, out=out)


def test_the_adapter_converts_a_constant_once():
    weight = dp.constant(dp.reorder(X, "nhwc"))
    with dp.register(Negative()):
        assert len(schedule_of(dp.describe("negative", weight, impl="mine")).once) == 1
        np.testing.assert_array_equal(dp.negative(weight, impl="mine"), -X)


def test_a_constant_and_its_packed_copies_start_on_cache_lines():
    for channels in range(2, 10):
        weight = dp.constant(Y[0, :channels, None, :3, :3])
        dp.conv2d(X[:, :channels], weight, groups=channels, impl="numba:serial")
        ((packed, _),) = arrays.owner_of(weight.data).copies.values()
        assert weight.data.ctypes.data % 64 == packed.ctypes.data % 64 == 0
