"""All that we use of numba beyond its public interface. pyproject.toml keeps numba below the first untested version.

numba's own entry points cannot give object code with no Python in it, or leave a call open for a later link.
Each function imports what it needs, as a warm start does not load numba at all.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dispatch.core.quiet import ignoring


def version_file() -> Path:
    """It changes with numba's version. Reading it takes far less time than importing numba or its metadata."""
    spec = find_spec("numba")
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).with_name("_version.py")


def compiler_lock() -> Any:
    """The lock of numba's compiler, if that is loaded. The program's own functions are compiled under it too."""
    return getattr(getattr(sys.modules.get("numba.core.compiler_lock"), "global_compiler_lock", None), "_lock", None)


def llvm_lock() -> Any:
    """The lock that llvmlite holds around each call into LLVM, if it is loaded. Any thread's finalisers take it."""
    library = getattr(sys.modules.get("llvmlite.binding.ffi"), "lib", None)
    return None if library is None else library._lock._lock


def _target() -> Any:
    from numba.core.registry import cpu_target

    return cpu_target


def inline(function: Callable[..., Any]) -> Any:
    """A helper whose body becomes part of its caller."""
    from numba.core.registry import CPUDispatcher

    # numba.njit would give back a plain function under NUMBA_DISABLE_JIT, which is meant for the user's own code.
    return CPUDispatcher(function, targetoptions={"nopython": True, "inline": "always"})


@cache
def features() -> frozenset[str]:
    """What the processor that numba compiles for can do, and its architecture."""
    triple, _, flags = _target().target_context.codegen().magic_tuple()
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    return frozenset({architecture, *(flag[1:] for flag in flags.split(",") if flag.startswith("+"))})


@contextmanager
def _library() -> Iterator[Any]:
    import numba
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock, ignoring(numba.NumbaPedanticWarning):
        yield _target().target_context.codegen().create_library("dispatch")


def lowered(function: Callable[..., Any], args: tuple[Any, ...], name: str, attributes: tuple[str, ...] = ()) -> str:
    """Compile a function that gives an int64 as far as LLVM's text, where it has `name` and C's calling convention."""
    from llvmlite import ir
    from numba import types
    from numba.core import compiler

    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    with _library() as library:
        context, typing = _target().target_context, _target().typing_context
        compiled = compiler.compile_extra(
            typing, context, function, args, types.int64, flags, {}, library=library
        ).fndesc
        module = context.create_module(name)
        callee = ir.Function(module, context.call_conv.get_function_type(types.int64, args), compiled.llvm_func_name)
        wrapper = ir.Function(module, ir.FunctionType(ir.IntType(64), [*map(context.get_value_type, args)]), name)
        builder = ir.IRBuilder(wrapper.append_basic_block())
        builder.ret(
            context.call_conv.call_function(builder, callee, types.int64, args, wrapper.args, attrs=attributes)[1]
        )
        library.add_ir_module(module)
        for other in library._linking_libraries:  # numba's own functions, such as `min`.
            library._final_module.link_in(other._get_module_for_linking(), preserve=True)
        return str(library._final_module)


def optimised(module: Any) -> Any:
    """numba's library of an LLVM module: optimised, and compiled for the processor that numba is set to."""
    with _library() as library:
        library.enable_object_caching()
        # Not `add_llvm_module`, which would optimise each function once more before the whole is.
        library._final_module.link_in(module)
        library.finalize()
    return library


def object_code(module: Any) -> bytes:
    code: bytes = optimised(module).serialize_using_object_code()[2][0]
    return code
