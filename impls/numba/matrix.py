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
from dispatch.impls.lowering.plan import Launch, Plan
from dispatch.impls.lowering.views import View
from dispatch.impls.numba import arrange, blocking, native, threads
from dispatch.impls.numba.blocking import Axes, Tiling
from dispatch.impls.numba.streaming import Load, Threaded, job_of, load_of

NHWC = (0, 2, 3, 1)


class Recipe(NamedTuple):
    """Two native calls: one packs operand 1, only once for a constant; the other takes that as a last tensor."""

    packing: Plan
    packed_size: int
    steps: Sequence[Launch | Tiling]
    scratch_bytes: int


def copy_padded(plan: Plan, image: View, shape: Shape, target: View, padded: Shape, before: Shape) -> None:
    """Copy images, over (batch, channels, height, width), into larger ones whose borders are zero."""
    dtype = dtypes.carrier(plan.step.compute)
    top, left = before
    height, width = min(shape[2], padded[2] - top), min(shape[3], padded[3] - left)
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
    shape, padding = products.in_nchw(plan, x.shape), plan.step.attr("padding")
    image = plan.operand(0).placed(products.image_axes(plan), 4)
    if x.dtype == dtype and not any(padding) and image.strides[1] in (0, 1):
        return products.of_conv(plan)
    padded = (*shape[:2], shape[2] + 2 * padding[0], shape[3] + 2 * padding[1])
    copy = plan.scratch(padded, dtype, NHWC)
    copy_padded(plan, image, shape, copy, padded, padding)
    return products.of_conv(plan, copy)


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
    return Recipe(packing[0], packing[1], [*plan.launches, tiled], plan.scratch_bytes)


def _tile_load(tiled: Tiling) -> Load:
    (batches, rows, columns, inner), registers, size = tiled.sizes, tiled.registers, tiled.dtype.itemsize
    tiles = batches * -(-rows // registers.rows) * -(-columns // registers.width)
    epilogue = load_of(tiled.epilogue)
    edges = batches * inner * size * (rows * -(-columns // tiled.wide) + columns * -(-rows // tiled.tall))
    amounts = {
        "vector products": tiles * inner * registers.rows * registers.vectors,
        "tile loads": tiles * inner * (registers.rows + registers.vectors),
        "tiles": tiles * math.ceil(inner / blocking.stretch_of(tiled)),
        "bytes of block edges": edges,
    }
    footprint = batches * size * (inner * columns + rows * columns + rows * tiled.axes.inner[-1].size)
    return Load(tiled.tasks, footprint, epilogue.amounts | amounts)


def recipe_loads(recipe: Recipe, problem: Problem) -> list[Load]:
    steps = [*(() if problem.operands[1].constant else recipe.packing.launches), *recipe.steps]
    return [_tile_load(step) if isinstance(step, Tiling) else load_of(arrange.arrange(step)) for step in steps]


def _tile_job(tiled: Tiling, arguments: int) -> threads.Job:
    def define(name: str) -> Callable[..., int]:
        from dispatch.impls.numba import tile

        return tile.run_tasks if name == "tasks" else tile.sums_kernel(tiled.dtype, tiled.registers)

    epilogue = job_of(tiled.epilogue, arguments)
    sums = native.address(f"sums {tiled.dtype} {tuple(tiled.registers)}", lambda: define("sums"))
    table, workspace = blocking.table(tiled, (sums, epilogue.kernel), epilogue.table, arguments - 1, arguments)
    return threads.Job(native.address("tile tasks", lambda: define("tasks")), tiled.tasks, table, workspace)


def bind_recipe(
    recipe: Recipe, problem: Problem, thread_count: int, name: str
) -> tuple[Callable[[np.ndarray], np.ndarray], Kernel]:
    """The function that gives operand 1 packed, and the kernel that takes that after the problem's own tensors."""
    arguments, dtype = len(problem.operands) + 2, dtypes.carrier(problem.steps[0].compute)
    jobs = [
        _tile_job(step, arguments) if isinstance(step, Tiling) else job_of(arrange.arrange(step), arguments)
        for step in recipe.steps
    ]
    packing_jobs = [job_of(arrange.arrange(launch), 2) for launch in recipe.packing.launches]
    fill = threads.bind(packing_jobs, 2, recipe.packing.scratch_bytes, thread_count, True)
    allocate = arrays.allocator(contiguous((recipe.packed_size,), dtype))
    form = (name, dtype, *((launch.nest.offsets, *launch.nest.kept) for launch in recipe.packing.launches))

    def pack(b: np.ndarray) -> np.ndarray:
        packed = allocate()
        fill(b, packed)
        return packed

    run = threads.bind(jobs, arguments, recipe.scratch_bytes, thread_count, True)
    return (arrays.form_keeper(form, pack) if problem.operands[1].constant else pack), run


class Tiled(Threaded):
    ops = frozenset({"matmul", "conv2d"})
    algorithm = "tiled-"

    def declines(self, problem: Problem) -> str | None:
        return products.unsupported_by_tiles(problem)

    def recipe(self, problem: Problem) -> Recipe:
        return direct_recipe(problem, self.threads)

    def loads(self, problem: Problem) -> Sequence[Load]:
        if self.name not in problem.memo:
            problem.memo[self.name] = recipe_loads(self.recipe(problem), problem)
        return problem.memo[self.name]

    def build(self, problem: Problem) -> Kernel:
        pack, run = bind_recipe(direct_recipe(problem, self.threads), problem, self.threads, "panels")
        return lambda *tensors: run(*tensors, pack(tensors[1]))
