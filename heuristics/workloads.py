"""Problems to measure: a tour of real layers, and an endless seeded draw that covers every op family."""

import math
import random
from collections.abc import Callable, Iterator, Sequence

from dispatch.definition import OPS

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

SMALLEST, LARGEST = 100, 50_000_000


def _text(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


class Draw:
    """One random problem of about `size` elements. Each method gives one of a family."""

    def __init__(self, source: random.Random, size: int, place: str) -> None:
        self.random, self.size, self.place = source, size, place
        self.dtype = source.choices(["f32", "f16", "bf16", "f64"], [12, 5, 1, 1])[0]
        self.pick = source.choice

    def between(self, low: float, high: float) -> int:
        return max(1, round(math.exp(self.random.uniform(math.log(low), math.log(max(low, high))))))

    def round(self, n: int) -> int:
        """Most sizes in real networks are multiples of 8."""
        return -(-n // 8) * 8 if n > 12 and self.random.random() < 0.75 else n

    def tensor(self, sizes: Sequence[int], layout: str = "nchw", dtype: str | None = None) -> str:
        return f"{dtype or self.dtype}:{_text(sizes)}{'' if layout == 'nchw' else ':' + layout}{self.place}"

    def matrix(self) -> tuple[int, int]:
        columns = self.round(self.between(2, min(self.size, 200_000)))
        return self.round(max(1, self.size // columns)), columns

    def image(self, multiple: int = 1) -> tuple[tuple[int, int, int, int], str]:
        channels = multiple * self.round(self.between(3 / multiple, min(self.size / 4, 2048) / multiple))
        batch = self.between(1, min(32, self.size / channels / 16))
        side = max(1, math.isqrt(self.size // (channels * batch)))
        return (batch, channels, side, self.round(side)), self.random.choices(["nchw", "nhwc", "nc4hw4"], [5, 4, 1])[0]

    def unary(self) -> str:
        return f"{self.pick(['relu', 'gelu', 'silu', 'exp', 'tanh', 'log', 'sqrt'])} x={self.tensor(self.matrix())}"

    def binary(self) -> str:
        (rows, columns), op = self.matrix(), self.pick(["add", "multiply", "less", "floor_divide", "add"])
        dtype = self.pick([self.dtype] * 4 + ["i32", "u8"])
        other = self.pick(
            [self.tensor(shape, dtype=dtype) for shape in [(rows, columns), (columns,), (rows, 1)]] + ["int"]
        )
        post = " post=gelu" if op == "multiply" and dtype == "f32" else ""
        return f"{op} a={self.tensor((rows, columns), dtype=dtype)} b={other}{post}"

    def channel_norm(self) -> str:
        op, groups = (
            self.pick(["batch_norm", "batch_norm", "group_norm", "group_norm", "instance_norm"]),
            self.pick([2, 8, 32]),
        )
        shape, layout = self.image(groups if op == "group_norm" else 1)
        each = self.tensor(shape[1:2], dtype="f32")
        text = f"{op} x={self.tensor(shape, layout)} weight={each} bias={each}"
        if op == "group_norm":
            return f"{text} groups={groups} post=silu"
        return f"{text} mean={each} var={each} post=relu" if op == "batch_norm" and self.random.random() < 0.6 else text

    def axis_norm(self) -> str:
        shape = self.matrix()
        x, weight = self.tensor(shape), self.tensor(shape[1:])
        return self.pick(
            [f"layer_norm x={x} weight={weight} bias={weight}", f"rms_norm x={x} weight={weight} residual={x}"]
        )

    def softmax(self) -> str:
        if self.random.random() < 0.3:
            return f"softmax x={self.tensor(*self.image())} axis=1"
        op = self.pick(["softmax", "softmax", "log_softmax"])
        return f"{op} x={self.tensor(self.matrix())} axis={self.pick([1, 1, 1, 0])}"

    def reduction(self) -> str:
        op = self.pick(["sum", "mean", "max", "var", "argmax"])
        if op == "mean":
            return f"mean x={self.tensor(*self.image())} axis={self.pick(['2,3', '2,3', '1'])}"
        return f"{op} x={self.tensor(self.matrix())} axis={self.pick(['0', '1', '0,1'])}"

    def movement(self) -> str:
        (shape, layout), (rows, columns), kind = self.image(), self.matrix(), self.random.random()
        if kind < 0.5:
            target = self.pick([name for name in ("nchw", "nhwc", "nc4hw4") if name != layout])
            return f"reorder x={self.tensor(shape, layout)} layout={target}{self.pick(['', '', ' dtype=f16'])}"
        half = self.tensor((rows, -(-columns // 2)))
        return self.pick(
            [
                f"transpose x={self.tensor((rows, columns))} dtype=f32",
                f"concatenate tensors={half} tensors={half} axis=1",
                f"take x={self.tensor((rows, columns))} indices={self.tensor((rows,), dtype='i64')}",
            ]
        )

    def weight(self, sizes: Sequence[int]) -> str:
        return self.tensor(sizes) + ":const" * (not self.place and self.random.random() < 0.6)

    @property
    def effort(self) -> float:
        """The size of a product: as many elements of a memory-bound op take about as long.

        Large ones grow further on a device, whose tiles show their speed only when every unit has several.
        """
        return self.size * (max(1, self.size / 2_000_000) if self.place else 1)

    def matmul(self) -> str:
        self.dtype = self.pick(["f32"] * 6 + ["f16", "f64"])
        work, batch = 60 * self.effort, self.pick([[]] * 5 + [[self.between(2, 16)]])
        side = (work / math.prod(batch)) ** (1 / 3)
        inner, columns = (self.round(self.between(side / 3, side * 4)) for _ in range(2))
        rows = self.pick([1, *[self.round(max(1, int(work) // (inner * columns * math.prod(batch))))] * 5])
        b = self.tensor([*batch, inner, columns]) if batch else self.weight([inner, columns])
        epilogue = self.pick(["", f" bias={self.tensor([columns])} post=gelu"])
        return f"matmul a={self.tensor([*batch, rows, inner])} b={b}{epilogue}"

    def conv(self) -> str:
        self.dtype = self.pick(["f32"] * 7 + ["f16"])
        window, depthwise, stride = self.pick([1, 1, 3, 3, 3, 5]), self.random.random() < 0.2, self.pick([1, 1, 1, 2])
        work = self.size * 4 / 9 if depthwise else self.effort * 40 / window**2
        inputs, outputs = (self.round(self.between(3, min(512, (work / 49) ** 0.5))) for _ in range(2))
        window, outputs, groups = (3, inputs, inputs) if depthwise else (window, outputs, 1)
        pixels = work / (outputs * inputs // groups)
        pixels = min(pixels, LARGEST / (max(inputs * stride**2, outputs))) if self.place else pixels
        batch = self.between(1, min(16, pixels / 49))
        side = stride * min(max(2, math.isqrt(int(pixels / batch))), 256)
        x, weight = (
            self.tensor([batch, inputs, side, side], self.pick(["nchw", "nhwc", "nhwc"])),
            self.weight([outputs, inputs // groups, window, window]),
        )
        attrs = f"stride={stride} padding={window // 2} groups={groups}"
        # So that the candidates of both precisions are timed.
        attrs += " precision=fast" * (window == 3 and side % 2 == 0)
        return f"conv2d x={x} weight={weight} bias={self.tensor([outputs])} {attrs} post=relu"

    def pool(self) -> str:
        (batch, channels, height, width), layout = self.image()
        x = self.tensor([batch, channels, height + 1, width + 1], layout)
        return self.pick([f"max_pool2d x={x} kernel_size=3 stride=2 padding=1", f"avg_pool2d x={x} kernel_size=2"])


_NAMES = ("unary", "binary", "channel_norm", "axis_norm", "softmax", "reduction", "movement", "matmul", "conv", "pool")
FAMILIES: dict[str, Callable[[Draw], str]] = {name: getattr(Draw, name) for name in _NAMES}


def drawn(
    seed: int, places: Sequence[str] = ("",), largest: int = LARGEST, families: Sequence[str] = ()
) -> Iterator[str]:
    """Families take turns, and sizes are spread evenly over their logarithms in any stretch of the sequence."""
    source, names = random.Random(seed), list(families or FAMILIES)
    position = source.random()
    while True:
        for name in names:
            for place in places:
                position = (position + (math.sqrt(5) - 1) / 2) % 1
                yield FAMILIES[name](Draw(source, round(SMALLEST * (largest / SMALLEST) ** position), place))


def for_op(op: str, source: random.Random, size: int) -> str:
    """A problem of any one op, for testing and calibrating the implementations that users register."""
    draw, definition = Draw(source, size, ""), OPS[op]
    draw.dtype = "f32"
    if definition.family in ("elementwise", "reduction", "softmax"):
        x = draw.tensor(draw.matrix())
        operands = " ".join(f"{name}={x}" for name in definition.operands if name not in definition.defaults)
        extra = {"astype": " dtype=f16", "clip": " min=float max=float"}.get(op, "")
        return f"{op} {operands}{extra}" + (f" axis={draw.pick([0, 1, 1])}" if definition.family == "reduction" else "")
    shape, layout = draw.image()
    if op in ("bias_add", "prelu"):
        return f"{op} x={draw.tensor(shape, layout)} {definition.operands[1]}={draw.tensor(shape[1:2])}"
    if op == "reshape":
        return f"reshape x={draw.tensor(shape, 'nhwc')} shape={shape[0]},-1 dtype=f32"
    # The rarest op comes up about once in 60 draws.
    for _ in range(5000):
        if (text := draw.pick(list(FAMILIES.values()))(draw)).startswith(op + " "):
            return text
        draw.dtype = "f32"
    raise ValueError(f"there is no draw of problems for {op}")
