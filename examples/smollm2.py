"""Generate text with SmolLM2-135M-Instruct: python examples/smollm2.py "What is a tensor?" [--device gpu]

It downloads the published weights (Apache 2.0) from Hugging Face, and needs the extra `examples`. Decoding is greedy.
The position is a run-time value, so every token after the first is made by one plan. On a device, only the
chosen token is read back.
"""

import argparse
import json
import sys
import time
from pathlib import Path

import numpy as np

import dispatch as dp

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = ["config.json", "model.safetensors", "tokenizer.json"]
CHAT = (
    "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)


class Llama:
    """`config` and `weights` have the names that Hugging Face's files give them."""

    def __init__(self, config, weights, device="cpu"):
        self.config, self.device = config, device
        self.weights = {name: dp.constant(value.astype(np.float32)) for name, value in weights.items()}
        self.heads, self.shared = config["num_attention_heads"], config["num_key_value_heads"]
        self.features, self.layers = config["hidden_size"] // self.heads, config["num_hidden_layers"]
        self.next_token = dp.compile(self._next_token, device=device)

    def _next_token(self, tokens, positions, caches, rotations):
        """The likeliest after `tokens`. A layer's cache has the heads of its keys, and then those of its values."""
        heads, shared, eps = self.heads, self.shared, self.config["rms_norm_eps"]
        embeddings, (cos, sin) = self.weights["model.embed_tokens.weight"], dp.take(rotations, positions, axis=1)
        x = dp.take(embeddings, tokens).reshape(tokens.size, -1)
        for number, cache in enumerate(caches):

            def weight(name, number=number):
                return self.weights[f"model.layers.{number}.{name}.weight"]

            h = dp.rms_norm(x, weight("input_layernorm"), eps=eps)
            qkv = dp.linear(h, dp.concatenate([weight(f"self_attn.{name}_proj") for name in "qkv"]))
            qkv = qkv.reshape(tokens.size, -1, self.features).transpose(1, 0, 2)
            dp.rope(qkv[:-shared], cos, sin, out=qkv[:-shared])
            dp.index_copy(cache, 1, positions, qkv[heads:])
            h = dp.attention(qkv[:heads], cache[:shared], cache[shared:], causal=True, length=positions.max() + 1)
            x = x + dp.linear(h.transpose(1, 0, 2).reshape(x.shape), weight("self_attn.o_proj"))
            h = dp.rms_norm(x, weight("post_attention_layernorm"), eps=eps)
            h = dp.silu(dp.linear(h, weight("mlp.gate_proj"))) * dp.linear(h, weight("mlp.up_proj"))
            x = x + dp.linear(h, weight("mlp.down_proj"))
        return dp.linear(dp.rms_norm(x[-1], self.weights["model.norm.weight"], eps=eps), embeddings).argmax()

    def generate(self, prompt, most):
        """Gives up to `most` tokens after those of the prompt, one by one."""
        room, device = len(prompt) + most, self.device
        if room > (limit := self.config["max_position_embeddings"]):
            raise ValueError(f"the prompt and the answer would have {room} tokens; the model's limit is {limit}")
        # In steps of 256, so that few plans serve all lengths.
        room += -room % 256
        caches = [dp.empty((2 * self.shared, room, self.features), device=device) for _ in range(self.layers)]
        angles = np.outer(np.arange(room), self.config["rope_theta"] ** -np.linspace(0, 1, self.features // 2, False))
        rotations = dp.to_device(np.array([np.cos(angles), np.sin(angles)], np.float32), device)
        tokens, positions = np.array(prompt), np.arange(len(prompt))
        for position in range(len(prompt), len(prompt) + most):
            token = self.next_token(tokens, positions, caches, rotations).item()
            if token == self.config["eos_token_id"]:
                return
            yield token
            # A single index goes to a kernel as a number, with nothing to upload.
            tokens, positions = np.array(token), np.array(position)


def load(device, folder=None):
    """The network and its tokenizer."""
    import ml_dtypes  # noqa: F401 (The weights are bfloat16, which this teaches NumPy.)
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    folder = folder or snapshot_download(REPOSITORY, allow_patterns=FILES)
    config, weights, words = (Path(folder, name) for name in FILES)
    tokenizer = Tokenizer.from_file(str(words))
    # From tokenizers 1.0 on it has to be compiled. `transformers` still installs an earlier version.
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return Llama(json.loads(config.read_text()), load_file(weights), device), tokenizer


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is a tensor?")
    parser.add_argument("--device", default="cpu", help="a name from `dispatch devices`, or gpu")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--folder", help="with the model's files, in place of downloading them")
    args = parser.parse_args()

    network, tokenizer = load(args.device, args.folder)
    pending, times = [], []
    for token in network.generate(tokenizer.encode(CHAT.format(args.prompt)).ids, args.tokens):
        pending.append(token)
        # A character may be spread over several tokens, and decodes as U+FFFD until it is whole.
        if not (text := tokenizer.decode(pending)).endswith("\ufffd"):
            print(text, end="", flush=True)
            pending.clear()
        times.append(time.perf_counter())
    # The first two tokens include compiling.
    if len(times) > 2:
        print(f"\n{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
