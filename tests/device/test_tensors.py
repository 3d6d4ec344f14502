"""Blocked, constant and device tensors."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import dispatch as dp

X = np.random.default_rng(0).standard_normal((2, 6, 3, 5), np.float32)


@pytest.mark.parametrize(
    ("layout", "shape"), [("nc4hw4", (2, 2, 3, 5, 4)), ("nhwc4", (2, 3, 5, 8)), ("nc16hw16", (2, 1, 3, 5, 16))]
)
def test_physical_buffers_are_wrapped_without_a_copy(layout, shape):
    buffer = dp.reorder(X, layout).physical().copy()
    assert buffer.shape == shape
    np.testing.assert_array_equal(buffer, dp.reorder(np.moveaxis(X, 1, -1), layout, channel_axis=-1).physical())
    wrapped = dp.Tensor.from_physical(buffer, layout, X.shape)
    buffer *= 2
    np.testing.assert_array_equal(wrapped, 2 * X)
    np.testing.assert_array_equal(wrapped[1:, :, ::-1], 2 * X[1:, :, ::-1])
    with pytest.raises(ValueError, match="needs a buffer of shape"):
        dp.Tensor.from_physical(buffer[1:], layout, X.shape)


def test_reshape_of_a_blocked_tensor_keeps_logical_order(family):
    blocked = dp.reorder(X, "nc4hw4")
    for shape in ((2, 6, 5, 3), (2, 6, 15), (2, 9, 2, 5), (-1,)):
        np.testing.assert_array_equal(dp.reshape(blocked, shape), X.reshape(shape))
    assert np.shares_memory(dp.reshape(blocked, (2, 6, 5, 3)).physical(), blocked.physical())


def test_a_constant_is_an_immutable_copy_and_so_are_its_views():
    source = X.copy()
    fixed = dp.constant(source)
    source[:] = 0
    for view in (fixed, fixed[1], fixed.T, fixed.reshape(-1)):
        assert view.desc.constant
        with pytest.raises(ValueError, match="WRITEABLE"):
            np.asarray(view).flags.writeable = True
    assert isinstance(fixed + 1, np.ndarray)
    np.testing.assert_array_equal(fixed, X)


def test_a_constant_keeps_its_packed_form_and_no_primitive_keeps_the_constant():
    a, weight = X.reshape(12, 15), dp.constant(X.reshape(15, 12))
    for rows in (12, 11, 12):
        np.testing.assert_allclose(
            dp.matmul(a[:rows], weight, impl="numba:tiled-serial"), a[:rows] @ X.reshape(15, 12), atol=1e-5
        )
    memory = weakref.ref(dp.core.arrays.owner_of(weight.data))
    assert len(memory().copies) == 1
    del weight
    gc.collect()
    assert memory() is None


def test_a_constant_is_uploaded_once_and_a_plain_array_every_time(device, monkeypatch):
    x, fixed, plain, writes = dp.to_device(X), dp.constant(X), X[::-1].copy()[::-1], []
    write = device.write
    monkeypatch.setattr(device, "write", lambda *args: writes.append(write(*args)))
    for _ in range(3):
        total = dp.add(x, fixed, post=("add", plain), impl="opencl")
    plain[:] = 0
    assert len(writes) == 1 + 3
    np.testing.assert_allclose(total, 3 * X, rtol=1e-6)


def test_the_result_lives_where_the_operands_do(device, family):
    on_device = dp.add(X, dp.to_device(X))
    assert (on_device.device, type(dp.add(X, X))) == (device.name, np.ndarray)
    np.testing.assert_array_equal(on_device, 2 * X)


INDEX = st.one_of(st.integers(-2, 1), st.slices(4), st.none())


@settings(max_examples=40)
@given(st.lists(INDEX, max_size=4), st.booleans())
def test_slices_are_views_as_in_numpy(device, items, dots):
    key = (*[...] * dots, *items)
    tensor, expected = dp.to_device(X), X.copy()
    with dp.force("reference"):
        np.testing.assert_array_equal(tensor[key], expected[key])
        tensor[key] = expected[key] = 7
    np.testing.assert_array_equal(tensor, expected)


def test_operators(device):
    t = dp.to_device(X)
    with dp.force("reference"):
        np.testing.assert_allclose(
            (X + 2 * -t) / (abs(t) + 1) ** 2 - t // 1 % 3, -X / (abs(X) + 1) ** 2 - X // 1 % 3, atol=1e-6
        )
        np.testing.assert_array_equal((t > 0) & ~(t >= X * 2), X > 0)
        view = t[0]
        view += 1
        total = alias = np.zeros_like(X)
        total += t
    np.testing.assert_array_equal(alias, t)
    assert np.isfinite(t).all()
    np.testing.assert_array_equal(t, [X[0] + 1, X[1]])
    assert repr(t[0, 0, 0, :1]).startswith(
        f"Tensor(shape=(1,), dtype=float32, layout='nchw', device='{device.name}',\n["
    )
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(t)), t)


def test_large_transfers_in_pieces(device, monkeypatch):
    monkeypatch.setattr(device, "facts", replace(device.facts, kind="gpu", shares_memory=False))
    values = np.arange(4_500_001, dtype=np.int32)
    np.testing.assert_array_equal(dp.to_device(values)[1:], values[1:])


def test_a_device_that_shares_the_hosts_memory_copies_nothing(device, monkeypatch):
    if device.facts.shares_memory:
        for name in ("write", "read"):
            monkeypatch.delattr(type(device), name)
    np.testing.assert_array_equal(dp.negative(X, impl="opencl"), -X)


def test_a_users_own_queue_and_arrays(device):
    import pyopencl.array

    context = pyopencl.Context([device.device])
    queue = pyopencl.CommandQueue(context)
    theirs = pyopencl.array.to_device(queue, X)
    tensor = dp.Tensor.from_physical(theirs[1], "nchw", X.shape[1:])
    dp.add(tensor, dp.to_device(X[0], queue), out=tensor, impl="opencl")
    np.testing.assert_array_equal(theirs.get(), [X[0], X[0] + X[1]])
    with pytest.raises(ValueError, match="different devices"):
        tensor + dp.to_device(X[0])


def test_a_pooled_result_is_not_reused_while_a_view_of_it_lives():
    x = np.ones(100_000, np.float32)
    address = dp.add(x, 1).ctypes.data
    result = dp.add(x, 1)
    assert result.ctypes.data == address
    views = [result[5:][::2], np.from_dlpack(dp.add(x, 1)), memoryview(dp.add(x, 1))]
    del result
    for _ in range(5):
        dp.add(x, 9)
    assert all((np.asarray(view) == 2).all() for view in views)


def test_a_pooled_device_buffer_is_not_reused_under_a_view_or_a_queued_kernel(device):
    with dp.force("opencl"):
        x = dp.to_device(np.zeros(500, np.float32))
        view = (x + 1)[3:]
        for _ in range(50):
            x = x + 1
    assert (np.asarray(view) == 1).all()
    assert (np.asarray(x) == 50).all()


@pytest.mark.parametrize("place", ["cpu", "opencl"])
def test_a_finaliser_in_a_cycle_finds_its_tensor_whole(place, device):
    class Owner:
        def __del__(self):
            others = [dp.negative(self.tensor, impl=impl) for _ in range(3)]
            seen.extend(np.asarray(tensor)[0] for tensor in (self.tensor, others[0]))

    seen, owner, impl = [], Owner(), "numba" if place == "cpu" else "opencl"
    size = 100_000 if place == "cpu" else 500
    owner.cycle, owner.tensor = owner, dp.negative(dp.to_device(np.ones(size, np.float32), place), impl=impl)
    del owner
    gc.collect()
    assert seen == [-1, 1]


def test_threads_check_values_allocate_and_clear_caches_on_one_device(device, python):
    """Any two locks that these take in opposite orders would hang it."""
    code = """
        import sys, threading
        sys.setswitchinterval(1e-5)
        rows = np.arange(24, dtype=np.float32).reshape(6, 4)
        x, indices = dp.to_device(rows), dp.to_device(np.array([4, 1]))
        right = []

        def work(clears):
            results = []
            for n in range(300):
                results.append(dp.take(x, indices))
                dp.to_device(np.ones(n + 1, np.float32))
                if clears and n % 20 == 0:
                    dp.cache_clear()
            right.append(all(np.array_equal(result, rows[[4, 1]]) for result in results))

        threads = [threading.Thread(target=work, args=(n == 0,)) for n in range(3)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert right == [True] * 3
    """
    python(code, timeout=120)
