"""Problems that are small graphs: steps that are views, take any earlier value, or store their own."""

import pickle

import numpy as np
import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.core.dtypes import F32
from dispatch.core.op import OPS
from dispatch.core.step import STORE, Step
from dispatch.eager import text
from dispatch.testing import comparing, filling

X, Y = np.random.default_rng(0).standard_normal((2, 6, 10, 9, 11), np.float32)


class Negative(dp.Implementation):
    """It takes only chains of elementwise steps, so the adapter has to keep even a view that it lists from it."""

    name, ops, layouts, post_ops = "mine:negative", ["negative"], ["nhwc"], ["tanh", "transpose"]

    def terms(self, problem):
        return {"calls": 1}

    def build(self, problem):
        assert all((step.op, step.args) == ("tanh", (("x", -1),)) for step in problem.post)

        def kernel(x, out):
            np.negative(x, out=out)
            for _ in problem.post:
                np.tanh(out, out=out)

        return kernel


@pytest.fixture(params=["reference", "numba", "opencl", "mine"])
def impl(request):
    if request.param == "opencl":
        request.getfixturevalue("device")
    with dp.register(Negative()):
        yield request.param


@pytest.mark.parametrize("layout", ["nchw", "nhwc", "nc4hw4"])
def test_a_graph_gives_numpys_values(impl, layout):
    call = text.parse(
        f"negative x=f32:6x10x9x11:{layout} post=tanh post=multiply a=result b=result-2 store=f32:6x10x9x11:{layout} "
        "post=transpose axes=2,0,3,1 post=add b=f32:11x1 post=reshape shape=54,110 post=tanh store=f16:54x110"
    )
    arguments = filling.filled(call)
    result, steps = call.bound(arguments, impl)(), [fields for _, fields in arguments["post"]]
    product = np.tanh(-np.asarray(arguments["x"])) * -np.asarray(arguments["x"])
    expected = np.tanh(product.transpose(2, 0, 3, 1) + steps[3]["b"]).reshape(54, 110)
    np.testing.assert_allclose(steps[1]["store"], product, atol=1e-6)
    np.testing.assert_allclose(result, expected, atol=1e-6)
    np.testing.assert_allclose(steps[5]["store"], expected, atol=1e-3)
    problem = call.describe().problem
    assert pickle.loads(pickle.dumps(problem)) == problem == dp.describe(str(problem)).problem


@st.composite
def elementwise_graphs(draw):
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


@settings(max_examples=5)
@given(elementwise_graphs(), st.lists(st.sampled_from(["nchw", "nhwc", "nc4hw4"]), min_size=5, max_size=5))
def test_a_problem_can_be_a_graph_with_several_results(impl, graph, layouts):
    steps, expected = graph
    descs = [dp.TensorDesc(X.shape, layout=layout) for layout in layouts[: len(expected)]]
    problem = dp.Problem(steps, (dp.TensorDesc(X.shape), *descs[:-1]), descs[-1], given_out=True)
    outputs = [filling.tensor(np.full(X.shape, np.nan), desc) for desc in descs]
    dp.Descriptor(problem, impl).create()(X, *outputs[:-1], out=outputs[-1])
    for got, values in zip(outputs, expected, strict=True):
        np.testing.assert_allclose(got, values, rtol=1e-4, atol=1e-6, err_msg=str(problem))


@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
@settings(max_examples=2 * settings().max_examples)
@given(data=st.data())
def test_each_graph_agrees_with_the_reference(family, large, data):
    kind, place = data.draw(st.sampled_from([*strategies.FAMILIES])), "@device" * (family == "opencl")
    call = text.parse(data.draw(strategies.graphs(kind, place, large(50_000))))
    assert comparing.compare(call, [family]) == {}


@pytest.mark.parametrize("family", ["numba", "opencl"], indirect=True)
def test_views_that_strides_can_express_cost_no_launch(family):
    a, weight = dp.to_device(X[0], "cpu" if family == "numba" else None), dp.constant(Y[0, 0].T)
    post = [("transpose", (1, 0, 2)), ("add", dp.constant(Y[0, :, 0, :9])), ("reshape", (90, 9)), "relu"]
    plain, viewed = (dp.describe("matmul", a, weight, post=own).choice.work for own in (None, post))
    assert sum(work.terms.get("launches", 0) for work in viewed) == plain[0].terms["launches"]
    expected = np.maximum((X[0] @ Y[0, 0].T).transpose(1, 0, 2) + Y[0, :, 0, :9], 0).reshape(90, 9)
    np.testing.assert_allclose(dp.matmul(a, weight, post=post), expected, atol=1e-5)


def test_a_view_in_place_reads_before_it_writes(impl):
    x = X.reshape(-1)[: 70 * 70].reshape(70, 70).copy()
    expected = -x.T
    np.testing.assert_array_equal(dp.negative(x, post="transpose", out=x, impl=impl), expected)


def test_a_value_is_not_rounded_on_its_way_through_a_view(family):
    x = np.float16([[1, 1, 1], [2048, 2048, 2048]])
    post = [("transpose", (1, 0)), ("bias_add", np.float16([-2, -2048]))]
    assert dp.add(x, 1, post=post).tolist() == [[0, 1]] * 3


@pytest.mark.parametrize("layout", ["nchw", "nc4hw4"])
def test_a_store_is_not_taken_for_out(layout):
    x, other = dp.reorder(X, layout), dp.reorder(Y, layout)
    assert dp.negative(x, post="abs", out=other) is other
    other[...] = 0
    for got in (dp.negative(x, post=("abs", {"store": other})), other):
        np.testing.assert_array_equal(got, abs(X))
    with pytest.raises(ValueError, match=r"store of post-op 2 \(exp\) and store of post-op 1 \(abs\) share memory"):
        dp.negative(x, post=[("abs", {"store": other}), ("exp", {"store": other})])


def test_a_stored_comparison_takes_an_integer_of_any_size(family):
    store = np.zeros(3, bool)
    assert dp.negative(np.int64([1, 2, 3]), post=("less", 2**63, {"store": store})).all() and store.all()


@pytest.mark.parametrize(
    ("problem", "message"),
    [
        ("exp x=f32:4 post=add a=result b=result-2", "post-op add: b is result-2, which lies before the op"),
        ("exp x=f32:4 post=abs post=transpose post=add a=result b=result-2", "before a view"),
        ("exp x=result-2", "only a post-op can take"),
        ("exp x=f32:4 post=reshape shape=5", "cannot give x of shape \\(4,\\) the shape 5"),
        ("exp x=f32:2x3 post=transpose out=f32:2x3", "out has shape \\(2, 3\\), but the result has shape \\(3, 2\\)"),
        ("exp x=f32:4 post=abs store=f32:5", "post-op abs: store has shape \\(5,\\)"),
        ("exp x=f32:4 post=abs store=i32:4", "post-op abs: store has dtype int32"),
        ("exp x=f32:4 post=abs store=result", "store must be an array or a tensor, got dispatch.RESULT"),
        ("exp x=f32:4 post=abs store=2", "store must be an array or a tensor"),
        ("exp x=f32:4 post=abs store=f32:4 out=f32:3x4", "out has shape"),
        ("exp x=f32:4 post=transpose store=f32:4", "post-op transpose takes the arguments"),
        ("argmax x=f32:3x300 axis=1 post=transpose out=i8:3", "cannot hold every index"),
    ],
)
def test_a_bad_graph_is_refused_by_name(problem, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dp.describe(problem)
