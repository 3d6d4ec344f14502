"""Matrix products and convolutions on the register tile. A convolution is an implicit product: no patch is copied."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dispatch.core import arrays, dtypes
from dispatch.core.desc import Shape, contiguous
from dispatch.core.implementation import Kernel
from dispatch.core.problem import Problem
from dispatch.impls.lowering import products
from dispatch.impls.lowering.elementwise import zero_program
from dispatch.impls.lowering.movement import plain_copy_program
from dispatch.impls.lowering.plan import Plan
from dispatch.impls.lowering.views import View
from dispatch.impls.numba import arrange, blocking, native, threads
from dispatch.impls.numba.blocking import Axes, Registers, Tiling
from dispatch.impls.numba.streaming import Load, Threaded, job_of, load_of

NHWC = (0, 2, 3, 1)


class Recipe(NamedTuple):
    """Two native calls: one packs operand 1, only once for a constant; the other takes that as a further tensor."""

    packing: Plan
    packed_size: int
    #: The launches before the product, and how the product itself is divided.
    plan: Plan
    product: Any


def _copy_padded(plan: Plan, image: View, shape: Shape, target: View, padded: Shape, before: Shape) -> None:
    """Copy images, over (batch, channels, height, width), into larger ones whose borders are zero."""
    dtype = dtypes.carrier(plan.step.compute)
    top, left = before
    height, width = shape[2:]
    borders = [
        (0, top, 0, padded[3]),
        (top + height, padded[2], 0, padded[3]),
        (top, top + height, 0, left),
        (top, top + height, left + width, padded[3]),
    ]
    for first_row, end_row, first_column, end_column in borders:
        if end_row > first_row and end_column > first_column:
            view = target.starting_at(2, first_row).starting_at(3, first_column)
            plan.launch(
                zero_program(dtype.itemsize),
                (*shape[:2], end_row - first_row, end_column - first_column),
                {"lanes": view},
            )
    views: Any = {"source": image, "target": target.starting_at(2, top).starting_at(3, left)}
    plan.launch(plain_copy_program(plan.problem.operands[0].dtype, dtype), (*shape[:2], height, width), views)


def _with_readable_rows(plan: Plan) -> products.Contraction:
    """The tile reads A in its working type, contiguous along the inner axis, with no padding to guard against."""
    x, dtype = plan.problem.operands[0], dtypes.carrier(plan.step.compute)
    if plan.step.op == "matmul":
        if x.dtype == dtype and (x.strides[-1] == 1 or x.shape[-1] == 1):
            return products.of_matmul(plan)
        copy = plan.scratch(x.shape, dtype)
        plan.launch(plain_copy_program(x.dtype, dtype), x.shape, {"source": plan.operand(0), "target": copy})
        return products.of_matmul(plan, copy)
    return products.of_conv(plan, readable_image(plan, plan.step.attr("padding")))


def readable_image(plan: Plan, padding: Shape) -> View:
    """Operand 0 over (batch, channels, height, width): in the working type, with channels last, and padded."""
    x, dtype = plan.problem.operands[0], dtypes.carrier(plan.step.compute)
    shape, image = products.in_nchw(plan, x.shape), plan.operand(0).placed(products.image_axes(plan), 4)
    if x.dtype == dtype and not any(padding) and (image.strides[1] == 1 or shape[1] == 1):
        return image
    padded = (*shape[:2], shape[2] + 2 * padding[0], shape[3] + 2 * padding[1])
    copy = plan.scratch(padded, dtype, NHWC)
    _copy_padded(plan, image, shape, copy, padded, padding)
    return copy


def zero_last_panel(packing: Plan, shape: Shape, target: View, dtype: np.dtype) -> None:
    """Whatever lies beside the last column is multiplied too, and subnormal garbage would be slow."""
    if spare := -shape[target.axis] % target.block:
        strides = tuple(1 if axis == target.axis else stride for axis, stride in enumerate(target.strides))
        lanes = View(target.buffer, target.starting_at(target.axis, shape[target.axis]).offset, strides)
        sizes = tuple(spare if axis == target.axis else size for axis, size in enumerate(shape))
        packing.launch(zero_program(dtype.itemsize), sizes, {"lanes": lanes})


def _packing(problem: Problem, axes: Axes, width: int) -> tuple[Plan, int]:
    packing, dtype = Plan(problem, arrange.Cpu()), dtypes.carrier(problem.steps[0].compute)
    shape, source, target, size = blocking.panels_of(axes, width)
    packing.launch(plain_copy_program(problem.operands[1].dtype, dtype), shape, {"source": source, "target": target})
    zero_last_panel(packing, shape, target, dtype)
    return packing, size


def direct_recipe(problem: Problem, thread_count: int) -> Recipe:
    if "tile axes" not in problem.memo:
        plan = Plan(problem, arrange.Cpu())
        shape, reduced, views = _with_readable_rows(plan)
        axes = blocking.sorted_axes(shape, reduced, views, products.epilogue(plan.signature))
        width = blocking.registers_for(axes.columns.size, dtypes.carrier(plan.step.compute)).width
        problem.memo["tile axes"] = plan, views, axes, _packing(problem, axes, width)
    plan, views, axes, packing = problem.memo["tile axes"]
    dtype, block_buffer = dtypes.carrier(plan.step.compute), len(problem.operands) + 3
    tiled = blocking.tiling(axes, views, products.epilogue(plan.signature), dtype, thread_count, block_buffer)
    return Recipe(packing[0], packing[1], plan, tiled)


def sums_amounts(tiles: float, inner: int, registers: Registers) -> dict[str, float]:
    """The work of so many register tiles."""
    return {
        "vector products": tiles * inner * registers.rows * registers.vectors,
        "tile loads": tiles * inner * (registers.rows + registers.vectors),
        "tiles": tiles * math.ceil(inner / products.TERMS_IN_TURN),
    }


def _tile_load(tiled: Tiling) -> Load:
    (batches, rows, columns, inner), registers, size = tiled.sizes, tiled.registers, tiled.dtype.itemsize
    amounts = sums_amounts(batches * -(-rows // registers.rows) * -(-columns // registers.width), inner, registers)
    edges = batches * inner * size * (rows * -(-columns // tiled.wide) + columns * -(-rows // tiled.tall))
    footprint = batches * size * (inner * columns + rows * columns + rows * tiled.axes.inner[-1].size)
    return Load(tiled.tasks, footprint, load_of(tiled.epilogue).amounts | amounts | {"bytes of block edges": edges})


def _tile() -> Any:
    from dispatch.impls.numba import tile

    return tile


def block_kernels(dtype: np.dtype, registers: Registers, inner: int) -> tuple[int, int]:
    """The two that tile.fill_block calls: the sums, and for a long inner axis the carry."""
    sums = native.address(f"sums {dtype} {tuple(registers)}", lambda: _tile().sums_kernel(dtype, registers))
    if inner <= blocking.TERMS_IN_BLOCK:
        return sums, 0
    return sums, native.address(
        f"carry {dtype} {registers.lanes}", lambda: _tile().carry_kernel(dtype, registers.lanes)
    )


def _tile_job(tiled: Tiling, arguments: int) -> threads.Job:
    epilogue = job_of(tiled.epilogue, arguments)
    kernels = (*block_kernels(tiled.dtype, tiled.registers, tiled.sizes[3]), epilogue.kernel)
    table, workspace = blocking.table(tiled, kernels, epilogue.table, arguments - 1, arguments)
    return threads.Job(native.address("tile tasks", lambda: _tile().run_tasks), tiled.tasks, table, workspace)


def bind_recipe(
    recipe: Recipe, product: threads.Job, arguments: int, thread_count: int, name: str
) -> tuple[Callable[[np.ndarray], np.ndarray], Kernel]:
    """The function that gives operand 1 packed, and the kernel, which takes that after the problem's own tensors."""
    problem, dtype = recipe.plan.problem, dtypes.carrier(recipe.plan.step.compute)
    jobs = [job_of(arrange.arrange(launch), arguments) for launch in recipe.plan.launches]
    packing_jobs = [job_of(arrange.arrange(launch), 2) for launch in recipe.packing.launches]
    fill = threads.bind(packing_jobs, 2, recipe.packing.scratch_bytes, thread_count, True)
    allocate = arrays.allocator(contiguous((recipe.packed_size,), dtype))
    form = (name, dtype, *((launch.nest.offsets, *launch.nest.kept) for launch in recipe.packing.launches))

    def pack(b: np.ndarray) -> np.ndarray:
        packed = allocate()
        fill(b, packed)
        return packed

    run = threads.bind([*jobs, product], arguments, recipe.plan.scratch_bytes, thread_count, True)
    return (arrays.form_keeper(form, pack) if problem.operands[1].constant else pack), run


class Tiled(Threaded):
    ops = frozenset({"matmul", "conv2d"})
    algorithm = "tiled-"
    revision = 2

    def declines(self, problem: Problem) -> str | None:
        return products.unsupported_by_tiles(problem)

    def recipe(self, problem: Problem) -> Recipe:
        return direct_recipe(problem, self.threads)

    def product_load(self, product: Any) -> Load:
        return _tile_load(product)

    def loads(self, problem: Problem) -> Sequence[Load]:
        if self.name not in problem.memo:
            recipe = self.recipe(problem)
            launches = [*(() if problem.operands[1].constant else recipe.packing.launches), *recipe.plan.launches]
            before = [load_of(arrange.arrange(launch)) for launch in launches]
            problem.memo[self.name] = [*before, self.product_load(recipe.product)]
        return problem.memo[self.name]

    def build(self, problem: Problem) -> Kernel:
        recipe, arguments = direct_recipe(problem, self.threads), len(problem.operands) + 2
        pack, run = bind_recipe(recipe, _tile_job(recipe.product, arguments), arguments, self.threads, "panels")
        return lambda *tensors: run(*tensors, pack(tensors[1]))
