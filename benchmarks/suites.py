"""The rows of each suite, as problems in their text form. Rows may be added, and are never dropped."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import dispatch as dp

Shape = tuple[int, ...]


class Row(NamedTuple):
    #: "listed", "fresh", "large", "blocked", or "floor" for the copy that measures the bandwidth.
    part: str
    family: str
    problem: str


class Operands:
    """Writes the tensors of one row."""

    def __init__(self, shape: Sequence[int], dtype: str, layout: str, place: str) -> None:
        self.shape, self.dtype, self.layout, self.place = tuple(shape), dtype, layout, place
        self.x = self.of(shape, layout)
        self.channels, self.last = self.of(shape[1:2]), self.of(shape[-1:])

    def of(self, shape: Sequence[int], layout: str = "nchw", constant: bool = False) -> str:
        flags = f":{layout}" * (layout != "nchw") + ":const" * (constant and not self.place)
        return f"{self.dtype}:{'x'.join(map(str, shape))}{flags}{self.place}"

    @property
    def per_channel(self) -> str:
        return self.of([self.shape[1], *[1] * (len(self.shape) - 2)])


Form = Callable[[Operands], str]


def _batch_norm(t: Operands) -> str:
    return f"batch_norm x={t.x} mean={t.channels} var={t.channels} weight={t.channels} bias={t.channels}"


def _reorder(t: Operands) -> str:
    return f"reorder x={t.x} layout={'nhwc' if t.layout == 'nchw' else 'nchw'}"


def _transpose(t: Operands) -> str:
    return f"transpose x={t.x} axes={','.join(map(str, [*range(len(t.shape) - 2), -1, -2]))}"


def _other(t: Operands) -> str:
    return "f16" if t.dtype == "f32" else "f32"


def _reductions(axis: str) -> list[Form]:
    return [lambda t, op=op: f"{op} x={t.x} axis={axis}" for op in ("sum", "max", "var", "argmax")]


GROUP_NORM = [
    lambda t: f"group_norm x={t.x} groups=32 weight={t.channels} bias={t.channels} add={t.of(t.shape[:2])} post=silu"
]
BATCH_NORM = [lambda t: f"{_batch_norm(t)} post=relu", lambda t: f"{_batch_norm(t)} post=add b={t.x} post=relu"]
MEAN = [lambda t: f"mean x={t.x} axis={','.join(map(str, range(2, len(t.shape))))}"]
AXIS_NORM = [
    lambda t: f"layer_norm x={t.x} weight={t.last} bias={t.last}",
    lambda t: f"rms_norm x={t.x} weight={t.last} residual={t.x}",
]
SOFTMAX, SOFTMAX_CHANNELS = [lambda t: f"softmax x={t.x}"], [lambda t: f"softmax x={t.x} axis=1"]
UNARY = [lambda t, op=op: f"{op} x={t.x}" for op in ("gelu", "silu", "sigmoid", "tanh", "exp", "log")]
CHAINS = [
    lambda t: f"silu x={t.x} post=multiply b={t.x}",
    lambda t: f"subtract a={t.x} b={t.per_channel} post=multiply b={t.per_channel}",
    lambda t: f"add a={t.x} b={t.last} post=gelu",
    lambda t: f"less a={t.x} b={t.x}",
    lambda t: f"floor_divide a={t.x} b={t.x}",
]
MOVES = [
    _reorder,
    lambda t: f"{_reorder(t)} dtype={_other(t)}",
    lambda t: f"{_transpose(t)} dtype={t.dtype}",
    lambda t: f"{_transpose(t)} dtype={_other(t)}",
]

#: Layer shapes of real networks.
MEMORY: list[tuple[str, Sequence[Form], str]] = [
    ("group norm", GROUP_NORM, "2x320x48x48 2x640x24x24 2x2560x12x12 1x512x96x96 1x256x384x384 2x320x64x64"),
    ("batch norm", BATCH_NORM, "1x64x112x112 1x512x28x28 1x2048x7x7 32x256x56x56"),
    ("mean", MEAN, "1x32x112x112 1x672x14x14 64x2048x7x7"),
    ("reductions", [*_reductions("0"), *_reductions("1"), *_reductions("0,1")], "4096x4096"),
    ("reductions", _reductions("1"), "1x12x368x480"),
    ("layer and RMS norm", AXIS_NORM, "1x4096 128x768 25088x128 8192x1024"),
    ("softmax", SOFTMAX, "128x1000 5000x2 1x12x128x128 1x8x4096x77 8x128256"),
    ("softmax", SOFTMAX_CHANNELS, "4x3x640x1024"),
    ("unary", UNARY, "128x256 1216x1024 8192x4096"),
    ("chains", CHAINS, "128x768 1x320x64x64 256x256x256"),
    ("moves", MOVES, "1x1024x14x14 1x126x19x19 4x3x640x1024 1x128x512x512"),
]

#: For a GPU: 0.25 to 1 GB of traffic.
LARGE: list[tuple[str, Sequence[Form], str]] = [
    ("group norm", GROUP_NORM, "1x128x512x512"),
    ("batch norm", BATCH_NORM[:1], "128x256x56x56"),
    ("mean", MEAN, "256x256x56x56"),
    ("reductions", [*_reductions("0")[::2], *_reductions("1")[::2]], "16384x8192"),
    ("layer and RMS norm", AXIS_NORM, "16384x4096"),
    ("softmax", SOFTMAX, "32768x2048"),
    ("unary", UNARY[:2], "16384x4096"),
    ("chains", CHAINS[:1], "16384x4096"),
    ("moves", MOVES[:1], "4x128x512x256"),
    ("moves", MOVES[2:3], "8192x8192"),
]


def _rows(
    part: str, table: Sequence[tuple[str, Sequence[Form], str]], place: str, layouts: Sequence[str]
) -> Iterator[Row]:
    for family, forms, shapes in table:
        for shape in ([int(size) for size in text.split("x")] for text in shapes.split()):
            for form in forms:
                for dtype in ("f32", "f16"):
                    for layout in layouts if len(shape) == 4 else ["nchw"] * (part != "blocked"):
                        yield Row(part, family, form(Operands(shape, dtype, layout, place)))


def _fresh(seed: int, place: str) -> Iterator[Row]:
    """Three rows for each line of the listed table: odd sizes, 3 or 126 channels, rank 2 to 5, other axes."""
    source = random.Random(seed)
    for family, forms, _ in MEMORY * 3:
        rank = source.randint(3 if family in ("mean", "moves") else 2, 5)
        shape = [
            source.randint(1, 5),
            32 * source.randint(1, 9) if family == "group norm" else source.choice([3, 126, 37]),
        ]
        left = 10 ** source.uniform(4.5, 7) / shape[0] / shape[1]
        shape += [int(left ** (1 / (rank - 2)) * source.uniform(0.7, 1.4)) | 1 for _ in range(rank - 2)]
        shape[0] = int(shape[0] * left) | 1 if rank == 2 else shape[0]
        layout = source.choice(["nchw", "nhwc"]) if rank == 4 else "nchw"
        problem = source.choice(forms)(Operands(shape, source.choice(["f32", "f32", "f16"]), layout, place))
        if family in ("reductions", "softmax"):
            problem = f"{problem.partition(' axis=')[0]} axis={source.choice([n for n in range(rank) if shape[n] > 1])}"
        yield Row("fresh", family, problem)


def memory(place: str, seed: int) -> list[Row]:
    copied = f"f32:{2**28 if place else 2**26}{place}"
    return [
        Row("floor", "copy", f"astype x={copied} dtype=f32 out={copied}"),
        *_rows("listed", MEMORY, place, ["nchw", "nhwc"]),
        *_rows("large", LARGE if place else [], place, ["nchw", "nhwc"]),
        *_fresh(seed, place),
        *_rows("blocked", [line for line in MEMORY if line[0] != "moves"], place, ["nc4hw4"]),
    ]


#: The distinct layers: channels in and out, the side of the input, the window, the stride, and the groups.
RESNET_18 = [(3, 64, 224, 7, 2, 1), (64, 64, 56, 3, 1, 1)] + [
    layer
    for wide, side in ((128, 56), (256, 28), (512, 14))
    for layer in ((wide // 2, wide, side, 3, 2, 1), (wide // 2, wide, side, 1, 2, 1), (wide, wide, side // 2, 3, 1, 1))
]


def _mobilenet_v2() -> list[tuple[int, ...]]:
    layers, channels, side = [(3, 32, 224, 3, 2, 1)], 32, 112
    blocks = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))
    for growth, outputs, repeats, first_stride in blocks:
        for stride in [first_stride] + [1] * (repeats - 1):
            wide = channels * growth
            layers += [(channels, wide, side, 1, 1, 1)] * (growth > 1) + [(wide, wide, side, 3, stride, wide)]
            channels, side = outputs, side // stride
            layers.append((wide, outputs, side, 1, 1, 1))
    return list(dict.fromkeys([*layers, (320, 1280, 7, 1, 1, 1)]))


#: The batch, the heads of the queries and of the keys, the queries, keys and features, and whether it is causal.
ATTENTION = [
    (8, 12, 12, 128, 128, 32, False),
    (2, 8, 8, 4096, 4096, 40, False),
    (1, 16, 16, 2048, 2048, 128, True),
    (1, 9, 3, 1, 1024, 64, False),
]


def _attention(
    t: Operands, batch: int, heads: int, shared: int, queries: int, keys: int, features: int, causal: bool
) -> str:
    q, k = t.of((batch, heads, queries, features)), t.of((batch, shared, keys, features))
    return f"attention q={q} k={k} v={k}{' causal=true' * causal}"


def compute(place: str, seed: int) -> list[Row]:
    t = Operands((1, 1), "f32", "nchw", place)
    rows = [
        Row("listed", "matmul", f"matmul a={t.of((m, k))} b={t.of((k, n), constant=True)} bias={t.of((n,))} post=gelu")
        for m, k, n in ((1, 4096, 4096), (128, 768, 768), (384, 768, 3072), (2048, 2048, 2048))
    ]
    rows.append(
        Row("listed", "matmul", f"matmul a={t.of((12, 128, 64))} b={t.of((12, 64, 128))} bias={t.of((128,))} post=gelu")
    )
    rows += [Row("large", "matmul", f"matmul a={t.of((4096, 4096))} b={t.of((4096, 4096))}")] * bool(place)

    def convolution(
        batch: int, layout: str, inputs: int, outputs: int, side: int, size: int, stride: int, groups: int
    ) -> str:
        x, weight = (
            t.of((batch, inputs, side, side), layout),
            t.of((outputs, inputs // groups, size, size), constant=True),
        )
        window = f"stride={stride} padding={size // 2} groups={groups}"
        return f"conv2d x={x} weight={weight} bias={t.of((outputs,), constant=True)} {window} post=relu"

    for family, layers in (("ResNet-18 layers", RESNET_18), ("MobileNetV2 layers", _mobilenet_v2())):
        rows += [Row("listed", family, convolution(batch, "nhwc", *layer)) for layer in layers for batch in (1, 16)]
    rows += [Row("listed", "attention", _attention(t, *sizes)) for sizes in ATTENTION]
    source = random.Random(seed)
    for _ in range(4):
        m, k, n = (source.randint(30, 900) for _ in range(3))
        rows.append(Row("fresh", "matmul", f"matmul a={t.of((m, k))} b={t.of((k, n))}"))
    for _ in range(8):
        sizes = (
            source.choice([3, 37, 126]),
            source.randint(20, 150),
            source.randint(15, 70),
            source.choice([1, 3, 3, 5]),
        )
        layer = (source.randint(1, 4), source.choice(["nchw", "nhwc"]), *sizes, source.choice([1, 1, 2]), 1)
        rows.append(Row("fresh", "convolutions", convolution(*layer)))
    for queries in (source.randint(50, 300), source.randint(300, 1500), 1, source.randint(2, 9)):
        heads, features = source.randint(2, 7), source.choice([48, 64, 80, 96])
        keys = queries if queries > 9 else source.randint(300, 6000)
        sizes = (source.randint(1, 3), heads * source.choice([1, 2]), heads, queries, keys, features)
        rows.append(Row("fresh", "attention", _attention(t, *sizes, queries > 9 and source.random() < 0.5)))
    return rows


def _padding(sides: str, mode: str = "constant") -> str:
    return f"pad_width={'0+0,' * 2}{sides} mode={mode}"


#: For each family: where a row is from, its operands' shapes, and its other words.
#: A rank-4 `x` of a family that works on images is timed in both layouts.
LAYERS: dict[str, list[tuple[str, str, str]]] = {
    "pad": [
        ("Stable Diffusion's encoder", "x=1x128x256x256", _padding("0+1,0+1")),
        ("EfficientNet", "x=1x144x56x56", _padding("1+2,1+2")),
        ("CycleGAN", "x=1x256x64x64", _padding("1+1,1+1", "reflect")),
        ("CycleGAN's input", "x=1x3x256x256", _padding("3+3,3+3", "reflect")),
        ("Whisper's audio", "x=1x1x480000", _padding("200+200", "reflect")),
        ("WaveNet", "x=1x128x16000", _padding("512+0")),
    ],
    "interpolate": [
        ("Stable Diffusion's decoder", "x=1x512x64x64", "scale_factor=2 mode=nearest"),
        ("YOLOv8", "x=1x256x20x20", "scale_factor=2 mode=nearest"),
        ("DeepLab", "x=1x21x65x65", "size=513,513 mode=bilinear align_corners=true"),
        ("SegFormer", "x=1x256x32x32", "size=128,128 mode=bilinear"),
        ("a classifier's input", "x=1x3x480x640", "size=224,224 mode=bilinear"),
        ("DINOv2's positions", "x=1x384x37x37", "size=16,16 mode=bicubic"),
        ("Kokoro's phases", "x=1x9x400", "scale_factor=300 mode=linear"),
    ],
    "rope": [
        ("SmolLM2's prompt", "x=1x9x512x64 cos=512x32 sin=512x32", ""),
        ("Llama's prompt", "x=1x32x2048x128 cos=2048x64 sin=2048x64", ""),
        ("Llama's decoding", "x=1x32x1x128 cos=1x64 sin=1x64", ""),
        ("Flux", "x=1x24x1536x128 cos=1536x64 sin=1536x64", "interleaved=true"),
    ],
    "cumsum": [
        ("nucleus sampling", "x=8x128256", "axis=1"),
        ("DETR's positions", "x=8x100x152", "axis=1"),
        ("Mamba-2's chunks", "x=2x48x8x256", "axis=3"),
        ("Kokoro's phases", "x=1x120000x9", "axis=1"),
    ],
    "topk": [
        ("sampling", "x=1x49152", "k=50"),
        ("sampling in a batch", "x=32x128256", "k=50"),
        ("a classifier", "x=256x1000", "k=5"),
        ("routing to experts", "x=4096x64", "k=8"),
        ("RT-DETR's queries", "x=4x8400", "k=300"),
        ("RetinaNet's boxes", "x=2x200000", "k=1000"),
    ],
    "conv_transpose1d": [
        ("HiFi-GAN", "x=1x256x400 weight=256x128x16", "stride=8 padding=4"),
        ("HiFi-GAN's last", "x=1x64x25600 weight=64x32x4", "stride=2 padding=1"),
    ],
    "conv_transpose2d": [
        ("U-Net", "x=1x256x64x64 weight=256x128x2x2", "stride=2 padding=0"),
        ("DCGAN", "x=16x512x4x4 weight=512x256x4x4", "stride=2 padding=1"),
        ("CycleGAN", "x=1x256x64x64 weight=256x128x3x3", "stride=2 padding=1 output_padding=1"),
        ("pix2pix's last", "x=1x128x128x128 weight=128x3x4x4", "stride=2 padding=1"),
    ],
}
#: On a GPU the first axis of `x` grows until `x` and the result have about so many elements together.
LARGE_ELEMENTS = 50_000_000


def _layer(op: str, operands: str, words: str, place: str, change: Callable[[list[int]], list[int]]) -> list[str]:
    """`change` gives the shape of `x`."""
    shapes = {name: [*map(int, text.split("x"))] for name, text in (word.split("=") for word in operands.split())}
    x, t = change(shapes.pop("x")), Operands((1, 1), "f32", "nchw", place)
    others = [f"{name}={t.of(shape, constant=name == 'weight')}" for name, shape in shapes.items()]
    others += [f"bias={t.of(shapes['weight'][1:2], constant=True)}"] if "weight" in shapes else []
    layouts = ["nchw", "nhwc"] if len(x) == 4 and op in ("pad", "interpolate", "conv_transpose2d") else ["nchw"]
    return [" ".join([op, f"x={t.of(x, layout)}", *others, words]).strip() for layout in layouts]


def layers(place: str, seed: int) -> list[Row]:
    rows, source = memory(place, seed)[:1], random.Random(seed)
    for op, lines in LAYERS.items():
        family = "transposed convolution" if op.startswith("conv") else op
        for _, operands, words in lines:
            listed = _layer(op, operands, words, place, list)
            rows += [Row("listed", family, problem) for problem in listed]
            if place:
                tensors = dp.describe(listed[0].replace(place, ""), impl="reference").problem.tensors
                times = max(
                    LARGE_ELEMENTS // (4 if "weight" in operands else 1) // (tensors[0].size + tensors[-1].size), 1
                )
                large = _layer(op, operands, words, place, lambda x, times=times: [x[0] * times, *x[1:]])
                rows += [Row("large", family, problem) for problem in large]
        for _, operands, words in source.sample(lines, 2):
            # The axes that other operands depend on keep their sizes.
            def odd(x: list[int], op: str = op) -> list[int]:
                kept = {"rope": (2, 3)}.get(op, (1,) if op.startswith("conv") else ())
                return [n if axis in kept else int(n * source.uniform(0.6, 1.5)) | 1 for axis, n in enumerate(x)]

            rows.append(Row("fresh", family, source.choice(_layer(op, operands, words, place, odd))))
    return rows
