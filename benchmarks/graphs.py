"""Compiled functions: python -m benchmarks.graphs [--gpu] [PART ...]"""

import argparse
import math
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import dispatch as dp
from benchmarks import encoder, network, worker
from benchmarks.overhead import per_call
from dispatch.core.schedule import concatenated
from dispatch.eager.executor import executable
from dispatch.heuristics.tuning import measuring
from examples import resnet18, smollm2

RANDOM = np.random.default_rng(0)


def normal(*shape: int, place: str = "cpu", dtype: str = "float32") -> Any:
    return dp.to_device(RANDOM.standard_normal(shape).astype(dtype), place)


def raced(**calls: Callable[[], Any]) -> dict[str, float]:
    """The median of bursts of about 2 ms. The calls take turns."""
    counts = {name: math.ceil(0.002 / min(measuring.burst(call, 1) for _ in range(3))) for name, call in calls.items()}
    rounds = [{name: measuring.burst(call, counts[name]) for name, call in calls.items()} for _ in range(25)]
    return {name: statistics.median(times[name] for times in rounds) for name in calls}


def chains(place: str) -> None:
    """Of 100 ops on 64 elements: elementwise ones, which fuse, and norms, which do not."""

    def elementwise(x: Any, y: Any) -> Any:
        for _ in range(25):
            x = dp.tanh(dp.multiply(dp.relu(dp.add(x, y)), y))
        return x

    def norms(x: Any, y: Any) -> Any:
        for _ in range(50):
            x = dp.softmax(dp.layer_norm(x, y))
        return x

    x, y = normal(64, place=place), normal(64, place=place)
    relu = dp.describe("relu", x)
    # The least that a launch can cost: one kernel, queued again and again from native code.
    bare = executable(concatenated(relu.problem.tensors, 2, [(relu.choice.schedule(relu.problem), (0, 1))] * 100))
    for chain in (elementwise, norms):
        compiled, buffers = dp.compile(chain), [x, dp.relu(x)]
        calls = {"eager": partial(chain, x, y), "compiled": partial(compiled, x, y), "bare": partial(bare, buffers)}
        times, steps = per_call(calls, 30), len(compiled.describe(x, y).steps)
        driver = f", {times['compiled'] / (times['bare'] / 100 * steps):.2f} of the driver's time for those"
        print(
            f"100 tiny {chain.__name__}: {times['eager'] / times['compiled']:.1f}x eager, in {steps} steps"
            + driver * (place != "cpu")
        )


def _blocks(place: str, size: int, dtype: str) -> dict[str, tuple[Any, ...]]:
    """Each has a plain function, the same with `post=`, and their arguments."""
    given = partial(normal, place=place, dtype=dtype)
    filters, matrix, each = (
        dp.constant(normal(*shape, dtype=dtype) / 16) for shape in [(64, 64, 3, 3), (256, 768), (64,)]
    )
    image, rows = dp.reorder(given(1, 64, size, size), "nhwc"), given(size * size // 4, 256)
    return {
        "group norm, silu, convolution, add": (
            lambda x: dp.conv2d(dp.silu(dp.group_norm(x, 32, each, each)), filters, each, padding=1) + x,
            lambda x: dp.conv2d(
                dp.group_norm(x, 32, each, each, post="silu"), filters, each, padding=1, post=("add", x)
            ),
            image,
        ),
        "product, gelu, product, add": (
            lambda x: x + dp.linear(dp.gelu(x @ matrix), matrix),
            lambda x: dp.linear(dp.matmul(x, matrix, post="gelu"), matrix, post=("add", x)),
            rows,
        ),
        "add, RMS norm": (
            lambda x, y: (total := x + y, dp.rms_norm(total)),
            lambda x, y: (total := dp.empty(x.shape, dtype, place), dp.rms_norm(x, residual=y, residual_out=total)),
            rows,
            given(*rows.shape),
        ),
        "silu, multiply": (
            lambda x, y: dp.silu(x) * y,
            lambda x, y: dp.silu(x, post=("multiply", y)),
            rows,
            dp.tanh(rows),
        ),
    }


def by_hand(place: str) -> None:
    for size, dtype in ((8, "float32"), (44, "float32"), (44, "float16"), (150, "float32")):
        for name, (plain, fused, *tensors) in _blocks(place, size, dtype).items():
            calls = {"plain": dp.compile(plain), "eager": fused, "compiled": dp.compile(fused)}
            times = raced(**{key: partial(call, *tensors) for key, call in calls.items()})
            eager, compiled = (times[key] / times["plain"] for key in ("eager", "compiled"))
            print(f"{name}, {dtype} {tensors[0].shape}: {eager:.2f}x fused by hand, {compiled:.2f}x that compiled")


def planning(place: str) -> None:
    compiled = dp.compile(encoder.ours(encoder.random_weights()))

    def inputs(length: int) -> list[Any]:
        return [dp.to_device(own, place) for own in encoder.inputs(1, length)]

    for length in range(9, 100, 3):
        compiled(*inputs(length))
    unseen = [partial(compiled, *inputs(length)) for length in range(10, 100, 3)]
    tiny = partial(dp.relu, normal(64))
    times = [(measuring.burst(call, 1) - measuring.burst(call, 1), measuring.burst(tiny, 2000)) for call in unseen]
    extra, calls = statistics.median(own for own, _ in times), statistics.median(own / unit for own, unit in times)
    print(f"MiniLM on a new shape: {1e3 * extra:.1f} ms beyond the call, or {calls:,.0f} cached tiny calls")
    weight, x, each = dp.constant(normal(8, 8, 1, 1)), normal(1, 8, 6, 6, place=place), []

    def deep(x: Any, count: int) -> Any:
        for _ in range(count // 4):
            x = dp.softmax(dp.relu(dp.conv2d(x, weight)) + x, axis=1)
        return x

    for count in (8, 2000, 20000):
        start = time.perf_counter()
        dp.compile(deep)(x, count)
        each.append((time.perf_counter() - start) / count)
    print(f"planning 20,000 ops: {20000 * each[2]:.1f} s, and {each[2] / each[1]:.2f} of the time for each op of 2,000")


def _resnet_weights() -> dict[str, np.ndarray]:
    """Random ones, of ResNet-18's shapes."""
    shapes = {"conv1": (64, 3, 7, 7)}
    for stage, wide in enumerate((64, 128, 256, 512), 1):
        narrow = max(wide // 2, 64)
        shapes |= {f"layer{stage}.{block}.conv{n}": (wide, wide, 3, 3) for block in (0, 1) for n in (1, 2)}
        shapes[f"layer{stage}.0.conv1"] = (wide, narrow, 3, 3)
        shapes |= {f"layer{stage}.0.downsample.0": (wide, narrow, 1, 1)} if stage > 1 else {}
    weights = {"fc.weight": normal(1000, 512) / 22, "fc.bias": normal(1000)}
    for name, shape in shapes.items():
        norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
        weights[f"{name}.weight"] = normal(*shape) / float(np.sqrt(np.prod(shape[1:])))
        weights |= {f"{norm}.{part}": normal(shape[0]) / 8 for part in ("running_mean", "bias")}
        weights |= {f"{norm}.{part}": 1 + normal(shape[0]) / 8 for part in ("running_var", "weight")}
    return weights


def networks(place: str) -> None:
    from benchmarks.peer_torch import torch

    device, weights, images = "cpu" if place == "cpu" else "cuda", encoder.random_weights(), _resnet_weights()
    ours, theirs = dp.compile(encoder.ours(weights)), encoder.in_pytorch(weights, device)
    peer, rows = worker.Contender("PyTorch", device == "cuda"), []
    for batch, length in ((1, 16), (1, 128), (8, 128)):
        given = encoder.inputs(batch, length)
        peers = [partial(theirs, *[torch.from_numpy(own).to(device) for own in given])]
        rows.append((f"MiniLM {batch}x{length}", ours, [dp.to_device(own, place) for own in given], peers))
    for batch in (1, 16):
        x = normal(batch, 3, 224, 224)
        peers = network.runners("PyTorch", images, x, device == "cuda")
        rows.append((f"ResNet-18 at batch {batch}", resnet18.resnet18(images), [dp.to_device(x, place)], peers))
    for name, compiled, tensors, peers in rows:
        difference = np.abs(np.asarray(compiled(*tensors)) - peers[0]().cpu().numpy()).max()
        plan, times = compiled.describe(*tensors), []
        for calls, wait in (([partial(compiled, *tensors)], dp.synchronize), (peers, peer.synchronize)):
            time.sleep(0.3)
            times.append(min(per_call(dict(enumerate(calls)), 10 if device == "cuda" else 1, wait).values()))
        print(
            f"{name}: {times[1] / times[0]:.2f}x PyTorch eager{f' ({1e3 * times[0]:.3f} ms)' * (device == 'cuda')}, "
            f"within {difference:.0e}; {len(plan.steps)} steps, predicted at {plan.seconds / times[0]:.2f} of that; "
            f"memory {plan.nbytes / plan.most_alive:.2f} of the most alive"
        )


def placement(place: str) -> None:
    """From host arrays: where it goes unasked, and its time over that of the best placement by hand."""
    weights = _resnet_weights()
    functions = {str(device): resnet18.resnet18(weights, device) for device in dict.fromkeys([None, "cpu", place])}
    for batch in (1, 16):
        x = normal(batch, 3, 224, 224)
        times = raced(**{name: partial(function, x) for name, function in functions.items()})
        places = sorted({step.place for step in functions["None"].describe(x).steps if step.impl != "transfer"})
        best = min(seconds for name, seconds in times.items() if name != "None")
        print(
            f"ResNet-18 at batch {batch} from the host: on {', '.join(places)}, {times['None'] / best:.2f} of the best"
        )


def decoding(place: str) -> None:
    """SmolLM2-135M's sizes with random weights: 128 tokens after a prompt of 512. The first have to be the CPU's."""
    sizes = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
    config = sizes | {"rms_norm_eps": 1e-5, "rope_theta": 1e5, "max_position_embeddings": 8192, "eos_token_id": -1}
    layer = {f"self_attn.{name}_proj": (576 if name in "qo" else 192, 576) for name in "qkvo"}
    layer |= {"mlp.gate_proj": (1536, 576), "mlp.up_proj": (1536, 576), "mlp.down_proj": (576, 1536)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (576,))
    shapes = {f"layers.{n}.{name}": shape for n in range(30) for name, shape in layer.items()}
    shapes |= {"embed_tokens": (49152, 576), "norm": (576,)}
    weights = {f"model.{name}.weight": normal(*shape) / (1, 20)[len(shape) - 1] for name, shape in shapes.items()}
    model, prompt, rates = smollm2.Llama(config, weights, place), [*range(512)], []
    for _ in range(4):
        times, tokens = zip(*[(time.perf_counter(), token) for token in model.generate(prompt, 129)], strict=True)
        rates.append(128 / (times[-1] - times[0]))
    if tokens[:8] != tuple(smollm2.Llama(config, weights).generate(prompt, 8)):
        raise AssertionError("the tokens differ from the CPU's")
    print(f"SmolLM2 decoding: {statistics.median(rates[1:]):.0f} tokens a second")


PARTS = {part.__name__: part for part in (chains, by_hand, planning, networks, placement, decoding)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--gpu", action="store_true")
    args = parser.parse_args()
    for name in args.parts or PARTS:
        PARTS[name]("gpu" if args.gpu else "cpu")


if __name__ == "__main__":
    main()
