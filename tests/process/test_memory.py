"""What the library keeps between calls stays small, in bytes."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dispatch as dp
from dispatch.core import host, pool
from dispatch.eager import cache
from dispatch.heuristics.model import perflog

MIB = 1 << 20


def held_after(work):
    """The bytes that `work` leaves behind, once its kernels are loaded."""
    work()
    dp.cache_clear()
    gc.collect()
    tracemalloc.start()
    try:
        work()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
        dp.cache_clear()


def test_idle_memory_follows_what_was_in_use():
    x, sizes = np.ones(64 * MIB, np.uint8), np.random.default_rng(0).integers(MIB, 64 * MIB, 60)

    def changing():
        for size in sizes:
            dp.add(x[:size], 1, impl="numba:serial")

    def then_small():
        changing()
        for _ in range(1100):
            dp.add(x[: MIB // 4], 1, impl="numba:serial")

    assert held_after(changing) < 150 * MIB
    assert held_after(then_small) < 20 * MIB


def test_idle_device_memory_follows_what_was_in_use(device):
    dp.cache_clear()
    for size in np.random.default_rng(0).integers(MIB, 64 * MIB, 200):
        dp.empty(int(size), "uint8")
    assert device.pool.idle_bytes < 150 * MIB + (device.device.global_mem_size // 100) * (device.facts.kind == "gpu")
    dp.cache_clear()
    assert device.pool.idle_bytes == 0


class Holder:
    def __init__(self, block):
        self.block = block


@settings(max_examples=200)
@given(st.lists(st.integers(-6, 12), max_size=80), st.sampled_from([10, 40, 1000]))
def test_a_pool_lends_no_block_twice_and_keeps_its_bounds(steps, capacity):
    own, alive, peak = pool.Pool(bytearray, Holder, capacity, slack=3), [], 0
    for step in steps:
        if step > 0:
            alive.append(own.taker(step)())
            alive[-1].asked = step
            assert step <= len(alive[-1].block) <= 2 * step
        elif alive:
            del alive[step % len(alive)]
        used = sum(len(holder.block) for holder in alive)
        peak = max(peak, sum(holder.asked for holder in alive))
        assert len({id(holder.block) for holder in alive}) == len(alive)
        assert own.idle_bytes <= capacity and own.idle_bytes + used <= 2 * peak + 3


@pytest.mark.parametrize(
    "files", [{"a/memory.max": MIB, "a/b/memory.max": "max"}, {"memory/memory.limit_in_bytes": MIB}], ids=["v2", "v1"]
)
def test_a_containers_memory_limit(tmp_path, files):
    for name, content in {**files, "membership": "0::/a/b"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert host.memory_bytes(tmp_path, tmp_path / "membership") == MIB


def test_a_growing_concatenation_keeps_a_bounded_cache(monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY_BYTES", 2 * MIB, raising=False)
    parts = [np.ones((2, 3), np.float32)] * 200

    def growing():
        for count in range(160, 200):
            dp.concatenate(parts[:count], impl="numba:serial")

    assert held_after(growing) < 2 * MIB


@pytest.mark.parametrize(
    "problem",
    [
        "relu x=f32:{0}",
        "layer_norm x=f32:{0}x6x5x5:nc4hw4 axis=1",
        "conv2d x=f32:1x8x{0}x9:nhwc weight=f32:8x1x5x5 padding=2 groups=8",
        "conv2d x=f32:1x512x{0}x9:nhwc weight=f32:8x512x3x3 padding=1",
    ],
)
def test_a_primitive_holds_no_more_than_it_counts(problem):
    kept = []

    def create():
        with dp.exclude("opencl", "reference"):
            kept[:] = [dp.describe(problem.format(size)).create() for size in range(9, 19)]

    assert held_after(create) <= sum(primitive.nbytes for primitive in kept)


def test_growing_slices_of_a_constant_keep_few_packed_copies():
    weight, a = dp.constant(np.ones((512, 512), np.float32)), np.ones((8, 512), np.float32)
    for rows in range(450, 512):
        dp.matmul(a[:, :rows], weight[:rows], impl="numba:tiled-serial")
    copies = dp.core.arrays.owner_of(weight.data).copies
    assert 1 <= len(copies) <= 4
    # Many small slices that do not overlap are all kept.
    for row in range(0, 512, 4):
        dp.matmul(a[:, :4], weight[row : row + 4], impl="numba:tiled-serial")
    assert len(copies) >= 128


def test_the_cache_prints_as_one_line():
    for size in range(1, 50):
        dp.relu(np.ones(size, np.float32))
    assert len(str(dp.cache_info())) < 100


def test_a_call_too_large_for_a_line_does_not_spoil_the_log(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(perflog, "MAX_LINE_BYTES", 2000)
    with dp.perf_log(tmp_path / "log.jsonl"):
        dp.concatenate([np.ones(3, np.float32)] * 200, impl="reference")
        dp.relu(np.ones(3, np.float32))
    assert (perflog.read(tmp_path / "log.jsonl").lines, "leaves out calls" in caplog.text) == (1, True)
