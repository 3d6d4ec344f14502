"""Putting a kernel together from loop nests that numba has compiled, and bodies that are written for one program.

Most of numba's time goes into typing and inlining Python code. So each nest is compiled once, with its bodies as open
calls, and kept on disk as LLVM's text. For a kernel we link the bodies in, and LLVM inlines it all into one function.
"""

import inspect
import re
from collections.abc import Callable, Hashable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types

from dispatch.core import disk
from dispatch.impls.numba import internals
from dispatch.impls.numba.codegen.hooks import POINTER, WORD, Emit, as_word, declared, external
from dispatch.impls.numba.toolchain import ENTRY, toolchain

_OPEN_CALL = re.compile(r"^declare i64 @body\.(\w+)\((.*)\)", re.MULTILINE)


def body(name: str) -> Any:
    """An open call in a nest. It takes the nest's frame, and then integers."""
    return external(f"body.{name}")


def _parsed(text: str, public: str) -> Any:
    """With all but one of its functions hidden, so that several copies of the module can be linked together."""
    module = llvm.parse_assembly(text)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != public and not value.name.startswith("llvm."):
            value.linkage = "internal"
    return module


def alone(function: Callable[..., int]) -> Any:
    """The module of a kernel that is a function of integers with no open calls."""
    count = len(inspect.signature(function).parameters)
    # Inlined into its wrapper, it would lose the attributes that its hooks gave it.
    return _parsed(internals.lowered(function, (types.int64,) * count, ENTRY, ("noinline",)), ENTRY)


@cache
def _text_of(nest: Callable[..., int]) -> str:
    args = (types.voidptr, *[types.int64] * (len(inspect.signature(nest).parameters) - 1))
    key = f"{toolchain()}nest {nest.__name__}"
    return disk.cached(key, lambda: internals.lowered(nest, args, "nest.entry").encode()).decode()


class Linker:
    """One kernel in the making. Its bodies share variables, whose addresses are in the frame that nests hand on."""

    def __init__(self) -> None:
        self._bodies = ir.Module()
        self._nests: list[Any] = []
        self._variables: dict[Hashable, tuple[int, ir.Type]] = {}
        self._addresses: dict[tuple[str, Hashable], ir.Value] = {}

    def variable(self, builder: ir.IRBuilder, name: Hashable, kind: ir.Type) -> ir.Value:
        """The address of a shared variable. Once all is inlined, LLVM turns it into a register."""
        key = builder.function.name, name
        if key not in self._addresses:
            number, kind = self._variables.setdefault(name, (len(self._variables), kind))
            with builder.goto_entry_block():
                frame = builder.bitcast(builder.function.args[0], kind.as_pointer().as_pointer())
                self._addresses[key] = builder.load(builder.gep(frame, [WORD(number)]))
        return self._addresses[key]

    def _define(self, name: str, parameters: list[ir.Type]) -> ir.IRBuilder:
        """The first block is left for the variables."""
        function = ir.Function(self._bodies, ir.FunctionType(WORD, parameters), name)
        first, second = function.append_basic_block(), function.append_basic_block()
        ir.IRBuilder(first).branch(second)
        return ir.IRBuilder(second)

    def nest(self, function: Callable[..., int], **bodies: Emit) -> Emit:
        """A copy of a nest with these bodies, which may itself be the body of another."""
        text, own = _text_of(function), f"nest{len(self._nests)}"
        self._nests.append(_parsed(re.sub(r"@(body|nest)\.", f"@{own}.", text), f"{own}.entry"))
        for name, parameters in _OPEN_CALL.findall(text):
            builder = self._define(f"{own}.{name}", [POINTER, *[WORD] * parameters.count(",")])
            builder.ret(as_word(builder, bodies[name](builder, *builder.function.args[1:])))
        return lambda builder, *args: declared(builder, f"{own}.entry", WORD, builder.function.args[0], *args)

    def module(self, function: Callable[..., int], **bodies: Emit) -> Any:
        """The module of the kernel whose outermost nest is `function`."""
        self.nest(function, **bodies)
        builder = self._define(ENTRY, [WORD] * (len(inspect.signature(function).parameters) - 1))
        # LLVM would otherwise unroll the loops again, which slows short rows and doubles the time to compile.
        builder.function.attributes.add("optsize")
        with builder.goto_entry_block():
            frame = builder.gep(builder.alloca(ir.ArrayType(POINTER, len(self._variables))), [WORD(0), WORD(0)])
            for number, kind in self._variables.values():
                builder.store(builder.bitcast(builder.alloca(kind), POINTER), builder.gep(frame, [WORD(number)]))
        outermost = f"nest{len(self._nests) - 1}.entry"
        builder.ret(declared(builder, outermost, WORD, builder.bitcast(frame, POINTER), *builder.function.args))

        self._bodies.triple, self._bodies.data_layout = self._nests[0].triple, self._nests[0].data_layout
        module = llvm.parse_assembly(str(self._bodies))
        for nest in self._nests:
            module.link_in(nest)
        for other in module.functions:
            if not other.is_declaration and other.name != ENTRY:
                other.linkage = "internal"
                other.add_function_attribute("alwaysinline")
        return module
