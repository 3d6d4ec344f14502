"""Kinds of fault that libraries have shipped, each with inputs that show it and the right values.

A case takes `ops`, whose attributes are the public functions forced onto the implementation under test.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dispatch.eager.requests import RESULT
from dispatch.ops import reorder
from dispatch.selection.forcing import precision
from dispatch.tensor import constant
from dispatch.testing.comparing import mismatch

NAN, INF = math.nan, math.inf

#: Each case with the op that it is about.
CASES: list[tuple[str, Callable[[Any], None]]] = []


def case(op: str) -> Callable[[Callable[[Any], None]], None]:
    return lambda function: CASES.append((op, function))


def f32(values: Any) -> np.ndarray:
    return np.array(values, np.float32)


def expect(got: Any, values: Any, tolerance: float = 0.0, dtype: Any = np.float32) -> None:
    if error := mismatch(got, np.array(values, dtype), tolerance, signed_zeros=not tolerance):
        raise AssertionError(error)


@case("layer_norm")
def variance_by_cancellation(ops: Any) -> None:
    expect(ops.layer_norm(f32([29997, 29999, 30001, 30003])), [-1.3416394, -0.4472131, 0.4472131, 1.3416394], 1e-6)


@case("layer_norm")
def constant_row(ops: Any) -> None:
    for value in (3000.7, -3e38):
        expect(abs(ops.layer_norm(f32([value] * 7))), [0] * 7)


@case("group_norm")
def answer_depends_on_layout(ops: Any) -> None:
    x = np.broadcast_to(f32([-1.5, -0.5, 0.5, 1.5]) + 10000, (1, 8, 4, 4))
    rows = np.broadcast_to([-1.3416354, -0.4472118, 0.4472118, 1.3416354], x.shape)
    expect(ops.group_norm(reorder(x, "nhwc", impl="reference"), 2), rows, 1e-6)


@case("layer_norm")
def squares_overflow(ops: Any) -> None:
    expect(ops.layer_norm(f32([-3e25, -1e25, 1e25, 3e25])), [-1.3416408, -0.4472136, 0.4472136, 1.3416408], 1e-6)


@case("group_norm")
def group_edge_inside_a_block(ops: Any) -> None:
    x = reorder(f32([1, 2, 3, 10, 30, 50]).reshape(1, 6, 1, 1), "nc4hw4", impl="reference")
    expect(ops.group_norm(x, 2, eps=0), np.reshape([-(1.5**0.5), 0, 1.5**0.5] * 2, x.shape), 1e-6)


@case("mean")
def half_accumulator(ops: Any) -> None:
    for count, value in ((1024, 80), (4096, 2**-14)):
        expect(ops.mean(np.full(count, value, np.float16)), value, dtype=np.float16)


@case("rms_norm")
def half_squares(ops: Any) -> None:
    expect(ops.rms_norm(np.array([600, -600], np.float16)), [1, -1], dtype=np.float16)


@case("mean")
def drift_on_a_strided_axis(ops: Any) -> None:
    expect(ops.mean(np.full((200_000, 2), 0.1, np.float32), 0), [0.1, 0.1], 1e-6)


@case("sum")
def empty_sum(ops: Any) -> None:
    expect(ops.sum(np.empty((0, 3), np.float32), 0), [0, 0, 0])


@case("mean")
def empty_mean(ops: Any) -> None:
    expect(ops.mean(np.empty((0, 3), np.float32), 0), [NAN] * 3)


@case("max")
def empty_max(ops: Any) -> None:
    expect(ops.max(np.empty((0, 3), np.float32), 1), [])
    try:
        ops.max(np.empty((0, 3), np.float32), 0)
    except ValueError:
        return
    raise AssertionError("the maximum of no elements raised no ValueError")


@case("softmax")
def masked_softmax(ops: Any) -> None:
    expect(ops.softmax(f32([[-INF, -INF, 0, math.log(3)], [-INF] * 4])), [[0, 0, 0.25, 0.75], [NAN] * 4], 1e-6)


@case("softmax")
def pad_lanes_join_in(ops: Any) -> None:
    x = reorder(np.full((1, 3, 2, 2), -200, np.float32), "nc4hw4", impl="reference")
    expect(ops.softmax(x, 1), np.full(x.shape, 1 / 3), 1e-6)


@case("relu")
def relu_loses_nan(ops: Any) -> None:
    expect(ops.relu(f32([NAN, -2, 3] * 23)), [NAN, 0, 3] * 23)


@case("minimum")
def minimum_loses_nan(ops: Any) -> None:
    expect(ops.minimum(f32([NAN, 9] * 35), 6), [NAN, 6] * 35)
    expect(ops.minimum(6, f32([NAN, 9] * 35)), [NAN, 6] * 35)


@case("sigmoid")
def exp_overflows_inside_sigmoid(ops: Any) -> None:
    expect(ops.sigmoid(f32([-120, 120])), [0, 1])


@case("silu")
def exp_overflows_inside_silu(ops: Any) -> None:
    expect(ops.silu(f32([-120, 120])), [-0.0, 120])


@case("floor_divide")
def floor_division(ops: Any) -> None:
    a, b = np.array([[-9, 9, -9, -(2**31), 5, 33554435], [4, -4, -4, -1, 0, 2]], np.int32)
    expect(ops.floor_divide(a, b), [-3, -3, 2, -(2**31), 0, 16777217], dtype=np.int32)
    expect(ops.floor_divide(f32([1]), 0.1), [9])


@case("remainder")
def remainders(ops: Any) -> None:
    a, b = np.array([[-9, 9, -9, -(2**31), 5], [4, -4, -4, -1, 0]], np.int32)
    expect(ops.remainder(a, b), [3, -3, -1, 0, 0], dtype=np.int32)
    expect(ops.remainder(f32([3e9, 6]), f32([7, -3])), [4, -0.0])


@case("remainder")
def division_inside_is_not_correctly_rounded(ops: Any) -> None:
    a, b = (grid.ravel()[:-1] for grid in np.meshgrid(f32(range(1, 101)), f32(range(1, 43))))
    expect(ops.remainder(a * b, b), [0] * a.size)


@case("floor_divide")
def large_quotients(ops: Any) -> None:
    a, b = f32(range(16_777_215, 16_773_000, -2))[1:], f32(range(1, 8)).repeat(301)
    expect(ops.floor_divide(a, b), np.floor_divide(a, b))


@case("negative")
def chain_computes_a_negative_exponent(ops: Any) -> None:
    out = np.full(3, 7, np.int32)
    try:
        ops.negative(np.array([-3, 1, -2], np.int32), post=("pow", 2, RESULT), out=out)
    except ValueError:
        expect(out, [7] * 3, dtype=np.int32)
        return
    raise AssertionError("2 to the power of -1 raised no ValueError")


def _image_with(pixel: float, elsewhere: float) -> np.ndarray:
    x = np.full((1, 12, 12, 16), elsewhere, np.float32).transpose(0, 3, 1, 2)
    x[0, :, 5, 5] = pixel
    return x


def _conv(ops: Any, x: np.ndarray, window: Any, bias: float = 0) -> np.ndarray:
    """Under strict precision, with the same window for each pair of channels."""
    weight = constant(np.broadcast_to(f32(window), (16, 16, 3, 3)))
    with precision("strict"):
        return np.asarray(ops.conv2d(x, weight, f32([bias] * 16), padding=1))


@case("conv2d")
def a_value_outside_the_window_spoils_it(ops: Any) -> None:
    y = _conv(ops, _image_with(1e9, 1), 1 / 144)[0, :, 1:-1, 1:-1]
    y[:, 3:6, 3:6] = 1
    expect(y, np.ones(y.shape), 1e-5)


@case("conv2d")
def a_window_of_zeros_is_not_the_bias(ops: Any) -> None:
    expected = np.full((1, 16, 12, 12), 0.25)
    expected[..., 4:7, 4:7] += 16
    expect(_conv(ops, _image_with(1, 0), 1, bias=0.25), expected)


@case("conv2d")
def large_mean_under_a_laplacian(ops: Any) -> None:
    x = _image_with(30003, 30000)
    expected = np.zeros((1, 16, 10, 10))
    expected[..., 3:6, 3:6] = np.array([[0, 48, 0], [48, -192, 48], [0, 48, 0]])
    expect(_conv(ops, x, [[0, 1, 0], [1, -4, 1], [0, 1, 0]])[..., 1:-1, 1:-1], expected, 1e-5)


@case("matmul")
def equal_terms_drift(ops: Any) -> None:
    for inner in (4096, 8191):
        a, b = np.full((3, inner), 0.1, np.float32), np.ones((inner, 3), np.float32)
        expect(ops.matmul(a, b), np.full((3, 3), inner * float(a[0, 0])), 1e-5)


@case("round")
def ties(ops: Any) -> None:
    expect(ops.round(f32([0.5, 2.5, -0.5, 0.49999997, 8388609])), [0, 2, -0.0, 0, 8388609])


@case("reorder")
def round_trip_hides_a_wrong_order(ops: Any) -> None:
    packed = ops.reorder(np.arange(1, 11, dtype=np.float32).reshape(2, 5, 1, 1), "nc4hw4")
    expect(packed.physical().ravel(), [1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10, 0, 0, 0])


@case("add")
def strides_ignored(ops: Any) -> None:
    x = np.arange(12, dtype=np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1)
    in_records = np.zeros(12, "u1,f4")["f1"]
    in_records[:] = x
    for operand in (x[::-1], x[::3], np.broadcast_to(x[5], (7,)), unaligned, in_records, x.astype(">f4")):
        expect(ops.add(operand, 1), [value + 1 for value in operand.tolist()])
    out = np.full(24, -1, np.float32)
    ops.add(x, 1, out=out[::2])
    expect(out, [value for n in range(12) for value in (n + 1, -1)])


@case("add")
def overlap(ops: Any) -> None:
    x = f32([1, 2, 4, 8, 16])
    ops.add(x[:-1], x[1:], out=x[1:])
    expect(x, [1, 3, 6, 12, 24])


@case("layer_norm")
def stale_cache(ops: Any) -> None:
    x, weight = f32([[-1, 1]]), f32([1, 1])
    expect(ops.layer_norm(x, weight, eps=0), [[-1, 1]], 1e-6)
    expect(ops.layer_norm(x, weight, eps=3), [[-0.5, 0.5]], 1e-6)
    expect(ops.layer_norm(x, weight, eps=3, post="relu"), [[0, 0.5]], 1e-6)
    weight *= 4
    expect(ops.layer_norm(x, weight, eps=3), [[-2, 2]], 1e-6)
    expect(ops.layer_norm(x.astype(np.float16), weight, eps=3), [[-2, 2]], dtype=np.float16)


def _attention_inputs(queries: int, keys: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal((2, count, 40), np.float32) for count in (queries, keys, keys)]


def _softmax_attention(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    weights = np.exp(np.einsum("hqf,hkf->hqk", q, k, dtype=float) / math.sqrt(q.shape[-1]))
    return np.einsum("hqk,hkf->hqf", weights / weights.sum(-1, keepdims=True), v)


@case("attention")
def stale_keys_leak(ops: Any) -> None:
    q, k, v = _attention_inputs(4, 700)
    k[:, 333:] = v[:, 333:] = NAN
    expect(ops.attention(q, k, v, length=333), _softmax_attention(q, k[:, :333], v[:, :333]), 1e-5)


@case("attention")
def running_maximum_of_nothing(ops: Any) -> None:
    q, k, v = _attention_inputs(4, 700)
    expected, mask = _softmax_attention(q, k[:, 500:], v[:, 500:]), np.tile(np.arange(700) >= 500, (4, 1))
    mask[3] = expected[:, 3] = 0
    expect(ops.attention(q, k, v, mask), expected, 1e-5)
    # A weight of 0 times these would be NaN.
    k[:, 490:500], v[:, 480:500] = NAN, INF
    expect(ops.attention(q, k, v, mask), expected, 1e-5)


@case("attention")
def large_scores(ops: Any) -> None:
    q, v = np.full((1, 4, 64), 200, np.float16), np.arange(256, dtype=np.float16).reshape(1, 4, 64)
    expect(ops.attention(q, q, v), np.broadcast_to(np.arange(96, 160), q.shape), dtype=np.float16)


@case("cumsum")
def a_scan_drifts(ops: Any) -> None:
    # Added one by one in float32, these are off by a thousandth at the end.
    tenths = np.full(1 << 17, 0.1, np.float32)
    expect(ops.cumsum(tenths, 0), np.arange(1, tenths.size + 1) * float(tenths[0]), 1e-5)


@case("topk")
def ties_and_nan(ops: Any) -> None:
    values, indices = ops.topk(f32([1, 3, NAN, 3]), 3)
    expect(values, [NAN, 3, 3])
    expect(indices, [2, 1, 3], dtype=np.int64)
    expect(ops.topk(f32([-0.0, -NAN, 0, NAN]), 4)[1], [1, 3, 0, 2], dtype=np.int64)


@case("interpolate")
def rounded_coordinates(ops: Any) -> None:
    seven = ops.interpolate(f32([[[1, 2, 3]]]), 7)
    expect(seven, [[[1, 1, 1, 2, 2, 3, 3]]])
    expect(ops.interpolate(seven, 3), [[[1, 1, 2]]])
    expect(ops.interpolate(f32([[[[0.1]]]]), (3, 5), mode="bilinear"), np.full((1, 1, 3, 5), 0.1))


@case("pad")
def padding_beyond_the_size(ops: Any) -> None:
    expect(ops.pad(f32([1, 2, 3]), 5, mode="reflect"), [2, 1, 2, 3, 2, 1, 2, 3, 2, 1, 2, 3, 2])


@case("conv_transpose2d")
def gaps_are_left_unwritten(ops: Any) -> None:
    out = np.full((1, 1, 5, 5), NAN, np.float32)
    ops.conv_transpose2d(
        np.ones((1, 2, 2, 2), np.float32), np.ones((2, 1, 2, 2), np.float32), f32([0.5]), stride=3, out=out
    )
    expect(out[0, 0], 0.5 + 2 * np.outer([1, 1, 0, 1, 1], [1, 1, 0, 1, 1]))


@case("put_along_axis")
def equal_indices_race(ops: Any) -> None:
    indices, values = np.arange(3000).reshape(1, -1) % 3, np.arange(3000, dtype=np.float32).reshape(1, -1)
    expect(ops.put_along_axis(np.zeros((1, 4), np.float32), indices, values, 1), [[2997, 2998, 2999, 0]])
