"""Write the table of ops in ops.md from the registry: python -m docs.op_table"""

import random
import re
from pathlib import Path

from dispatch.core.device import DeviceFacts
from dispatch.core.dtypes import KERNEL_DTYPES
from dispatch.core.notation import SHORT_NAMES
from dispatch.core.op import OPS, drawn_for
from dispatch.eager import text
from dispatch.selection import registry

DTYPES = [SHORT_NAMES.get(name, name) for name in KERNEL_DTYPES]
GPU = DeviceFacts("a GPU", "gpu", 16, 1024, 48 << 10, 1 << 32, True, True, False)
# A case that each algorithm for these takes.
SAMPLES = {
    "conv2d": "conv2d x=f32:1x8x9x9 weight=f32:8x8x3x3 precision=fast",
    "matmul": "matmul a=f32:9x9 b=f32:9x9",
    "batch_norm": "batch_norm x=f32:2x8x9x9",
}


def _cells(op: str) -> tuple[str, ...]:
    impls = [
        impl
        for impl in (*registry.on_host(1), *registry.on_device(GPU, None))
        if op in impl.ops and "parallel" not in impl.name
    ]
    sample, takes = SAMPLES.get(op) or drawn_for(op, random.Random(0), 500), {impl.name: [] for impl in impls}
    valid = []
    for dtype in DTYPES:
        try:
            problem = text.parse(re.sub(r"\bf(32|16|64):", f"{dtype}:", sample)).describe().problem
        except TypeError:
            continue
        valid.append(dtype)
        for impl in impls:
            takes[impl.name] += [dtype] * (impl.unsupported(problem) is None)

    def listed(family: str) -> str:
        own = {name.partition(":")[2]: dtypes for name, dtypes in takes.items() if name.startswith(family) and dtypes}
        return ", ".join(f"`{name}`" + f" ({' '.join(dtypes)})" * (dtypes != valid) for name, dtypes in own.items())

    missing = [dtype for dtype in DTYPES if dtype not in valid]
    return "all" + f" but {' '.join(missing)}" * bool(missing), listed("numba"), listed("opencl")


def table() -> str:
    rows: dict[tuple[str, ...], list[str]] = {}
    for name, op in OPS.items():
        if name == op.name:
            rows.setdefault(("yes" if op.fusable else "no", *_cells(name)), []).append(name)
    lines = [
        f"| `{' '.join(sorted(names))}` | {' | '.join(cells)} |" for cells, names in sorted(rows.items(), reverse=True)
    ]
    return "\n".join(["| ops | post-op | dtypes | `numba:` | `opencl:` |", "|---|---|---|---|---|", *lines])


if __name__ == "__main__":
    page = Path(__file__).with_name("ops.md")
    page.write_text(re.sub(r"\| ops \| post-op \|.*?\n\n", table() + "\n\n", page.read_text(), flags=re.DOTALL))
