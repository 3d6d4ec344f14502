"""Machine code: compiled by numba once, kept on disk, and loaded by llvmlite alone, so that a warm start is quick."""

import threading
from collections.abc import Callable
from typing import Any

from dispatch.core import disk
from dispatch.core.implementation import loaded_kernels
from dispatch.core.locks import compiling
from dispatch.impls.numba import internals
from dispatch.impls.numba.toolchain import ENTRY, toolchain

_addresses: dict[str, int] = {}


def address(key: str, define: Callable[[], Any]) -> int:
    """The address of a kernel. `define` gives its LLVM module, and is called only to compile it."""

    def load() -> None:
        with compiling:
            if key not in _addresses:
                _addresses[key] = _load(disk.cached(toolchain() + key, lambda: internals.object_code(define())))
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
    lock = internals.compiler_lock()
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
