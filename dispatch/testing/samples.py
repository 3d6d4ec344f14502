"""Fixed problems for every op, in their text form. Each has odd sizes, and is large enough to be shared by threads."""

import re

from dispatch.core.desc import HOST
from dispatch.definition import OPS

_FLOATS, _INTEGERS = "f32:3x37x45", "i32:3x37x45"
_IMAGE, _EACH = "2x12x19x13", "f32:12"
_ROWS = "f32:67x131"


def _elementwise(name: str) -> list[str]:
    operands = [operand for operand in OPS[name].operands if operand != "alpha"]
    return [" ".join([name, *(f"{operand}={x}" for operand in operands)]) for x in (_FLOATS, _INTEGERS)]


_OWN = {
    "add": ["add a=f16:2x3x29x31:nhwc b=f32:3x1x1 post=silu", "add a=u8:67x131 b=int out=u8:67x131:s1,67"],
    "clip": [f"clip x={_FLOATS} min=-0.5 max=0.75"],
    "gelu": [f"gelu x={_FLOATS} approximate=tanh"],
    "where": ["where cond=bool:3x37x45 a=f32:37x1 b=float"],
    "astype": [f"astype x={_FLOATS} dtype=bf16"],
    "bias_add": [f"bias_add x=f32:{_IMAGE}:nhwc bias={_EACH}"],
    "prelu": [f"prelu x=f32:{_IMAGE} slope={_EACH}"],
    "batch_norm": [
        f"batch_norm x=f32:{_IMAGE} mean={_EACH} var={_EACH} weight={_EACH} bias={_EACH} post=relu",
        f"batch_norm x=f32:{_IMAGE}:nhwc weight={_EACH} bias={_EACH}",
    ],
    "group_norm": [f"group_norm x=f16:{_IMAGE}:nhwc groups=4 weight={_EACH} bias={_EACH} add=f32:2x12 post=silu"],
    "instance_norm": [f"instance_norm x=f32:{_IMAGE} weight={_EACH} bias={_EACH}"],
    "layer_norm": [f"layer_norm x={_ROWS} weight=f32:131 bias=f32:131 residual=f32:131 residual_out={_ROWS}"],
    "rms_norm": ["rms_norm x=bf16:67x131 weight=f32:131:const"],
    "softmax": [f"softmax x={_ROWS}"],
    "log_softmax": [f"log_softmax x={_ROWS} axis=0"],
    "mean": [f"mean x=f16:{_IMAGE}:nc4hw4 axis=2,3 keepdims=true"],
    "sum": [f"sum x={_ROWS} axis=0"],
    **{name: [f"{name} x={_ROWS} axis=1"] for name in ("prod", "max", "var", "argmax")},
    **{name: [f"{name} x={_ROWS} axis=0"] for name in ("std", "argmin")},
    "min": [f"min x={_FLOATS} axis=0,2"],
    "reshape": [f"reshape x=f32:{_IMAGE}:nhwc shape=8,3,247 dtype=f32"],
    "transpose": [f"transpose x={_FLOATS} axes=2,0,1 dtype=f16"],
    "reorder": ["reorder x=f32:2x7x19x23 layout=nc4hw4", "reorder x=u8:2x3x29x31:nhwc layout=nchw dtype=f16"],
    "concatenate": [
        f"concatenate tensors={_ROWS} tensors=f16:67x5 tensors=f32:67x1 axis=1",
        f"concatenate tensors={_ROWS}:s1,67 tensors=f32:2x6x3x1:nc4hw4 tensors=f32:0d axis=none",
    ],
    "take": [f"take x={_ROWS} indices=i64:7x9 axis=0", f"take x={_ROWS}:s1,67 indices=i64:71x59 axis=none"],
    "matmul": ["matmul a=f32:2x37x301 b=f32:301x70:const bias=f32:70 post=gelu"],
    "conv2d": [
        "conv2d x=f32:2x19x13x9:nhwc weight=f32:24x19x3x3:const bias=f32:24 padding=1 post=relu",
        "conv2d x=f32:2x19x13x9:nhwc weight=f32:24x19x3x3:const bias=f32:24 padding=1 post=relu precision=fast",
        f"conv2d x=f16:{_IMAGE} weight=f16:10x6x3x2 stride=2,1 padding=1,0 dilation=1,2 groups=2",
        f"conv2d x=f32:{_IMAGE}:nhwc weight=f32:12x1x3x3 padding=1 groups=12",
    ],
    "max_pool2d": [f"max_pool2d x=f32:{_IMAGE}:nhwc kernel_size=3 stride=2 padding=1"],
    "avg_pool2d": [f"avg_pool2d x=f32:{_IMAGE} kernel_size=7,4 stride=2 padding=3,1 ceil_mode=true"],
}


def of(op: str, device: str = HOST) -> list[str]:
    """An op's samples, with all tensors but the constants on `device`."""
    definition = OPS[op]
    plain = definition.family == "elementwise" and op != "astype"
    samples = [*(_elementwise(definition.name) if plain else ()), *_OWN.get(definition.name, ())]
    return [placed(sample, device) for sample in samples]


def placed(problem: str, device: str) -> str:
    if device == HOST:
        return problem
    return re.sub(r"\S+:\S+", lambda word: word[0] if ":const" in word[0] else f"{word[0]}@{device}", problem)
