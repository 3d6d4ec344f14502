"""How numba code reaches what numba has no words for: vector instructions, atomics, tables and C functions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from dispatch.core.table import WORD_BYTES, Table

WORD, POINTER = ir.IntType(64), ir.IntType(8).as_pointer()
#: Writes instructions with the builder that is its first argument. It may give an integer.
Emit = Callable[..., Any]


def as_word(builder: ir.IRBuilder, value: ir.Value | None) -> ir.Value:
    return WORD(0) if value is None else builder.zext(value, WORD)


def hook(emit: Emit) -> Any:
    """A function of integers and pointers for numba code, whose body `emit` writes. It gives what that gives, or 0."""

    @intrinsic
    def typed(typing: Any, *args: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, packed: Any) -> ir.Value:
            values = [builder.extract_value(packed[0], n) for n in range(len(args))]
            cast = [context.cast(builder, *each) for each in zip(values, args, wanted, strict=True)]
            return as_word(builder, emit(builder, *cast))

        wanted = [kind if kind == types.voidptr else types.int64 for kind in args]
        return types.int64(types.StarArgTuple.from_types(args)), generate

    return typed


def reader(table: type[Table]) -> Any:
    """A function for numba code from an address to the table there, whose fields can be read and set by name."""
    record = numba.from_dtype(table.dtype())

    @intrinsic
    def typed(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            return builder.inttoptr(args[0], context.get_value_type(record))

        return record(types.int64), generate

    return typed


def declared(builder: ir.IRBuilder, name: str, result: ir.Type, *args: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function."""
    function = builder.module.globals.get(name)
    function = function or ir.Function(builder.module, ir.FunctionType(result, [arg.type for arg in args]), name)
    return builder.call(function, args)


def external(name: str) -> Any:
    """A C function whose arguments and result are words."""
    return hook(lambda builder, *args: declared(builder, name, WORD, *args))


def variable(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A place on the stack that holds `value` for now. LLVM turns it into a register."""
    with builder.goto_entry_block():
        place = builder.alloca(value.type)
    builder.store(value, place)
    return place


@contextmanager
def counting(builder: ir.IRBuilder, count: ir.Value, step: int = 1) -> Iterator[ir.Value]:
    """The block becomes the body of a loop over `range(0, count, step)`."""
    place = variable(builder, WORD(0))
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.load(place)
    builder.cbranch(builder.icmp_signed("<", index, count), body, after)
    builder.position_at_end(body)
    yield index
    builder.store(builder.add(index, WORD(step), flags=["nsw"]), place)
    builder.branch(test)
    builder.position_at_end(after)


def least(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _word_at(builder: ir.IRBuilder, base: ir.Value, index: ir.Value) -> ir.Value:
    return builder.inttoptr(builder.add(base, builder.mul(index, WORD(WORD_BYTES))), WORD.as_pointer())


def _call(builder: ir.IRBuilder, function: ir.Value, *args: ir.Value) -> ir.Value:
    return builder.call(builder.inttoptr(function, ir.FunctionType(WORD, [WORD] * len(args)).as_pointer()), args)


#: Read and set an element of an array of words.
entry = hook(lambda builder, base, index: builder.load(_word_at(builder, base, index)))
poke = hook(lambda builder, base, index, value: builder.store(value, _word_at(builder, base, index)) and None)
#: For numbers that are not negative. They spare the tests of signs that Python's division and `min` bring.
quotient = hook(lambda builder, a, b: builder.udiv(a, b))
lesser = hook(least)
#: Call the C function at an address.
call = hook(_call)
