"""The native half of winograd.py. A task takes some patches through all steps, while their values are in the cache."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from llvmlite import ir

from dispatch.core.dtypes import F32
from dispatch.impls.ir.expr import Expr, mad
from dispatch.impls.numba.codegen.hooks import WORD, call, entry, hook, lesser, poke, quotient, reader
from dispatch.impls.numba.codegen.memory import advanced, read, write
from dispatch.impls.numba.codegen.tile import (
    block_table,
    epilogue_table,
    fetch,
    fill_block,
    prepare_epilogue,
    run_epilogue,
)
from dispatch.impls.numba.codegen.vectors import Evaluator, any_lane
from dispatch.impls.numba.internals import inline
from dispatch.impls.numba.planning import winograd
from dispatch.impls.numba.tables import EPILOGUE_AT, PRODUCT_AT, WantedLine, WinogradTable

winograd_table, wanted_line, WANTED_BYTES = reader(WinogradTable), reader(WantedLine), WantedLine.nbytes()


def _transform(evaluate: Evaluator, side: int, which: int, addresses: Sequence[ir.Value]) -> list[Expr]:
    square = [Expr("given", (), F32) for _ in addresses]
    for node, address in zip(square, addresses, strict=True):
        evaluate.values[node] = read(evaluate.builder, address, evaluate.type_of(F32))
    return winograd.transformed(side, which, square)


def input_transform(side: int, lanes: int) -> Callable[..., int]:
    """Transforms all channels of one patch, given the address of each of its pixels."""

    @hook
    def transform(builder: ir.IRBuilder, sources: ir.Value, offset: ir.Value, target: ir.Value, step: ir.Value) -> None:
        builder.function.attributes.add("optsize")
        evaluate = Evaluator(builder, lanes)
        pixels = [read(builder, advanced(builder, sources, n, 8), WORD) for n in range((side + 2) ** 2)]
        values = _transform(evaluate, side, winograd.IMAGE, [builder.add(pixel, offset) for pixel in pixels])
        for point, value in enumerate(values):
            write(builder, advanced(builder, builder.add(target, offset), point, step), evaluate(value))

    def run(sources: int, target: int, step: int, nbytes: int) -> int:
        for offset in range(0, nbytes, 4 * lanes):
            # The last vector ends with the channels, and overlaps the one before.
            transform(sources, lesser(offset, nbytes - 4 * lanes), target, step)
        return 0

    return run


def output_transform(side: int, lanes: int) -> Callable[..., int]:
    """Transforms the sums of some patches back into lines of pixels. Gives whether any of those is not finite."""

    @hook
    def transform(
        builder: ir.IRBuilder, sums: ir.Value, step: ir.Value, corner: ir.Value, line_step: ir.Value, pitch: ir.Value
    ) -> ir.Value:
        builder.function.attributes.add("optsize")
        evaluate = Evaluator(builder, lanes)
        points = [advanced(builder, sums, point, step) for point in range((side + 2) ** 2)]
        values = _transform(evaluate, side, winograd.BACK, points)
        for n, value in enumerate(values):
            line = advanced(builder, corner, n // side, line_step)
            write(builder, advanced(builder, line, n % side, pitch), evaluate(value))
        # Zero times an infinity is NaN too.
        poison = reduce(lambda total, value: mad(value, 0, total), values[1:], values[0] * 0)
        return any_lane(builder, evaluate(poison.ne(poison)))

    def run(address: int, sums: int, lines: int, count: int, nbytes: int) -> int:
        table, pitch = winograd_table(address + PRODUCT_AT), block_table(address).pitch
        step, line_step = table.sums_step, table.line_step
        not_finite = 0
        for patch in range(count):
            for offset in range(0, nbytes, 4 * lanes):
                corner = lines + patch * side * pitch + offset
                not_finite |= transform(sums + patch * pitch + offset, step, corner, line_step, pitch)
        return not_finite

    return run


@inline
def place_of(table: Any, strip: int) -> tuple[int, int, int, int]:
    """A strip's image, its first line of outputs, its number among those of that line, and its patches."""
    in_line = quotient(table.across + table.strip - 1, table.strip)
    line = quotient(strip, in_line)
    image, number = quotient(line, table.down), strip - line * in_line
    return (
        image,
        (line - image * table.down) * table.side,
        number,
        lesser(table.strip, table.across - number * table.strip),
    )


@inline
def transform_strips(address: int, images: int, workspace: int, first: int, end: int) -> int:
    """Gives the number of patches."""
    table = winograd_table(address + PRODUCT_AT)
    side, sources, zeros, patches = table.side, workspace + table.sources, address + table.zeros, 0
    height, width, row_stride, column_stride = (
        table.image_height,
        table.image_width,
        table.row_stride,
        table.column_stride,
    )
    for strip in range(first, end):
        image, line, number, count = place_of(table, strip)
        pixels, top = images + image * table.batch_stride, line - table.top
        for patch in range(count):
            left, point = (number * table.strip + patch) * side - table.left, 0
            for row in range(top, top + side + 2):
                for column in range(left, left + side + 2):
                    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                    poke(sources, point, pixels + row * row_stride + column * column_stride if inside else zeros)
                    point += 1
            target = workspace + table.transformed + patches * table.patch_pitch
            call(table.input_transform, sources, target, table.point_step, 4 * block_table(address).inner)
            patches += 1
    return patches


@inline
def want_lines(table: Any, wanted: int, first: int, end: int, origin: int, batch: int, row: int, pixel: int) -> int:
    """From `wanted` on, list each line of pixels of some strips. Gives the list's end."""
    place = wanted
    for strip in range(first, end if pixel else first):
        image, top, number, count = place_of(table, strip)
        for line in range(top, top + table.side):
            own = wanted_line(place)
            own.start = origin + image * batch + line * row + number * table.strip * table.side * pixel
            own.length = count * table.side * pixel
            place += WANTED_BYTES
    return place


@inline
def want_ahead(table: Any, result: int, images: int, wanted: int, first: int, end: int) -> int:
    """The products leave the memory idle. List what to fetch meanwhile: these results, and the next task's pixels."""
    batch, row = table.result_batch_stride, table.result_row_stride
    middle = want_lines(table, wanted, first, end, result, batch, row, table.result_pixel)
    # The first two lines of a patch were read for the patch above it.
    below, last = images + (2 - table.top) * table.row_stride, lesser(2 * end - first, table.strips)
    return want_lines(table, middle, end, last, below, table.batch_stride, table.row_stride, table.image_pixel)


@inline
def fetch_share(wanted: int, end: int, step: int, steps: int) -> None:
    """Prefetch one of `steps` shares of each line in the list."""
    for place in range(wanted, end, WANTED_BYTES):
        line = wanted_line(place)
        start, each = line.start, 64 * quotient(line.length + 64 * steps - 1, 64 * steps)
        for offset in range(step * each, lesser(step * each + each, line.length), 64):
            fetch(start + offset)


@inline
def finish_strips(address: int, workspace: int, first: int, end: int, group: int, panels: int) -> int:
    """From the sums of a group to the result. Gives whether any output is not finite."""
    table, tile = winograd_table(address + PRODUCT_AT), block_table(address)
    sums, lines, not_finite = workspace + table.sums, workspace + table.lines, 0
    in_line = quotient(table.across + table.strip - 1, table.strip)
    for strip in range(first, end):
        image, top, number, count = place_of(table, strip)
        not_finite |= call(table.output_transform, address, sums, lines, count, panels * tile.width_bytes)
        sums += count * tile.pitch
        before = number * table.strip * table.side * tile.pitch + group * table.group_panels * tile.width_bytes
        transposed = epilogue_table(address + EPILOGUE_AT).transposed
        within = group * in_line + number if transposed else number * table.groups + group
        for row in range(lesser(table.side, table.height - top)):
            task = (image * table.height + top + row) * in_line * table.groups + within
            run_epilogue(address, EPILOGUE_AT, workspace, lines + row * table.line_step - before, task)
    return not_finite


def run_tasks(address: int, pointers: int, workspace: int, first: int, last: int) -> int:
    table, tile = winograd_table(address + PRODUCT_AT), block_table(address)
    others = prepare_epilogue(address + EPILOGUE_AT, pointers, workspace)
    images, weights, flag = (
        entry(others, 0) + table.image_offset,
        entry(others, 1) + table.weights_offset,
        entry(others, 2),
    )
    parts, shares, strips, groups = table.parts, table.shares, table.strips, table.groups
    starts, wanted = workspace + table.starts, workspace + table.wanted
    points, point_bytes = (table.side + 2) * (table.side + 2), table.group_panels * tile.inner * tile.step_bytes
    for task in range(first, last):
        # A thread's tasks follow each other, so it keeps to one share of the weights.
        share = quotient(task, parts)
        part = task - share * parts
        first_strip, end_strip = quotient(part * strips, parts), quotient((part + 1) * strips, parts)
        patches = transform_strips(address, images, workspace, first_strip, end_strip)
        first_group, end_group = quotient(share * groups, shares), quotient((share + 1) * groups, shares)
        last_wanted = want_ahead(table, entry(pointers, 0), images, wanted, first_strip, end_strip)
        for group in range(first_group, end_group):
            panels = lesser(table.group_panels, table.panels - group * table.group_panels)
            for point in range(points):
                step = (group - first_group) * points + point
                fetch_share(wanted, last_wanted, step, (end_group - first_group) * points)
                values, pitch = workspace + table.transformed + point * table.point_step, table.patch_pitch
                # A tile that sticks out past the last patch repeats it.
                for n in range(patches + tile.height):
                    poke(starts, n, values + lesser(n, patches - 1) * pitch)
                b, sums = (
                    weights + (group * points + point) * point_bytes,
                    workspace + table.sums + point * table.sums_step,
                )
                fill_block(address, workspace, starts, b, sums, 0, patches, panels)
            if finish_strips(address, workspace, first_strip, end_strip, group, panels):
                poke(flag, 0, 1)
    return 0
