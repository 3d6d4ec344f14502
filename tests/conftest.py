import ctypes
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings

ROOT = Path(__file__).parent.parent
#: A device is kept until the process ends, and with it the addresses of the mocks in here.
KEPT = []

# Tests see none of the user's settings or models, and keep their kernels from run to run.
for name in ("DISPATCH_IMPL", "DISPATCH_EXCLUDE", "DISPATCH_MODEL", "DISPATCH_PERF_LOG", "DISPATCH_VERBOSE"):
    os.environ.pop(name, None)
os.environ.setdefault("DISPATCH_CACHE_DIR", str(ROOT / ".pytest_cache" / "dispatch"))
_data = tempfile.TemporaryDirectory()
os.environ["XDG_DATA_HOME"] = _data.name

# Nearly every example compiles a kernel, so there are few by default, and a failure is not shrunk.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("DISPATCH_TEST_EXAMPLES", 4)),
    phases=[Phase.explicit, Phase.generate],
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

import dispatch as dp  # noqa: E402
from dispatch.core import files, host  # noqa: E402
from dispatch.impls.numba.runtime import loading  # noqa: E402
from dispatch.impls.opencl.backend import OpenClBackend  # noqa: E402
from dispatch.tensor import devices  # noqa: E402

# As if the machine had this many cores. Fewer than six threads never reach the pool's second level of wake-ups.
if cores := int(os.environ.get("DISPATCH_TEST_CORES", 0)):
    host.usable_threads = lambda: min(host._requested or cores, cores)


def without_opencl(reason):
    (pytest.fail if os.environ.get("DISPATCH_REQUIRE_OPENCL") else pytest.skip)(reason)


@pytest.fixture
def device():
    found = devices.default()
    return without_opencl(found) if isinstance(found, str) else found


@pytest.fixture(params=["reference", "numba", "opencl"])
def family(request):
    """Forces each family in turn."""
    if request.param == "opencl":
        request.getfixturevalue("device")
    with dp.force(request.param):
        yield request.param


@pytest.fixture
def large(family):
    """Shrinks a count of elements where kernels run on a simulator."""
    simulated = family == "opencl" and devices.find().facts.kind == "simulator"
    return lambda count: min(count, 3000) if simulated else count


@pytest.fixture
def cl(device):
    import pyopencl

    with dp.force("opencl"):
        yield pyopencl


@pytest.fixture
def own_queue(cl, device):
    """As a device, it has kernels and primitives of its own, which a mock may spoil."""
    context = cl.Context([device.device])
    yield cl.CommandQueue(context)


@pytest.fixture
def intercept(cl, monkeypatch):
    """Puts a Python function before one of the driver's, for the devices that are opened afterwards."""
    from dispatch.impls.opencl.runtime import internals

    find, hooks = internals.driver_function, {}

    def install(name, arguments, before):
        """`before` gets the call's words, and may give a status in place of the driver."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * arguments)
        hooks[name] = prototype(lambda *args: before(*args) or prototype(find(name))(*args))
        KEPT.append(hooks[name])

    def address(name):
        return ctypes.cast(hooks[name], ctypes.c_void_p).value if name in hooks else find(name)

    monkeypatch.setattr(internals, "driver_function", address)
    return install


@pytest.fixture
def data_folder(tmp_path, monkeypatch):
    """A folder of the test's own for installed models."""
    monkeypatch.setattr(files, "data_folder", lambda: tmp_path / "data")
    dp.load_model(None)
    yield tmp_path / "data"
    dp.load_model(None)


@pytest.fixture
def threads():
    """Two usable threads and no device, whatever the machine has: a GPU would outrun so few."""
    dp.set_num_threads(2)
    try:
        if dp.get_num_threads() < 2:
            pytest.skip("needs two cores")
        with dp.exclude("opencl"):
            yield
    finally:
        dp.set_num_threads(None)


@pytest.fixture
def python(tmp_path):
    """Runs a script in a process of its own, which has to succeed."""

    def run(code, *args, before="", after="", timeout=600, **variables):
        """`before` and `after` are lines around the import of the library."""
        script = tmp_path / f"script{len(list(tmp_path.glob('script*')))}.py"
        script.write_text(f"{before}import numpy as np\nimport dispatch as dp\n{after}" + textwrap.dedent(code))
        path = os.pathsep.join(
            filter(
                None, [variables.pop("PYTHONPATH", ""), str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
            )
        )
        environment = os.environ | {name: str(value) for name, value in variables.items()} | {"PYTHONPATH": path}
        done = subprocess.run(
            [sys.executable, script, *args],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def torch():
    """PyTorch is too large for the extra `test`. CI installs it."""
    return pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def unit_tests_have_no_compiler_and_no_driver(request, monkeypatch):
    def no_device(self, wanted):
        raise dp.Unimplemented("work on a device", {"opencl": "unit tests load no driver"})

    if request.path.parent.name == "unit":
        monkeypatch.setattr(loading, "address", lambda key, define: pytest.fail(f"a unit test needs the kernel {key}"))
        monkeypatch.setattr(OpenClBackend, "find_device", no_device)
