"""What a call takes, gives and refuses."""

import itertools
import operator
import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.eager import cache

X = np.random.default_rng(0).standard_normal((2, 6, 4, 4), np.float32)
SIX = np.ones(6, np.float32)

INVALID = [
    (lambda **o: dp.group_norm(X, 4, **o), ValueError, "groups=4 must be positive and divide the 6 channels"),
    (lambda **o: dp.group_norm(X, 2.0, **o), TypeError, "groups must be an integer, got 2.0"),
    (
        lambda **o: dp.group_norm(X, 2, SIX[:5], **o),
        ValueError,
        "weight must have shape (6,) for x of shape (2, 6, 4, 4), got (5,)",
    ),
    (lambda **o: dp.group_norm(X, 2, add=SIX, **o), ValueError, "add must have shape (2, 6)"),
    (lambda **o: dp.group_norm(X, 2, eps=-1.0, **o), ValueError, "eps must be 0 or more, got -1.0"),
    (lambda **o: dp.batch_norm(X, SIX, None, **o), ValueError, "mean and var must both be given"),
    (lambda **o: dp.layer_norm(X, residual_out=X.copy(), **o), ValueError, "residual is None"),
    (lambda **o: dp.softmax(X, 4, **o), ValueError, "axis=4 is out of range for a tensor of rank 4"),
    (lambda **o: dp.softmax(X, (1, -3), **o), ValueError, "names an axis twice"),
    (lambda **o: dp.add(X, SIX, **o), ValueError, "a of shape (2, 6, 4, 4) and b of shape (6,)"),
    (lambda **o: dp.add(X, None, **o), TypeError, "b must be a tensor or a number, got None"),
    (lambda **o: dp.add(X, [[1], [1, 2]], **o), TypeError, "b cannot be viewed as an array"),
    (lambda **o: dp.add(X, "one", **o), TypeError, "b must have a real dtype"),
    (lambda **o: dp.add(X.astype(np.uint8), 300, **o), ValueError, "b=300 does not fit uint8"),
    (lambda **o: dp.relu(X.astype(complex), **o), TypeError, "got complex128"),
    (lambda **o: dp.relu(np.ma.masked_less(X, 0), **o), TypeError, "masked array"),
    (lambda **o: dp.relu(dp.TensorDesc(X.shape), **o), TypeError, "only describe takes one"),
    (lambda **o: dp.exp(X, dtype="int32", **o), TypeError, "dtype must be a float type, got int32"),
    (lambda **o: dp.exp(X, dtype="floaty", **o), TypeError, "dtype must be a dtype, got 'floaty'"),
    (lambda **o: dp.gelu(X, "fast", **o), ValueError, "approximate must be 'none' or 'tanh', got 'fast'"),
    (lambda **o: dp.pow(X.astype(int), -1, **o), ValueError, "integers take no negative power"),
    (lambda **o: dp.relu(X, post="gellu", **o), ValueError, "'gellu'; did you mean 'gelu'?"),
    (lambda **o: dp.relu(X, post="gelu_new", **o), ValueError, 'as a post-op ("gelu", "tanh")'),
    (lambda **o: dp.relu(X, post="rleu", **o), ValueError, "'rleu'; did you mean 'relu'?"),
    (lambda **o: dp.relu(X, post="log2", **o), ValueError, "'log2'; the names are"),
    (lambda **o: dp.relu(X, post="rrelu", **o), ValueError, "'rrelu'; the names are"),
    (lambda **o: dp.relu(X, post=["add", X], **o), TypeError, 'is a tuple, as in post=("add", b)'),
    (lambda **o: dp.layer_norm(X, residual=SIX, **o), ValueError, "(6,), which does not broadcast to (2, 6, 4, 4)"),
    (lambda **o: dp.relu(X, post="softmax", **o), ValueError, "softmax cannot be a post-op"),
    (lambda **o: dp.relu(X, post=("relu", "gelu"), **o), TypeError, "Several steps go in a list"),
    (lambda **o: dp.relu(X, post="add", **o), TypeError, "post-op add takes the arguments (a, b)"),
    (lambda **o: dp.relu(X[:1], post=("add", X), **o), ValueError, "would enlarge the result"),
    (lambda **o: dp.relu(X, post=["relu"] * 33, **o), ValueError, "the limit is 32"),
    (lambda **o: dp.relu(np.ones((1,) * 33), **o), ValueError, "the limit is 32"),
    (lambda **o: dp.relu(X, impl="nunba", **o), ValueError, "unknown implementation 'nunba'"),
    (lambda **o: dp.mean(X, 0, **o), ValueError, "out has shape (2, 6, 4, 4), but the result has shape (6, 4, 4)"),
    (lambda **o: dp.reshape(X, (5, -1), **o), ValueError, "cannot give x of shape (2, 6, 4, 4) the shape (5, -1)"),
    (lambda **o: dp.transpose(X, (0, 1), **o), ValueError, "must name each of the 4 axes"),
    (lambda **o: dp.reorder(X, "chwn", **o), ValueError, "got 'chwn'"),
    (lambda **o: dp.reorder(X, "nhwc", **o), ValueError, "out has layout nchw"),
    (lambda **o: dp.concatenate([X, X[:, :2]], **o), ValueError, "tensors[1] has shape (2, 2, 4, 4)"),
    (lambda **o: dp.take(X, [0, 2], **o), IndexError, "indices hold 2, out of range for axis 0 of size 2"),
    (lambda **o: dp.matmul(X, X[0, :, 0], **o), ValueError, "the inner sizes 4 and 6 differ"),
    (lambda **o: dp.conv2d(X, X[:, :4], **o), ValueError, "takes 4 channels, but x of shape (2, 6, 4, 4) has 6"),
    (lambda **o: dp.conv2d(X, X, groups=4, **o), ValueError, "groups=4 must divide the 6 channels"),
    (lambda **o: dp.max_pool2d(X, 5, **o), ValueError, "does not fit x"),
]


@pytest.mark.parametrize(("call", "error", "message"), INVALID, ids=[message for _, _, message in INVALID])
def test_an_invalid_call_names_the_cause_and_writes_nothing(call, error, message):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(error, match=re.escape(message)):
        call(out=out)
    assert (out == 7).all()


def test_an_unusable_out_is_refused():
    dp.relu(X, out=np.empty_like(X))
    frozen = np.empty_like(X)
    frozen.flags.writeable = False
    spread = np.lib.stride_tricks.as_strided(np.empty(1, np.float32), X.shape, (0,) * 4)
    for out, message in (
        (frozen, "read-only"),
        (X.astype(int), "cannot hold"),
        (X.tolist(), "got list"),
        (spread, "share memory"),
        (dp.constant(X), "constant"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            dp.relu(X, out=out)


def test_out_as_in_numpy(family):
    for out in (np.empty(X.shape, np.float64), np.empty(X.shape, ">f4"), np.empty((3, *X.shape), np.float32)):
        assert dp.add(X, 1, out=out) is out
        np.testing.assert_allclose(out, np.broadcast_to(X + 1, out.shape), atol=1e-6)


@settings(max_examples=40)
@given(st.data())
def test_any_overlap_gives_what_copies_would(family, data):
    def stretch():
        start, step = data.draw(st.integers(0, 20)), data.draw(st.sampled_from([1, 1, 2, -1]))
        return slice(start, start + 40 * step, step) if step > 0 else slice(start + 40, start, -1)

    a, b, out = stretch(), stretch(), stretch()
    expected = np.arange(101, dtype=np.float32) ** 2
    memory = dp.to_device(expected) if family == "opencl" and data.draw(st.booleans()) else expected.copy()
    dp.subtract(memory[a], memory[b], out=memory[out])
    expected[out] = expected[a] - expected[b]
    np.testing.assert_array_equal(memory, expected)


def test_ops_that_read_other_elements_in_place(family):
    square = X.reshape(-1)[:144].reshape(12, 12)
    for call in (
        lambda x, **o: dp.transpose(x, dtype="float32", **o),
        lambda x, **o: dp.matmul(x, x, **o),
        lambda x, **o: dp.take(x, np.arange(12)[::-1], **o),
        lambda x, **o: dp.layer_norm(x, x[0], **o),
        lambda x, **o: dp.softmax(x, post=("add", x), **o),
    ):
        x = square.copy()
        np.testing.assert_allclose(call(x, out=x), call(square, impl="reference"), atol=1e-5)


def test_the_residual_stream_can_be_updated_in_place(family):
    x, stream = X.copy(), X[::-1].copy()
    dp.rms_norm(x, residual=stream, residual_out=stream, out=x)
    np.testing.assert_array_equal(stream, X + X[::-1])
    np.testing.assert_allclose(x, dp.rms_norm(stream, impl="reference"), atol=1e-5)
    with pytest.raises(ValueError, match="share memory"):
        dp.rms_norm(x, residual=stream, residual_out=x, out=x)


def test_the_result_takes_the_layout_of_the_first_full_size_operand():
    last = dp.reorder(X, "nhwc")
    assert isinstance(last, np.ndarray)
    assert last.transpose(0, 2, 3, 1).flags.c_contiguous
    assert dp.add(SIX[:, None, None], last).strides == last.strides
    assert dp.add(X, last).flags.c_contiguous
    blocked = dp.reorder(X, "nc4hw4")
    assert dp.mean(blocked, (2, 3), keepdims=True).layout == "nc4hw4"
    assert isinstance(dp.mean(blocked, (2, 3)), np.ndarray)


def test_views_wherever_numpy_gives_them():
    for x, shape in itertools.product(
        (X, X[:, ::2], X.transpose(0, 2, 3, 1), X[..., :2]), ((-1,), (2, -1), (2, -1, 4), (-1, 2, 2))
    ):
        got, expected = dp.reshape(x, shape), x.reshape(shape)
        np.testing.assert_array_equal(got, expected)
        assert np.shares_memory(got, X) == np.shares_memory(expected, X)
    assert np.shares_memory(dp.transpose(X), X)


def test_weights_and_post_op_operands_never_widen_a_float():
    for half in (np.float16, ml_dtypes.bfloat16):
        descriptor = dp.describe("group_norm", X.astype(half), 2, SIX, SIX.tolist(), post=("add", X))
        assert descriptor.problem.result.dtype == half
        assert dp.describe("add", X.astype(half), X).problem.result.dtype == np.float32
        assert dp.describe("add", X.astype(half), 1.5).problem.result.dtype == half


def test_dtype_converts_before_the_arithmetic(family):
    pixels = np.array([0, 200], np.uint8)
    assert dp.subtract(pixels, 128).tolist() == [128, 72]
    assert dp.subtract(pixels, 128, dtype="float32").tolist() == [-128, 72]
    assert dp.less(pixels, 300).all()
    assert dp.clip(pixels, -5, 300).tolist() == [0, 200]


FLOATS, WIDE = np.float32([0.5, 0.9]), np.int32([-5, 300])


@pytest.mark.parametrize(
    "call",
    [
        lambda: dp.multiply(FLOATS, 255, dtype="uint8"),
        lambda: dp.multiply(WIDE, 0.5, dtype="int32"),
        lambda: dp.floor(-FLOATS, dtype="int32"),
        lambda: dp.clip(WIDE, 0, 255, dtype="uint8"),
        lambda: dp.add(WIDE, WIDE, dtype="bool"),
        lambda: dp.bias_add(WIDE[None], FLOATS, dtype="int32"),
        lambda: dp.sum(FLOATS, dtype="int64"),
        lambda: dp.max(FLOATS, dtype="uint8"),
        lambda: dp.max(WIDE, dtype="uint8"),
        lambda: dp.matmul(FLOATS, FLOATS, dtype="int32"),
        lambda: dp.max_pool2d(X, 2, dtype="int8"),
        lambda: dp.sigmoid(X, dtype="uint8"),
        lambda: dp.argmax(np.arange(1000.0), dtype="uint8"),
        lambda: dp.argmin(np.arange(2050.0), dtype="float16"),
        lambda: dp.argmax(np.arange(1000.0), out=np.zeros((), np.int8)),
    ],
)
def test_a_dtype_that_would_lose_the_answer_is_refused(call):
    with pytest.raises(TypeError, match=r'post=\("astype", "\w+"\)'):
        call()


def test_what_a_refused_dtype_points_to_works():
    assert dp.multiply(FLOATS, 255, post=("astype", "uint8")).tolist() == [127, 229]
    assert dp.argmax(np.arange(256.0), dtype="uint8") == 255
    assert dp.add(np.uint8([200]), 100, dtype="int32") == 300
    assert dp.sum(WIDE, dtype="uint64") == 295
    assert dp.where(FLOATS, 1, 2, dtype="uint8").tolist() == [1, 1]
    assert dp.less(FLOATS, 0.7, dtype="uint8").tolist() == [1, 0]


def test_a_negative_exponent_that_a_chain_computes_is_the_error_of_the_unfused_call(family):
    x, out = np.int32([5, 1, 3]), np.int32([7, 7, 7])
    with pytest.raises(ValueError, match="negative power"):
        dp.subtract(x, 2, post=[("pow", 2, dp.RESULT), "abs"], out=out)
    assert out.tolist() == [7, 7, 7]
    assert dp.subtract(x, 1, post=[("pow", 2, dp.RESULT), ("pow", 2, dp.RESULT)]).tolist() == [65536, 2, 16]


EDGES = st.sampled_from([0, 1, -1, 2**63 - 1, 2**63, -(2**63), -(2**63) - 1, 2**64 - 1, 2**64, 10**400, -(10**400)])


@settings(max_examples=150)
@given(st.sampled_from(["lt", "le", "gt", "ge", "eq", "ne"]), st.sampled_from(["i1", "i8", "u8"]), EDGES, EDGES)
def test_integers_of_any_size_compare_as_in_python(name, kind, number, other):
    words = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"}
    ours, theirs = partial(getattr(dp, words[name]), impl="reference"), getattr(operator, name)
    values = [np.iinfo(kind).min, 0, np.iinfo(kind).max]
    x, expected = np.array(values, kind), [theirs(value, number) for value in values]
    assert (
        ours(x, number).tolist()
        == dp.astype(x, kind, post=(words[name], number), impl="reference").tolist()
        == expected
    )
    assert ours(number, x).tolist() == [theirs(number, value) for value in values]
    assert ours(number, other) == theirs(number, other)


def test_a_kernel_compares_with_an_integer_past_int64(family):
    x = np.array([2**63 - 1, -(2**63)])
    assert dp.less(x, 2**63).tolist() == dp.describe("less", x, 2**70).create()(x).tolist() == [True, True]


def test_int64_and_uint64_compare_exactly_without_extended_floats(monkeypatch):
    monkeypatch.setattr(np, "longdouble", np.float64)
    dp.cache_clear()
    signed, unsigned = np.array([2**63 - 1, -1]), np.array([2**63, 2**64 - 1], np.uint64)
    assert dp.less(signed, unsigned).all() and not dp.equal(signed, unsigned).any()


def test_axis_none_flattens(family):
    parts = [X, dp.reorder(X, "nhwc", impl="reference")[::-1], np.float32(3)]
    np.testing.assert_array_equal(dp.concatenate(parts, axis=None), np.concatenate(parts, axis=None))
    for x in parts[:2]:
        np.testing.assert_array_equal(dp.take(x, [[0, 77], [-1, 5]], axis=None), np.take(x, [[0, 77], [-1, 5]]))
    with pytest.raises(IndexError, match="out of range for x of 192 elements"):
        dp.take(X, [192], axis=None)


def test_a_residual_broadcasts(family):
    for residual in (X[0, :, :1], 0.5):
        total = np.empty_like(X)
        got = dp.layer_norm(X, residual=residual, residual_out=total)
        np.testing.assert_allclose(got, dp.layer_norm(X + residual, impl="reference"), atol=1e-5)
        np.testing.assert_array_equal(total, X + residual)


def test_steps_take_further_arguments(family):
    images, four = np.moveaxis(X, 1, -1), SIX[:4] * [1, 2, 3, 4]
    np.testing.assert_allclose(dp.abs(X, post=("subtract", 1, dp.RESULT)), 1 - np.abs(X), atol=1e-6)
    np.testing.assert_allclose(dp.abs(X, post=("bias_add", four, {"channel_axis": -1})), np.abs(X) + four, rtol=1e-6)
    got = dp.bias_add(images, SIX, channel_axis=-1, post=("batch_norm", SIX, SIX * 4, None, None, 0))
    np.testing.assert_allclose(got, images / 2, atol=1e-6)


def test_other_dtypes_come_from_the_reference():
    x = np.array([3, 4_000_000_000], np.uint32)
    assert dp.describe("relu", x).impl == "reference:numpy"
    assert dp.relu(x).tolist() == [3, 4_000_000_000]
    assert dp.less(np.array([2**63 - 1]), np.array([2**63], np.uint64)).all()


def test_the_cache_tells_apart_what_python_holds_equal():
    integers = np.array([3], np.int32)
    assert [dp.multiply(integers, one).dtype for one in (1, 1.0, True)] == [np.int32, np.float64, np.int32]
    assert [np.signbit(dp.multiply(SIX, zero))[0] for zero in (0.0, -0.0)] == [False, True]
    dp.sum(X, (1, 2), keepdims=True)
    for axis, keepdims in (((1.0, 2), True), ((True, 2), True), ((1, 2), 1.0)):
        with pytest.raises(TypeError):
            dp.sum(X, axis, keepdims=keepdims)


def test_the_cache_is_bounded_and_can_be_inspected(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 8)
    dp.cache_clear()
    for size in [*range(2, 30), 29, 29]:
        dp.relu(np.ones(size, np.float32))
    info = dp.cache_info()
    assert (info.size, info.misses, str(info.primitives[-1].problem)) == (8, 28, "relu x=f32:29")


def test_new_sizes_and_scalars_compile_nothing(family):
    from dispatch.core.implementation import loaded_kernels

    def run(rows, eps):
        dp.layer_norm(
            np.ones((rows, 128), np.float32),
            eps=eps,
            post=("leaky_relu", eps),
            impl=family.replace("opencl", "opencl:direct"),
        )

    run(5, 1e-5)
    before = len(loaded_kernels)
    for rows in range(6, 12):
        run(rows, rows / 100)
    assert len(loaded_kernels) == before
