"""Machine code: compiled by numba once, kept on disk, and loaded by llvmlite alone, so that a warm start is quick."""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dispatch.core.implementation import loaded_kernels
from dispatch.core.locks import ForkSafeLock
from dispatch.impls.numba import disk

#: The symbol of the one function in each object file.
ENTRY = "dispatch_entry"

_addresses: dict[str, int] = {}
_lock = ForkSafeLock()


@cache
def toolchain() -> str:
    """All that changes the code besides the kernel itself."""
    import llvmlite
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    spec = find_spec("numba")
    assert spec is not None and spec.origin is not None
    numba_version = Path(spec.origin).with_name("_version.py").read_text()
    settings = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")]
    host = (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    return repr((llvmlite.__version__, numba_version, settings, host, disk.source_digest()))


def address(key: str, define: Callable[[], Any]) -> int:
    """The address of a C function of 64-bit integers. `define` gives it in Python, and is called only to compile it."""

    def compile_() -> bytes:
        from dispatch.impls.numba import compiler

        return compiler.object_code(define())

    if key not in _addresses:
        with _lock:
            if key not in _addresses:
                _addresses[key] = _load(disk.cached(toolchain() + key, compile_))
                loaded_kernels.add(key)
    return _addresses[key]


def _load(code: bytes) -> int:
    import llvmlite.binding as llvm

    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    found: int = engine.get_function_address(ENTRY)
    # The code is never unloaded: worker threads are still inside it while the interpreter shuts down.
    engine.detach()
    return found
