"""Inside other people's programs: threads, forks, broken drivers and disks."""

import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import ROOT

import dispatch as dp
from dispatch.core import disk, host

posix = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_eight_threads_share_a_primitive(family, large):
    impl = family.replace("numba", "numba:parallel").replace("opencl", "opencl:split")
    inputs = np.random.default_rng(0).standard_normal((8, 8, large(40_000) // 8), np.float32)
    run = dp.describe("softmax", inputs[0], impl=impl).create()
    expected = [run(x) for x in inputs]

    def work(n):
        return all(
            np.array_equal(run(inputs[n]), expected[n])
            and np.array_equal(dp.softmax(inputs[n], impl=impl), expected[n])
            for _ in range(large(20_000) // 1000)
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))


@pytest.mark.parametrize("layer", ["omp", "workqueue"])
def test_beside_the_programs_own_parallel_numba(python, layer):
    code = """
        import numba
        from concurrent.futures import ThreadPoolExecutor
        x = np.ones((200, 200), np.float32)
        try:
            numba.njit(parallel=True)(lambda x: x + 1)(x)
        except ValueError:
            pass  # This numba was built without the layer.
        def work(n):
            impls = ("numba:tiled-parallel", "numba:parallel") * 20
            return {float(dp.matmul(x, dp.add(x, n, impl="numba:parallel"), impl=impl)[7, 7]) for impl in impls}
        with ThreadPoolExecutor(8) as pool:
            assert list(pool.map(work, range(8))) == [{200.0 * (n + 1)} for n in range(8)]
    """
    python(code, NUMBA_THREADING_LAYER=layer)


@posix
def test_more_threads_than_cores_reach_every_level_of_wake_ups(python):
    code = """
        import os, time
        from dispatch.core import host
        host.usable_threads = lambda: 23
        x = np.random.default_rng(0).standard_normal((2000, 500), np.float32)
        expected, before = dp.softmax(x, impl="numba:serial"), set(os.listdir("/proc/self/task"))
        def sleeps():
            workers = set(os.listdir("/proc/self/task")) - before
            status = [open(f"/proc/self/task/{worker}/status").read() for worker in workers]
            return [int(text.partition("\\nvoluntary_ctxt_switches:")[2].split()[0]) for text in status]
        # Until each worker has slept and been woken a few times.
        end = time.monotonic() + 200
        while len(sleeps()) < 22 or min(sleeps()) < 3:
            for _ in range(5):
                assert np.array_equal(dp.softmax(x, impl="numba:parallel"), expected)
            time.sleep(0.1)
            assert time.monotonic() < end, sleeps()
    """
    python(code)


def test_kernels_release_the_gil(python):
    code = """
        import sys, threading
        x, ticks = np.ones(2_000_000, np.float32), []
        run = dp.describe("exp", x, impl="numba:serial").create()
        run(x, out=x.copy())
        sys.setswitchinterval(1000)
        go = threading.Event()
        threading.Thread(target=lambda: go.wait() and ticks.append(1)).start()
        go.set()
        for _ in range(2000):
            run(x, out=x)
            if ticks:
                break
        assert ticks
    """
    python(code)


@posix
def test_pools_of_processes(python, device):
    code = """
        import multiprocessing
        x = np.ones((300, 300), np.float32)
        def work(n):
            try:
                on_device = float(dp.add(x[0], n, impl="opencl")[0])
            except dp.Unimplemented as error:
                on_device = "forked" in str(error)
            products = [dp.matmul(x, x, impl=impl)[0, 0] for impl in ("numba:tiled-parallel", "reference")]
            return float(dp.add(x, n, impl="numba:parallel")[0, 0]), float(sum(products)), on_device
        if __name__ == "__main__":
            kept = dp.to_device(x)
            work(0)
            multiprocessing.set_start_method("spawn")
            for method, on_device in (("fork", True), ("spawn", 3.0)):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    assert pool.map(work, [2] * 4) == [(3.0, 600.0, on_device)] * 4
            assert np.asarray(kept).all()
    """
    python(code)


@posix
def test_no_trace_is_left_in_the_process(python, device, tmp_path):
    code = """
        import os, re, sys, threadpoolctl
        def state():
            handlers = re.findall("Sig(?:Cgt|Ign).*", open("/proc/self/status").read())
            return dict(os.environ), handlers, [pool["num_threads"] for pool in threadpoolctl.threadpool_info()][:1]
        import threading; thread = threading.Thread(); thread.start(); thread.join()
        before, x = state(), np.ones((200, 200), np.float32)
        dp.exp(x, impl="numba:parallel"), dp.matmul(x, x, impl="reference"), dp.exp(x[0])
        assert "pyopencl" not in sys.modules
        dp.exp(x[0], impl="opencl")
        assert state() == before, (before[1:], state()[1:], set(state()[0].items()) ^ set(before[0].items()))
    """
    for _ in ("cold", "warm"):
        python(code, POCL_CACHE_DIR=tmp_path / "pocl")


def test_a_warm_start_loads_neither_numba_nor_a_driver(python):
    code = """
        import sys
        dp.group_norm(np.ones((2, 320, 64, 64), np.float32), 32, post="silu")
        print({"numba", "pyopencl", "scipy", "ml_dtypes"} & set(sys.modules))
    """
    python(code)
    assert python(code).stdout == "set()\n"


@posix
def test_the_choice_follows_the_usable_threads(python):
    show = "print(dp.get_num_threads(), dp.describe('gelu x=f32:9000000', impl='numba').impl)"
    assert python(show, OMP_NUM_THREADS=1).stdout == "1 numba:serial\n"
    assert (
        python(f"import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); {show}").stdout
        == "1 numba:serial\n"
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "max 100000", "a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}, 2.5),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, float("inf")),
    ],
)
def test_a_containers_quota(tmp_path, files, expected):
    for name, content in {**files, "membership": "0::/a/b"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert host.quota(tmp_path, tmp_path / "membership") == expected


FAKE_DRIVER = """
import os, time, types
class Error(Exception): pass
def get_platforms():
    if os.environ["FAULT"] == "none":
        raise Error("PLATFORM_NOT_FOUND_KHR")
    device = types.SimpleNamespace(name="Fake GPU", driver_version="1")
    return [types.SimpleNamespace(name="Fake", get_devices=lambda: [device])] * 2
def Context(devices):
    {"aborts": os.abort, "hangs": lambda: time.sleep(60)}.get(os.environ["FAULT"], int)()
    raise Error("BUILD_PROGRAM_FAILURE\\nerror: unknown target CPU 'generic'")
"""


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("none", "no OpenCL driver is installed"),
        ("fails", "unknown target CPU"),
        ("aborts", "ended the process"),
        pytest.param("hangs", "did not answer", marks=pytest.mark.slow),
    ],
)
def test_a_broken_driver_is_reported_and_the_cpu_works(python, tmp_path, fault, reason):
    (tmp_path / "fake").mkdir()
    (tmp_path / "fake" / "pyopencl.py").write_text(FAKE_DRIVER)
    code = """
        from dispatch.cli import main
        assert dp.matmul(np.ones((2, 2)), np.ones(2)).tolist() == [2, 2]
        assert dp.describe("matmul a=f32:9000x9000 b=f32:9000x9000").impl.startswith("numba")
        try:
            dp.relu(1.0, impl="opencl")
        except dp.Unimplemented as error:
            print(error)
        assert main(["devices"]) == main(["bench", "relu x=f32:9"]) == 0
    """
    output = python(
        code, PYTHONPATH=str(tmp_path / "fake"), FAULT=fault, DISPATCH_PROBE_SECONDS=4 if fault == "hangs" else 60
    ).stdout
    assert output.count(reason) == 3
    assert len([line for line in output.splitlines() if line.startswith("-")]) == 1


def test_a_device_without_room(device, monkeypatch):
    with pytest.raises(dp.AllocationError, match=r"INVALID_BUFFER_SIZE|MEM_OBJECT_ALLOCATION_FAILURE|OUT_OF"):
        dp.empty((1 << 50,), "uint8")

    def refuse():
        raise dp.AllocationError("MEM_OBJECT_ALLOCATION_FAILURE")

    x, out, resident = np.ones(99, np.float32)[::2], np.zeros(50, np.float32), dp.to_device(np.zeros(50, np.float32))
    dp.cache_clear()
    monkeypatch.setattr(device, "allocator", lambda nbytes: refuse)
    for target, impl in ((out, "opencl"), (resident, "opencl")):
        with pytest.raises(dp.AllocationError, match="MEM_OBJECT_ALLOCATION_FAILURE"):
            dp.add(x, 1, out=target, impl=impl)
        assert not np.asarray(target).any()

    # As if the model had found the device to be the faster.
    ranking = dp.Descriptor.ranking
    monkeypatch.setattr(
        dp.Descriptor,
        "ranking",
        lambda self: iter([*(c for c in self.candidates if c.impl == "opencl:direct"), *ranking(self)]),
    )
    with pytest.warns(dp.FallbackWarning, match="failed to allocate") as caught:
        for _ in range(2):
            dp.add(x, out, out=out)
    assert (len(caught), out[0]) == (1, 2), [str(warning.message) for warning in caught]
    dp.cache_clear()


RELU = "assert dp.relu(np.float32([-1, 2])).tolist() == [0, 2]"


@pytest.mark.slow
def test_four_processes_fill_one_cache_and_damaged_files_are_compiled_again(python, tmp_path):
    folder = tmp_path / "cache"
    environment = os.environ | {
        "DISPATCH_CACHE_DIR": str(folder),
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    command = [sys.executable, "-c", f"import numpy as np, dispatch as dp; {RELU}"]
    assert [process.wait() for process in [subprocess.Popen(command, env=environment) for _ in range(4)]] == [0] * 4
    stored = list((folder / "kernels").iterdir())
    assert len(stored) == 5  # The runner, the kernel, and its three loop nests.
    assert all(not path.stat().st_mode & 0o077 for path in (folder, *stored)) or os.name != "posix"
    sizes = [path.stat().st_size for path in stored]
    for path, size in zip(stored, sizes, strict=True):
        path.write_bytes(path.read_bytes()[: size // 2])
    python(RELU, DISPATCH_CACHE_DIR=folder)
    assert all(path.stat().st_size > size * 0.9 for path, size in zip(stored, sizes, strict=True))


def test_no_folder_is_writable(python, tmp_path, device):
    (tmp_path / "file").touch()
    nowhere = tmp_path / "file" / "folder"
    code = f"""
        {RELU}
        try:
            assert dp.relu(np.float32([-1, 2]), impl="opencl").tolist() == [0, 2]
        except dp.Unimplemented as error:
            assert "driver" in str(error) or "test kernel" in str(error)
    """
    python(code, DISPATCH_CACHE_DIR=nowhere, HOME=nowhere, XDG_CACHE_HOME=nowhere, XDG_DATA_HOME=nowhere)


def test_the_disk_cache_is_bounded_keyed_and_survives_a_full_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("DISPATCH_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(disk, "CAPACITY_BYTES", 5000)
    for version in range(9):
        assert disk.cached(f"numba {version}", lambda version=version: bytes([version]) * 1000)[0] == version
    assert len(list((tmp_path / "kernels").iterdir())) == 4

    def full(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    assert disk.cached("another", lambda: b"code") == b"code"
    assert len(list((tmp_path / "kernels").iterdir())) == 4


def test_an_upgrade_changes_every_key(tmp_path, monkeypatch):
    import llvmlite

    from dispatch.impls.numba import internals, toolchain

    ours, numba_version = tmp_path / "impls" / "numba", tmp_path / "_version.py"
    shutil.copytree(ROOT / "impls", ours.parent)
    numba_version.write_text("1")
    monkeypatch.setattr(toolchain, "__file__", str(ours / "toolchain.py"))
    monkeypatch.setattr(internals, "version_file", lambda: numba_version)
    changes = [
        lambda: None,
        lambda: numba_version.write_text("2"),
        lambda: (ours / "codegen" / "emitter.py").write_text(""),
        lambda: (ours.parent / "ir" / "approximations.py").write_text(""),
        lambda: monkeypatch.setattr(llvmlite, "__version__", "99"),
        lambda: monkeypatch.setenv("NUMBA_CPU_NAME", "another"),
    ]
    keys = [(change(), toolchain.toolchain.__wrapped__())[1] for change in changes]
    assert len(set(keys)) == len(changes)
    assert toolchain.toolchain.__wrapped__() == keys[-1]


@posix
def test_a_kill_while_installing_leaves_the_old_model_whole(python, tmp_path):
    code = """
        import os
        from dispatch.heuristics.model import costs
        from dispatch.heuristics.model import store
        old = store.install(store.shipped()).read_text()
        for survives in (0, 1):
            if not os.fork():
                syncs = iter(range(9))
                os.fsync = lambda handle: next(syncs) < survives or os.kill(os.getpid(), 9)
                store.install(costs.Model())
            assert os.wait()[1] == 9 and store.installed_path().read_text() == old
    """
    python(code, XDG_DATA_HOME=tmp_path)


@posix
@pytest.mark.slow
def test_memory_stays_flat(python):
    code = """
        import os
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        x = np.ones(60_000, np.float32)
        def use(sizes, calls):
            for size in sizes:
                dp.add(x[:size], 1, impl="numba:serial")
            small = x[:8]
            for n in range(calls):
                dp.add(small, n, impl="numba:serial")
        use([*range(50_002, 60_000)], 1000)
        before = resident()
        use(range(2, 50_002), 1_000_000)
        assert resident() - before < 16 << 20, resident() - before
    """
    python(code)


def test_device_memory_stays_flat(device):
    x = dp.to_device(np.ones(700, np.float32))
    before = device.pool.idle_bytes
    for size in range(1, 700, 4):
        dp.add(x[:size], 1, impl="opencl")
    assert device.pool.idle_bytes - before < 20_000


@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["haswell", "generic"])
def test_other_processors(python, cpu):
    if cpu == "haswell" and host.facts().vector_bytes < 32:
        pytest.skip("needs AVX2")
    code = """
        from dispatch.eager import text
        from dispatch.testing import comparing, with_special_values
        moves = ("softmax x=f32:300x3", "reorder x=f32:1x19x9x9 layout=nhwc")
        for problem in ("gelu x=f16:333", "remainder a=f32:99 b=f32:99", *moves):
            assert not comparing.compare(text.parse(problem), ["numba"], with_special_values)
        assert not comparing.compare(text.parse("matmul a=f32:20x30 b=f32:30x40"), ["numba:tiled-serial"])
        every = np.arange(65536, dtype=np.uint16).view(np.float16)
        assert not comparing.mismatch(*(dp.multiply(every, 0.75, impl=impl) for impl in ("numba", "reference")), 0)
    """
    python(
        textwrap.dedent(code),
        NUMBA_CPU_NAME=cpu,
        NUMBA_CPU_FEATURES="+avx,+avx2,+fma,+f16c" if cpu == "haswell" else "",
    )


def test_the_kernels_generate_code_for_aarch64(python):
    code = """
        import re
        import llvmlite.binding as llvm
        from dispatch.impls.lowering import table
        from dispatch.impls.numba import internals
        from dispatch.impls.numba.codegen import linker, memory, runner, skeletons, tile, vectors, workers
        from dispatch.impls.numba.planning import arrange, blocking
        memory.features = vectors.features = workers.features = lambda: {"aarch64"}
        llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
        machine = llvm.Target.from_triple("aarch64-unknown-linux-gnu").create_target_machine(features="+neon")
        def assembly(module):
            source = internals.optimised(module).get_llvm_str()
            module = llvm.parse_assembly(re.sub("target (triple|datalayout).*", "", source))
            module.triple, module.data_layout = machine.triple, str(machine.target_data)
            return machine.emit_assembly(module)
        problem = dp.describe("group_norm x=f16:2x64x9x9 groups=32 post=silu").problem
        (launch,) = table.lower(problem, arrange.CPU).launches
        norm = assembly(skeletons.kernel(launch.program, arrange.arrange(launch).variant))
        assert re.search(r"fmla\\s+v\\d+\\.4s", norm) and "fcvtl" in norm
        sums = tile.sums_kernel(np.dtype("f4"), blocking.Registers(6, 4, 4))
        assert assembly(linker.alone(sums)).count("fmla") >= 96
        assert "PyThread_acquire_lock" in assembly(linker.alone(workers.work))
        assert "fegetenv" in assembly(linker.alone(runner.run))
    """
    # numba also compiles each function for this machine, and stops at a half conversion that it cannot.
    python(code, NUMBA_CPU_NAME="generic", NUMBA_CPU_FEATURES="+f16c")


def test_a_compiled_function_after_a_fork_and_under_ctrl_c(python):
    python(
        """
        import os, signal

        @dp.compile(device="cpu")
        def long(x, done):
            for number in range(len(done)):
                x = dp.tanh(x @ x)
                done[number] = x[0, 0] * 0 + 1
            return x

        x, done = np.full((700, 700), 1e-3, np.float32), np.zeros(600, np.float32)
        expected = long(x, done[:2])
        if not (child := os.fork()):
            os._exit(int(not np.array_equal(long(x, done[:2]), expected)))
        assert os.waitpid(child, 0)[1] == 0

        def interrupt(*args):
            if done[2]:
                signal.setitimer(signal.ITIMER_REAL, 0)
                raise KeyboardInterrupt

        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
        try:
            long(x, done)
        except KeyboardInterrupt:
            assert not done[-1], "it ran to its end"
        else:
            raise AssertionError("the interrupt was lost")
        """
    )
