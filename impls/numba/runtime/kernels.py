"""The address of each kernel. Only one that has to be compiled imports the code generators, and with them numba."""

from functools import lru_cache
from typing import Any

from dispatch.impls.ir.program import Program
from dispatch.impls.lowering.products import Types
from dispatch.impls.numba.planning.arrange import Variant
from dispatch.impls.numba.planning.attention import Kernel
from dispatch.impls.numba.planning.blocking import TERMS_IN_BLOCK, Registers
from dispatch.impls.numba.runtime import loading


@lru_cache(maxsize=4096)
def of_program(program: Program, variant: Variant) -> int:
    def define() -> Any:
        from dispatch.impls.numba.codegen import skeletons

        return skeletons.kernel(program, variant)

    return loading.address(f"{program.digest}{variant}", define)


@lru_cache(maxsize=1024)
def of_attention(kernel: Kernel) -> int:
    def define() -> Any:
        from dispatch.impls.numba.codegen.few_queries import FewQueries
        from dispatch.impls.numba.codegen.many_queries import ManyQueries

        return (ManyQueries if kernel.lanes_are_queries else FewQueries)(kernel).module()

    return loading.address(f"attention {kernel}", define)


@lru_cache(maxsize=1024)
def named(module: str, name: str, *args: Any) -> int:
    """A function in a module of codegen/. With `args`, the function that it makes for those."""

    def define() -> Any:
        from dispatch.impls.numba.codegen import backlog, joint, linker, runner, tile, winograd_tasks, workers

        modules = {
            own.__name__.rpartition(".")[2]: own for own in (backlog, joint, runner, tile, winograd_tasks, workers)
        }
        found = getattr(modules[module], name)
        return linker.alone(found(*args) if args else found)

    return loading.address(f"{module}.{name}{args}", define)


def of_block(types: Types, registers: Registers, inner: int) -> tuple[int, int]:
    """The two that `tile.fill_block` calls: the sums, and for a long inner axis the carry."""
    sums = named("tile", "sums_kernel", types.accumulator, registers)
    return sums, named("tile", "carry_kernel", types.accumulator, registers.lanes) if inner > TERMS_IN_BLOCK else 0
