"""An op's fixed problems, with their tensors on any device."""

import re

from dispatch.core.desc import HOST
from dispatch.core.op import OPS


def of(op: str, device: str = HOST) -> list[str]:
    """An op's samples, with all tensors but the constants on `device`."""
    return [placed(sample, device) for sample in OPS[op].cases.samples]


def placed(problem: str, device: str) -> str:
    if device == HOST:
        return problem
    return re.sub(r"\S+:\S+", lambda word: word[0] if ":const" in word[0] else f"{word[0]}@{device}", problem)
