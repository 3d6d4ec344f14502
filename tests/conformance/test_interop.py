"""Other libraries' arrays, in and out."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import dispatch as dp

X = np.random.default_rng(0).standard_normal((2, 6, 3, 5), np.float32)
HALF = X.astype(ml_dtypes.bfloat16)


class Foreign:
    """A producer that only speaks DLPack."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Unversioned:
    """A producer from before DLPack 1, as PyTorch is before 2.9."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_dlpack_producers_go_in_and_out_without_a_copy():
    target = np.empty_like(X)
    out = Foreign(target)
    assert np.shares_memory(dp.transpose(Foreign(X)), X)
    assert dp.negative(Foreign(X), out=out) is out
    np.testing.assert_array_equal(target, -X)


@pytest.mark.parametrize("old_numpy", [False, True])
@pytest.mark.parametrize("kind", [Foreign, Unversioned])
def test_a_producer_can_be_out_whatever_its_version_and_numpys(kind, old_numpy, monkeypatch):
    def read_only(producer, convert=np.from_dlpack):
        array = convert(producer)
        array.flags.writeable = False
        return array

    if old_numpy:
        monkeypatch.setattr(np, "from_dlpack", read_only)
    target = np.empty_like(X)
    dp.negative(X, out=kind(target))
    np.testing.assert_array_equal(target, -X)


def test_a_producer_that_is_read_only_or_copies_is_refused_as_out():
    class Immutable(bytes):
        """As JAX's arrays: no flags in the capsule, and a read-only buffer."""

        def __dlpack__(self, **options):
            return target.__dlpack__()

    class Copies:
        def __dlpack__(self, **options):
            return target.__dlpack__(**options | {"copy": True})

    target, frozen = np.zeros_like(X), np.zeros_like(X)
    frozen.flags.writeable = False
    for out, message in ((Foreign(frozen), "read-only"), (Immutable(), "read-only"), (Copies(), "only a copy")):
        with pytest.raises((TypeError, ValueError), match=message):
            dp.negative(X, out=out)
    assert not target.any() and not frozen.any()


def test_bfloat16_passes_through_dlpack_both_ways():
    result = dp.negative(HALF)
    for producer in (result, dp.transpose(dp.transpose(result)), dp.constant(result), result.copy()):
        np.testing.assert_array_equal(dp.negative(Foreign(producer)), HALF)
    dp.abs(HALF, out=Foreign(result))
    np.testing.assert_array_equal(result, abs(HALF))
    # In all else it is a plain array.
    assert repr(result) == repr(abs(HALF))
    assert type(pickle.loads(pickle.dumps(result))) is type(result > 0) is np.ndarray
    assert type(result.max()) is ml_dtypes.bfloat16


def test_no_array_shares_a_constants_memory_unasked():
    fixed = dp.constant(X)
    own = np.asarray(fixed, copy=False)
    assert not any(np.shares_memory(own, a) for a in (np.from_dlpack(fixed), np.asarray(fixed), fixed.physical()))


def test_an_export_that_needs_a_copy_is_refused_without_one(device):
    for tensor in (dp.constant(X), dp.reorder(X, "nc4hw4"), dp.to_device(X)):
        np.testing.assert_array_equal(np.from_dlpack(tensor), X)
        with pytest.raises(BufferError, match="only by a copy"):
            np.from_dlpack(tensor, copy=False)


def test_pytorch_cannot_change_a_constant(torch):
    weight = dp.constant(X.reshape(15, 12))
    expected = dp.matmul(X.reshape(12, 15), weight, impl="numba:tiled-serial")
    torch.from_dlpack(weight).zero_()
    torch.from_dlpack(np.asarray(weight)).zero_()
    np.testing.assert_array_equal(weight, X.reshape(15, 12))
    np.testing.assert_allclose(dp.matmul(X.reshape(12, 15), weight, impl="reference"), expected, atol=1e-5)
    with pytest.raises(BufferError):
        torch.from_dlpack(dp.reorder(X, "nc4hw4"), copy=False)


def test_pytorchs_negative_bit(torch):
    negated = torch.complex(torch.ones(3), torch.ones(3)).conj().imag
    assert negated.is_neg()
    assert dp.add(negated, 3).tolist() == [2, 2, 2]
    with pytest.raises(TypeError, match="negative bit"):
        dp.add(np.ones(3, np.float32), 3, out=negated)


def test_pytorchs_parameters_are_read(torch):
    parameter = torch.nn.Parameter(torch.from_numpy(X.copy()))
    np.testing.assert_array_equal(dp.negative(parameter * 1), -X)
    np.testing.assert_array_equal(dp.constant(parameter), X)
    with pytest.raises(TypeError, match="requires a gradient"):
        dp.negative(X, out=parameter)
    with torch.no_grad():
        dp.negative(X, out=parameter)
    np.testing.assert_array_equal(parameter.detach().numpy(), -X)


def test_bfloat16_to_and_from_pytorch(torch):
    theirs = torch.from_numpy(X).bfloat16()
    result = dp.negative(theirs)
    assert torch.from_dlpack(result).data_ptr() == result.ctypes.data
    for ours in (result, dp.reorder(result, "nc4hw4"), dp.reshape(result, X.shape)):
        assert torch.equal(torch.from_dlpack(ours), -theirs)
    assert torch.equal(dp.negative(result, out=torch.empty_like(theirs)), theirs)


def test_another_types_ufuncs_and_operators_come_first():
    class Labelled:
        def __array_ufunc__(self, ufunc, method, *inputs, **options):
            return ufunc.__name__

    class OptsOut:
        __array_ufunc__ = None

        def __rmul__(self, other):
            return "reflected"

    tensor = dp.constant(X)
    assert (np.add(tensor, Labelled()), np.hypot(tensor, Labelled())) == ("add", "hypot")
    assert (tensor - Labelled(), tensor ** Labelled(), Labelled() // tensor) == ("subtract", "power", "floor_divide")
    assert tensor * OptsOut() == "reflected"


def test_a_pyopencl_array_in_shared_virtual_memory(device):
    import pyopencl.array
    import pyopencl.characterize
    import pyopencl.tools

    if not pyopencl.characterize.has_coarse_grain_buffer_svm(device.device):
        assert device.facts.kind == "simulator"
        return
    context = pyopencl.Context([device.device])
    queue = pyopencl.CommandQueue(context)
    theirs = pyopencl.array.to_device(queue, X, allocator=pyopencl.tools.SVMAllocator(context, queue=queue))
    tensor = dp.Tensor.from_physical(theirs[1], "nchw", X.shape[1:])
    dp.negative(tensor, out=tensor, impl="opencl")
    np.testing.assert_array_equal(theirs.get(), [X[0], -X[1]])


def test_overlap_is_seen_through_sub_buffers(device):
    import pyopencl.array

    context = pyopencl.Context([device.device])
    queue, values = pyopencl.CommandQueue(context), np.arange(8192, dtype=np.float32)
    whole = pyopencl.array.to_device(queue, values)
    part = pyopencl.array.Array(queue, (7168,), np.float32, data=whole.base_data.get_sub_region(4096, 4 * 7168))
    source, target = (dp.Tensor.from_physical(array, "nchw", (7168,)) for array in (whole[:7168], part))
    dp.negative(source, out=target, impl="opencl")
    np.testing.assert_array_equal(whole.get()[1024:], -values[:7168])
