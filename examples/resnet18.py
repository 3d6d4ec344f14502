"""Classify an image with ResNet-18, on this library's ops alone, and print the plan that ran.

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


def resnet18(weights, device=None):
    """A function from images shaped (N, 3, H, W) to their logits. Without `device`, it runs where that is fastest."""
    weights = {name: dp.constant(value) for name, value in weights.items()}

    def conv(x, name, norm, stride=1):
        weight = weights[f"{name}.weight"]
        statistics = (weights[f"{norm}.{part}"] for part in ("running_mean", "running_var", "weight", "bias"))
        return dp.batch_norm(dp.conv2d(x, weight, stride=stride, padding=weight.shape[2] // 2), *statistics)

    @dp.compile(device=device)
    def logits(x):
        x = dp.max_pool2d(dp.relu(conv(x, "conv1", "bn1", 2)), 3, stride=2, padding=1)
        for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
            shrinks = f"{block}.downsample.0.weight" in weights
            skip = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if shrinks else x
            x = dp.relu(conv(x, f"{block}.conv1", f"{block}.bn1", 1 + shrinks))
            x = dp.relu(conv(x, f"{block}.conv2", f"{block}.bn2") + skip)
        return dp.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])

    return logits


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
    parser.add_argument("--device", nargs="?", const="opencl", help="cpu or an OpenCL device; alone, the best one")
    parser.add_argument("--weights", help=f"a safetensors file to use in place of downloading {WEIGHTS}")
    args = parser.parse_args()
    from safetensors.numpy import load_file

    try:
        x = normalised(read_image(args.image))
        network = resnet18(load_file(args.weights) if args.weights else published_weights(), args.device)
        print(network.describe(x))
    except (OSError, dp.Unimplemented) as error:
        parser.exit(1, f"{error}\n")
    chances = dp.softmax(network(x))[0]
    for number in np.argsort(-chances)[:5]:
        print(f"ImageNet class {number:3}  {chances[number]:6.1%}")


if __name__ == "__main__":
    main()
