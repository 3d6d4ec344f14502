"""Tasks, tables and sizes, which both back ends work out before any code exists."""

import math
import re

import numpy as np
import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.core import host
from dispatch.core.device import DeviceFacts
from dispatch.core.table import words
from dispatch.impls.lowering import table
from dispatch.impls.lowering.views import volume
from dispatch.impls.numba.planning import arrange, matrix, winograd
from dispatch.impls.numba.planning.arrange import CPU
from dispatch.impls.numba.tables import KernelTable, SlotTable
from dispatch.impls.opencl.codegen import source
from dispatch.impls.opencl.planning import arrange as on_device
from dispatch.impls.opencl.planning import sizes
from dispatch.impls.opencl.planning.arrange import Gpu

GPU = Gpu(DeviceFacts("a GPU", "gpu", 16, 1024, 48 << 10, 1 << 32, True, True, False), 256, splits=False)
problems = st.sampled_from(list(strategies.FAMILIES)).flatmap(strategies.problems).map(lambda p: dp.describe(p).problem)
lowerable = problems.filter(lambda problem: table.layouts_for(problem) is None)


@settings(max_examples=150)
@given(lowerable)
def test_the_tasks_of_a_launch_cover_it_and_its_table_says_so(problem):
    for own in arrange.arrange_all(table.lower(problem, CPU).launches):
        launch = own.launch
        numbers = arrange.table(own, streams=False)
        head = KernelTable(*numbers[: KernelTable.nbytes() // 8])
        assert volume(own.outer) * head.rows * head.length * own.variant.period == launch.nest.rows * launch.nest.length
        assert (head.blocks - 1) * head.block < head.rows <= head.blocks * head.block
        assert (head.pieces - 1) * head.piece < head.length <= head.pieces * head.piece
        assert own.tasks == volume(own.outer) * head.blocks * head.pieces
        slots, axes = len(launch.buffers), head.kept_rank + head.reduced_rank
        assert 8 * len(numbers) == KernelTable.nbytes() + slots * SlotTable.nbytes() + 8 * axes * (1 + slots)


@settings(max_examples=100)
@given(lowerable)
def test_a_device_launch_has_the_bytes_that_its_kernel_declares(problem):
    lowered = table.lower(problem, GPU)
    descs = [desc._replace(device="cl0") if desc.shape else desc for desc in lowered.descs]
    for own in on_device.arrange_all(lowered.launches, descs, GPU):
        macros = dict(
            re.findall(r"#define (SLOTS|KEPT|REDUCED) (\d+)", source.kernel_source(own.launch.program, own.variant))
        )
        assert len(on_device.shape_bytes(own)) == sizes.size_of("Shape", **{k: int(n) for k, n in macros.items()})


@settings(max_examples=200)
@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_division_by_an_invariant(size, n):
    _, magic, shift = sizes.divisor(size)
    assert magic < 2**32 and ((n * magic >> 32) + n) >> shift == n // size


@settings(max_examples=100)
@given(*[st.integers(1, 3000)] * 3, st.sampled_from([1, 2, 16]))
def test_blocks_are_whole_tiles_and_each_has_a_task_of_the_epilogue(rows, inner, columns, threads):
    whole = matrix.products_of(dp.describe(f"matmul a=f32:{rows}x{inner} b=f32:{inner}x{columns}").problem)
    (_, (tiled,)), (work,) = matrix.tilings(whole, threads)
    product, (_, down, across, _) = tiled.product, tiled.product.sizes
    assert (tiled.tall % product.registers.rows, tiled.wide % product.registers.width) == (0, 0)
    tasks = math.ceil(down / tiled.tall) * math.ceil(across / tiled.wide)
    assert work.tasks == tasks == product.epilogue.in_blocks(tiled.tall, tiled.wide, np.dtype("f4")).tasks


@settings(max_examples=60)
@given(st.integers(1, 9), *[st.integers(8, 300)] * 3, st.sampled_from([2, 4]), st.sampled_from([1, 16]))
def test_no_task_has_more_patches_than_its_workspace(batch, channels, height, width, side, threads):
    text = f"conv2d x=f32:{batch}x{channels}x{height}x{width} weight=f32:{width}x{channels}x3x3 padding=1"
    patches, _ = winograd.patches_of(winograd.convolution_of(dp.describe(text).problem, side), threads)
    assert patches.strips == batch * math.ceil(height / side) * math.ceil(math.ceil(width / side) / patches.strip)
    assert math.ceil(patches.strips / patches.parts) * patches.strip <= patches.tall


@pytest.mark.parametrize("constant", [False, True])
def test_only_a_constant_is_packed_outside_the_call(constant):
    problem = dp.describe(f"conv2d x=f32:1x8x9x9:nhwc weight=f32:8x8x3x3{':const' * constant}").problem
    for lowered in (matrix.products_of(problem).lowered, winograd.convolution_of(problem, 2).lowered):
        assert (len(lowered.packings), bool(lowered.launches)) == (constant, not constant)


def test_a_tables_writer_and_reader_agree_on_its_names():
    written = SlotTable(offset=1, piece_stride=2, row_stride=3, stride=4, lane_stride=5)
    memory = np.array(words(written), np.int64)
    assert memory.view(SlotTable.dtype())["row_stride"] == memory[SlotTable.offsets().row_stride // 8] == 3


@pytest.mark.parametrize(("features", "width"), [({"avx2", "avx512f"}, 64), ({"avx2"}, 32), ({"neon"}, 16)])
def test_the_vector_width_comes_from_llvm_where_there_is_no_proc(monkeypatch, features, width):
    monkeypatch.setattr(host, "_text", lambda path: "")
    monkeypatch.setattr(host, "processor", lambda: ("a-core", frozenset(features)))
    assert (host.facts.__wrapped__().name, host.facts.__wrapped__().vector_bytes) == ("a-core", width)
