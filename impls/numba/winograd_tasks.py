"""The native half of winograd.py. A task takes some patches through all steps, while their values are in the cache."""

from collections.abc import Callable, Sequence
from functools import reduce

from llvmlite import ir

from dispatch.core.dtypes import F32
from dispatch.impls.expr import Expr, mad
from dispatch.impls.numba import blocking, winograd
from dispatch.impls.numba import winograd as at
from dispatch.impls.numba.compiler import WORD, hook, inline
from dispatch.impls.numba.memory import advanced, read, write
from dispatch.impls.numba.skeletons import entry, lesser, quotient, run_kernel
from dispatch.impls.numba.tile import fetch, fill_block, poke
from dispatch.impls.numba.vectors import Evaluator, any_lane


def _transform(evaluate: Evaluator, side: int, which: int, addresses: Sequence[ir.Value]) -> list[Expr]:
    square = [Expr("given", (), F32) for _ in addresses]
    for node, address in zip(square, addresses, strict=True):
        evaluate.values[node] = read(evaluate.builder, address, evaluate.type_of(F32))
    return winograd.transformed(side, which, square)


def spread_kernel(side: int, lanes: int) -> Callable[..., int]:
    """Transforms all channels of one patch, given the address of each of its pixels."""

    @hook
    def spread(builder: ir.IRBuilder, sources: ir.Value, offset: ir.Value, target: ir.Value, step: ir.Value) -> None:
        builder.function.attributes.add("optsize")
        evaluate = Evaluator(builder, lanes)
        pixels = [read(builder, advanced(builder, sources, n, 8), WORD) for n in range((side + 2) ** 2)]
        values = _transform(evaluate, side, winograd.IMAGE, [builder.add(pixel, offset) for pixel in pixels])
        for point, value in enumerate(values):
            write(builder, advanced(builder, builder.add(target, offset), point, step), evaluate(value))

    def run(sources: int, target: int, step: int, nbytes: int, unused: int) -> int:
        for offset in range(0, nbytes, 4 * lanes):
            # The last vector ends with the channels, and overlaps the one before.
            spread(sources, lesser(offset, nbytes - 4 * lanes), target, step)
        return 0

    return run


def gather_kernel(side: int, lanes: int) -> Callable[..., int]:
    """Transforms the sums of some patches back into lines of pixels. Gives whether any of those is not finite."""

    @hook
    def gather(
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

    def run(table: int, sums: int, lines: int, count: int, nbytes: int) -> int:
        step, line_step, pitch = (
            entry(table, at.SUMS_STEP),
            entry(table, at.LINE_STEP),
            4 * entry(table, blocking.PITCH),
        )
        not_finite = 0
        for patch in range(count):
            for offset in range(0, nbytes, 4 * lanes):
                corner = lines + patch * side * pitch + offset
                not_finite |= gather(sums + patch * pitch + offset, step, corner, line_step, pitch)
        return not_finite

    return run


@inline
def place_of(table: int, strip: int) -> tuple[int, int, int, int]:
    """A strip's image, its first line of outputs, its number among those of that line, and its patches."""
    across, length = entry(table, at.ACROSS), entry(table, at.STRIP)
    in_line = quotient(across + length - 1, length)
    line = quotient(strip, in_line)
    image, number = quotient(line, entry(table, at.DOWN)), strip - line * in_line
    top = (line - image * entry(table, at.DOWN)) * entry(table, at.SIDE)
    return image, top, number, lesser(length, across - number * length)


@inline
def spread_strips(table: int, images: int, workspace: int, first: int, end: int) -> int:
    """Gives the number of patches."""
    side, sources, patches = entry(table, at.SIDE), workspace + entry(table, at.SOURCES), 0
    height, width, zeros = entry(table, at.IMAGE_HEIGHT), entry(table, at.IMAGE_WIDTH), table + entry(table, at.ZEROS)
    row_stride, column_stride = entry(table, at.ROW_STRIDE), entry(table, at.COLUMN_STRIDE)
    for strip in range(first, end):
        image, line, number, count = place_of(table, strip)
        pixels, top = images + image * entry(table, at.BATCH_STRIDE), line - entry(table, at.TOP)
        for patch in range(count):
            left, point = (number * entry(table, at.STRIP) + patch) * side - entry(table, at.LEFT), 0
            for row in range(top, top + side + 2):
                for column in range(left, left + side + 2):
                    inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
                    poke(sources, point, pixels + row * row_stride + column * column_stride if inside else zeros)
                    point += 1
            target = workspace + entry(table, at.SPREAD_AREA) + patches * entry(table, at.SPREAD_PITCH)
            step, nbytes = entry(table, at.SPREAD_STEP), 4 * entry(table, blocking.INNER)
            run_kernel(entry(table, at.SPREAD), sources, target, step, nbytes, 0)
            patches += 1
    return patches


@inline
def want_lines(table: int, wanted: int, first: int, end: int, origin: int, batch: int, row: int, pixel: int) -> int:
    """From `wanted` on, list the address and the bytes of each line of pixels of some strips. Gives the list's end."""
    side, place = entry(table, at.SIDE), wanted
    for strip in range(first, end if pixel else first):
        image, top, number, count = place_of(table, strip)
        for line in range(top, top + side):
            poke(place, 0, origin + image * batch + line * row + number * entry(table, at.STRIP) * side * pixel)
            poke(place, 1, count * side * pixel)
            place += 16
    return place


@inline
def want_ahead(table: int, pointers: int, images: int, wanted: int, first: int, end: int) -> int:
    """The products leave the memory idle. List what to fetch meanwhile: these results, and the next task's pixels."""
    result, pixel = entry(pointers, entry(table, at.RESULT_BUFFER)), entry(table, at.RESULT_PIXEL)
    batch, row = entry(table, at.RESULT_BATCH_STRIDE), entry(table, at.RESULT_ROW_STRIDE)
    middle = want_lines(table, wanted, first, end, result, batch, row, pixel)
    batch, row, pixel = entry(table, at.BATCH_STRIDE), entry(table, at.ROW_STRIDE), entry(table, at.IMAGE_PIXEL)
    # The first two lines of a patch were read for the patch above it.
    below = images + (2 - entry(table, at.TOP)) * row
    return want_lines(table, middle, end, lesser(2 * end - first, entry(table, at.STRIPS)), below, batch, row, pixel)


@inline
def fetch_share(wanted: int, end: int, step: int, steps: int) -> None:
    """Prefetch one of `steps` shares of each line in the list."""
    for place in range(wanted, end, 16):
        start, nbytes = entry(place, 0), entry(place, 1)
        each = 64 * quotient(nbytes + 64 * steps - 1, 64 * steps)
        for offset in range(step * each, lesser(step * each + each, nbytes), 64):
            fetch(start + offset)


@inline
def finish_strips(table: int, pointers: int, workspace: int, first: int, end: int, group: int, nbytes: int) -> int:
    """From the sums of a group to the result. Gives whether any output is not finite."""
    side, height, groups = entry(table, at.SIDE), entry(table, at.HEIGHT), entry(table, at.GROUPS)
    sums, lines = workspace + entry(table, at.SUMS_AREA), workspace + entry(table, at.LINES_AREA)
    pitch, length, not_finite = 4 * entry(table, blocking.PITCH), entry(table, at.STRIP), 0
    in_line = quotient(entry(table, at.ACROSS) + length - 1, length)
    group_bytes = entry(table, at.GROUP_PANELS) * entry(table, blocking.STEP_BYTES)
    for strip in range(first, end):
        image, top, number, count = place_of(table, strip)
        not_finite |= run_kernel(entry(table, at.GATHER), table, sums, lines, count, nbytes)
        sums += count * pitch
        for row in range(lesser(side, height - top)):
            # The map sees a whole line of the product, placed so that this strip's part of it falls on the workspace.
            line = lines + row * entry(table, at.LINE_STEP)
            poke(pointers, entry(table, at.ARGUMENTS) + 1, line - number * length * side * pitch - group * group_bytes)
            task = group * in_line + number if entry(table, at.TURNED) else number * groups + group
            task += (image * height + top + row) * in_line * groups
            own_table, own_workspace = table + entry(table, at.MAP_TABLE), workspace + entry(table, at.MAP_WORKSPACE)
            run_kernel(entry(table, at.MAP), own_table, pointers, own_workspace, task, task + 1)
    return not_finite


def run_tasks(table: int, pointers: int, workspace: int, first: int, last: int) -> int:
    arguments, own_pointers = entry(table, at.ARGUMENTS), workspace + 8 * blocking.STATE_WORDS
    for index in range(arguments + 1):
        poke(own_pointers, index, entry(pointers, index))
    images = entry(pointers, entry(table, at.IMAGE_BUFFER)) + entry(table, at.IMAGE_OFFSET)
    parts, shares = entry(table, at.PARTS), entry(table, at.SHARES)
    strips, groups, group_panels = entry(table, at.STRIPS), entry(table, at.GROUPS), entry(table, at.GROUP_PANELS)
    starts, step_bytes = workspace + entry(table, at.STARTS), entry(table, blocking.STEP_BYTES)
    points, all_panels = entry(table, at.SIDE) + 2, quotient(4 * entry(table, at.OUTPUTS) + step_bytes - 1, step_bytes)
    points, point_bytes = points * points, group_panels * entry(table, blocking.INNER) * step_bytes
    for task in range(first, last):
        # A thread's tasks follow each other, so it keeps to one share of the weights.
        share = quotient(task, parts)
        part = task - share * parts
        first_strip, end_strip = quotient(part * strips, parts), quotient((part + 1) * strips, parts)
        patches = spread_strips(table, images, workspace, first_strip, end_strip)
        first_group, end_group = quotient(share * groups, shares), quotient((share + 1) * groups, shares)
        wanted = workspace + entry(table, at.WANTED)
        last_wanted = want_ahead(table, pointers, images, wanted, first_strip, end_strip)
        for group in range(first_group, end_group):
            panels = lesser(group_panels, all_panels - group * group_panels)
            for point in range(points):
                step = (group - first_group) * points + point
                fetch_share(wanted, last_wanted, step, (end_group - first_group) * points)
                values = workspace + entry(table, at.SPREAD_AREA) + point * entry(table, at.SPREAD_STEP)
                # A tile that sticks out past the last patch repeats it.
                for n in range(patches + entry(table, blocking.HEIGHT)):
                    poke(starts, n, values + lesser(n, patches - 1) * entry(table, at.SPREAD_PITCH))
                weights = entry(pointers, arguments - 2) + (group * points + point) * point_bytes
                sums = workspace + entry(table, at.SUMS_AREA) + point * entry(table, at.SUMS_STEP)
                fill_block(table, workspace, starts, weights, sums, 0, patches, panels)
            if finish_strips(table, own_pointers, workspace, first_strip, end_strip, group, panels * step_bytes):
                poke(entry(pointers, arguments - 1), 0, 1)
    return 0
