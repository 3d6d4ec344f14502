"""Classify an image with ResNet-18, on this library's ops alone, and print which implementation ran each layer.

python examples/resnet18.py IMAGE [--device [NAME]]
"""

import argparse

import numpy as np

import dispatch as dp

WEIGHTS = "timm/resnet18.a1_in1k"
MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1) * 255
SCALE = 1 / (np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1) * 255)


def published_weights():
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    return load_file(hf_hub_download(WEIGHTS, "model.safetensors"))


class ResNet18:
    def __init__(self, weights, device="cpu"):
        keep = dp.constant if device == "cpu" else lambda x: dp.to_device(x, device)
        self.layers = {"fc": (keep(dp.transpose(weights["fc.weight"])), keep(weights["fc.bias"]))}
        for key, weight in weights.items():
            if weight.ndim == 4:
                # Each batch norm folds into the convolution before it.
                name = key.removesuffix(".weight")
                norm = name.replace("conv", "bn").replace("downsample.0", "downsample.1")
                mean, var, gain, shift = (
                    weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias")
                )
                folded = dp.batch_norm(weight, np.zeros_like(mean), var, gain, channel_axis=0)
                bias = dp.batch_norm(np.zeros_like(mean)[None], mean, var, gain, shift)[0]
                self.layers[name] = keep(dp.reorder(folded, "nhwc")), keep(bias)

    def __call__(self, x, show=None):
        """The logits of images shaped (N, 3, H, W). `show(layer, descriptor)` sees each call."""

        def run(name, op, *args, **options):
            if show:
                show(name, dp.describe(op.__name__, *args, **options))
            return op(*args, **options)

        def conv(name, x, stride=1, post=None):
            weight, bias = self.layers[name]
            return run(name, dp.conv2d, x, weight, bias, stride=stride, padding=weight.shape[2] // 2, post=post)

        x = run("maxpool", dp.max_pool2d, conv("conv1", x, 2, "relu"), 3, stride=2, padding=1)
        for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
            shrinks = f"{block}.downsample.0" in self.layers
            skip = conv(f"{block}.downsample.0", x, 2) if shrinks else x
            x = conv(f"{block}.conv1", x, 2 if shrinks else 1, "relu")
            x = conv(f"{block}.conv2", x, post=[("add", skip), "relu"])
        return run("fc", dp.matmul, run("avgpool", dp.mean, x, (2, 3)), *self.layers["fc"])


def read_image(path):
    """The central 224 x 224 pixels after scaling, as the weights were evaluated, shaped (1, H, W, 3)."""
    from PIL import Image, ImageOps

    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (236, 236), Image.Resampling.BICUBIC)
    return np.asarray(square)[None, 6:-6, 6:-6]


def normalised(pixels):
    return dp.subtract(dp.transpose(pixels, (0, 3, 1, 2)), MEAN, dtype="float32", post=("multiply", SCALE))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image")
    parser.add_argument(
        "--device", nargs="?", const="opencl", default="cpu", help="an OpenCL device; alone, the best one"
    )
    parser.add_argument("--weights", help=f"a safetensors file to use in place of downloading {WEIGHTS}")
    args = parser.parse_args()
    from safetensors.numpy import load_file

    try:
        x = normalised(dp.to_device(read_image(args.image), args.device))
        network = ResNet18(load_file(args.weights) if args.weights else published_weights(), args.device)
    except (OSError, dp.Unimplemented) as error:
        parser.exit(1, f"{error}\n")
    logits = network(x, show=lambda layer, descriptor: print(f"{layer:24}{descriptor.impl}"))
    chances = np.asarray(dp.softmax(logits))[0]
    for number in np.argsort(-chances)[:5]:
        print(f"ImageNet class {number:3}  {chances[number]:6.1%}")


if __name__ == "__main__":
    main()
