"""The norms and activations of a transformer layer, decoding one token at a time with a growing cache.

The same code runs on host arrays and on device tensors. On a device, nothing waits until the result is read.
"""

import numpy as np

import dispatch as dp

WIDTH, HIDDEN, TOKENS = 64, 160, 6


def decode(device):
    random = np.random.default_rng(0)

    def tensor(*shape):
        return dp.to_device((random.standard_normal(shape) / np.sqrt(shape[0])).astype(np.float16), device)

    embeddings, gain = tensor(TOKENS, WIDTH), tensor(WIDTH)
    gate, up, down = tensor(WIDTH, HIDDEN), tensor(WIDTH, HIDDEN), tensor(HIDDEN, WIDTH)
    cache, stream = dp.empty((TOKENS, WIDTH), "float16", device), dp.empty((WIDTH,), "float16", device)
    for t in range(TOKENS):
        query = dp.layer_norm(embeddings[t], out=cache[t])
        seen = cache[: t + 1]
        weights = dp.softmax(dp.matmul(seen, query, post=("multiply", WIDTH**-0.5)))
        # One pass adds the residual, keeps that sum for the next one, and normalises it.
        x = dp.rms_norm(weights @ seen, gain, residual=embeddings[t], residual_out=stream)
        y = dp.matmul(dp.silu(x @ gate, post=("multiply", x @ up)), down, post=("add", stream))
    return np.asarray(y)


if __name__ == "__main__":
    print("host:  ", decode("cpu")[:4])
    try:
        print("device:", decode(None)[:4])
    except dp.Unimplemented as error:
        print(error)
