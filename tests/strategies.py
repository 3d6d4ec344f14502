"""Hypothesis strategies that draw problems in their text form."""

import math

from hypothesis import reject
from hypothesis import strategies as st

import dispatch as dp
from dispatch.core.desc import dense_strides
from dispatch.core.notation import tensor_text
from dispatch.core.op import OPS

FLOATS = ["float32", "float32", "float32", "float16", "bfloat16", "float64"]
DTYPES = [*FLOATS, "int32", "int64", "int8", "uint8", "int16", "uint16", "bool"]
SIZES = [1, 2, 3, 4, 5, 7, 8, 12, 16, 19, 32, 33, 64, 77, 130, 300, 1100, 5000, 40_000]
ELEMENTWISE = sorted(name for name, op in OPS.items() if op.family == "elementwise" and name not in ("astype", "swish"))
# Continuous and well-conditioned, so that a rounding before them cannot grow into a difference.
SMOOTH = [
    "relu",
    "relu6",
    "tanh",
    "silu",
    "gelu",
    "abs",
    "negative",
    "hardswish",
    "leaky_relu",
    "elu",
    "mish",
    "softplus",
]

pick = st.sampled_from


@st.composite
def shapes(draw, least_rank=0, most=200_000, empty=True):
    shape = []
    for _ in range(draw(pick([rank for rank in (2, 4, 3, 1, 4, 2, 5, 0) if rank >= least_rank]))):
        shape.append(draw(pick([size for size in SIZES if size * math.prod(shape) <= most])))
    shape = list(draw(st.permutations(shape)))
    if empty and shape and draw(st.integers(0, 24)) == 7:
        shape[draw(st.integers(0, len(shape) - 1))] = 0
    return tuple(shape)


@st.composite
def tensors(draw, shape, dtype, place="", written=False):
    kind = draw(pick(["nchw", "nchw", "nhwc", "blocked", "strided"])) if shape else "nchw"
    if kind == "strided":
        steps = [draw(pick([1, 1, 1, 2, -1] + [0] * (not written))) for _ in shape]
        room = [max(size * abs(step), 1) + draw(pick([0, 0, 1])) for size, step in zip(shape, steps, strict=True)]
        strides = dense_strides(room, draw(st.permutations(range(len(shape)))))
        desc = dp.TensorDesc(shape, dtype, strides=[a * b for a, b in zip(strides, steps, strict=True)])
        desc = desc._replace(aligned=not place or draw(st.booleans()))
    elif kind == "nchw" or len(shape) < 2:
        desc = dp.TensorDesc(shape, dtype, constant=not place and not written and draw(st.integers(0, 9)) == 7)
    else:
        layout = kind if kind == "nhwc" else draw(pick(["nc4hw4", "nc4hw4", "nhwc4", "nc8hw8", "nc16hw16"]))
        desc = dp.TensorDesc(shape, dtype, layout, channel_axis=draw(pick([1, 1, 1, 1, -1])))
    return tensor_text(desc) + place


@st.composite
def broadcastable(draw, shape, dtype, place=""):
    kind = draw(pick(["same", "part", "part", "scalar"]))
    if kind == "scalar":
        return draw(pick(["2", "0.5"]))
    if kind == "part":
        shape = tuple(draw(pick([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :])
    return draw(tensors(shape, dtype, draw(pick([place, place, ""]))))


def axes_text(axes):
    return ",".join(map(str, axes)) + "," * (len(axes) < 2)


def some_axes(draw, shape):
    return sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1, max_size=3))) if shape else []


def elementwise(draw, place, most):
    op, shape, dtype = OPS[draw(pick(ELEMENTWISE))], draw(shapes(most=most)), draw(pick(DTYPES))
    words = [op.name, f"{op.operands[0]}={draw(tensors(shape, dtype, place))}"]
    for name in op.operands[1:]:
        other = draw(pick([dtype, dtype, draw(pick(DTYPES))]))
        words.append(f"{name}={'0.25' if name == 'alpha' else draw(broadcastable(shape, other, place))}")
    return " ".join(words)


def reduction(draw, place, most):
    op, shape = draw(pick([name for name, op in OPS.items() if op.family == "reduction"])), draw(shapes(most=most))
    x = draw(tensors(shape, draw(pick(DTYPES)), place))
    ddof = f" ddof={draw(pick([0, 1, 2]))}" * (op in ("var", "std"))
    return f"{op} x={x} axis={axes_text(some_axes(draw, shape))} keepdims={draw(pick(['true', 'false']))}{ddof}"


def axis_norm(draw, place, most):
    op, shape = draw(pick(["layer_norm", "rms_norm", "softmax", "log_softmax"])), draw(shapes(1, most))
    axes, dtype = some_axes(draw, shape), draw(pick(FLOATS))
    words = [op, f"x={draw(tensors(shape, dtype, place))}", f"axis={axes_text(axes)}"]
    for name in ("weight", "bias"):
        if name in OPS[op].operands and draw(st.booleans()):
            words.append(
                f"{name}={draw(tensors([shape[axis] for axis in axes], draw(pick([dtype, 'float32'])), place))}"
            )
    if op.endswith("norm") and draw(st.booleans()):
        words.append(f"residual={draw(tensors(shape, dtype, place))}")
        words += [f"residual_out={draw(tensors(shape, dtype, place, written=True))}"] * draw(st.booleans())
    return " ".join(words)


def channel_norm(draw, place, most):
    op = draw(pick(["batch_norm", "group_norm", "group_norm", "instance_norm", "bias_add", "prelu"]))
    shape, axis, dtype = draw(shapes(2, most)), draw(pick([1, 1, -1])), draw(pick(FLOATS))
    words = [op, f"x={draw(tensors(shape, dtype, place))}", f"channel_axis={axis}"]
    names = [name for name in ("weight", "bias", "slope") if name in OPS[op].operands]
    names = [name for name in names if "norm" not in op or draw(st.booleans())]
    names += ["mean", "var"] * (op == "batch_norm" and draw(st.booleans()))
    words += [f"{name}={draw(tensors([shape[axis]], 'float32', draw(pick([place, '']))))}" for name in names]
    if op == "group_norm":
        words.append(f"groups={draw(pick([n for n in (2, 3, 4, 1, 7, 32) if shape[axis] % n == 0]))}")
        words += [f"add={draw(tensors([shape[0], shape[axis]], dtype, place))}"] * draw(st.booleans())
    return " ".join(words)


def movement(draw, place, most):
    op = draw(pick(["reshape", "transpose", "reorder", "reorder", "astype", "concatenate", "take", "stack"]))
    shape, dtype = draw(shapes(2 if op == "reorder" else 1, most)), draw(pick(DTYPES))
    x, axis = draw(tensors(shape, dtype, place)), draw(st.integers(0, len(shape) - 1))
    # A negative float has no unsigned value.
    target = draw(pick([dtype, *(name for name in DTYPES if not name.startswith("uint") or "float" not in dtype)]))
    if op == "reshape":
        order, cut = draw(st.permutations(shape) | st.just(shape)), draw(st.integers(0, len(shape)))
        return f"reshape x={x} shape={axes_text([*order[:cut], math.prod(order[cut:])])} dtype={target}"
    if op == "transpose":
        return f"transpose x={x} axes={axes_text(draw(st.permutations(range(len(shape)))))} dtype={target}"
    if op == "reorder":
        layout = draw(pick(["nchw", "nhwc", "nc4hw4", "nhwc4", "nc8hw8", "nc16hw16"]))
        return f"reorder x={x} layout={layout} dtype={target} channel_axis={draw(pick([1, 1, -1]))}"
    if op == "take":
        indices = draw(tensors(draw(shapes(most=20)), draw(pick(["int64", "int32"])), draw(pick([place, ""]))))
        return f"take x={x} indices={indices} axis={axis}"
    if op == "stack":
        return f"stack tensors={x} tensors={draw(tensors(shape, dtype, place))} axis={draw(pick([axis, -1]))}"
    if op == "concatenate":
        other = (*shape[:axis], draw(pick([0, 1, 4, 5])), *shape[axis + 1 :])
        return (
            f"concatenate tensors={x} tensors={draw(tensors(other, draw(pick([dtype, 'float32'])), place))} axis={axis}"
        )
    return f"astype x={x} dtype={target}"


def matmul(draw, place, most):
    sizes = [size for size in SIZES if size**2 <= most]
    rows, inner, columns = (draw(pick([*sizes, *sizes, *sizes, 0])) for _ in range(3))
    first, second = draw(pick([((), ()), ((), ()), ((3,), (3,)), ((2,), ()), ((), (2,)), ((2, 1), (3,))]))
    a = draw(pick([(*first, rows, inner)] * 6 + [(inner,)]))
    b = draw(pick([(*second, inner, columns)] * 6 + [(inner,)]))
    dtype = draw(pick([*FLOATS, *FLOATS, "int32", "bool"]))
    bias = f" bias={draw(tensors(b[-1:], dtype, place))}" * (len(b) > 1 and draw(st.booleans()))
    other = draw(pick([dtype, dtype, "float32"]))
    return f"matmul a={draw(tensors(a, dtype, place))} b={draw(tensors(b, other, place))}{bias}"


def product(draw, place, most):
    if draw(st.integers(0, 2)) != 1:
        return matmul(draw, place, most)
    dtype, sides = draw(pick([*FLOATS, "int32"])), [size for size in SIZES if size**3 <= most]
    sizes = {label: draw(pick(sides)) for label in "ijkl"}
    if draw(st.booleans()):
        x, weight = (
            draw(tensors([sizes[n] for n in draw(pick(own))], dtype, place)) for own in (["ilk", "k"], ["jk", "k"])
        )
        return f"linear x={x} weight={weight}"
    terms = [draw(st.text("ijkl", max_size=3)) for _ in range(draw(pick([2, 2, 2, 1])))]
    labels = draw(st.permutations(sorted(set("".join(terms)))))
    operands = [f"operands={draw(tensors([sizes[n] for n in term], dtype, place))}" for term in terms]
    return f"einsum {' '.join(operands)} subscripts={','.join(terms)}={''.join(labels[: draw(st.integers(0, 3))])}"


def image(draw, place, most, channels, dtype, count=2):
    choices = [side for side in (7, 1, 2, 5, 8, 14, 19, 33, 130) if side**count * channels <= max(most // 4, channels)]
    sides = [draw(pick(choices)) for _ in range(count)]
    batch, last = draw(pick([1, 2, 3])), draw(st.integers(0, 4)) == 3
    shape = (batch, *sides, channels) if last else (batch, channels, *sides)
    return f"x={draw(tensors(shape, dtype, place))} channel_axis={-1 if last else 1}"


def each(draw, choices, count):
    return ",".join(str(draw(pick(choices))) for _ in range(draw(pick([1, count]))))


def padding(draw, choices, count):
    if draw(st.integers(0, 2)) != 1:
        return each(draw, choices, count)
    return ",".join(f"{draw(pick(choices))}+{draw(pick(choices))}" for _ in range(count))


def conv(draw, place, most):
    kind, dtype = draw(pick(["any", "transposed", "3x3", "depthwise", "transposed"])), draw(pick(FLOATS))
    count = 2 if kind == "3x3" else draw(pick([2, 1, 3, 2]))
    channels = [size for size in (8, 1, 3, 16, 19, 40) if size**2 * 3**count <= most]
    groups = draw(pick({"3x3": [1], "depthwise": [3, 8, 20]}.get(kind, [1, 1, 2, 3])))
    inputs, outputs = (1, 1) if kind == "depthwise" else (draw(pick(channels)), draw(pick(channels)))
    window = (3, 3) if kind == "3x3" else [draw(pick([3, 1, 2, 4, 5][: 6 - count])) for _ in range(count)]
    filters = (groups * inputs, outputs) if kind == "transposed" else (groups * outputs, inputs)
    words = [
        image(draw, place, most // (8 if kind == "transposed" else 1), groups * inputs, dtype, count),
        f"weight={draw(tensors((*filters, *window), dtype, place))}",
    ]
    words += [f"bias={draw(tensors([groups * outputs], 'float32', place))}"] * draw(st.booleans())
    words += [f"stride={each(draw, [2, 1, 3, 4], count)} dilation={each(draw, [1, 1, 2, 3], count)}"] * (kind != "3x3")
    words += ["precision=fast"] * (kind == "3x3" and draw(st.booleans()))
    words += [f"output_padding={each(draw, [0, 0, 1], count)}"] * (kind == "transposed")
    name = f"conv{'_transpose' * (kind == 'transposed')}{count}d"
    return f"{name} {' '.join(words)} padding={padding(draw, [1, 0, 2, 3], count)} groups={groups}"


def pool(draw, place, most):
    op, count = draw(pick(["max", "avg", "max", "avg", "adaptive"])), draw(pick([2, 1, 3, 2]))
    x = image(draw, place, most, draw(pick([3, 8, 1, 19])), draw(pick(DTYPES)), 2 if op == "adaptive" else count)
    if op == "adaptive":
        return f"adaptive_avg_pool2d {x} output_size={each(draw, [1, 3, 7, 4], 2)}"
    size = draw(pick([3, 2, 7, 1, 5]))
    window = f"kernel_size={each(draw, [size, size + 1], count)} padding={padding(draw, range(size // 2 + 1), count)}"
    flags = [
        f"{name}={draw(pick(['false', 'true']))}" for name in ("ceil_mode", "count_include_pad")[: 1 + (op == "avg")]
    ]
    return f"{op}_pool{count}d {x} {window} stride={each(draw, [2, 1, 3], count)} {' '.join(flags)}"


def resizing(draw, place, most):
    op, dtype = draw(pick(["pad", "interpolate", "rope", "pad", "interpolate"])), draw(pick(DTYPES))
    if op == "pad":
        shape = draw(shapes(1, most // 20))
        widths = ",".join(draw(pick(["0+0", "1+1", "0+0", "0+2", "5+0", "19+3"][: 8 - len(shape)])) for _ in shape)
        mode = draw(pick(["constant", "reflect", "edge", "wrap", "symmetric"]))
        return f"pad x={draw(tensors(shape, dtype, place))} constant_values=1 pad_width={widths} mode={mode}"
    if op == "rope":
        *outer, half = draw(shapes(1, most // 2))
        angles = [draw(pick([size, 1])) for size in outer[draw(st.integers(0, len(outer))) :]]
        tables = [f"{name}={draw(tensors([*angles, half], draw(pick(FLOATS)), place))}" for name in ("cos", "sin")]
        x = draw(tensors([*outer, 2 * half], dtype, place))
        return f"rope x={x} {' '.join(tables)} interleaved={draw(pick(['false', 'true']))}"
    mode = draw(pick(["nearest", "linear", "bicubic"]))
    count = 2 if mode == "bicubic" else draw(pick([2, 1, 3]))
    x = image(draw, place, most // 4, draw(pick([3, 8, 1, 19])), dtype, count)
    sizes = f"size={each(draw, [7, 1, 3, 16, 37][: 7 - count], count)}"
    factors = f"scale_factor={each(draw, [2.0, 0.5, 1.7, 3.0, 0.3, 1.0, 2**0.5], count)}"
    aligns = mode != "nearest" and draw(st.booleans())
    return f"interpolate {x} {draw(pick([sizes, factors]))} mode={mode} align_corners={str(aligns).lower()}"


def order(draw, place, most):
    shape = draw(shapes(1, most))
    x, axis = draw(tensors(shape, draw(pick(DTYPES)), place)), draw(st.integers(0, len(shape) - 1))
    if draw(st.booleans()):
        return f"cumsum x={x} axis={draw(pick([axis, axis, axis, 'none']))}"
    k = min(draw(pick([5, 1, 17, 130, 3000, 0])), shape[axis])
    return f"topk x={x} k={k} axis={axis} largest={draw(pick(['true', 'false']))}"


def indexing(draw, place, most):
    op, shape = draw(pick(["take_along_axis", "put_along_axis", "index_copy"])), draw(shapes(1, most // 4))
    axis, dtype, count = draw(st.integers(0, len(shape) - 1)), draw(pick(DTYPES)), draw(pick([5, 1, 33, 0]))
    picked = (*shape[:axis], count, *shape[axis + 1 :])
    own = [count] if op == "index_copy" else [n if a == axis else draw(pick([n, n, 1])) for a, n in enumerate(picked)]
    indices = draw(tensors(own, draw(pick(["int64", "int32"])), draw(pick([place, ""]))))
    x = draw(tensors(shape, dtype, place, written=op != "take_along_axis"))
    values = f" values={draw(broadcastable(picked, dtype, place))}" * (op != "take_along_axis")
    return f"{op} x={x} indices={indices}{values} axis={axis}"


def attention(draw, place, most):
    sides = [side for side in (5, 1, 2, 16, 19, 70, 130, 600) if side**2 <= 4 * most]
    batch, heads, group = draw(pick([(2,), (), (2, 3)])), draw(pick([1, 2])), draw(pick([1, 3]))
    queries, keys, features, width = (
        draw(pick(sides[:7])),
        draw(pick([*sides, 0])),
        *(draw(pick(sides[:7])) for _ in "kv"),
    )
    dtype, scores = draw(pick(FLOATS)), (*batch, heads * group, queries, keys)
    shared = [draw(pick([size, size, 1])) for size in batch]
    sizes = (*scores[:-1], features), (*shared, heads, keys, features), (*shared, heads, keys, width)
    words = [f"{name}={draw(tensors(shape, dtype, place))}" for name, shape in zip("qkv", sizes, strict=True)]
    if kind := draw(pick(["", "bool", dtype])):
        mask = [draw(pick([size, size, 1])) for size in scores[draw(st.integers(0, len(scores) - 1)) :]]
        words.append(f"mask={draw(tensors(mask, kind, place))}")
    if length := draw(pick(["", str(keys // 2), "tensor"])):
        words.append(f"length={draw(tensors(batch, 'int32', place)) if length == 'tensor' else length}")
    return f"attention {' '.join(words)} causal={draw(pick(['false', 'true']))}"


FAMILIES = {
    family.__name__: family
    for family in (
        elementwise,
        reduction,
        axis_norm,
        channel_norm,
        movement,
        product,
        conv,
        pool,
        resizing,
        order,
        indexing,
        attention,
    )
}
#: Those that are nothing but launches of programs.
LOWERED = [name for name in FAMILIES if name != "attention"]


def result_of(text):
    """The description of a drawn problem's result. An invalid draw is rejected."""
    try:
        return dp.describe(text, impl="reference").problem.result
    except (TypeError, ValueError) as error:
        assert str(error).startswith(f"{text.split()[0]}: "), "only a rule of the op may refuse a draw"
        reject()


def outputs(draw, text, shape, dtype, place):
    """An `out` for the result, and one for each further result."""
    further = dp.describe(text.partition(" post=")[0], impl="reference").problem.results[1:]
    wanted = [(shape, dtype), *((desc.shape, desc.dtype) for desc in further)]
    return "".join(f" out={draw(tensors(*own, place, written=True))}" for own in wanted)


@st.composite
def problems(draw, family, place="", most=200_000):
    """A valid problem, perhaps with a chain of post-ops and an `out`."""
    text = FAMILIES[family](draw, draw(pick([place, place, ""])), most)
    result = result_of(text)
    if "float" in result.dtype.name:
        for _ in range(draw(pick([0, 0, 1, 3]))):
            step = draw(
                pick([*SMOOTH, "add", "multiply", "maximum", "subtract", "bias_add", "batch_norm"] + ["add"] * 4)
            )
            if step in SMOOTH:
                text += f" post={step}"
            elif step in ("bias_add", "batch_norm") and result.ndim > 1:
                names = ["bias"] + ["mean", "var"] * (step == "batch_norm")
                text += f" post={step} channel_axis=1 " + " ".join(f"{name}=f32:{result.shape[1]}" for name in names)
            elif step not in ("bias_add", "batch_norm"):
                operand = draw(broadcastable(result.shape, "float32", place))
                text += f" post={step} " + draw(pick([f"b={operand}", f"a={operand} b=result"]))
    if draw(st.integers(0, 3)) == 2 and not text.startswith("reorder"):
        text += outputs(draw, text, result.shape, result.dtype, place)
    return text


def regrouped(draw, shape):
    """Another shape with as many elements: some axes are split, and then some neighbours are joined."""
    sizes = []
    for size in shape:
        factor = draw(pick([1, *(n for n in (2, 3, 4, 7) if size % n == 0)]))
        sizes += [size] if factor == 1 or len(sizes) > 3 else [factor, size // factor]
    joined = sizes[:1]
    for size in sizes[1:]:
        joined[-1:] = [joined[-1] * size] if draw(st.integers(0, 2)) == 1 else [joined[-1], size]
    return tuple(joined)


@st.composite
def graphs(draw, family, place="", most=200_000):
    """A valid problem with a float result whose later steps are views, take any earlier value, and store their own."""
    text = FAMILIES[family](draw, place, most)
    result = result_of(text)
    shape, dtype, reach = result.shape, result.dtype, 1
    if "float" not in dtype.name:
        text, dtype = f"{text} post=astype dtype=f32", "float32"
    for _ in range(draw(st.integers(1, 5))):
        step = draw(pick(["transpose", "reshape", "transpose", "reshape", "tanh", "add", "maximum", "bias_add"]))
        if step == "transpose":
            axes = draw(st.permutations(range(len(shape))))
            text, shape, reach = f"{text} post=transpose axes={axes_text(axes)}", tuple(shape[n] for n in axes), 1
        elif step == "reshape":
            shape, reach = regrouped(draw, shape), 1
            text += f" post=reshape shape={axes_text(shape)}"
        elif step != "bias_add" or len(shape) > 1:
            earlier = st.integers(-reach, -1).map("result{}".format)
            if step == "bias_add":
                text += f" post=bias_add channel_axis=1 bias=f32:{shape[1]}"
            elif step == "tanh":
                text += f" post=tanh x={draw(earlier)}"
            else:
                text += f" post={step} a={draw(earlier)} b={draw(earlier | broadcastable(shape, 'float32', place))}"
            if draw(st.integers(0, 3)) == 2:
                text += f" store={draw(tensors(shape, 'float32', draw(pick([place, ''])), written=True))}"
            reach += 1
    # After a view, an op that works in place has no room for its result.
    if OPS[text.split()[0]].updates or (draw(st.booleans()) and not text.startswith("reorder")):
        text += outputs(draw, text, shape, dtype, place)
    return text


#: One problem for each way in which the CPU's vectors can lie, and for each algorithm.
EVERY_PATH = [
    "add a=f16:2x3x20x20:nhwc b=f32:3x1x1 post=silu",
    "reorder x=u8:2x3x19x19:nhwc layout=nchw dtype=f16",
    "reorder x=f32:2x7x19x19:nhwc layout=nc4hw4",
    "reorder x=f16:2x77x19x19 layout=nhwc",
    "reshape x=f32:2x6x5x4:nc4hw4 shape=2,10,3,4",
    "mean x=f32:50 post=add b=f32:0d",
    "take x=f32:100x50 indices=i64:7x3 axis=1",
    "softmax x=f16:700x3",
    "softmax x=f32:100x21",
    "softmax x=f32:40x300 axis=0",
    "softmax x=f32:2x300001",
    "argmax x=f32:2x12x9x9:nc4hw4 axis=1",
    "argmin x=f32:1000x70 axis=0",
    "var x=f32:2x3x100x100:nhwc axis=0,2,3",
    "layer_norm x=bf16:100001 weight=f32:100001 residual=bf16:100001 residual_out=bf16:100001",
    "group_norm x=f16:2x60x36x36:nhwc groups=6 weight=f32:60 bias=f32:60 add=f32:2x60 post=silu",
    "matmul a=f32:2x49x1100 b=f32:1100x70:const bias=f32:70 post=gelu",
    "conv2d x=f32:3x16x13x9 weight=f32:24x16x3x3:const bias=f32:24 padding=1 post=add b=f32:3x24x13x9",
    "conv2d x=f16:2x9x7x70:nhwc weight=f32:150x9x3x3 padding=2,0 precision=fast",
    "conv2d x=f32:1x4200x4x4:nhwc weight=f32:8x4200x3x3",
    "conv2d x=f32:1x40x9x9:nhwc weight=f32:40x1x3x3 padding=1 stride=2 groups=40",
    "attention q=f32:3x20x8 k=f32:1x9x8 v=f32:1x9x8 length=int post=batch_norm mean=f32:20 var=f32:20",
    "cumsum x=f32:3000x5 axis=0",
    "interpolate x=f16:2x3x9x21 scale_factor=2",
    "conv_transpose2d x=f32:9x20x3x3 weight=f32:20x17x3x3 stride=2 padding=1 output_padding=1",
    "avg_pool2d x=f32:2x3x14x14 kernel_size=7 stride=2 padding=3 ceil_mode=true",
]
