"""Writing a problem as one line. docs/formats.md has the grammar, and dispatch/text.py reads it."""

from typing import TYPE_CHECKING, Any

import numpy as np

from dispatch.core.desc import HOST, TensorDesc, layout_strides

if TYPE_CHECKING:
    from dispatch.core.problem import Problem

SHORT_NAMES = {
    f"{long}{bits}": f"{short}{bits}"
    for long, short in (("float", "f"), ("int", "i"), ("uint", "u"))
    for bits in (8, 16, 32, 64)
} | {"bfloat16": "bf16"}

_USUAL = {
    "channel_axis": "1",
    "keepdims": "false",
    "approximate": "none",
    "ceil_mode": "false",
    "eps": "float",
    "alpha": "float",
}


def value_text(value: Any) -> str:
    if isinstance(value, np.dtype):
        return SHORT_NAMES.get(value.name, value.name)
    if isinstance(value, tuple):
        return ",".join(map(str, value)) or ","
    return str(value).lower()


def tensor_text(desc: TensorDesc) -> str:
    if desc.scalar:
        return desc.scalar
    parts = [value_text(desc.dtype), "x".join(map(str, desc.shape)) or "0d"]
    layout = desc.layout if desc.layout != "strided" else "nchw"
    parts += [layout] * (layout != "nchw") + [f"c{desc.channel_axis}"] * (desc.channel_axis != 1)
    usual = layout_strides(desc.shape, layout, desc.channel_axis)
    if desc.size and any(n > 1 and a != b for n, a, b in zip(desc.shape, desc.strides, usual, strict=True)):
        parts.append("s" + value_text(desc.strides))
    parts += ["const"] * desc.constant + ["unaligned"] * (not desc.aligned)
    return ":".join(parts) + "@device" * (desc.device != HOST)


def problem_text(problem: "Problem") -> str:
    words = []
    for place, step in enumerate(problem.steps):
        words.append(f"post={step.op}" if place else step.op)
        fields = [(name, "result" if index < 0 else tensor_text(problem.operands[index])) for name, index in step.args]
        if fields[0][1] == "result" and sum(text == "result" for _, text in fields) == 1:
            del fields[0]
        fields += [(name, value_text(value)) for name, value in step.attrs]
        if not place and problem.asked_dtype is not None:
            fields.append(("dtype", value_text(problem.asked_dtype)))
        words += [
            f"{name.partition('[')[0]}={text}"
            for name, text in fields
            if _USUAL.get(name) != text or (place and name == "channel_axis")
        ]
    words += [f"out={tensor_text(problem.result)}"] * problem.given_out
    return " ".join(words + [f"precision={problem.precision}"] * (problem.precision != "strict"))
