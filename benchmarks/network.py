"""ResNet-18 with its published weights, against the peers: python -m benchmarks.network [--gpu] [--weights FILE]

Each contender runs in a process of its own, and its logits are compared with those of PyTorch eager.
"""

import argparse
import io
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from safetensors.numpy import load_file

import dispatch as dp
from benchmarks import worker
from examples import resnet18


def torch_network(weights: dict[str, np.ndarray]) -> Any:
    """As it is usually deployed: batch norms folded into the convolutions, by PyTorch's own means."""
    import torch
    from torch.nn import functional

    class Network(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            given = {key: torch.from_numpy(value) for key, value in weights.items()}
            layers = {"fc": (given["fc.weight"], given["fc.bias"])}
            for name in (key.removesuffix(".weight") for key, value in given.items() if value.ndim == 4):
                norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
                mean, var, gain, shift = (
                    given[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
                )
                layers[name] = torch.nn.utils.fuse_conv_bn_weights(
                    given[f"{name}.weight"], None, mean, var, 1e-5, gain, shift
                )
            for name, (weight, bias) in layers.items():
                self.register_parameter(name.replace(".", "_"), torch.nn.Parameter(weight, False))
                self.register_parameter(name.replace(".", "_") + "_bias", torch.nn.Parameter(bias, False))

        def conv(self, name: str, x: Any, stride: int = 1) -> Any:
            weight = getattr(self, name)
            return functional.conv2d(x, weight, getattr(self, f"{name}_bias"), stride, int(weight.shape[2]) // 2)

        def forward(self, x: Any) -> Any:
            x = functional.max_pool2d(self.conv("conv1", x, 2).relu_(), 3, 2, 1)
            for stage in range(1, 5):
                for number in range(2):
                    block, shrinks = f"layer{stage}_{number}", stage > 1 and number == 0
                    skip = self.conv(f"{block}_downsample_0", x, 2) if shrinks else x
                    x = (
                        self.conv(f"{block}_conv2", self.conv(f"{block}_conv1", x, 1 + shrinks).relu_())
                        .add_(skip)
                        .relu_()
                    )
            return functional.linear(x.mean((2, 3)), self.fc, self.fc_bias)

    return Network().eval()


def runners(name: str, weights: dict[str, np.ndarray], x: np.ndarray, gpu: bool) -> list[Callable[[], Any]]:
    """One for each way to run the contender, of which the fastest counts."""
    if name == worker.OURS:
        device = "opencl" if gpu else "cpu"
        network, images = resnet18.resnet18(weights, device), dp.to_device(dp.reorder(x, "nhwc"), device)
        return [lambda: network(images)]
    from benchmarks.peer_torch import torch

    if name == "ONNX Runtime":
        import onnxruntime

        file, options = io.BytesIO(), onnxruntime.SessionOptions()
        torch.onnx.export(torch_network(weights), (torch.from_numpy(x),), file, input_names=["x"], dynamo=False)
        options.intra_op_num_threads = dp.get_num_threads()
        session = onnxruntime.InferenceSession(file.getvalue(), options)
        return [lambda: session.run(None, {"x": x})[0]]
    calls = []
    for layout in (torch.channels_last, torch.contiguous_format)[: 1 if name == "torch.compile" else 2]:
        network, images = (
            t.to("cuda" if gpu else "cpu", memory_format=layout) for t in (torch_network(weights), torch.from_numpy(x))
        )
        network = (
            torch.compile(network, options={"freezing": True}, dynamic=False) if name == "torch.compile" else network
        )
        calls.append(lambda network=network, images=images: network(images))
    return calls


def contend(name: str, weights: dict[str, np.ndarray], gpu: bool) -> list[tuple[float, np.ndarray]]:
    warnings.simplefilter("ignore")
    contender, results = worker.Contender(name, gpu), []
    if name != worker.OURS:
        worker.keep_freed_memory()
    for batch in (1, 16):
        calls = runners(
            name, weights, np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), np.float32), gpu
        )
        logits = [call() for call in calls][0]  # noqa: RUF015 (each is warmed)
        time.sleep(0.3)
        seconds = min(
            statistics.median(contender.burst([call], 10 if gpu or batch == 1 else 1) for _ in range(7))
            for call in calls
        )
        results.append((seconds, np.asarray(logits.cpu() if hasattr(logits, "cpu") else logits)))
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--weights", help="a safetensors file, in place of the download")
    args = parser.parse_args()
    weights, results = load_file(args.weights) if args.weights else resnet18.published_weights(), {}
    for name in ["PyTorch", worker.OURS, *([] if args.gpu else ["ONNX Runtime", "torch.compile"])]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(contend, name, weights, args.gpu).result()
    for place, batch in enumerate((1, 16)):
        for name, own in results.items():
            seconds, logits = own[place]
            difference, ratio = (
                np.abs(logits - results["PyTorch"][place][1]).max(),
                seconds / results[worker.OURS][place][0],
            )
            print(
                f"batch {batch:2} {name:14} {ratio:5.2f}x our time{f' ({1e3 * seconds:.2f} ms)' * args.gpu}, "
                f"logits within {difference:.1e}"
            )


if __name__ == "__main__":
    main()
