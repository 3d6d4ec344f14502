"""Launches that a device's own thread gives to the driver after their calls have returned."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.tensor import devices

NUMBERS = np.arange(5, dtype=np.int32)


@pytest.fixture
def waiting(cl, device):
    """A new device that lets launches wait, as a GPU does."""
    if dp.get_num_threads() < 2:
        pytest.skip("needs two cores")
    found = devices.find(cl.Context([device.device]))
    found.may_wait = True
    return found


@pytest.fixture
def driver(intercept):
    """Counts the launches from other threads, and delays them. From the first of them on, all launches get `status`."""
    mock, caller = SimpleNamespace(by_others=0, status=0), threading.get_ident()

    def enqueue(*args):
        if threading.get_ident() != caller:
            mock.by_others += 1
            time.sleep(0.0005)
        return mock.by_others and mock.status

    intercept("clEnqueueNDRangeKernel", 9, enqueue)
    yield mock
    mock.status = 0


def until(is_done):
    """The turns of a loop that has to end by itself, however the threads are scheduled."""
    end = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < end
        yield


def test_a_burst_goes_to_the_devices_thread_and_holds_its_buffers_no_longer_than_needed(waiting, driver):
    waiting.pool.capacity = 0  # So each buffer is released with its tensor.
    total, count = dp.to_device(NUMBERS, waiting), 1
    before = sys.getrefcount(total.data.buffer)
    for _ in until(lambda: driver.by_others > 100):
        terms = [dp.to_device(NUMBERS, waiting) for _ in range(100)]
        while terms:
            total, count = dp.add(total, terms.pop(), out=total), count + 1
    np.testing.assert_array_equal(total, count * NUMBERS)
    after = sys.getrefcount(total.data.buffer)
    assert after == before


ACTIONS = ["number", "take", "read", "write", "on host", "timed", "clear"]


@settings(max_examples=10)
@given(st.lists(st.tuples(st.integers(0, 80), st.sampled_from(ACTIONS)), min_size=3, max_size=8))
def test_all_other_work_keeps_its_place_among_waiting_launches(waiting, driver, steps):
    x, backwards, expected = dp.to_device(NUMBERS, waiting), dp.to_device(NUMBERS[::-1], waiting), NUMBERS
    for count, action in steps:
        for n in range(count):
            x, expected = dp.subtract(n, x), n - expected
        if action == "number":
            x[1:2], expected = count, np.where(NUMBERS == 1, count, expected)
        elif action == "take":
            x, expected = dp.take(x, backwards), expected[::-1]
        elif action == "read":
            np.testing.assert_array_equal(x, expected)
        elif action == "write":
            x[...], expected = NUMBERS + count, NUMBERS + count
        elif action == "on host":
            x, expected = dp.negative(x, impl="numba"), -expected
        elif action == "timed":
            (x, seconds), expected = waiting.timed(x.__neg__), -expected
            assert seconds(True) >= 0
        else:
            dp.cache_clear()
    np.testing.assert_array_equal(x, expected)


def test_a_waiting_launch_that_the_driver_refuses_is_neither_lost_nor_passed(cl, waiting, driver):
    x, count = dp.to_device(NUMBERS, waiting), 0

    def read_raises():
        try:
            np.testing.assert_array_equal(x, NUMBERS + count)
        except dp.DeviceError as error:
            return "OUT_OF_RESOURCES" in str(error)

    driver.status = cl.status_code.OUT_OF_RESOURCES
    for _ in until(read_raises):
        driver.by_others = 0
        with suppress(dp.DeviceError):
            for _ in range(200):
                x, count = dp.add(x, 1, out=x), count + 1
    with pytest.raises(dp.DeviceError, match="OUT_OF_RESOURCES"):
        dp.add(x, 1, out=x)
    driver.status = 0
    np.testing.assert_array_equal(x, NUMBERS + count)


def test_several_threads_share_the_backlog(waiting):
    def count_up(step):
        x = dp.to_device(NUMBERS, waiting)
        for _ in range(300):
            x = dp.add(x, step, impl="opencl")
        return np.asarray(x)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal([*pool.map(count_up, range(8))], NUMBERS + 300 * np.arange(8)[:, None])


def test_no_launch_waits_on_a_users_queue_or_with_one_thread(own_queue, waiting, driver):
    def burst(place):
        x = dp.to_device(NUMBERS, place)
        for _ in range(500):
            x = -x
        np.testing.assert_array_equal(x, NUMBERS)

    burst(own_queue)
    dp.set_num_threads(1)
    try:
        burst(waiting)
    finally:
        dp.set_num_threads(None)
    assert not driver.by_others


def test_a_process_ends_and_forks_with_launches_waiting(python, device):
    code = """
        import os
        from dispatch.tensor import devices
        devices.find().may_wait = True
        x = dp.to_device(np.int32([0]))

        def burst():
            for _ in range(1000):
                dp.add(x, 1, out=x)

        burst()
        if not (child := os.fork()):
            try:
                dp.add(x, 1, out=x)
            except (dp.DeviceError, dp.Unimplemented):
                dp.cache_clear()
                os._exit(0)
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        burst()
    """
    # This handler runs after the library's own.
    done = python(code, before="import atexit\natexit.register(lambda: (burst(), print(int(x))))\n")
    assert done.stdout.split() == ["3000"]
