"""The problems in a log that oneDNN 3.6 or later wrote under `ONEDNN_VERBOSE=1`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dispatch.core.desc import TensorDesc, dense_strides
from dispatch.core.dtypes import BOOL, is_float, real_dtype
from dispatch.core.errors import FormatError
from dispatch.core.notation import tensor_text
from dispatch.core.problem import Problem
from dispatch.eager import text
from dispatch.heuristics.model.perflog import numbered_lines

#: Early releases had the other two names.
_MARK = re.compile(rb"(?:onednn|dnnl|mkldnn)_verbose,")
_DTYPES = {
    "f32": "float32",
    "f16": "float16",
    "bf16": "bfloat16",
    "f64": "float64",
    "s32": "int32",
    "s8": "int8",
    "u8": "uint8",
}
_SAME_NAME = ("tanh", "square", "abs", "sqrt", "exp", "log", "round", "mish", "hardswish", "hardsigmoid")
_ELTWISE = {name: name for name in _SAME_NAME} | {
    "relu": "relu",
    "elu": "elu",
    "logistic": "sigmoid",
    "swish": "silu",
    "soft_relu": "softplus",
    "gelu_erf": "gelu",
    "gelu_tanh": "gelu approximate=tanh",
    "clip": "clip min=float max=float",
    "clip_v2": "clip min=float max=float",
    "linear": "multiply b=float post=add b=float",
    "pow": "pow b=float",
}
#: The parameters that an algorithm must have to be the function of ours.
_PARAMETERS: dict[str, list[float]] = {
    "swish": [1],
    "soft_relu": [1],
    "pow": [1],
    "hardswish": [1 / 6, 0.5],
    "hardsigmoid": [1 / 6, 0.5],
}
_BINARY = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "div": "divide", "max": "maximum", "min": "minimum"},
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal"},
}
_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "max", "min": "min", "mul": "prod"}


class PassedOver(Exception):
    """The line is no problem of ours. The message says why."""


def _known(table: dict[str, str], name: str, kind: str) -> str:
    if name not in table:
        raise PassedOver(f"{kind} {name[:40]!r} has no counterpart")
    return table[name]


def _tensor(dtype: str, tag: str, shape: Sequence[int], strides: str = "") -> str:
    """A format tag lists the axes from outermost to innermost, and then any blocks. Gaps show in `strides`."""
    kind = _known(_DTYPES, dtype, "data type")
    if (blocked := re.fullmatch(r"aBc?d?e?(4|8|16)b", tag)) and not strides:
        return tensor_text(TensorDesc(shape, kind, f"nc{blocked[1]}hw{blocked[1]}"))
    if not (tag.isalpha() and tag.islower()):
        raise PassedOver(f"layout {tag[:40]!r} has no counterpart")
    order = [ord(letter) - ord("a") for letter in tag] if len(tag) == len(shape) and tag != "any" else range(len(shape))
    steps = [int(step) for step in strides.split("x")] if strides else dense_strides(shape, order)
    return tensor_text(TensorDesc(shape, kind, strides=steps))


class Argument(NamedTuple):
    """What a line says of one tensor."""

    name: str
    dtype: str
    tag: str
    strides: str
    extra: str


def _masked(shape: Sequence[int], mask: str) -> list[int]:
    """The shape of an operand that is broadcast along each axis whose bit is not set."""
    return [size if int(mask) >> axis & 1 else 1 for axis, size in enumerate(shape)]


class Line:
    def __init__(self, fields: Sequence[str]) -> None:
        self.primitive, _, direction, memory, attributes, auxiliary, self.sizes = fields[:7]
        if direction.startswith("backward"):
            raise PassedOver("a backward pass")
        self.tensors = [
            Argument(*parts[:2], *parts[4:7]) for word in memory.split() if (parts := word.split(":"))[1] != "undef"
        ]
        self.options = dict(word.partition(":")[::2] for word in (*attributes.split(), *auxiliary.split()))
        self.named = {name: int(value) for name, value in re.findall(r"([a-wyz]+)(-?[0-9]+)", self.sizes)}
        if {"attr-scales", "attr-zero-points"} & self.options.keys():
            raise PassedOver("quantisation has no counterpart")
        if "attr-dropout" in self.options:
            raise PassedOver("dropout has no counterpart")

    @property
    def shapes(self) -> list[list[int]]:
        return [[int(size) for size in part.split("x")] for part in self.sizes.split(":")]

    @property
    def algorithm(self) -> str:
        return self.options["alg"].partition("_")[2]

    @property
    def flags(self) -> str:
        return self.options.get("flags", "")

    def find(self, name: str) -> Argument | None:
        return next((tensor for tensor in self.tensors if tensor.name == name), None)

    def tensor(self, place: int, shape: Sequence[int]) -> str:
        own = self.tensors[place]
        return _tensor(own.dtype, own.tag, shape, own.strides)

    def weight(self, shape: Sequence[int]) -> str:
        """Weights are packed ahead of time, in oneDNN as in a constant."""
        return _tensor(self.tensors[1].dtype, "any", shape) + ":const"

    def bias(self, shape: Sequence[int]) -> str:
        if (own := self.find("bia")) is None:
            return ""
        sizes = _masked(shape, mask[1]) if (mask := re.search(r"_mask([0-9]+)", own.extra)) else list(shape[-1:])
        while len(sizes) > 1 and sizes[0] == 1:
            del sizes[0]
        return f" bias={_tensor(own.dtype, 'any', sizes)}"

    def image(self, channels: str = "ic", side: str = "i") -> list[int]:
        return [
            self.named["mb"],
            self.named[channels],
            *(self.named[side + axis] for axis in "dhw" if side + axis in self.named),
        ]

    def pair(self, prefix: str, plus: int = 0) -> str:
        if "ih" not in self.named or "id" in self.named:
            raise PassedOver(f"a {self.primitive} that is not two-dimensional")
        return ",".join(str(self.named[prefix + axis] + plus) for axis in "hw")

    def affine(self, shape: Sequence[int]) -> str:
        if "G" in self.flags and self.primitive != "batch_normalization":
            raise PassedOver(f"a {self.primitive} with given statistics has no counterpart")
        each = _tensor("f32", "any", shape)
        return "".join(f" {name}={each}" for name, flag in (("weight", "C"), ("bias", "H")) if flag in self.flags)

    def post_ops(self, shape: Sequence[int]) -> str:
        words, destination = "", next((n for n, own in enumerate(self.tensors) if own.name == "dst"), -1)
        for step in filter(None, self.options.get("attr-post-ops", "").split("+")):
            name, *args = step.split(":")
            if name.startswith("eltwise_"):
                words += f" post={_eltwise_name(name[8:], [*args, '0', '0'][:2])}"
            elif name.startswith("binary_"):
                operand = _tensor(args[0], (*args, "any")[2], _masked(shape, args[1]))
                words += f" post={_known(_BINARY, name[7:], 'post-op')} b={operand}"
            elif name == "sum" and [*map(float, args[:2])] not in ([], [1], [1, 0]):
                raise PassedOver("a sum post-op with a scale or a zero point has no counterpart")
            else:
                words += f" post={_known({'sum': 'add'}, name, 'post-op')} b={self.tensor(destination, shape)}"
        return words

    def padding(self) -> str:
        """Of a window. The line gives that after the image only through the size of its output."""
        sides = []
        for axis in "hw":
            i, o, k, s, d, p = (self.named[name + axis] for name in "ioksdp")
            after = (o - 1) * s + (k - 1) * (d + 1) + 1 - i - p
            sides.append((p, p if after <= p < after + s else max(after, 0)))
        return ",".join(f"{before}+{after}" for before, after in sides)


def _described(problem: str) -> Problem:
    return text.parse(problem)._replace(precision="strict").describe().problem


def _eltwise_name(algorithm: str, parameters: Sequence[str]) -> str:
    algorithm, values = algorithm.partition("_use_dst")[0].removesuffix("_dst"), [*map(float, parameters)]
    # The log has six digits of each.
    if any(abs(value - wanted) > 1e-5 for value, wanted in zip(values, _PARAMETERS.get(algorithm, ()), strict=False)):
        raise PassedOver(f"{algorithm} with other parameters than the usual has no counterpart")
    return "leaky_relu" if algorithm == "relu" and values[0] else _known(_ELTWISE, algorithm, "algorithm")


def _eltwise(line: Line) -> str:
    parameters = [line.options.get(name, "0") for name in ("alpha", "beta")]
    op, _, rest = _eltwise_name(line.algorithm, parameters).partition(" ")
    return f"{op} {'a' if 'b=' in rest else 'x'}={line.tensor(0, line.shapes[0])} {rest}"


def _binary(line: Line) -> str:
    a, b = line.shapes[:2]
    return f"{_known(_BINARY, line.algorithm, 'algorithm')} a={line.tensor(0, a)} b={line.tensor(1, b)}"


def _sum(line: Line) -> str:
    first, second, *rest = (line.tensor(place, line.shapes[0]) for place in range(len(line.tensors) - 1))
    return f"add a={first} b={second}" + "".join(f" post=add b={tensor}" for tensor in rest)


def _reorder(line: Line) -> str:
    shape = line.shapes[0]
    dtype = _known(_DTYPES, line.tensors[1].dtype, "data type")
    return f"astype x={line.tensor(0, shape)} dtype={dtype} out={line.tensor(1, shape)}"


def _batch_norm(line: Line) -> str:
    flags, each = line.flags, f"f32:{line.named['ic']}"
    statistics = f" mean={each} var={each}" * ("G" in flags)
    post = f" post=add b={line.tensor(0, line.image())}" * ("A" in flags) + " post=relu" * (
        "R" in flags or "A" in flags
    )
    return f"batch_norm x={line.tensor(0, line.image())}{statistics}{line.affine([line.named['ic']])}{post}"


def _layer_norm(line: Line) -> str:
    shape, op = line.shapes[0], "rms_norm" if "M" in line.flags else "layer_norm"
    return f"{op} x={line.tensor(0, shape)}{line.affine(shape[-1:])}"


def _reduction(line: Line) -> str:
    shape, result = line.shapes
    axes = "".join(f"{axis}," for axis, size in enumerate(result) if size != shape[axis]) or ","
    return f"{_known(_REDUCTIONS, line.algorithm, 'algorithm')} x={line.tensor(0, shape)} axis={axes} keepdims=true"


def _convolution(line: Line) -> str:
    sizes, window = line.named, f"stride={line.pair('s')} padding={line.padding()} dilation={line.pair('d', 1)}"
    groups = sizes.get("g", 1)
    weight = line.weight([sizes["oc"], sizes["ic"] // groups, sizes["kh"], sizes["kw"]])
    return f"conv2d x={line.tensor(0, line.image())} weight={weight}{line.bias([sizes['oc']])} {window} groups={groups}"


def _pooling(line: Line) -> str:
    kinds = {"max": "max_pool2d", "avg_include_padding": "avg_pool2d", "avg_exclude_padding": "avg_pool2d"}
    op = _known(kinds, line.algorithm, "algorithm")
    if line.pair("d") != "0,0":
        raise PassedOver("dilated pooling has no counterpart")
    window = f"kernel_size={line.pair('k')} stride={line.pair('s')} padding={line.padding()}"
    counted = " count_include_pad=false" * (line.algorithm == "avg_exclude_padding")
    return f"{op} x={line.tensor(0, line.image())} {window}{counted}"


def _inner_product(line: Line) -> str:
    rows, *others = line.image()
    inner, columns = math.prod(others), line.named["oc"]
    a = _tensor(line.tensors[0].dtype, "any", [rows, inner]) if len(others) > 1 else line.tensor(0, [rows, inner])
    return f"matmul a={a} b={line.weight([inner, columns])}{line.bias([columns])}"


def _matmul(line: Line) -> str:
    a, b = line.shapes[:2]
    second = line.tensor(1, b) if line.tensors[1].tag.islower() else line.weight(b)
    return f"matmul a={line.tensor(0, a)} b={second}{line.bias([*map(max, a[:-2], b[:-2]), a[-2], b[-1]])}"


def _softmax(line: Line) -> str:
    op = _known({"accurate": "softmax", "log": "log_softmax"}, line.algorithm, "algorithm")
    return f"{op} x={line.tensor(0, line.shapes[0])} axis={int(line.options['axis'])}"


def _prelu(line: Line) -> str:
    shape, slopes = line.shapes
    axes = [axis for axis, size in enumerate(slopes) if size > 1] or [min(1, len(shape) - 1)]
    if len(axes) > 1:
        raise PassedOver("a prelu with slopes along several axes has no counterpart")
    slope = _tensor(line.tensors[1].dtype, "any", [max(slopes)])
    return f"prelu x={line.tensor(0, shape)} slope={slope} channel_axis={axes[0]}"


_PRIMITIVES: dict[str, Callable[[Line], str]] = {
    "eltwise": _eltwise,
    "binary": _binary,
    "sum": _sum,
    "reorder": _reorder,
    "batch_normalization": _batch_norm,
    "layer_normalization": _layer_norm,
    "group_normalization": lambda line: (
        f"group_norm x={line.tensor(0, line.image())} groups={line.named['g']}{line.affine([line.named['ic']])}"
    ),
    "softmax": _softmax,
    "reduction": _reduction,
    "concat": lambda line: (
        f"concatenate axis={int(line.options['axis'])} "
        + " ".join(f"tensors={line.tensor(n, shape)}" for n, shape in enumerate(line.shapes[: len(line.tensors) - 1]))
    ),
    "prelu": _prelu,
    "convolution": _convolution,
    "pooling": _pooling,
    "inner_product": _inner_product,
    "matmul": _matmul,
}


def _with_destination(line: Line, problem: str) -> str:
    """The whole problem: with its post-ops, and the line's own type and layout for the result."""
    usual, own = _described(problem), line.find("dst")
    shape, post = usual.result.shape, line.post_ops(usual.result.shape)
    if own is None:
        return problem + post
    op, _, rest = problem.partition(" ")
    dtype, source = real_dtype(_known(_DTYPES, own.dtype, "data type"), "dst"), usual.operands[0].dtype
    # oneDNN computes in 32 bits, and rounds and saturates at the store. Picking or moving elements needs neither.
    step = usual.steps[0]
    picks = not post and (step.exact or op in ("max", "min", "max_pool2d"))
    fits = (
        step.dtype == BOOL or np.can_cast(source, dtype) if picks else dtype.itemsize == 4 and not is_float(step.dtype)
    )
    if not is_float(dtype) and not fits:
        raise PassedOver(f"rounding or saturating to {own.dtype} has no counterpart")
    if usual.given_out:
        return problem + post
    problem = f"{op}{f' dtype={dtype}' * (dtype != usual.result.dtype)} {rest}{post}"
    result = _tensor(own.dtype, own.tag, shape, own.strides)
    return problem + f" out={result}" * (result != tensor_text(_described(problem).result))


def _problem(fields: Sequence[str]) -> str:
    if fields[0] not in _PRIMITIVES:
        raise PassedOver(f"primitive {fields[0][:40]!r} has no counterpart")
    try:
        line = Line(fields)
        problem = str(_described(_with_destination(line, _PRIMITIVES[line.primitive](line))))
        return problem + " precision=fast" * (not line.options.get("attr-fpmath", "strict").startswith("strict"))
    except (LookupError, ValueError, TypeError, ArithmeticError):
        raise PassedOver(f"a {fields[0]} whose description cannot be read or is not valid here") from None


def is_verbose_log(path: Path) -> bool:
    """The program's own output may come first, so it takes a line of either kind of log to tell."""
    lines = (line for _, line in numbered_lines(path))
    return next((b'"measured"' not in line for line in lines if _MARK.search(line) or b'"measured"' in line), False)


def read(path: Path) -> tuple[list[str], dict[str, list[int]]]:
    """The distinct problems, and the numbers of the lines that were passed over, by reason."""
    found: dict[tuple[str, ...], str | PassedOver] = {}
    passed: defaultdict[str, list[int]] = defaultdict(list)
    for number, raw in numbered_lines(path):
        mark = _MARK.search(raw)
        fields = raw[mark.end() :].decode(errors="replace").strip().split(",") if mark else []
        if "exec" not in fields[:5]:
            if raw.strip():
                passed["not a run of a primitive" if mark else "not oneDNN's output"].append(number)
            continue
        if not re.fullmatch(r"v[0-9]+", fields[0]):
            raise FormatError(f"{path}, line {number}: written by a oneDNN older than 3.6, whose format differs")
        start = fields.index("exec")
        key = tuple(fields[start + 2 : -1])
        if fields[start - 1] != "primitive" or len(key) < 7:
            passed["not a whole line of a primitive"].append(number)
            continue
        if key not in found:
            try:
                found[key] = _problem(key)
            except PassedOver as reason:
                found[key] = reason
        if isinstance(found[key], PassedOver):
            passed[str(found[key])].append(number)
    return list(dict.fromkeys(problem for problem in found.values() if isinstance(problem, str))), dict(passed)
