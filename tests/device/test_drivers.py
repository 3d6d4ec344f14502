"""Errors that only a device can find, and drivers that are stricter or weaker than the usual ones."""

import ctypes
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import dispatch as dp
from dispatch.tensor import devices

NUMBERS = np.arange(5, dtype=np.int32)


def group_of(enqueue_arguments):
    return ctypes.c_size_t.from_address(enqueue_arguments[5]).value


def is_bad(tensor):
    try:
        np.asarray(tensor)
    except IndexError as error:
        assert "indices or lengths that are out of range" in str(error)
        return True
    return False


def test_a_bad_index_spoils_its_result_and_what_is_made_from_it_and_nothing_else(cl):
    x = dp.to_device(NUMBERS)
    bad, good = dp.take(x, x + 1), dp.take(x, x)
    made = (bad + good)[::2]
    with ThreadPoolExecutor(1) as other:
        assert not other.submit(lambda: dp.synchronize() or is_bad(good)).result()
    assert [is_bad(t) for t in (x, good, bad, bad, made, bad + good, good + good)] == [0, 0, 1, 1, 1, 1, 0]
    out = np.full(5, 7, np.int32)
    for impl in ("opencl", "numba"):
        with pytest.raises(IndexError):
            dp.add(bad, 1, out=out, impl=impl)
    assert (out == 7).all()
    dp.synchronize()


def test_a_bad_value_that_nobody_reads_raises_once_at_the_next_wait(cl):
    x = dp.to_device(NUMBERS)
    dp.take(x, x + 1)
    with pytest.raises(IndexError, match="indices or lengths that are out of range"):
        dp.synchronize()
    dp.synchronize()
    with pytest.raises(ValueError, match="negative power"):
        np.asarray(dp.pow(x, x - 1))
    with pytest.raises(IndexError, match="indices hold 5"):
        dp.take(x, x + 1, impl="numba")
    dp.synchronize()


PARTS = [np.s_[0], np.s_[1], np.s_[4], np.s_[:, 0], np.s_[:, 3]]


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["bad", "good", "copy"]), *[st.sampled_from(PARTS)] * 2), max_size=6))
def test_only_the_parts_of_a_buffer_that_were_spoilt_raise(cl, device, steps):
    x, memory = dp.to_device(NUMBERS), dp.to_device(np.zeros((5, 5), np.int32))
    spoilt = np.zeros((5, 5), bool)
    for kind, source, target in steps:
        if kind == "copy":
            dp.negative(memory[source], out=memory[target])
        else:
            dp.take(x, x + (kind == "bad"), out=memory[target])
        spoilt[target] = spoilt[source].any() if kind == "copy" else kind == "bad"
    assert [is_bad(memory[part]) for part in PARTS] == [spoilt[part].any() for part in PARTS]
    for row in memory:
        row[...] = 1
    assert not is_bad(memory)
    with suppress(IndexError):  # For the calls whose results were overwritten unread.
        dp.synchronize()


def test_a_wait_raises_for_the_one_bad_call_that_no_read_has(cl):
    x = dp.to_device(NUMBERS)
    first = dp.take(x, x + 1)
    assert not is_bad(dp.take(x, x))
    dp.take(x, x + 1)
    assert is_bad(first)
    with pytest.raises(IndexError):
        dp.synchronize()


def test_many_checked_rows_of_one_buffer(cl):
    x, rows = dp.to_device(NUMBERS), dp.empty((70, 5), "int32")
    for n in range(70):
        dp.take(x, x + (n % 8 == 0), out=rows[n])
    assert [is_bad(row) for row in rows] == [n % 8 == 0 for n in range(70)]


def test_two_tensors_over_a_users_array_share_its_fault(cl, own_queue):
    import pyopencl.array

    x, theirs = dp.to_device(NUMBERS, own_queue), pyopencl.array.to_device(own_queue, NUMBERS)
    written = dp.take(x, x + 1, out=dp.Tensor.from_physical(theirs, "nchw", (5,)))
    assert is_bad(written) and is_bad(dp.Tensor.from_physical(theirs, "nchw", (5,)))


def test_more_checks_than_the_table_of_faults_has_room_for(cl, monkeypatch):
    from dispatch.impls.opencl.runtime import faults

    x = dp.to_device(NUMBERS)
    np.asarray(dp.take(x, x))
    monkeypatch.setattr(faults, "CALLS", 4)
    results = [dp.take(x, x + (n % 5 == 2)) for n in range(15)]
    assert [is_bad(result) for result in results] == [n % 5 == 2 for n in range(15)]
    dp.synchronize()


def test_remainders_and_floors_are_exact_where_division_is_not(cl, own_queue, monkeypatch):
    """Each plain division is made 2 ULP too small, which OpenCL allows unless a build asks for better."""
    from dispatch.impls.opencl.codegen import source

    generate, build = source.kernel_source, cl.Program.build
    division = re.compile(r"(const float v\d+ = )(\S+) / (\S+);|top / bottom")

    def inexact(*args):
        return division.sub(lambda m: f"{m[1]}{m[2]} / {m[3]} * OFF;" if m[1] else f"({m[0]} * OFF)", generate(*args))

    def build_inexact(program, options, *args, **more):
        options = [option for option in options if "divide" not in option.lower()]
        return build(program, [*options, "-DOFF=0.9999999f"], *args, **more)

    monkeypatch.setattr(source, "kernel_source", inexact)
    monkeypatch.setattr(cl.Program, "build", build_inexact)
    random = np.random.default_rng(0)
    b = np.float32([*range(1, 101), *random.uniform(-9, 9, 400), 1e-40, 0, np.inf])
    a = np.float32([*range(1, 101), *random.standard_normal(400) * 10.0 ** random.integers(-3, 12, 400), 3e-40, 1, 1])
    for name in ("remainder", "floor_divide", "divide"):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(getattr(dp, name)(dp.to_device(a, own_queue), b), getattr(np, name)(a, b))


def test_remainders_of_whole_numbers_are_exact(cl, device):
    a, b = np.meshgrid(np.float32(range(1, 1001)), np.float32(range(1, 4 if device.facts.kind == "simulator" else 101)))
    np.testing.assert_array_equal(dp.remainder(a, b), a % b)


def test_the_context_outlives_its_queue(python, device):
    """A mock of Intel's runtime, where a queue does not keep its context alive."""
    code = """
        import gc, weakref, pyopencl as cl
        from dispatch.tensor import devices
        made = []
        class Context(cl.Context):
            def __init__(self, *args):
                super().__init__(*args)
                made.append(weakref.ref(self))
        cl.Context = Context
        devices.find().queue
        gc.collect()
        assert made and all(context() is not None for context in made)
    """
    python(code)


@pytest.mark.parametrize("function", ["Buffer", "enqueue_copy", "CommandQueue"])
def test_a_drivers_errors_are_ours(cl, device, monkeypatch, function):
    def fail(*args, **options):
        raise cl.LogicError("INVALID_CONTEXT")

    place = devices.find(cl.Context([device.device]))
    monkeypatch.setattr(cl, function, type("Failing", (), {"__new__": fail}))
    with pytest.raises(dp.DeviceError, match="INVALID_CONTEXT"):
        run = dp.describe("take", *[dp.TensorDesc(5, "int32", device=place.name)] * 2).create()
        np.asarray(run(*[dp.to_device(NUMBERS, place)] * 2))


@pytest.mark.parametrize(("function", "arguments"), [("clSetKernelArg", 4), ("clEnqueueNDRangeKernel", 9)])
def test_a_launch_that_the_driver_refuses_raises_and_spoils_no_later_one(cl, intercept, own_queue, function, arguments):
    statuses = []
    intercept(function, arguments, lambda *args: statuses and statuses.pop())
    x = dp.to_device(NUMBERS, own_queue)
    statuses.append(cl.status_code.OUT_OF_RESOURCES)
    with pytest.raises(dp.DeviceError, match="OUT_OF_RESOURCES"):
        dp.negative(x)
    np.testing.assert_array_equal(dp.negative(x), -NUMBERS)


def test_launches_are_native_and_have_events_only_when_timed(cl, intercept, own_queue, monkeypatch):
    events = []
    intercept("clEnqueueNDRangeKernel", 9, lambda *args: events.append(bool(args[-1])))
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", None)
    x = dp.to_device(NUMBERS, own_queue)
    dp.negative(x)
    devices.find(own_queue).timed(lambda: dp.negative(x))
    dp.negative(x)
    assert events == [False, True, False]


@pytest.mark.parametrize("features", [64, 170])
def test_small_maps_in_a_row_are_one_launch_of_a_plan(cl, intercept, own_queue, features):
    """Each reads what other work-items of the one before have stored. With 170 features some have two groups."""
    launches = []
    intercept("clEnqueueNDRangeKernel", 9, lambda *args: launches.append(args))

    def step(x, angles, cache, position):
        dp.index_copy(cache, 0, position, dp.rope(x, angles[0], angles[1])[None, ::-1, ::-1])
        return dp.take(cache, position, axis=0)

    random, compiled = np.random.default_rng(0), dp.compile(step)
    given = [random.standard_normal(shape, np.float32) for shape in ((3, features), (2, 3, features // 2))]
    given += [np.zeros((4, 3, features), np.float16), np.array([2])]
    tensors = [dp.to_device(own, own_queue) for own in given]
    with dp.force("reference"):
        expected = step(*given)
    np.testing.assert_allclose(compiled(*tensors), expected, rtol=1e-3)
    np.testing.assert_allclose(tensors[2], given[2], rtol=1e-3)
    launches.clear()
    spoilt = compiled(*tensors[:3], dp.to_device(np.array([4]), own_queue))
    assert len(launches) == 1 < len(compiled.describe(*tensors).steps)
    with pytest.raises(IndexError):
        np.asarray(spoilt)


@pytest.mark.parametrize("limit", [128, 32])
def test_kernels_that_are_held_to_smaller_groups_than_the_device(cl, intercept, own_queue, monkeypatch, limit):
    intercept(
        "clEnqueueNDRangeKernel", 9, lambda *args: cl.status_code.INVALID_WORK_GROUP_SIZE * (group_of(args) > limit)
    )
    enqueue = cl.enqueue_nd_range_kernel

    def strict(queue, kernel, items, group):
        if group[0] > limit:
            raise cl.LogicError("INVALID_WORK_GROUP_SIZE")
        return enqueue(queue, kernel, items, group)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", strict)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *args: limit)
    x = np.random.default_rng(0).standard_normal((8, 2000), np.float32)
    tensor = dp.to_device(x, own_queue)
    np.testing.assert_allclose(dp.softmax(tensor), dp.softmax(x, impl="reference"), atol=1e-7)
    if limit == 128:
        with pytest.raises(dp.Unimplemented, match="allows this kernel 128"):
            dp.matmul(tensor, tensor.T, impl="opencl:tile64")
        with dp.force("opencl"), dp.exclude("opencl:direct", "opencl:wide", "opencl:split", "opencl:tile128"):
            np.testing.assert_allclose(dp.matmul(tensor, tensor.T), x @ x.T, atol=1e-2)


def test_a_driver_that_understates_its_groups_is_put_to_the_test(cl, intercept, own_queue, monkeypatch):
    groups, enqueue = [], cl.enqueue_nd_range_kernel
    intercept("clEnqueueNDRangeKernel", 9, lambda *args: groups.append(group_of(args)))
    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", lambda *args: groups.append(args[3][0]) or enqueue(*args))
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *args: 16)
    x = np.random.default_rng(0).standard_normal((8, 2000), np.float32)
    got = dp.layer_norm(dp.to_device(x, own_queue), impl="opencl:direct")
    np.testing.assert_allclose(got, dp.layer_norm(x, impl="reference"), atol=1e-5)
    assert groups == [256, 256]


def test_launches_start_without_a_wait(cl, intercept, device):
    flushes, device = [], devices.find(cl.Context([device.device]))
    intercept("clFlush", 1, flushes.append)
    x = dp.to_device(NUMBERS, device)
    dp.negative(x)
    assert flushes or "NVIDIA" in device.facts.name
    seconds, end = device.timed(lambda: dp.negative(x))[1], time.monotonic() + 60
    while seconds(False) is None:
        assert time.monotonic() < end


def test_no_kernel_has_a_reserved_word_for_a_name():
    # From "Reserved Data Types" in the specification of OpenCL C 1.2.
    reserved = re.compile(r"\b(quad\d*|complex|imaginary|bool\d+|(float|double)\d+x\d+|long long|long double)\b")
    paths = list((ROOT / "impls" / "opencl" / "kernels").glob("*.cl"))
    assert paths
    for path in paths:
        assert not reserved.search(re.sub("//.*", "", path.read_text())), path


def test_a_frozen_application_does_not_start_itself(python, device):
    code = """
        import subprocess, sys
        sys.frozen, subprocess.Popen = True, None
        assert dp.relu(np.float32([-1, 2]), impl="opencl").tolist() == [0, 2]
    """
    python(code)


def test_a_device_that_flushes_subnormals_gets_no_host_call_unasked(python, device):
    code = """
        import pyopencl as cl
        from dispatch.heuristics.model import pricing
        cl.Device.single_fp_config = cl.device_fp_config.ROUND_TO_NEAREST | cl.device_fp_config.INF_NAN
        pricing.Pricer.objection = lambda self, facts: None
        notes = {c.only_if_forced for c in dp.describe("exp x=f32:9").candidates if c.impl == "opencl:direct"}
        assert notes == {"the device flushes subnormal numbers"} and dp.list_devices()[1]["flushes_subnormals"]
    """
    python(code)


def test_a_device_without_float64_leaves_long_products_to_the_host(device, monkeypatch):
    monkeypatch.setattr(device, "facts", replace(device.facts, fp64=False))
    assert dp.describe("prod x=f32:160x9@device axis=0", impl="opencl").impl
    with pytest.raises(dp.Unimplemented, match="over 160 factors"):
        dp.describe("prod x=f32:161x9@device axis=0", impl="opencl").create()
    assert dp.describe("prod x=f32:100000x9@device axis=0").impl.startswith("numba")
