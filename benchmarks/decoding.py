"""SmolLM2's greedy tokens and speed, beside PyTorch's: python -m benchmarks.decoding [--device gpu]"""

import argparse
import time

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from examples import smollm2

PROMPTS = ["What is a tensor?", "Write a story about a lighthouse. " * 40]


def timed(generate, *args):
    """The tokens, and the seconds of the faster of two runs after the first."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        tokens = list(generate(*args))
        times.append(time.perf_counter() - start)
    return tokens, min(times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="ours; PyTorch is on CUDA if this is gpu")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--folder", help="with the model's files, in place of downloading them")
    args = parser.parse_args()
    folder = args.folder or snapshot_download(smollm2.REPOSITORY, allow_patterns=smollm2.FILES)
    network, tokenizer = smollm2.load(args.device, folder)
    place = "cuda" if args.device == "gpu" else "cpu"
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(place)

    def in_pytorch(prompt, most):
        ids = torch.tensor([prompt], device=place)
        tokens = peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=most, do_sample=False)
        return [token for token in tokens[0, len(prompt) :].tolist() if token != network.config["eos_token_id"]]

    for text in PROMPTS:
        prompt = tokenizer.encode(smollm2.CHAT.format(text)).ids
        (_, first), (ours, whole) = (timed(network.generate, prompt, most) for most in (1, args.tokens))
        (_, their_first), (theirs, their_whole) = (timed(in_pytorch, prompt, most) for most in (1, args.tokens))
        if ours != theirs:
            raise AssertionError(f"the tokens differ: {ours} and {theirs}")
        print(
            f"a prompt of {len(prompt)}: {their_first / first:.2f}x PyTorch. Then the same {len(ours)} tokens: "
            f"{(their_whole - their_first) / (whole - first):.2f}x, at {(len(ours) - 1) / (whole - first):.0f} a second"
        )


if __name__ == "__main__":
    main()
