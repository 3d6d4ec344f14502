"""uint8 images shaped (H, W, C) to a normalised float16 model input in NCHW, in one pass over the pixels."""

import numpy as np

import dispatch as dp

MEAN = np.array([0.485, 0.456, 0.406], np.float32).reshape(3, 1, 1) * 255
SCALE = 1 / (np.array([0.229, 0.224, 0.225], np.float32).reshape(3, 1, 1) * 255)


def model_input(images):
    """`images` is an array or a device tensor shaped (N, H, W, 3)."""
    channels_first = dp.transpose(images, (0, 3, 1, 2))  # a view
    steps = [("subtract", MEAN), ("multiply", SCALE), ("astype", "float16")]
    return dp.reorder(channels_first, "nchw", "float32", post=steps)


if __name__ == "__main__":
    images = np.random.default_rng(0).integers(0, 256, (4, 224, 224, 3), np.uint8)
    x = model_input(images)
    print("host:  ", x.shape, x.dtype, x[0, :, 0, 0])
    try:
        on_device = model_input(dp.to_device(images[:1, :32, :32]))
        print("device:", on_device.shape, on_device.dtype, np.asarray(on_device)[0, :, 0, 0])
    except dp.Unimplemented as error:
        print(error)
