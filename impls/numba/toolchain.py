"""What machine code depends on besides its kernel. It is part of every key in the disk cache."""

import hashlib
import os
import sys
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from dispatch.core import device, host
from dispatch.impls.numba import internals

#: The symbol of the one function in each object file.
ENTRY = "dispatch_entry"


def sources() -> str:
    """Changes with numba's version, and with any file of ours that turns a program into code."""
    if getattr(sys, "frozen", False):
        # Those files are inside the application.
        status = Path(sys.executable).stat()
        return repr((sys.executable, status.st_size, status.st_mtime_ns))
    impls = Path(__file__).parent.parent
    ours = [path for folder in (impls / "numba", impls / "ir", impls / "lowering") for path in folder.rglob("*.py")]
    paths = [internals.version_file(), *sorted(ours), Path(device.__file__)]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def toolchain() -> str:
    import llvmlite
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    settings = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")]
    cpu, features = host.processor()
    target = (llvm.get_process_triple(), cpu, sorted(features))
    # The runner reads Python objects, whose header is larger in a free-threaded build.
    abi = (EXTENSION_SUFFIXES[0], getattr(sys, "abiflags", ""), object.__basicsize__)
    return repr((llvmlite.__version__, settings, target, abi, sources()))
