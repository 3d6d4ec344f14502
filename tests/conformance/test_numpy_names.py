"""The functions and methods that have NumPy's names, against NumPy's own. And the errors of invalid layers."""

import numpy as np
import pytest

import dispatch as dp

X = np.random.default_rng(0).standard_normal((4, 1, 6)).astype(np.float32)
ORDER = np.argsort(X)

CALLS = {
    "zeros": lambda xp, x: xp.zeros((2, 3)),
    "ones": lambda xp, x: xp.ones(3, "int16"),
    "full": lambda xp, x: xp.full((2, 3), 7),
    "arange": lambda xp, x: xp.arange(5),
    "arange down": lambda xp, x: xp.arange(9, -3, -4, dtype="int32"),
    "arange of floats": lambda xp, x: xp.arange(1, 2.25, 0.1),
    "no arange": lambda xp, x: xp.arange(3, 1),
    "squeeze": lambda xp, x: xp.squeeze(x),
    "expand_dims": lambda xp, x: xp.expand_dims(x, (-1, 0)),
    "broadcast_to": lambda xp, x: xp.broadcast_to(x, (2, 4, 3, 6)),
    "stack": lambda xp, x: xp.stack([x, x[::-1]], -2),
    "split evenly": lambda xp, x: xp.split(x, 3, 2)[1],
    "split at": lambda xp, x: xp.split(x, [1, 9])[1],
    "pad": lambda xp, x: xp.pad(x, (1, 2), constant_values=3),
    "pad each": lambda xp, x: xp.pad(x, ((0,), (2,), (7,)), "wrap"),
    "take_along_axis": lambda xp, x: xp.take_along_axis(x, ORDER, 2),
    "cumsum": lambda xp, x: xp.cumsum(x),
    "var": lambda xp, x: xp.var(x, 2, ddof=1),
    "any": lambda xp, x: xp.any(x[:, :0], 1),
    "all": lambda xp, x: xp.all(x > -1, axis=(0, 1), keepdims=True),
    "einsum implicit": lambda xp, x: xp.einsum("...B,aB", x, x[:3, 0]),
    "einsum trace": lambda xp, x: xp.einsum("ii", x[:, 0, :4]),
    "einsum broadcast": lambda xp, x: xp.einsum("ijk,ijk->j", x, x[:1].reshape(1, 6, 1)),
    "einsum of four": lambda xp, x: xp.einsum("ij,kj,kl,m->mil", x[:, 0], x[:3, 0], x[:3, 0, :2], x[0, 0]),
}


def close(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(np.asarray(got), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_a_function(name):
    with dp.force("reference"):
        close(CALLS[name](dp, X), CALLS[name](np, X))


def test_views_share_memory_on_the_host_and_on_a_device(device):
    for x in (X.copy(), dp.to_device(X)):
        views = [dp.squeeze(x), dp.expand_dims(x, 0), dp.broadcast_to(x, (4, 2, 6)), *dp.split(x, 2)]
        x[...] = 1
        assert all(np.asarray(view).min() == np.asarray(view).max() == 1 for view in views)
        with pytest.raises(ValueError, match="broadcast"):
            dp.relu(views[2], out=views[2])


def test_making_a_tensor_on_a_device_uploads_nothing(device, monkeypatch):
    monkeypatch.setattr(device, "write", None)
    with dp.force("opencl"):
        made = dp.ones(3, "float32", device=None, post=("add", dp.arange(3, dtype="float32", device=device.name)))
    assert (made.device, made.tolist()) == (device.name, [1, 2, 3])
    assert str(dp.describe("zeros", 3, device=None).problem) == "full fill_value=float shape=3 out=f64:3@device"


def test_numpys_functions_leave_a_tensor_on_its_device(device, monkeypatch):
    x, read = dp.to_device(X), device.read
    ours = [
        np.exp,
        np.abs,
        lambda a: np.sum(a, 0),
        lambda a: np.where(a > 0, a, 0),
        lambda a: np.concatenate([a, a], axis=1),
    ]
    others = [np.sinh, np.sort, np.zeros_like, lambda a: np.max(a, axis=0, initial=1), lambda a: np.modf(a)[1]]
    others += [lambda a: np.cumsum(a, dtype=int), lambda a: np.rint(a.astype("i4"))]
    for function in ours + others:
        monkeypatch.setattr(device, "read", None if function in ours else read)
        with dp.force("opencl"):
            result = function(x)
        monkeypatch.undo()
        assert result.device == x.device
        close(result, np.asarray(function(X)))
    assert np.allclose(x, X) and np.shape(x) == X.shape and type(np.exp(dp.constant(X))) is np.ndarray
    np.testing.assert_equal(np.argmax(x), X.argmax())
    assert np.maximum(x, 1j).dtype == np.complex64
    assert (range(99)[x.argmax()], f"{x.max():.2f}", round(x.max(), 1)) == (
        X.argmax(),
        f"{X.max():.2f}",
        round(X.max().item(), 1),
    )
    # A write to a copy on the host would be lost.
    with pytest.raises(ValueError, match="read-only"):
        np.copyto(x, 0)


def test_a_tensors_methods(device):
    x, blocked = dp.to_device(X), dp.reorder(X, "nc4hw4", impl="reference")
    assert (x.nbytes, blocked.nbytes, x.tolist()) == (X.nbytes, 4 * X.nbytes, X.tolist())
    assert x.to(x.device) is x and type(x.to("cpu")) is np.ndarray and blocked.to(x.device).device == x.device
    assert (x.to("float16").dtype, x.to("float16").device, x.to("cpu", np.int32).dtype) == ("f2", x.device, "i4")
    for tensor in (x, blocked, dp.constant(X)):
        tensor.copy()[...] = tensor.numpy()[...] = 0
        close(tensor.numpy(), X)
    with dp.force("reference"):
        for name in ("sum", "prod", "mean", "var", "std", "cumsum", "max", "min", "argmax", "argmin", "any", "all"):
            close(getattr(x, name)(axis=2), getattr(X, name)(axis=2))


Q, IMAGE = "f32:2x4x5x8", "f32:1x4x5x5"
ERRORS = {
    f"attention q={Q} k=f32:2x3x5x8 v=f32:2x3x5x8": "the 3 heads of k do not divide the 4 of q",
    f"attention q={Q} k=f32:2x4x5x7 v={Q}": "q and k need the same number of features",
    f"attention q={Q} k={Q} v=f32:2x4x6x8": "k and v need the same heads and positions",
    f"attention q={Q} k={Q} v={Q} mask=i64:5x5": "mask must be a tensor of bool, or of floats",
    f"attention q={Q} k={Q} v={Q} mask=bool:2x5": r"mask has shape \(2, 5\), which does not broadcast",
    f"attention q={Q} k={Q} v={Q} length=6": "length holds 6, but must be from 0 to the 5 positions",
    f"attention q={Q} k={Q} v={Q} length=i64:3": r"length has shape \(3,\)",
    f"attention q={Q} k={Q} v={Q} length=2.0": "length must be an integer",
    f"rope x={Q} cos=f32:5x8 sin=f32:5x4": r"cos has shape \(5, 8\), but needs half the features",
    f"linear x={Q} weight=f32:8x3": r"weight has shape \(8, 3\)",
    "einsum operands=f32:2x3 operands=f32:4x5 subscripts=ij,jk=ik": "'j' has the sizes 3 and 4",
    "einsum operands=f32:2x3 subscripts=ij=k": "the result's subscripts 'k'",
    f"conv1d x={IMAGE} weight=f32:4x4x3": "x must have rank 3",
    f"conv_transpose2d x={IMAGE} weight=f32:3x4x2x2": "takes 3 channels",
    f"conv_transpose2d x={IMAGE} weight=f32:4x4x2x2 output_padding=1": r"output_padding=\(1, 1\) must be less than",
    f"max_pool2d x={IMAGE} kernel_size=2 padding=0+2,0+0": "must be at most half of kernel_size",
    f"pad x={IMAGE} pad_width=1,2,3": "pad_width must be a number, a pair, or a pair for each axis",
    f"pad x={IMAGE} pad_width=-1": "must not be negative",
    "pad x=f32:0 pad_width=1 mode=edge": "cannot extend an empty axis",
    f"interpolate x={IMAGE} size=2 scale_factor=2": "either size or scale_factor",
    f"interpolate x={IMAGE} scale_factor=0.1": r"would go from \(5, 5\) to \(0, 0\) pixels",
    f"interpolate x={IMAGE} size=2 mode=area": "mode must be one of nearest",
    f"stack tensors={Q} tensors={IMAGE}": r"tensors\[1\] has shape \(1, 4, 5, 5\)",
    "einsum operands=f32:2 operands=f32:2 operands=f32:2 subscripts=i,i,i": "describe two at a time",
    f"topk x={Q} k=9": "k=9 must be from 0 to the size of axis 3",
    f"take_along_axis x={Q} indices=i64:5x8": "needs the rank of x",
    "put_along_axis x=i32:4 indices=i64:2 values=0.5 axis=0": "values is float, which a tensor of int32 cannot hold",
    "index_copy x=f32:4x2:const indices=i64:2 values=f32:2x2 axis=0": "x must be a writable array or tensor",
    "index_copy x=f32:4x2 indices=i64:3 values=f32:2x2 axis=0": r"values has shape \(2, 2\)",
}


@pytest.mark.parametrize("problem", ERRORS)
def test_an_error_names_its_cause(problem):
    with pytest.raises((TypeError, ValueError), match=f"^{problem.split()[0]}: .*{ERRORS[problem]}"):
        dp.describe(problem)
