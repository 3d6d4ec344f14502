"""Writing a problem as one line. docs/formats.md has the grammar, and eager/text.py reads it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dispatch.core.desc import HOST, TensorDesc, layout_strides
from dispatch.core.op import OPS
from dispatch.core.step import PREVIOUS, Step

SHORT_NAMES = {
    f"{long}{bits}": f"{short}{bits}"
    for long, short in (("float", "f"), ("int", "i"), ("uint", "u"))
    for bits in (8, 16, 32, 64)
} | {"bfloat16": "bf16"}


def value_text(value: Any) -> str:
    if isinstance(value, np.dtype):
        return SHORT_NAMES.get(value.name, value.name)
    if isinstance(value, tuple):
        return ",".join([f"{item[0]}+{item[1]}" if type(item) is tuple else str(item) for item in value]) or ","
    # A shell would take the arrow of einsum for a redirection.
    return str(value).lower().replace("->", "=")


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


def steps_text(steps: Sequence[Step], operands: Sequence[TensorDesc], dtype: np.dtype | None) -> list[str]:
    """The words of the steps. `dtype` is the call's `dtype=`."""
    words = []
    for place, step in enumerate(steps):
        op = OPS[step.op]
        words.append(f"post={step.op}" if place else step.op)
        fields = [
            (name, tensor_text(operands[index]) if index >= 0 else "result" if index == PREVIOUS else f"result{index}")
            for name, index in step.args
            if not (op.role(name).is_number and index >= 0 and operands[index].scalar == "float")
            and name not in op.further_results
        ]
        if fields[0][1] == "result" and sum(text.startswith("result") for _, text in fields) == 1:
            del fields[0]
        for name, value in step.attrs:
            # What a post-op leaves out, it takes from the op. So there even the default has to be written.
            if name not in op.implied or value != op.defaults[name] or (place and name in op.inherited):
                fields.append((name, value_text(value)))
        if not place and dtype is not None:
            fields.append(("dtype", value_text(dtype)))
        words += [f"{name.partition('[')[0]}={text}" for name, text in fields]
    return words
