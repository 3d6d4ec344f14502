"""Beside what else a Python program does: signals, greenlets, late threads, forks, and the state of the process."""

import platform
import sys

import pytest

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork, timers and /proc")


@linux
@pytest.mark.parametrize("impl", ["numba", "opencl"])
def test_no_signal_is_swallowed(python, impl, request):
    if impl == "opencl":
        request.getfixturevalue("device")
    code = """
        import random, signal, sys
        impl, lost = sys.argv[1], []
        if impl == "numba":
            x, weight = np.ones((1, 16, 56, 56), np.float32), np.ones((16, 16, 3, 3), np.float32)
            a = x.reshape(224, 224)
            work = lambda: (dp.matmul(a, a, impl=impl), dp.conv2d(x, weight, impl=impl))
        else:
            x = dp.to_device(np.ones(9, np.float32))
            work = lambda: dp.negative(dp.negative(x, impl=impl), impl=impl).shape
        expected = work()
        sys.unraisablehook = lost.append
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(150):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4 + delay * 1e-5)
                while not lost:
                    work()
            except KeyboardInterrupt:
                pass
        assert not lost, lost[0].object
        # No lock is left taken.
        from concurrent.futures import ThreadPoolExecutor
        assert all(map(np.array_equal, ThreadPoolExecutor().submit(work).result(60), expected))
    """
    python(code, impl)


@linux
def test_no_signal_leaves_a_lock_taken(python):
    """On Python 3.14, nearly every second one does that to a plain lock."""
    code = """
        import signal
        from dispatch.core.locks import fork_safe_lock
        lock = fork_safe_lock()
        def work():
            while True:
                with lock:
                    pass
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for delay in range(3000):
            try:
                signal.setitimer(signal.ITIMER_REAL, 5e-5 + delay % 50 * 1e-6)
                work()
            except KeyboardInterrupt:
                assert not lock._is_owned()
    """
    python(code)


def test_no_python_runs_when_a_result_goes(python, device):
    code = """
        import sys
        calls = []
        for make in (lambda: dp.negative(np.ones(100_000, np.float32)), lambda: dp.to_device(np.ones(9))):
            result = make()
            sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(frame.f_code))
            del result
            sys.setprofile(None)
        assert not calls, calls
    """
    python(code)


@linux
def test_ctrl_c_gets_through_a_compile_and_spoils_nothing(python, tmp_path):
    code = """
        import os, signal, sys, warnings
        from numba.core import codegen
        warnings.simplefilter("error")
        # LLVM calls this back through ctypes, which drops exceptions.
        compiled = codegen.CPUCodeLibrary._object_compiled_hook
        def interrupting(*args):
            if not sent:
                sent.append(os.kill(os.getpid(), signal.SIGINT))
            compiled(*args)
        sent, codegen.CPUCodeLibrary._object_compiled_hook = [], interrupting
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            dp.relu(np.float32([-1, 2]))
        except KeyboardInterrupt:
            print(dp.relu(np.float32([-1, 2])), dp.cache_info().primitives[-1].impl)
    """
    assert python(code, DISPATCH_CACHE_DIR=tmp_path / "empty").stdout == "[0. 2.] numba:serial\n"


@pytest.mark.parametrize("patched", ["before the import", "after it"])
def test_under_gevent(python, device, patched):
    pytest.importorskip("gevent")
    code = """
        import gevent
        x = np.ones((2, 320, 64, 64), np.float32)
        def work(n):
            parallel = dp.group_norm(x, 32, post="silu", impl="numba:parallel")
            on_device = dp.to_device(np.float32([n]))
            return float(parallel.sum()), on_device.device, dp.negative(on_device, impl="opencl").item()
        jobs = gevent.joinall([gevent.spawn(work, n) for n in range(3)], raise_error=True)
        assert len({job.value[1] for job in jobs}) == 1 and sorted(job.value[2] for job in jobs) == [-2, -1, 0]
        assert len({entry["name"] for entry in dp.list_devices()}) == len(dp.list_devices())
    """
    patch = "from gevent import monkey; monkey.patch_all()\n"
    python(code, **{"before" if patched.startswith("before") else "after": patch}, timeout=120)


def test_a_thread_that_outlives_the_main_one_and_an_exit_handler(python, device):
    code = """
        import atexit, threading
        x = np.ones((200, 200), np.float32)
        def work(op):
            from concurrent.futures import ThreadPoolExecutor  # As SciPy does from 1.18 on.
            products = [dp.matmul(x, x, impl=impl)[0, 0] for impl in (None, "numba:tiled-parallel", "reference")]
            print(*products, *(round(float(op(x[0], impl=impl)[0]), 2) for impl in ("reference", "numba", "opencl")))
        threading.Thread(target=lambda: (threading.main_thread().join(), work(dp.erf))).start()
        atexit.register(work, dp.cos)
    """
    done = python(code, PYTHONWARNINGS="error::RuntimeWarning")
    assert done.stdout == "200.0 200.0 200.0 0.84 0.84 0.84\n200.0 200.0 200.0 0.54 0.54 0.54\n", done.stderr


FORKS = """
    import os, signal, threading, time
    def in_child(work):
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(0 if work() else 1)
        assert os.waitpid(child, 0)[1] == 0
"""


@linux
def test_a_fork_while_another_thread_compiles(python, tmp_path):
    code = """
    from numba.core import event
    class Listener(event.Listener):
        on_start, on_end = lambda self, event: begun.set(), lambda self, event: None
    begun = threading.Event()
    event.register("numba:run_pass", Listener())
    threading.Thread(target=dp.exp, args=(np.float32([1]),)).start()
    begun.wait()
    in_child(lambda: dp.negative(np.float32([2]), impl="numba") == -2)
    """
    python(FORKS + code, DISPATCH_CACHE_DIR=tmp_path / "empty")


@linux
def test_a_fork_while_another_thread_asks_llvm_about_the_processor(python):
    code = """
    from llvmlite import binding
    ask, begun = binding.get_host_cpu_features, threading.Event()
    def slowly():
        with binding.ffi.lib._lock:
            begun.set()
            time.sleep(0.3)
            return ask()
    binding.get_host_cpu_features = slowly
    threading.Thread(target=dp.describe, args=("exp x=f32:9",)).start()
    begun.wait()
    in_child(lambda: dp.describe("exp x=f32:9").impl)
    """
    python(FORKS + code, DISPATCH_EXCLUDE="opencl")


@linux
def test_ctrl_c_while_a_fork_waits_arrives_after_it(python):
    code = """
    from dispatch.core import locks
    def compile_():
        with locks.compiling:
            begun.set()
            while signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                time.sleep(0.01)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
    begun = threading.Event()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=compile_, daemon=True).start()
    begun.wait()
    try:
        if not (child := os.fork()):
            os._exit(0 if dp.negative(np.float32([2]), impl="numba") == -2 else 1)
        time.sleep(60)
    except KeyboardInterrupt:
        print(os.waitpid(child, 0)[1])
    """
    assert python(FORKS + code, timeout=120).stdout == "0\n"


@linux
def test_a_fork_while_another_thread_imports_chooses_or_multiplies(python):
    code = """
    x, stop = np.ones((300, 300)), []
    def products():
        while not stop:
            dp.cache_clear()
            for impl in ("reference", None, "numba"):
                dp.matmul(x, x, post="erf", impl=impl)
    thread = threading.Thread(target=products, daemon=True)
    thread.start()
    for _ in range(12):
        in_child(lambda: dp.matmul(x, x[0], post="erf", impl="reference")[0] == 1 and dp.describe("exp", x).impl)
        time.sleep(0.01)
    stop.append(True)
    thread.join()
    """
    assert "Exception" not in python(FORKS + code, timeout=120, DISPATCH_EXCLUDE="opencl").stderr


def test_products_leave_the_threads_of_blas_alone(python):
    code = """
        import threading, threadpoolctl
        numpys = threadpoolctl.ThreadpoolController().select(user_api="blas")
        def threads():
            return [pool["num_threads"] for pool in numpys.info()]
        x, seen, stop = np.ones((300, 300), np.float32), set(), []
        def products():
            while not stop:
                for candidate in dp.describe("matmul", x, x).candidates:
                    if not candidate.reason and candidate.impl not in ("numba:serial", "numba:parallel"):
                        dp.matmul(x, x, impl=candidate.impl)
                rounds.append(1)
        before, rounds = threads(), []
        workers = [threading.Thread(target=products) for _ in range(2)]
        [worker.start() for worker in workers]
        while len(rounds) < 12:
            seen.update(threads())
        stop.append(True)
        [worker.join() for worker in workers]
        assert sorted(seen) == threads() == before, (seen, before)
        with threadpoolctl.threadpool_limits(1):
            assert threads() == [1]
    """
    python(code, DISPATCH_EXCLUDE="opencl", OPENBLAS_NUM_THREADS=2)


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="writes x86's control register")
def test_all_threads_follow_the_callers_floating_point_mode(python):
    code = """
        import ctypes
        libm, x, tiny = ctypes.CDLL("libm.so.6"), np.full(4_000_000, 1e-30, np.float32), 1e-40
        def flush(on):
            state = (ctypes.c_uint32 * 8)()
            libm.fegetenv(state)
            state[7] = state[7] | 0x8040 if on else state[7] & ~0x8040
            libm.fesetenv(state)
        for first in (False, True, False):
            for on in (first, not first) * 2:
                flush(on)
                results = dp.multiply(x, 1e-10, impl="numba:parallel"), dp.multiply(x[:9] * 1e30, tiny, impl="numba")
                assert [np.count_nonzero(r.view(np.int32)) for r in results] == [0 if on else r.size for r in results]
            dp.cache_clear()
        flush(False)
        # Transformed weights are a quarter of these, and so subnormal.
        image = np.full((1, 8, 4, 4), 1e30, np.float32)
        weight = dp.constant(np.float32(np.full((8, 8, 3, 3), 2e-38) * np.eye(3)))
        for on in (True, False):
            flush(on)
            y = dp.conv2d(image, weight, impl="numba:winograd2-serial")
        assert np.allclose(y, 24 * 2e-8, atol=0)
    """
    python(code)


def test_a_compile_keeps_the_warning_filters_that_are_set_meanwhile(python, device, tmp_path):
    code = """
        import warnings, pyopencl as cl
        from numba.core import compiler
        def setting_a_filter(function, name):
            return lambda *args, **options: warnings.filterwarnings("ignore", name) or function(*args, **options)
        compiler.compile_extra = setting_a_filter(compiler.compile_extra, "numba")
        cl.Program.build = setting_a_filter(cl.Program.build, "opencl")
        for impl in ("numba", "opencl"):
            dp.relu(np.float32([1]), impl=impl)
            assert any(message and message.pattern == impl for _, message, *_ in warnings.filters), impl
    """
    python(code, DISPATCH_CACHE_DIR=tmp_path / "empty")


def test_a_progress_bar_leaves_multiprocessing_and_the_threads_alone(python):
    code = """
        import multiprocessing, threading
        with dp.perf_log("log.jsonl"):
            dp.relu(np.float32([1]))
        dp.warm("log.jsonl", progress=True)
        multiprocessing.set_start_method("spawn")
        assert not [thread for thread in threading.enumerate() if thread.daemon]
    """
    python(code)


def test_pythons_of_another_abi_share_no_kernel(python, tmp_path):
    """The runner reads objects' headers, which are larger in a free-threaded Python."""
    for flags in ("", "t"):
        code = f"import sys, sysconfig; sysconfig.get_config_vars(); sys.abiflags = {flags!r}; dp.relu(np.float32([1]))"
        python(code, DISPATCH_CACHE_DIR=tmp_path / "shared")
    assert len(list((tmp_path / "shared" / "kernels").iterdir())) == 2 * 5
