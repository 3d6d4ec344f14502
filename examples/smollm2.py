"""Generate text with SmolLM2-135M-Instruct: python examples/smollm2.py "What is a tensor?" [--device gpu]

It downloads the published weights (Apache 2.0) from Hugging Face, and needs the extra `examples`. Decoding is greedy.
The position is a run-time value, so every token after the first is made by the same few problems. On a device, only the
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
        self.heads, self.shared = config["num_attention_heads"], config["num_key_value_heads"]
        self.features = config["hidden_size"] // self.heads

        def placed(*names):
            """Products that share their input are done as one."""
            joined = np.concatenate([weights[f"{name}.weight"] for name in names], dtype=np.float32)
            return dp.constant(joined) if device == "cpu" else dp.to_device(joined, device)

        self.embeddings, self.last_norm = placed("model.embed_tokens"), placed("model.norm")
        self.layers = [
            {
                "norm": placed(f"{layer}.input_layernorm"),
                "qkv": placed(*(f"{layer}.self_attn.{name}_proj" for name in "qkv")),
                "out": placed(f"{layer}.self_attn.o_proj"),
                "second norm": placed(f"{layer}.post_attention_layernorm"),
                "gate and up": placed(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"),
                "down": placed(f"{layer}.mlp.down_proj"),
            }
            for layer in (f"model.layers.{n}" for n in range(config["num_hidden_layers"]))
        ]

    def logits(self, tokens, start, caches, rotations):
        """Those of the token after `tokens`, whose first has the position `start`."""
        count, eps, heads, shared = len(tokens), self.config["rms_norm_eps"], self.heads, self.shared
        # One index goes to a kernel as a number, with nothing to upload.
        ids, positions = (tokens[0], start) if count == 1 else (np.array(tokens), np.arange(start, start + count))
        cos, sin = (dp.take(table, positions) for table in rotations)
        x = dp.take(self.embeddings, ids).reshape(count, -1)
        for layer, (keys, values) in zip(self.layers, caches, strict=True):
            qkv = dp.linear(dp.rms_norm(x, layer["norm"], eps=eps), layer["qkv"])
            # Heads first, as a view.
            qkv = qkv.reshape(count, -1, self.features).transpose(1, 0, 2)
            qk = dp.rope(qkv[: heads + shared], cos, sin)
            dp.index_copy(keys, 1, positions, qk[heads:])
            dp.index_copy(values, 1, positions, qkv[heads + shared :])
            mixed = dp.attention(qk[:heads], keys, values, causal=True, length=start + count)
            x = dp.linear(dp.reshape(mixed.transpose(1, 0, 2), (count, -1)), layer["out"], post=("add", x))
            gate, up = dp.split(dp.linear(dp.rms_norm(x, layer["second norm"], eps=eps), layer["gate and up"]), 2, 1)
            x = dp.linear(dp.silu(gate, post=("multiply", up)), layer["down"], post=("add", x))
        return dp.linear(dp.rms_norm(x[-1:], self.last_norm, eps=eps), self.embeddings)

    def generate(self, prompt, most):
        """Gives up to `most` tokens after those of the prompt, one by one."""
        room, device = len(prompt) + most, self.device
        if room > (limit := self.config["max_position_embeddings"]):
            raise ValueError(f"the prompt and the answer would have {room} tokens; the model's limit is {limit}")
        caches = [[dp.empty((self.shared, room, self.features), device=device) for _ in "kv"] for _ in self.layers]
        angles = np.outer(
            np.arange(room), self.config["rope_theta"] ** -(np.arange(0, self.features, 2) / self.features)
        )
        rotations = [dp.to_device(function(angles).astype(np.float32), device) for function in (np.cos, np.sin)]
        tokens, start = prompt, 0
        for _ in range(most):
            token = dp.argmax(self.logits(tokens, start, caches, rotations)).item()
            if token == self.config["eos_token_id"]:
                return
            yield token
            tokens, start = [token], start + len(tokens)


def load(device, folder=None):
    """The network and its tokenizer."""
    import ml_dtypes  # noqa: F401 (The weights are bfloat16, which this teaches NumPy.)
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    folder = folder or snapshot_download(REPOSITORY, allow_patterns=FILES)
    config, weights, words = (Path(folder, name) for name in FILES)
    return Llama(json.loads(config.read_text()), load_file(weights), device), Tokenizer.from_file(str(words))


def main():
    from tokenizers.decoders import DecodeStream

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is a tensor?")
    parser.add_argument("--device", default="cpu", help="a name from `dispatch devices`, or gpu")
    parser.add_argument("--tokens", type=int, default=100, help="the most to generate")
    parser.add_argument("--folder", help="with the model's files, in place of downloading them")
    args = parser.parse_args()

    network, tokenizer = load(args.device, args.folder)
    stream, times = DecodeStream(skip_special_tokens=True), []
    for token in network.generate(tokenizer.encode(CHAT.format(args.prompt)).ids, args.tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
        times.append(time.perf_counter())
    # The first two tokens include compiling.
    if len(times) > 2:
        print(f"\n{(len(times) - 2) / (times[-1] - times[1]):.0f} tokens a second", file=sys.stderr)


if __name__ == "__main__":
    main()
