"""The problems in a log that oneDNN 3.6 or later wrote under `ONEDNN_VERBOSE=1`."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from dispatch import text
from dispatch.core.desc import TensorDesc, dense_strides
from dispatch.core.errors import FormatError
from dispatch.core.notation import tensor_text
from dispatch.heuristics.perflog import numbered_lines

_MARK = b"onednn_verbose,"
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


def _tensor(dtype: str, tag: str, shape: Sequence[int]) -> str:
    """A format tag lists the axes from outermost to innermost, and then any blocks."""
    kind = _known(_DTYPES, dtype, "data type")
    if blocked := re.fullmatch(r"aBc?d?e?(4|8|16)b", tag):
        return tensor_text(TensorDesc(shape, kind, f"nc{blocked[1]}hw{blocked[1]}"))
    if tag != "any" and not tag.islower():
        raise PassedOver(f"layout {tag[:40]!r} has no counterpart")
    order = [ord(letter) - ord("a") for letter in tag] if len(tag) == len(shape) and tag != "any" else range(len(shape))
    return tensor_text(TensorDesc(shape, kind, strides=dense_strides(shape, order)))


class Line:
    def __init__(self, fields: Sequence[str]) -> None:
        self.primitive, _, direction, memory, attributes, auxiliary, self.sizes = fields[:7]
        if direction.startswith("backward"):
            raise PassedOver("a backward pass")
        #: The argument, data type and format tag of each tensor.
        self.tensors = [
            (parts[0], parts[1], parts[4]) for word in memory.split() if (parts := word.split(":"))[1] != "undef"
        ]
        self.options = dict(word.partition(":")[::2] for word in (*attributes.split(), *auxiliary.split()))
        self.named = {name: int(value) for name, value in re.findall(r"([a-wyz]+)(-?[0-9]+)", self.sizes)}
        if {"attr-scales", "attr-zero-points"} & self.options.keys():
            raise PassedOver("quantisation has no counterpart")

    @property
    def shapes(self) -> list[list[int]]:
        return [[int(size) for size in part.split("x")] for part in self.sizes.split(":")]

    @property
    def algorithm(self) -> str:
        return self.options["alg"].partition("_")[2]

    def has(self, name: str) -> bool:
        return any(own == name for own, _, _ in self.tensors)

    def tensor(self, place: int, shape: Sequence[int]) -> str:
        return _tensor(*self.tensors[place][1:], shape)

    def weight(self, shape: Sequence[int]) -> str:
        """Weights are packed ahead of time, in oneDNN as in a constant."""
        return _tensor(self.tensors[1][1], "any", shape) + ":const"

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
        each, flags = _tensor("f32", "any", shape), self.options.get("flags", "")
        return "".join(f" {name}={each}" for name, flag in (("weight", "C"), ("bias", "H")) if flag in flags)

    def post_ops(self, shape: Sequence[int]) -> str:
        words = ""
        for step in filter(None, self.options.get("attr-post-ops", "").split("+")):
            name, *args = step.split(":")
            if name.startswith("eltwise_"):
                words += f" post={_eltwise_name(name[8:], args[0] if args else '0')}"
            elif name.startswith("binary_"):
                sizes = [size if int(args[1]) >> axis & 1 else 1 for axis, size in enumerate(shape)]
                words += f" post={_known(_BINARY, name[7:], 'post-op')} b={_tensor(args[0], (*args, 'any')[2], sizes)}"
            else:
                words += f" post={_known({'sum': 'add'}, name, 'post-op')} b={self.tensor(-1, shape)}"
        return words


def _eltwise_name(algorithm: str, alpha: str) -> str:
    algorithm = algorithm.partition("_use_dst")[0].removesuffix("_dst")
    return "leaky_relu" if algorithm == "relu" and float(alpha) else _known(_ELTWISE, algorithm, "algorithm")


def _eltwise(line: Line) -> str:
    op, _, rest = _eltwise_name(line.algorithm, line.options.get("alpha", "0")).partition(" ")
    return f"{op} {'a' if 'b=' in rest else 'x'}={line.tensor(0, line.shapes[0])} {rest}"


def _binary(line: Line) -> str:
    a, b = line.shapes[:2]
    return f"{_known(_BINARY, line.algorithm, 'algorithm')} a={line.tensor(0, a)} b={line.tensor(1, b)}"


def _sum(line: Line) -> str:
    first, second, *rest = (line.tensor(place, line.shapes[0]) for place in range(len(line.tensors) - 1))
    return f"add a={first} b={second}" + "".join(f" post=add b={tensor}" for tensor in rest)


def _reorder(line: Line) -> str:
    shape = line.shapes[0]
    dtype = _known(_DTYPES, line.tensors[1][1], "data type")
    return f"astype x={line.tensor(0, shape)} dtype={dtype} out={line.tensor(1, shape)}"


def _batch_norm(line: Line) -> str:
    flags, each = line.options.get("flags", ""), f"f32:{line.named['ic']}"
    statistics = f" mean={each} var={each}" * ("G" in flags)
    post = f" post=add b={line.tensor(0, line.image())}" * ("A" in flags) + " post=relu" * (
        "R" in flags or "A" in flags
    )
    return f"batch_norm x={line.tensor(0, line.image())}{statistics}{line.affine([line.named['ic']])}{post}"


def _layer_norm(line: Line) -> str:
    shape, op = line.shapes[0], "rms_norm" if "M" in line.options.get("flags", "") else "layer_norm"
    return f"{op} x={line.tensor(0, shape)}{line.affine(shape[-1:])}"


def _reduction(line: Line) -> str:
    shape, result = line.shapes
    axes = "".join(f"{axis}," for axis, size in enumerate(result) if size != shape[axis]) or ","
    return f"{_known(_REDUCTIONS, line.algorithm, 'algorithm')} x={line.tensor(0, shape)} axis={axes} keepdims=true"


def _convolution(line: Line) -> str:
    sizes, window = line.named, f"stride={line.pair('s')} padding={line.pair('p')} dilation={line.pair('d', 1)}"
    groups = sizes.get("g", 1)
    weight = line.weight([sizes["oc"], sizes["ic"] // groups, sizes["kh"], sizes["kw"]])
    bias = f" bias=f32:{sizes['oc']}" * line.has("bia")
    return f"conv2d x={line.tensor(0, line.image())} weight={weight}{bias} {window} groups={groups}"


def _pooling(line: Line) -> str:
    op = _known(
        {"max": "max_pool2d", "avg_include_padding": "avg_pool2d", "avg_exclude_padding": "avg_pool2d"},
        line.algorithm,
        "algorithm",
    )
    if line.pair("d") != "0,0":
        raise PassedOver("dilated pooling has no counterpart")
    window = f"kernel_size={line.pair('k')} stride={line.pair('s')} padding={line.pair('p')}"
    return f"{op} x={line.tensor(0, line.image())} {window}"


def _inner_product(line: Line) -> str:
    rows, inner, *window = line.image()
    for size in window:
        inner *= size
    bias = f" bias=f32:{line.named['oc']}" * line.has("bia")
    return (
        f"matmul a={_tensor(line.tensors[0][1], 'any', [rows, inner])} b={line.weight([inner, line.named['oc']])}{bias}"
    )


def _matmul(line: Line) -> str:
    a, b = line.shapes[:2]
    return f"matmul a={line.tensor(0, a)} b={line.tensor(1, b)}" + f" bias=f32:{b[-1]}" * line.has("bia")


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
    "softmax": lambda line: (
        f"{'log_' * (line.algorithm == 'log')}softmax x={line.tensor(0, line.shapes[0])} axis={line.options['axis']}"
    ),
    "reduction": _reduction,
    "concat": lambda line: (
        f"concatenate axis={int(line.options['axis'])} "
        + " ".join(f"tensors={line.tensor(n, shape)}" for n, shape in enumerate(line.shapes[: len(line.tensors) - 1]))
    ),
    "prelu": lambda line: f"prelu x={line.tensor(0, line.shapes[0])} slope=f32:{max(line.shapes[1])}",
    "convolution": _convolution,
    "pooling": _pooling,
    "inner_product": _inner_product,
    "matmul": _matmul,
}


def _problem(fields: Sequence[str]) -> str:
    if fields[0] not in _PRIMITIVES:
        raise PassedOver(f"primitive {fields[0][:40]!r} has no counterpart")
    try:
        line = Line(fields)
        problem = _PRIMITIVES[line.primitive](line)
        problem += line.post_ops(text.parse(problem).describe().problem.result.shape)
        return str(text.parse(problem).describe().problem)
    except (LookupError, ValueError, TypeError, ArithmeticError):
        raise PassedOver(f"a {fields[0]} whose description cannot be read or is not valid here") from None


def is_verbose_log(path: Path) -> bool:
    """The program's own output may come first, so it takes a line of either kind of log to tell."""
    lines = (line for _, line in numbered_lines(path))
    return next((_MARK in line for line in lines if _MARK in line or b'"measured"' in line), False)


def read(path: Path) -> tuple[list[str], dict[str, list[int]]]:
    """The distinct problems, and the numbers of the lines that were passed over, by reason."""
    found: dict[tuple[str, ...], str | PassedOver] = {}
    passed: defaultdict[str, list[int]] = defaultdict(list)
    for number, raw in numbered_lines(path):
        fields = raw.partition(_MARK)[2].decode(errors="replace").strip().split(",")
        if "exec" not in fields[:5]:
            if raw.strip():
                passed["not a run of a primitive" if _MARK in raw else "not oneDNN's output"].append(number)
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
