"""Problems to measure: a tour of real layers, and an endless seeded draw that covers every op family."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from dispatch.core.cases import LARGEST, SMALLEST, Draw
from dispatch.core.op import OPS, Op

TOUR = {
    "Stable Diffusion: add + group norm + silu": (
        "group_norm x=f32:2x320x64x64{0} groups=32 weight=f32:320{0} bias=f32:320{0} add=f32:2x320{0} post=silu"
    ),
    "the same, float16 and channels last": (
        "group_norm x=f16:2x320x64x64:nhwc{0} groups=32 weight=f32:320{0} bias=f32:320{0} add=f16:2x320{0} post=silu"
    ),
    "ResNet: batch norm + relu": (
        "batch_norm x=f32:1x64x112x112{0} mean=f32:64{0} var=f32:64{0} weight=f32:64{0} bias=f32:64{0} post=relu"
    ),
    "ResNet: pooling mean": "mean x=f32:8x2048x7x7{0} axis=2,3",
    "BERT: layer norm of one token": "layer_norm x=f32:1x768{0} weight=f32:768{0} bias=f32:768{0}",
}


def workloads() -> dict[str, list[Op]]:
    """The ops that calibration draws, by their workload."""
    found: dict[str, list[Op]] = {}
    for name, op in sorted(OPS.items()):
        if op.cases.workload and name == op.name:
            found.setdefault(op.cases.workload, []).append(op)
    return found


def drawn(seed: int, places: Sequence[str] = ("",), largest: int = LARGEST) -> Iterator[str]:
    """Workloads take turns, and sizes are spread evenly over their logarithms in any stretch of the sequence."""
    source = random.Random(seed)
    position = source.random()
    for ops in itertools.cycle(workloads().values()):
        for place in places:
            position = (position + (math.sqrt(5) - 1) / 2) % 1
            (op,) = source.choices(ops, [op.cases.weight for op in ops])
            yield op.cases.draw(Draw(source, round(SMALLEST * (largest / SMALLEST) ** position), place))
