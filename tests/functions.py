"""Seeded random functions, with views, shared values, writes and aliased arguments."""

import math
import random

import numpy as np

import dispatch as dp

SHAPES = [(2, 6, 5, 4), (2, 6, 5, 4), (6, 5, 4), (12, 20), (4,), (6, 1, 1), ()]


class Function:
    """It makes the same calls each time, as its choices depend only on the seed and on shapes."""

    def __init__(self, seed, length=12, dtypes=("float32",), writes=True):
        self.seed, self.length, self.dtypes, self.writes = seed, length, dtypes, writes
        self.weights = {}

    def arguments(self, place=lambda array: array):
        """Some of them are views of one array."""
        source, values = random.Random(self.seed), np.random.default_rng(self.seed)
        made = []
        for shape in [SHAPES[0], *source.choices(SHAPES, k=3)]:
            array = values.uniform(-2, 2, shape).astype(source.choice(self.dtypes))
            made.append(place(dp.reorder(array, "nhwc") if len(shape) == 4 and source.random() < 0.4 else array))
        return [*made, source.choice([made[0], made[0][:, ::-1], made[0][1:], made[1]])]

    def weight(self, *shape):
        key = shape, self.source.randrange(2), self.source.random() < 0.7
        if key not in self.weights:
            values = np.random.default_rng([key[1], *shape]).uniform(0.1, 1, shape) / math.prod(shape[1:]) ** 0.5
            self.weights[key] = (dp.constant if key[2] else np.asarray)(values.astype("float32"))
        return self.weights[key]

    def __call__(self, *arguments):
        self.source, self.values, self.read_only = random.Random(self.seed), list(arguments), []
        kinds = [self.unary] * 3 + [self.binary] * 5 + [self.view] * 3 + [self.fold, self.layer, self.image, self.join]
        while len(self.values) < len(arguments) + self.length:
            made = self.source.choice(kinds + [self.write] * 2 * self.writes)(self.pick())
            self.values += [] if made is None else [made]
        made, self.values = self.values[len(arguments) :], None
        return {"last": made[-1], "others": self.source.sample(made[:-1], 3)}

    def pick(self, like=None):
        fitting = [x for x in self.values if like is None or _broadcasts(x.shape, like.shape)]
        return fitting[-1 - min(int(self.source.expovariate(0.4)), len(fitting) - 1)]

    def unary(self, x):
        name = self.source.choice(["relu", "tanh", "negative", "abs", "sigmoid", "gelu", "astype", "scale", "post"])
        if name == "astype":
            return dp.astype(x, self.source.choice(self.dtypes))
        if name == "post":
            return dp.multiply(x, 0.5, post=[("add", self.pick(x)), "tanh"])
        return dp.multiply(x, 0.75) if name == "scale" else getattr(dp, name)(x)

    def binary(self, x):
        name, pair = self.source.choice(["add", "subtract", "maximum", "multiply"]), [x, self.pick(x)]
        self.source.shuffle(pair)
        return getattr(dp, name)(dp.tanh(pair[0]) if name == "multiply" else pair[0], pair[1])

    def view(self, x):
        kind, rank = self.source.randrange(6), x.ndim
        if not rank:
            return dp.expand_dims(x, 0)
        if kind == 0:
            return dp.transpose(x, self.source.sample(range(rank), rank))
        if kind == 1:
            shapes = [shape for shape in SHAPES if math.prod(shape) == x.size]
            return dp.reshape(x, self.source.choice([(x.shape[0], -1), (-1, x.shape[-1]), *shapes]))
        if kind == 2:
            return dp.reorder(x, self.source.choice(["nchw", "nhwc"])) if rank > 1 else None
        if kind == 3:
            return dp.transpose(x, dtype=x.dtype)
        cut = self.source.choice([np.s_[::-1], np.s_[:1], np.s_[::2], np.s_[-1:]])
        return x[(*[slice(None)] * self.source.randrange(rank), cut)]

    def fold(self, x):
        if not x.ndim:
            return None
        name, axis = self.source.choice(["mean", "max", "var", "softmax", "cumsum"]), self.source.randrange(x.ndim)
        options = {"keepdims": self.source.random() < 0.7} if name in ("mean", "max", "var") else {}
        return getattr(dp, name)(x, axis=axis, **options)

    def layer(self, x):
        if not x.ndim:
            return None
        kind, size = self.source.randrange(5), x.shape[-1]
        if kind < 2:
            return (dp.layer_norm, dp.rms_norm)[kind](x, self.weight(size), eps=0.5)
        if kind == 2:
            return dp.take(x, np.array([size - 1, 0, 0]), axis=-1)
        outputs = self.source.choice([size, 8])
        first, second = (dp.linear(x, self.weight(outputs, size)) for _ in range(2))
        return dp.add(first, self.weight(outputs)) if kind == 3 else dp.multiply(dp.silu(first), second)

    def image(self, x):
        if x.ndim != 4:
            return None
        kind, channels = self.source.randrange(4), x.shape[1]
        if kind == 0:
            return dp.max_pool2d(x, 3, stride=1, padding=1)
        if kind == 1:
            return dp.group_norm(x, 1, self.weight(channels), eps=0.5)
        y = dp.conv2d(x, self.weight(channels, channels, 3, 3), padding=1)
        return dp.batch_norm(y, *[self.weight(channels) for _ in range(4)]) if kind == 2 else y

    def join(self, x):
        other = self.source.choice([y for y in self.values if y.shape == x.shape])
        if x.size > 2000 or x.ndim > 4:
            return None
        if x.ndim and self.source.random() < 0.7:
            return dp.concatenate([x, dp.abs(other)], self.source.randrange(x.ndim))
        return dp.stack([other, x], self.source.randrange(x.ndim + 1))

    def write(self, x):
        other, kind = self.pick(x), self.source.randrange(4)
        if kind == 0 and x.ndim:
            return dp.index_copy(x, 0, np.array([0]), dp.tanh(x[-1:]))
        if kind == 1 and x.ndim:
            return dp.softmax(x, out=x)
        if kind == 2:
            return dp.add(dp.tanh(other), 1, out=x) if other.shape == x.shape else None
        return dp.subtract(x, other, out=x)


def _broadcasts(shape, to):
    return len(shape) <= len(to) and all(n in (1, m) for n, m in zip(shape[::-1], to[::-1], strict=False))


def check(function, place=lambda array: array, device=None, tolerance=2e-4):
    """Compiled, it has to give and to write what it does op by op on the reference, in its second call too."""
    compiled, expected_arguments = dp.compile(function, device=device), function.arguments()
    with dp.force("reference"):
        expected = function(*expected_arguments)
    for _ in range(2):
        got = compiled(*(arguments := function.arguments(place)))
        pairs = zip(
            [got["last"], *got["others"], *arguments],
            [expected["last"], *expected["others"], *expected_arguments],
            strict=True,
        )
        for own, wanted in pairs:
            assert (own.shape, own.dtype) == (wanted.shape, wanted.dtype)
            assert getattr(own, "device", "cpu") == getattr(arguments[0], "device", "cpu")
            np.testing.assert_allclose(np.asarray(own), wanted, rtol=tolerance, atol=tolerance)
    plan = compiled.describe(*arguments)
    for step in plan.steps:
        # So a perf log's lines can be replayed.
        assert dp.describe(str(step.problem)).problem.result.shape == step.problem.result.shape
    return plan
