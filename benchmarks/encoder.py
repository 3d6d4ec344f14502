"""A sentence encoder of MiniLM-L6's sizes with random weights, for us and for PyTorch."""

import math
from typing import Any

import numpy as np

import dispatch as dp

LAYERS, WIDTH, HEADS, HIDDEN, WORDS, POSITIONS = 6, 384, 12, 1536, 30522, 512


def random_weights() -> dict[str, np.ndarray]:
    shapes = {"words": (WORDS, WIDTH), "positions": (POSITIONS, WIDTH), "norm": (WIDTH,)}
    for layer in range(LAYERS):
        own = dict.fromkeys("qkvo", (WIDTH, WIDTH)) | {"up": (HIDDEN, WIDTH), "down": (WIDTH, HIDDEN)}
        shapes |= {f"{layer}.{name}": shape for name, shape in (own | {"norm": (WIDTH,), "last": (WIDTH,)}).items()}
    random = np.random.default_rng(0)
    weights = {name: random.standard_normal(shape) / math.sqrt(math.prod(shape[1:])) for name, shape in shapes.items()}
    weights |= {f"{name}.bias": random.standard_normal(shape[0]) / 10 for name, shape in shapes.items()}
    return {name: value.astype(np.float32) for name, value in weights.items()}


def ours(given: dict[str, np.ndarray]) -> Any:
    """In plain ops, with attention as two products and a softmax."""
    weights = {name: dp.constant(value) for name, value in given.items()}

    def linear(x: Any, name: str) -> Any:
        return dp.linear(x, weights[name], weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return dp.layer_norm(x, weights[name], weights[f"{name}.bias"], eps=1e-12)

    def encode(tokens: Any, mask: Any) -> Any:
        x = norm(dp.take(weights["words"], tokens) + weights["positions"][: tokens.shape[1]], "norm")
        for layer in range(LAYERS):
            q, k, v = (linear(x, f"{layer}.{name}").reshape(*tokens.shape, HEADS, -1) for name in "qkv")
            scores = q.transpose(0, 2, 1, 3) @ k.transpose(0, 2, 3, 1) / math.sqrt(WIDTH // HEADS) + mask
            mixed = dp.softmax(scores) @ v.transpose(0, 2, 1, 3)
            x = norm(x + linear(mixed.transpose(0, 2, 1, 3).reshape(x.shape), f"{layer}.o"), f"{layer}.norm")
            x = norm(x + linear(dp.gelu(linear(x, f"{layer}.up")), f"{layer}.down"), f"{layer}.last")
        return x

    return encode


def in_pytorch(given: dict[str, np.ndarray], device: str) -> Any:
    """As `transformers` runs it, with PyTorch's fused attention."""
    from benchmarks.peer_torch import torch

    functional, weights = torch.nn.functional, {name: torch.from_numpy(own).to(device) for name, own in given.items()}

    def linear(x: Any, name: str) -> Any:
        return functional.linear(x, weights[name], weights[f"{name}.bias"])

    def norm(x: Any, name: str) -> Any:
        return functional.layer_norm(x, (WIDTH,), weights[name], weights[f"{name}.bias"], 1e-12)

    def encode(tokens: Any, mask: Any) -> Any:
        x = norm(functional.embedding(tokens, weights["words"]) + weights["positions"][: tokens.shape[1]], "norm")
        for layer in range(LAYERS):
            q, k, v = (linear(x, f"{layer}.{name}").view(*tokens.shape, HEADS, -1).transpose(1, 2) for name in "qkv")
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
            x = norm(x + linear(mixed.transpose(1, 2).reshape(x.shape), f"{layer}.o"), f"{layer}.norm")
            x = norm(x + linear(functional.gelu(linear(x, f"{layer}.up")), f"{layer}.down"), f"{layer}.last")
        return x

    return encode


def inputs(batch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The last token of each sentence is padding."""
    mask = np.zeros((batch, 1, 1, length), np.float32)
    mask[..., -1] = np.finfo(np.float32).min
    return np.random.default_rng(length).integers(0, WORDS, (batch, length)), mask
