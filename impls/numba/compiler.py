"""Compiling a Python function of integers with numba, and the means to call LLVM's builder from inside one."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import compiler, registry
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from dispatch.core.quiet import ignoring
from dispatch.impls.numba.native import ENTRY

WORD = ir.IntType(64)


def inline(function: Callable[..., Any]) -> Any:
    """A helper whose body becomes part of its caller, so that all hooks of a kernel share one stack frame."""
    # numba.njit would give back a plain function under NUMBA_DISABLE_JIT, which is meant for the user's own code.
    return registry.CPUDispatcher(function, targetoptions={"nopython": True, "inline": "always"})


def hook(emit: Any) -> Any:
    """A function for numba code whose body `emit(builder, *integers)` writes. It gives what `emit` gives, or 0."""
    parameters = inspect.signature(emit).parameters.values()
    count = sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters) - 1

    def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        value = emit(builder, *args)
        return WORD(0) if value is None else builder.zext(value, WORD)

    typed = (types.int64(*[types.int64] * count), generate)
    # numba reads the number of arguments from the typing function's own signature.
    typers = (
        lambda context: typed,
        lambda context, a: typed,
        lambda context, a, b: typed,
        lambda context, a, b, c: typed,
        lambda context, a, b, c, d: typed,
        lambda context, a, b, c, d, e: typed,
        lambda context, a, b, c, d, e, f: typed,
    )
    return intrinsic(typers[count])


def declared(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function."""
    function = builder.module.globals.get(name)
    function = function or ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


@cache
def features() -> frozenset[str]:
    """What the processor that numba compiles for can do, and its architecture."""
    triple, _, flags = registry.cpu_target.target_context.codegen().magic_tuple()
    architecture = triple.split("-")[0].replace("arm64", "aarch64")
    return frozenset({architecture, *(flag[1:] for flag in flags.split(",") if flag.startswith("+"))})


def _entry(context: Any, result: Any) -> ir.Module:
    """The compiled function under the C calling convention."""
    module, description = context.create_module("entry"), result.fndesc
    kind = context.call_conv.get_function_type(description.restype, description.argtypes)
    callee = ir.Function(module, kind, description.llvm_func_name)
    entry = ir.Function(module, ir.FunctionType(WORD, [WORD] * len(description.argtypes)), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    _, value = context.call_conv.call_function(
        builder, callee, description.restype, description.argtypes, entry.args, attrs=("noinline",)
    )
    builder.ret(value)
    return module


def library_of(function: Callable[..., Any]) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.nrt, flags.error_model = False, "numpy"
    context = registry.cpu_target.target_context
    args = (types.int64,) * len(inspect.signature(function).parameters)
    with global_compiler_lock, ignoring(numba.NumbaPedanticWarning):
        library = context.codegen().create_library(function.__name__)
        library.enable_object_caching()
        typing = registry.cpu_target.typing_context
        result = compiler.compile_extra(typing, context, function, args, types.int64, flags, {}, library=library)
        library.add_ir_module(_entry(context, result))
        library.finalize()
    return library


def object_code(function: Callable[..., Any]) -> bytes:
    code: bytes = library_of(function).serialize_using_object_code()[2][0]
    return code
