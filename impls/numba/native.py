"""Machine code: compiled by numba once, kept on disk, and loaded by llvmlite alone, so that a warm start is quick."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dispatch.core import disk
from dispatch.core.implementation import loaded_kernels
from dispatch.core.locks import compiling, numba_lock

#: The symbol of the one function in each object file.
ENTRY = "dispatch_entry"

_addresses: dict[str, int] = {}


def sources() -> str:
    """Changes with numba's version, and with any file of ours that turns a program into code."""
    if getattr(sys, "frozen", False):
        # Those files are inside the application.
        status = Path(sys.executable).stat()
        return repr((sys.executable, status.st_size, status.st_mtime_ns))
    spec, here = find_spec("numba"), Path(__file__).parent
    assert spec is not None and spec.origin is not None
    paths = [Path(spec.origin).with_name("_version.py"), *sorted([*here.glob("*.py"), *here.parent.glob("*.py")])]
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@cache
def toolchain() -> str:
    """All that changes the code besides the kernel itself."""
    import llvmlite
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    settings = [os.environ.get(f"NUMBA_{name}") for name in ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")]
    host = (llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    # The launcher reads Python objects, whose header is larger in a free-threaded build.
    abi = (EXTENSION_SUFFIXES[0], getattr(sys, "abiflags", ""), object.__basicsize__)
    return repr((llvmlite.__version__, settings, host, abi, sources()))


def address(key: str, define: Callable[[], Any]) -> int:
    """The address of a C function of 64-bit integers. `define` gives it in Python, and is called only to compile it."""

    def compile_() -> bytes:
        from dispatch.impls.numba import compiler

        return compiler.object_code(define())

    def load() -> None:
        with compiling:
            if key not in _addresses:
                _addresses[key] = _load(disk.cached(toolchain() + key, compile_))
                loaded_kernels.add(key)

    if key not in _addresses:
        _apart_from_signals(load)
    return _addresses[key]


def _apart_from_signals(work: Callable[[], None]) -> None:
    """Do `work` outside the main thread, where signal handlers run.

    numba and llvmlite have finalisers and callbacks in Python, which would swallow Ctrl-C and lose the code.
    """
    done, errors = threading.Event(), []

    def run() -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)
        finally:
            done.set()

    # A caller that is itself inside numba's compiler holds the lock that another thread would wait for.
    lock = numba_lock()
    if threading.get_ident() != threading.main_thread().ident or (lock and lock._is_owned()):
        return work()
    try:
        threading.Thread(target=run, name="dispatch-compiler").start()
    except RuntimeError:  # The interpreter is shutting down, or the system allows no more threads.
        return work()
    done.wait()
    if errors:
        raise errors.pop()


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
